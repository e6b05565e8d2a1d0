"""The cffi module and the shim's list of functions."""

import contextlib
import io
import tempfile
from pathlib import Path

import cffi

from codegen.headers import declarations, functions
from vendor.pin import GGML_VERSION

_LEAVE_ALONE = "# ruff: noqa\n# fmt: off\n"  # ruff ignores its list of exclusions for a file that it is given by name


def cffi_module(include: Path) -> str:
    builder = cffi.FFI()
    builder.cdef(declarations(include), override=True)  # The headers repeat a few typedefs.
    builder.set_source("_declarations", None)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        path = Path(scratch) / "_declarations.py"
        builder.emit_python_code(str(path))
        return f'{_LEAVE_ALONE}{path.read_text()}\nGGML_VERSION = "{GGML_VERSION}"\n'


def shim_functions(include: Path) -> str:
    return "".join(f"FUNCTION({function.name})\n" for function in functions(include) if not function.is_variadic)
