"""`core`'s enums, and a `Context` method for each function that builds or adjusts a node."""

import keyword
import re
import subprocess
import sys
from pathlib import Path

import cffi

from codegen.headers import Function, Parameter, declarations, functions

_TENSOR = "struct ggml_tensor *"

# C enum: Python name, and the prefix that its members drop.
_ENUMS = {
    "enum ggml_type": ("Type", "GGML_TYPE_"),
    "enum ggml_op": ("Op", "GGML_OP_"),
    "enum ggml_unary_op": ("UnaryOp", "GGML_UNARY_OP_"),
    "enum ggml_glu_op": ("GluOp", "GGML_GLU_OP_"),
    "enum ggml_op_pool": ("Pool", "GGML_OP_POOL_"),
    "enum ggml_op_hint": ("Hint", "GGML_HINT_"),
    "enum ggml_prec": ("Prec", "GGML_PREC_"),
    "enum ggml_scale_mode": ("ScaleMode", "GGML_SCALE_MODE_"),
    "enum ggml_scale_flag": ("ScaleFlag", "GGML_SCALE_FLAG_"),
    "enum ggml_sort_order": ("SortOrder", "GGML_SORT_ORDER_"),
    "enum ggml_tri_type": ("TriType", "GGML_TRI_TYPE_"),
}

# These take C pointers, or need a context that holds data. Context.new_tensor, .tensor and .custom stand for them.
_WRITTEN_BY_HAND = re.compile(r"ggml_(new_tensor|get_tensor|new_[if]32|.*custom.*)")

# The headers do not say which operands may be null.
_OPTIONAL = re.compile(
    r"(soft_max_ext(_inplace)?|flash_attn_ext)\.mask|rope_.*\.c|dsv4_hc_post\.comb"
    r"|top_k_mask\.(score|blocks|extra)|gated_delta_net_ext\.(pend_.*|n_rep)"
)

# Nor which integers make sense. Any other is a size, an offset or a padding, and may not be negative.
_POSITIVE = re.compile(r".*\.([sdk]\d?|stride\d?|dilation\d|n_groups|n_channels.*|n_batch|IC|oc|w|K|max_period)")
_PADDING = re.compile(r"(conv|pool|im2col|col2im).*\.p(ad)?\d")
_SIGNED = re.compile(r".*\.shift\d")


def _formatted(code: str) -> str:
    for step in (["check", "--select=I,F401", "--fix", "--quiet"], ["format"]):
        command = [sys.executable, "-m", "ruff", *step, "--stdin-filename=ggml_py/core/generated.py"]
        root = Path(__file__).parent.parent
        code = subprocess.run(command, input=code, cwd=root, check=True, capture_output=True, text=True).stdout
    return code


def enums(include: Path) -> str:
    text = declarations(include)
    parser = cffi.FFI()
    parser.cdef(text, override=True)
    members = {
        name: {member.removeprefix(prefix): value for member, value in parser.typeof(c_name).relements.items()}
        for c_name, (name, prefix) in _ENUMS.items()
    }
    members["RopeMode"] = {name: int(value) for name, value in re.findall(r"GGML_ROPE_TYPE_(\w+) (\d+)", text)}
    lines = ['"""ggml\'s enumerations."""', "from enum import IntEnum"]
    for name, values in members.items():
        lines.append(f"class {name}(IntEnum):")
        lines += [f"    {key} = {values[key]}" for key in sorted(values, key=values.__getitem__) if key != "COUNT"]
    return _formatted("\n".join(lines))


def _builds_node(function: Function) -> bool:
    first = function.parameters[0].type if function.parameters else None
    return first == "struct ggml_context *" and function.result == _TENSOR


def _adjusts_node(function: Function) -> bool:
    return function.parameters[:1] == (Parameter(_TENSOR, "a"),)


def _methods(include: Path) -> list[Function]:
    wanted = [function for function in functions(include) if _builds_node(function) or _adjusts_node(function)]
    return [function for function in wanted if not _WRITTEN_BY_HAND.fullmatch(function.name)]


def _short(function: Function) -> str:
    return function.name.removeprefix("ggml_")


def _python_name(parameter: Parameter) -> str:
    return parameter.name + "_" * keyword.iskeyword(parameter.name)


def _operands_and_scalars(function: Function) -> tuple[list[Parameter], list[Parameter]]:
    parameters = list(function.parameters[_builds_node(function) :])
    count = sum(parameter.type.endswith(_TENSOR) for parameter in parameters)
    return parameters[:count], parameters[count:]


def _hint_and_domain(function: Function, scalar: Parameter) -> tuple[str, str]:
    path = f"{_short(function)}.{scalar.name}"
    if scalar.type in _ENUMS:
        return _ENUMS[scalar.type][0], f"member_of({_ENUMS[scalar.type][0]})"
    if re.fullmatch(r"rope.*\.mode", path):
        return "RopeMode", "member_of(RopeMode)"
    if scalar.type.endswith("*"):
        return "Sequence[int]", "four_sizes"
    if scalar.type == "bool":
        return "bool", "boolean"
    if _PADDING.fullmatch(path):  # pool_2d declares its own as floats, but stores integers.
        return "int", "padding"
    if scalar.type == "float":
        return "float", "real"
    return "int", "positive" if _POSITIVE.fullmatch(path) else "integer" if _SIGNED.fullmatch(path) else "natural"


def _method(function: Function) -> str:
    operands, scalars = _operands_and_scalars(function)
    declared, passed = ["self"], ""
    for operand in operands:
        name, optional = _python_name(operand), _OPTIONAL.fullmatch(f"{_short(function)}.{operand.name}")
        declared.append(f"{name}: TensorT | None" if optional else f"{name}: TensorT")
        passed += f"optional({name}), " if optional else f"{name}, "
    declared += [f"{scalar.name}: {_hint_and_domain(function, scalar)[0]}" for scalar in scalars]
    # A comma before a closing bracket would make the formatter give each item a line.
    passed = passed if len(operands) == 1 else passed.removesuffix(", ")
    arguments = ", ".join([f'"{_short(function)}"', f"({passed})", *(scalar.name for scalar in scalars)])
    action = "_build" if _builds_node(function) else "_adjust"
    return f"    def {_short(function)}({', '.join(declared)}) -> TensorT:\n        return self.{action}({arguments})"


def _import_enums() -> str:
    return f"from ggml_py.core.enums import RopeMode, {', '.join(name for name, _ in _ENUMS.values())}"


def operators(include: Path) -> str:
    lines = [
        '"""ggml\'s operators, by their C names less the prefix. ggml.h documents them."""',
        "from collections.abc import Sequence",
        "from ggml_py.core.builder import Builder, TensorT, optional",
        _import_enums(),
        "class Operators(Builder[TensorT]):",
    ]
    return _formatted("\n".join(lines + [_method(function) for function in _methods(include)]))


def signatures(include: Path) -> str:
    lines = [
        '"""For each operator, the arguments that follow its tensors, and the check that each must pass."""',
        "from ggml_py.core.domains import Domain, boolean, four_sizes, integer, member_of, natural, padding",
        "from ggml_py.core.domains import positive, real",
        _import_enums(),
        "SCALARS: dict[str, dict[str, Domain]] = {",
    ]
    for function in _methods(include):
        scalars = _operands_and_scalars(function)[1]
        domains = ", ".join(f'"{scalar.name}": {_hint_and_domain(function, scalar)[1]}' for scalar in scalars)
        lines += [f'"{_short(function)}": {{{domains}}},'] if scalars else []
    return _formatted("\n".join([*lines, "}"]))
