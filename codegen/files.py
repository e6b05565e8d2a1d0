"""What is generated, and where it goes."""

import tempfile
from pathlib import Path

from codegen import core, raw
from vendor.source import write_patched_source

ROOT = Path(__file__).parent.parent
GENERATORS = {
    "ggml_py/raw/_declarations.py": raw.cffi_module,
    "vendor/shim/functions.inc": raw.shim_functions,
    "ggml_py/core/enums.py": core.enums,
    "ggml_py/core/operators.py": core.operators,
    "ggml_py/core/signatures.py": core.signatures,
}


def generated_files() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "ggml"
        write_patched_source(source)
        return {ROOT / name: _banner(name) + generate(source / "include") for name, generate in GENERATORS.items()}


def _banner(name: str) -> str:
    comment = "#" if name.endswith(".py") else "//"
    return f"{comment} Generated from ggml's headers by `python -m codegen`. Do not edit.\n"
