import pytest

import ggml_py as gg
from ggml_py.backends.vulkan.device import gpu_for


@pytest.fixture
def shared_gpu(gpu):
    return gpu_for(gg.find_device(gpu))


@pytest.fixture
def pretend(shared_gpu, monkeypatch):
    """Changes some of the GPU's limits, for functions and sessions that are made afterwards."""
    return lambda **limits: monkeypatch.setattr(shared_gpu, "limits", shared_gpu.limits._replace(**limits))


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def allocations(shared_gpu, monkeypatch):
    """The size of each of the device's own buffers that is made from now on."""
    sizes, allocate = [], shared_gpu.allocate
    monkeypatch.setattr(shared_gpu, "allocate", lambda nbytes: sizes.append(nbytes) or allocate(nbytes))
    return sizes
