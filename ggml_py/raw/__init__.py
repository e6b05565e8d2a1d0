"""ggml's C API by its C names.

`lib` calls it as it is, so a failed assertion ends the process. `checked` has the same functions, and raises instead.
"""

from ggml_py.raw.guard import checked
from ggml_py.raw.libraries import ffi, lib

__all__ = ["checked", "ffi", "lib"]
