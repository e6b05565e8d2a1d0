"""The devices that ggml can compute on."""

import math
import os
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from ggml_py import system
from ggml_py.core import quotas
from ggml_py.errors import DeviceError, InvalidArgument
from ggml_py.raw import checked, ffi, lib, libraries
from ggml_py.raw.guard import guarded

_SOFTWARE_DRIVERS = re.compile("llvmpipe|swiftshader", re.IGNORECASE)


class Memory(NamedTuple):
    """In bytes."""

    free: int
    total: int


@dataclass(frozen=True)
class Device:
    name: str
    """What `find_device` takes: "cpu", "gpu:0"..."""
    description: str
    handle: Any = field(repr=False, compare=False)
    """The `ggml_backend_dev_t`."""

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    @property
    def is_software(self) -> bool:
        """Whether this is the CPU posing as a GPU."""
        return self.is_gpu and _SOFTWARE_DRIVERS.search(self.description) is not None

    @property
    def is_integrated(self) -> bool:
        """Whether this is a GPU that shares the processor's memory."""
        return bool(lib.ggml_backend_dev_type(self.handle) == lib.GGML_BACKEND_DEVICE_TYPE_IGPU)

    @property
    def pci_address(self) -> str:
        """Such as "0000:c1:00.0", or "" if the device has none."""
        address = self._properties().device_id
        return ffi.string(address).decode() if address else ""

    @property
    def memory(self) -> Memory:
        properties = self._properties()
        total = properties.memory_total if self.is_gpu else min(properties.memory_total, quotas.memory())
        return Memory(min(properties.memory_free, total), total)

    def _properties(self) -> Any:
        self.check_process()
        properties = ffi.new("struct ggml_backend_dev_props *")
        checked.ggml_backend_dev_get_props(self.handle, properties)
        return properties

    @property
    def features(self) -> dict[str, str]:
        """The device's capabilities; for the CPU, also the instruction sets in use."""
        properties = self._properties()
        found = {name: "1" for name in dir(properties.caps) if getattr(properties.caps, name)}
        registry = lib.ggml_backend_dev_backend_reg(self.handle)
        if address := lib.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_get_features"):
            feature = ffi.cast("ggml_backend_get_features_t", address)(registry)
            while feature.name:
                found[ffi.string(feature.name).decode()] = ffi.string(feature.value).decode()
                feature += 1
        return found

    def check_process(self) -> None:
        """Raises if this process inherited the device, and cannot use it."""
        if libraries.vulkan_is_inherited and self.is_gpu:
            libraries.check_vulkan_is_ours()

    def own(self, handle: Any, free: str, needs: object = None) -> Any:
        """`handle`, which the function called `free` frees once it is dropped. What it `needs` lives until then."""
        return ffi.gc(handle, _Release(guarded(free), os.getpid() if self.is_gpu else None, needs))

    def new_backend_handle(self) -> Any:
        """A `ggml_backend_t` that frees itself."""
        self.check_process()
        return self.own(checked.ggml_backend_dev_init(self.handle, ffi.NULL), "ggml_backend_free")


class _Release(NamedTuple):
    """Freeing may fail on a lost device, and in a forked child would free the parent's memory."""

    free: Any
    process: int | None
    needs: object

    def __call__(self, handle: Any, ffi: Any = ffi, getpid: Any = os.getpid) -> None:  # at exit the globals go first
        if self.process in (None, getpid()):
            errno = ffi.errno  # of the call that the garbage collector interrupted
            self.free(handle)
            ffi.errno = errno


def _device(name: str, registry: Any, index: int) -> Device:
    handle = checked.ggml_backend_reg_dev_get(registry, index)
    return Device(name, ffi.string(lib.ggml_backend_dev_description(handle)).decode().strip(), handle)


@cache
def _cpu() -> Device:
    return _device("cpu", lib.ggml_backend_cpu_reg(), 0)


@cache
def _gpus() -> list[Device]:
    if libraries.vulkan() is None:
        return []
    registry = checked.ggml_backend_vk_reg()
    return [_device(f"gpu:{index}", registry, index) for index in range(checked.ggml_backend_reg_dev_count(registry))]


def devices() -> list[Device]:
    """The CPU, then each Vulkan GPU."""
    return [_cpu(), *_gpus()]


def find_device(name: str | Device) -> Device:
    """The device called "cpu", "gpu" (the first) or "gpu:N". Asking for the CPU leaves Vulkan unloaded."""
    if isinstance(name, Device):
        return name
    if name == "cpu":
        return _cpu()
    match = re.fullmatch(r"gpu(?::([0-9]+))?", name) if isinstance(name, str) else None
    if match is None:
        raise InvalidArgument(f'device must be "cpu", "gpu" or "gpu:N", not {name!r}')
    index = int(match[1] or 0)
    if index >= len(_gpus()):
        present = ", ".join(f"{device.name} ({device.description})" for device in devices())
        raise DeviceError(f"there is no Vulkan device {name!r}; this machine has {present}")
    return _gpus()[index]


def default_threads() -> int:
    """The number of cores that this process may use."""
    return math.ceil(min(system.usable_cores(), quotas.cores(), lib.GGML_MAX_N_THREADS))
