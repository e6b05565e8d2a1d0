import os
import shutil
import subprocess
import sys

import pytest

from ggml_py.raw.libraries import LIBRARIES
from vendor import cache, onednn, source


def build_with(**variables):
    command, root = [sys.executable, "-m", "vendor.build"], source.VENDOR.parent
    return subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True, text=True, check=False)


def test_a_missing_compiler_is_one_line():
    result = build_with(CXX="absent-c++")
    assert result.returncode == 1
    assert result.stderr == "build_ggml: no compiler named absent-c++; install one (apt install g++) or set CXX\n"


@pytest.fixture
def given_source(tmp_path, monkeypatch):
    copy = shutil.copytree(source.pristine_source(), tmp_path / "given")
    monkeypatch.setattr(cache, "CACHE", tmp_path / "cache")
    monkeypatch.setenv("GGML_SOURCE", str(copy))
    return copy


def test_a_given_source_is_used(given_source, tmp_path):
    assert source.pristine_source().is_relative_to(tmp_path)


def test_a_modified_source_is_refused(given_source):
    (given_source / "src" / "ggml.c").write_text("")
    with pytest.raises(SystemExit, match="does not match the pinned hash; set GGML_SOURCE"):
        source.pristine_source()


def test_a_missing_source_is_refused(given_source):
    shutil.rmtree(given_source)
    with pytest.raises(SystemExit, match="is not ggml's source"):
        source.pristine_source()


def test_staging_touches_only_what_changed(tmp_path):
    new, old = tmp_path / "new", tmp_path / "old"
    for root, files in ((new, {"same": "1", "changed": "2"}), (old, {"same": "1", "changed": "1", "gone": "1"})):
        root.mkdir()
        for name, content in files.items():
            (root / name).write_text(content)
            os.utime(root / name, (0, 0))
    cache.mirror(new, target=old)
    assert cache.tree_hash(old) == cache.tree_hash(new)
    assert (old / "same").stat().st_mtime == 0 < (old / "changed").stat().st_mtime


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitized build has debugging information")
def test_the_libraries_hold_no_build_path():
    libraries = sorted(LIBRARIES.glob("*.so"))
    assert len(libraries) > 4
    assert not [library.name for library in libraries if os.fsencode(cache.CACHE) in library.read_bytes()]


def test_only_the_chosen_cpu_variants_are_built():
    assert not (LIBRARIES / "libggml-cpu-sandybridge.so").exists()


def test_onednn_needs_only_the_systems_libraries():
    """The tests' software GPU brings a newer libstdc++, which would hide a missing symbol."""
    load = "import ctypes, os, sys; ctypes.CDLL(sys.argv[1], os.RTLD_NOW).dnnl_version"
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    subprocess.run([sys.executable, "-c", load, LIBRARIES / onednn.LIBRARY], env=environment, check=True)
    assert "Apache License" in (LIBRARIES / "LICENSE.onednn").read_text()


def test_another_onednn_in_the_process_does_not_take_our_calls(tmp_path):
    (tmp_path / "other.c").write_text("long dnnl_memory_desc_get_size_v2(void *layout, int index) { return 7; }")
    subprocess.run([os.environ.get("CC", "cc"), "-shared", "-o", "other.so", "other.c"], cwd=tmp_path, check=True)
    ask = (
        "import ctypes, sys; ctypes.CDLL('./other.so', ctypes.RTLD_GLOBAL);"
        "print(ctypes.CDLL(sys.argv[1]).dnnl_memory_desc_get_size(None))"
    )
    assert subprocess.check_output([sys.executable, "-c", ask, LIBRARIES / onednn.LIBRARY], cwd=tmp_path) == b"0\n"


def test_another_build_of_onednn_is_refused(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libdnnl.so.3").write_bytes(b"another build")
    monkeypatch.setattr(cache, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(onednn, "toolchain", lambda _: tmp_path)
    with pytest.raises(SystemExit, match="does not match the pinned hash"):
        onednn.adapted_onednn()
