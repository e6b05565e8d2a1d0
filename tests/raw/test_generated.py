"""The generated binding against ggml's headers."""

import contextlib
import subprocess

import pytest

from codegen import headers
from codegen.files import generated_files
from ggml_py.raw import checked, ffi, lib
from vendor import source
from vendor.source import write_patched_source


@pytest.fixture(scope="module")
def include(tmp_path_factory):
    source = tmp_path_factory.mktemp("ggml") / "source"
    write_patched_source(source)
    return source / "include"


def test_generated_files_are_current():
    stale = [path.name for path, content in generated_files().items() if path.read_text() != content]
    assert not stale, "run `python -m codegen`"


def test_every_declared_function_is_there(include, gpu):
    functions = headers.functions(include)
    assert {"ggml_backend_cpu_init", "ggml_opt_fit", "gguf_free", "ggml_backend_vk_init"} < {f.name for f in functions}
    for function in functions:
        assert callable(getattr(lib, function.name))
        assert function.is_variadic or callable(getattr(checked, function.name))


def test_layouts_and_constants_are_the_compilers(include, tmp_path):
    claims = [f"{name} == {getattr(lib, name)}" for name in dir(lib) if name.isupper()]
    for name in (f"struct {name}" for name in ffi.list_types()[1] if name.startswith("gg")):
        with contextlib.suppress(ffi.error):  # An opaque struct has no size.
            claims += [f"sizeof({name}) == {ffi.sizeof(name)}", f"_Alignof({name}) == {ffi.alignof(name)}"]
            claims += [f"offsetof({name}, {key}) == {field.offset}" for key, field in ffi.typeof(name).fields]
    assert f"offsetof(struct ggml_tensor, data) == {ffi.offsetof('struct ggml_tensor', 'data')}" in claims
    included = (*headers.HEADERS, source.VENDOR / "shim" / "shim.h")
    lines = [f'#include "{header}"' for header in included] + [f'_Static_assert({c}, "");' for c in claims]
    (tmp_path / "claims.c").write_text("\n".join(lines))
    subprocess.run(["cc", "-fsyntax-only", f"-I{include}", tmp_path / "claims.c"], check=True)
