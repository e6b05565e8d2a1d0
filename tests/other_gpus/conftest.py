import pytest


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def allocations(shared_gpu, monkeypatch):
    """The size of each of the device's own buffers that is made from now on."""
    sizes, allocate = [], shared_gpu.allocate
    monkeypatch.setattr(shared_gpu, "allocate", lambda nbytes: sizes.append(nbytes) or allocate(nbytes))
    return sizes
