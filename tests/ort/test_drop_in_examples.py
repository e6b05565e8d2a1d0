import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


def printed(script, *arguments, typed=""):
    return subprocess.check_output([sys.executable, EXAMPLES / script, *arguments], input=typed, text=True)


def test_boxes_are_drawn_around_text(device, tmp_path):
    pytest.importorskip("rapidocr")
    picture = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(picture).text((100, 80), "Vulkan", "black", ImageFont.load_default(44))
    picture.save(tmp_path / "in.png")
    assert printed("draw_boxes.py", "--device", device, tmp_path / "in.png", tmp_path / "out.png") == "Vulkan\n"
    red = np.argwhere((np.asarray(Image.open(tmp_path / "out.png")) == [255, 0, 0]).all(axis=2))
    ink = np.argwhere(np.asarray(picture)[..., 0] < 128)
    assert abs(red.min(0) - ink.min(0)).max() < 20 and abs(red.max(0) - ink.max(0)).max() < 20
