"""The time from starting a process to its first token. This module is that process, so it imports little."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

PROMPT = 32


def in_new_process(path: Path, settings: dict[str, Any], cache_folder: str) -> dict[str, float]:
    """Seconds since the start, at the end of each phase. Drivers keep their kernels under XDG_CACHE_HOME too."""
    command = [sys.executable, "-m", __name__, str(path), json.dumps(settings), str(time.time())]
    environment = os.environ | {"XDG_CACHE_HOME": cache_folder}
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    path, settings, start = Path(sys.argv[1]), json.loads(sys.argv[2]), float(sys.argv[3])
    from benchmarks.language_models.decoder import Decoder, room_for, some_tokens

    __import__("onnxruntime" if settings.get("reference") else "ggml_py")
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
