import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from platforms import wine_differs

import ggml_py as gg
from ggml_py.raw import checked, ffi, lib


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False, **options)


def test_a_library_of_another_version_is_refused():
    result = run_python("import ggml_py.raw as raw; raw._declarations.GGML_VERSION = '0.15.0'; raw.lib.ggml_init")
    assert "InvalidState" in result.stderr and "is for 0.15.0" in result.stderr


def test_a_package_without_its_libraries_says_how_to_build_them(tmp_path):
    shutil.copytree(Path(gg.__file__).parent, tmp_path / "ggml_py", ignore=shutil.ignore_patterns("lib"))
    assert "./build_ggml.sh" in run_python("import ggml_py; ggml_py.Backend()", cwd=tmp_path).stderr


@wine_differs("keeps a child's environment from the host's Vulkan loader")
def test_without_a_vulkan_driver_import_is_silent_and_the_cpu_works(monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", "absent.json")
    result = run_python(
        "import sys, ggml_py as gg\n"
        "assert [device.name for device in gg.devices()] == ['cpu'] and 'onnx' not in sys.modules\n"
        "assert gg.Backend().evaluate(gg.Context().tensor([2.0]) * 3) == 6"
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_ggml_logs_through_logging(caplog):
    assert not lib.gguf_init_from_file(b"absent.gguf", (True, ffi.NULL))
    assert [(record.name, record.levelname) for record in caplog.records] == [("ggml_py", "ERROR")]
    assert "absent.gguf" in caplog.text


def test_unknown_names_are_attribute_errors():
    assert not hasattr(lib, "ggml_absent") and not hasattr(checked, "ggml_absent")


@pytest.fixture
def ctx():
    return ffi.gc(lib.ggml_init((1 << 20, ffi.NULL, False)), lib.ggml_free)


def test_a_failed_assertion_raises_and_the_context_still_works(ctx):
    a, b = (checked.ggml_new_tensor_2d(ctx, lib.GGML_TYPE_F32, width, 2) for width in (3, 4))
    with pytest.raises(gg.InvalidArgument, match="ggml_mul_mat: ggml requires ggml_can_mul_mat"):
        checked.ggml_mul_mat(ctx, a, b)
    assert list(checked.ggml_mul_mat(ctx, a, a).ne) == [2, 2, 1, 1]


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("bad_row", [0, 7])
def test_an_assertion_in_any_cpu_worker_raises(ctx, threads, bad_row):
    table = lib.ggml_set_f32(lib.ggml_new_tensor_2d(ctx, lib.GGML_TYPE_F32, 3, 2), 1)
    indices = lib.ggml_set_i32(lib.ggml_new_tensor_1d(ctx, lib.GGML_TYPE_I32, 8), 0)
    total, graph = lib.ggml_sum(ctx, lib.ggml_get_rows(ctx, table, indices)), lib.ggml_new_graph(ctx)
    lib.ggml_build_forward_expand(graph, total)
    backend = gg.Backend("cpu", threads=threads)
    lib.ggml_set_i32_1d(indices, bad_row, 2)
    with pytest.raises(gg.InvalidArgument, match="i01 < ne01"):
        checked.ggml_backend_graph_compute(backend.handle, graph)
    lib.ggml_set_i32_1d(indices, bad_row, 1)
    checked.ggml_backend_graph_compute(backend.handle, graph)
    assert lib.ggml_get_f32_1d(total, 0) == 24


@pytest.mark.parametrize(
    ("kind", "ne", "reason"),
    [
        ("F32", (-1, 2), "size of -1"),
        ("Q4_0", (33, 1), "whole number of q4_0 blocks"),
        ("F32", (2**61, 2), "too large"),
    ],
)
def test_impossible_sizes_raise(ctx, kind, ne, reason):
    with pytest.raises(gg.InvalidArgument, match=reason):
        checked.ggml_new_tensor_2d(ctx, gg.Type[kind], *ne)


def test_a_zero_stride_or_an_empty_operand_raises_instead_of_dividing(ctx):
    x, empty = (checked.ggml_new_tensor_3d(ctx, lib.GGML_TYPE_F32, 3, 3, depth) for depth in (1, 0))
    with pytest.raises(gg.InvalidArgument, match="s > 0"):
        checked.ggml_conv_2d_direct(ctx, x, x, 0, 1, 0, 0, 1, 1)
    with pytest.raises(gg.InvalidArgument, match="ggml_can_mul_mat"):
        checked.ggml_mul_mat(ctx, empty, x)


def test_a_buffer_that_cannot_be_had_raises(device):
    with pytest.raises(gg.OutOfMemory):
        checked.ggml_backend_buft_alloc_buffer(lib.ggml_backend_dev_buffer_type(gg.find_device(device).handle), 2**60)


def test_a_thread_pool_knows_its_size():
    pool = lib.ggml_threadpool_new(ffi.new("struct ggml_threadpool_params *", lib.ggml_threadpool_params_default(3)))
    assert lib.ggml_threadpool_get_n_threads(pool) == 3
    lib.ggml_threadpool_free(pool)
