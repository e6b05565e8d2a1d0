"""The package's imports point down its layers and form no cycle. Those for types and those in functions count."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "ggml_py"

# From the top down. Packages of one layer may import one another.
LAYERS = (
    ("cli", "ort", "testing"),
    ("generation",),
    ("onnx",),
    ("array",),
    ("runtime",),
    ("backends",),
    ("compiler",),
    ("ir",),
    ("core",),
    ("raw",),
    ("busy", "collector", "deferred", "disk_cache", "errors", "files", "system"),
)
# `ggml_py` itself re-exports the session, so only the top layer may import from it.
DEPTHS = {f"ggml_py.{name}": depth for depth, names in enumerate(LAYERS) for name in names} | {"ggml_py": 0}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def part_of(module):
    return ".".join(module.split(".")[:2])


def without_lazy_exports(statements):
    """A module with `__getattr__` loads names on first use, and lists them under TYPE_CHECKING."""
    if not any(isinstance(each, ast.FunctionDef) and each.name == "__getattr__" for each in statements):
        return statements
    return [each for each in statements if not (isinstance(each, ast.If) and ast.unparse(each.test) == "TYPE_CHECKING")]


def imported_by(path, modules):
    statements, package = ast.parse(path.read_text("utf-8")).body, module_name(path.with_name("__init__.py"))
    if path.name == "__init__.py":
        statements = without_lazy_exports(statements)
    found = set()
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                found.add(submodule if submodule in modules else source)
    return found & modules


def reachable(start, imports):
    seen, waiting = set(), [start]
    while waiting:
        new = imports[waiting.pop()] - seen
        seen |= new
        waiting += new
    return seen


@pytest.fixture(scope="module")
def imports():
    paths = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    return {module: imported_by(path, set(paths)) for module, path in paths.items()}


def test_no_modules_form_a_cycle(imports):
    reaches = {module: reachable(module, imports) for module in imports}
    groups = {frozenset(other for other in reaches[module] if module in reaches[other]) for module in imports}
    cycles = sorted(", ".join(sorted(group)) for group in groups if group)
    assert not cycles, "\n".join(["each line's modules import one another:", *cycles])


def test_every_module_has_a_layer(imports):
    assert {part_of(module) for module in imports} == set(DEPTHS)


def test_imports_point_down(imports):
    upward = sorted(
        f"{module} imports {target}"
        for module, targets in imports.items()
        for target in targets
        if DEPTHS[part_of(target)] < DEPTHS[part_of(module)]
    )
    assert not upward, "\n".join(["these point up:", *upward])
