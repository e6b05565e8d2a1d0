"""Reads ggml's public headers."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from vendor.source import VENDOR

HEADERS = ("ggml.h", "ggml-alloc.h", "ggml-backend.h", "ggml-cpu.h", "ggml-vulkan.h", "ggml-opt.h", "gguf.h")
_MARK = "EXPORTED"


@dataclass(frozen=True)
class Parameter:
    type: str
    name: str


@dataclass(frozen=True)
class Function:
    name: str
    result: str
    parameters: tuple[Parameter, ...]
    is_variadic: bool


def _preprocess(include: Path, *flags: str) -> str:
    """The headers as plain C: cffi knows the standard types itself, and no compiler's attributes."""
    with tempfile.TemporaryDirectory() as standard:
        for name in ("stdbool.h", "stddef.h", "stdint.h", "stdio.h"):
            (Path(standard) / name).touch()
        paths = [f"-I{path}" for path in (standard, include, VENDOR / "shim")]
        command = ["cc", "-E", "-P", "-undef", "-nostdinc", "-D_Noreturn=", "-Drestrict=", *paths, *flags, "-"]
        unit = "".join(f'#include "{header}"\n' for header in (*HEADERS, "shim.h"))
        return subprocess.run(command, input=unit, check=True, capture_output=True, text=True).stdout


def declarations(include: Path) -> str:
    """Every type, function and integer macro, in the C that cffi accepts."""
    text = _preprocess(include)
    text = re.sub(r"static const size_t GGML_TENSOR_SIZE.*;", "", text)
    text = text.replace("sizeof(int32_t)", "4")
    macros = re.findall(r"#define (GG\w+) \(?(-?(?:0x[\da-f]+|\d+))\)?$", _preprocess(include, "-dM"), re.MULTILINE)
    return text + "".join(f"#define {name} {value}\n" for name, value in sorted(macros))


def _normalise(c_type: str) -> str:
    return " ".join(c_type.replace("*", " * ").split())


def _parameter(text: str) -> Parameter:
    if match := re.fullmatch(r"(.*[\s*])(\w+)(\[.*\])?", text.strip(), re.DOTALL):
        return Parameter(_normalise(match[1] + ("*" if match[3] else "")), match[2])
    return Parameter(_normalise(text), "")


def functions(include: Path) -> list[Function]:
    """ggml's exported functions, in the headers' order."""
    text = _preprocess(include, "-DGGML_SHARED", "-DGGML_BACKEND_SHARED", f"-D__attribute__(x)={_MARK}")
    found = {}
    for result, name, listed in re.findall(rf"{_MARK} extern\s+([^(;]*?)(\w+)\s*\(([^;]*)\)\s*;", text):
        parameters = tuple(_parameter(part) for part in listed.split(",") if part.strip() not in ("void", "..."))
        found[name] = Function(name, _normalise(result), parameters, is_variadic="..." in listed)
    return list(found.values())
