"""The values of those constants of oneDNN's headers that the back end names."""

import re
import subprocess
import tempfile
from pathlib import Path

_BACKEND = Path(__file__).parent.parent / "ggml_py/backends/onednn"
_USE = re.compile(r"\bconstants\.((?:dnnl|DNNL)_\w+)")


def _values(include: Path, names: list[str]) -> list[int]:
    """From the C compiler, since most enumerators have no written value and some macros stand for others."""
    prints = "".join(f'    printf("%lld\\n", (long long) {name});\n' for name in names)
    unit = f'#include <stdio.h>\n#include "oneapi/dnnl/dnnl_types.h"\nint main(void) {{\n{prints}}}\n'
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch) / "constants"
        subprocess.run(["cc", f"-I{include}", "-xc", "-", "-o", program], input=unit, check=True, text=True)
        return [int(line) for line in subprocess.check_output([program], text=True).split()]


def constants(include: Path) -> str:
    names = sorted({name for path in _BACKEND.rglob("*.py") for name in _USE.findall(path.read_text())})
    lines = ['"""The constants that this package uses, by their C names. To add one, use it and generate again."""', ""]
    lines += [f"{name} = {value}" for name, value in zip(names, _values(include, names), strict=True)]
    return "\n".join(lines) + "\n"
