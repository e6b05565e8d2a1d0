"""The time from starting a process to its first token. This module is that process, so it imports little."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

PROMPT = 32


def in_new_process(path: Path, settings: dict[str, Any], folder: str) -> dict[str, float]:
    """Seconds since the start, at the end of each phase. Our caches and the driver's lie in `folder`."""
    environment = os.environ | {"XDG_CACHE_HOME": folder}
    command = [sys.executable, "-m", __name__, str(path), json.dumps(settings), str(time.time())]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def compile_packages() -> None:
    """As pip does when it installs one. In a checkout, each process might otherwise compile all that it imports."""
    import compileall

    for name in ("ggml_py", "numpy", "google.protobuf", "cffi", "blake3", "zstandard", "ml_dtypes"):
        spec = importlib.util.find_spec(name)
        for folder in (spec and spec.submodule_search_locations) or ():
            compileall.compile_dir(folder, quiet=2, rx=re.compile("/tests/"))


def main() -> None:
    path, settings, start = Path(sys.argv[1]), json.loads(sys.argv[2]), float(sys.argv[3])
    from benchmarks.language_models.decoder import Decoder, room_for, some_tokens

    importlib.import_module("onnxruntime" if settings.get("reference") else "ggml_py.onnx")
    marks = {"imported": time.time() - start}
    decoder = Decoder(path, **settings)
    marks["loaded"] = time.time() - start
    decoder.start(room=room_for(PROMPT + 1))
    token = decoder.step(some_tokens(1, PROMPT))[:, -1:].argmax(-1)
    marks["first token"] = time.time() - start
    decoder.step(token)
    marks["second token"] = time.time() - start
    print(json.dumps(marks))


if __name__ == "__main__":
    main()
