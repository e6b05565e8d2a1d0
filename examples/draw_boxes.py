"""Find the text in a picture, and draw a box around each line. RapidOCR does the work, on ggml_py's drop-in.

pip install rapidocr
python examples/draw_boxes.py [--device gpu] picture.png boxes.png
"""

import argparse
from pathlib import Path

import rapidocr
from PIL import Image, ImageDraw

import ggml_py.ort


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture")
    parser.add_argument("output")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()

    ggml_py.ort.install(arguments.device)  # RapidOCR imports onnxruntime only when it loads a model
    models = Path(rapidocr.__file__).with_name("models")
    paths = {f"{part}.model_path": str(next(models.glob(f"*_{part.lower()}_*.onnx"))) for part in ("Det", "Cls", "Rec")}
    picture = Image.open(arguments.picture).convert("RGB")
    found = rapidocr.RapidOCR(params=paths)(picture)
    for at, text in enumerate(found.txts or ()):
        ImageDraw.Draw(picture).polygon(found.boxes[at].ravel().tolist(), treedef="red", width=3)
        print(text)
    picture.save(arguments.output)


if __name__ == "__main__":
    main()
