"""Runs a Python program with ggml_py in place of onnxruntime."""

import argparse
import runpy
import shutil
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

from ggml_py.errors import Error
from ggml_py.ort.swap import install


def _script_behind(program: str) -> str:
    """On Windows, conda's launcher of a command starts a script beside it."""
    beside = Path(program).with_name(f"{Path(program).stem}-script.py") if program.lower().endswith(".exe") else None
    return str(beside) if beside and beside.is_file() else program


def _is_foreign(program: Path) -> bool:
    """pip's launcher on Windows ends in a zip archive with the script, which Python can run."""
    if not program.is_file() or zipfile.is_zipfile(program):
        return False
    return program.suffix.lower() in (".bat", ".cmd") or program.read_bytes().startswith((b"\x7fELF", b"MZ\x90\0"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ggml_py.ort", description=__doc__)
    parser.add_argument("--device", default="auto", help="auto (default), cpu, gpu or gpu:N")
    parser.add_argument("--precision", default="exact", choices=("exact", "fast"))
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module's name")
    parser.add_argument("program", help="a script, or a command that is written in Python")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if given.is_module:
        if not find_spec(given.program.partition(".")[0]):
            parser.error(f"there is no module named {given.program!r}")
    elif script := given.program if Path(given.program).exists() else shutil.which(given.program):
        script = _script_behind(script)
        if _is_foreign(Path(script)):
            parser.error(f"{script!r} is not written in Python, so its runtime cannot be replaced")
        given.program = script
        sys.path.insert(0, str(Path(script).resolve().parent))
    else:
        parser.error(f"{given.program!r} is neither a file nor a command")
    try:
        install(given.device, given.precision)
    except Error as error:
        parser.error(str(error))
    sys.argv = [given.program, *given.arguments]
    if given.is_module:
        runpy.run_module(given.program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(given.program, run_name="__main__")


if __name__ == "__main__":
    main()
