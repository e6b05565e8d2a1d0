"""What is generated, and where it goes."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from codegen import core, onednn, raw
from vendor.source import write_patched_source
from vendor.toolchain import toolchain

ROOT = Path(__file__).parent.parent

# By the library whose headers they read. Each takes its include folder.
GENERATORS: dict[str, dict[str, Callable[[Path], str]]] = {
    "ggml": {
        "ggml_py/raw/_declarations.py": raw.cffi_module,
        "vendor/shim/functions.inc": raw.shim_functions,
        "ggml_py/core/enums.py": core.enums,
        "ggml_py/core/operators.py": core.operators,
        "ggml_py/core/signatures.py": core.signatures,
    },
    "oneDNN": {
        "ggml_py/backends/onednn/constants.py": onednn.constants,
    },
}


def generated_files() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "ggml"
        write_patched_source(source)
        includes = {"ggml": source / "include", "oneDNN": toolchain("onednn") / "include"}
        return {
            ROOT / name: _banner(name, library) + generate(includes[library])
            for library, generators in GENERATORS.items()
            for name, generate in generators.items()
        }


def _banner(name: str, library: str) -> str:
    comment = "#" if name.endswith(".py") else "//"
    return f"{comment} Generated from {library}'s headers by `python -m codegen`. Do not edit.\n"
