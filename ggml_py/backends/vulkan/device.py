"""One Vulkan device, shared by every runtime in the process: its limits, memory and compiled kernels."""

import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ggml_py.backends.memory import Allocation, address_of
from ggml_py.backends.vulkan.fragments import fragments_from
from ggml_py.backends.vulkan.kernel import Limits
from ggml_py.backends.vulkan.probes import fragment_probe
from ggml_py.backends.vulkan.registers import registers_of, spills_in
from ggml_py.backends.vulkan.tables import FIRST_ADDRESS, Tables
from ggml_py.backends.vulkan.tuning import Tuning
from ggml_py.busy import Helpers, Job, busy
from ggml_py.compiler.costs import assumed_speeds
from ggml_py.core import quotas
from ggml_py.core.backend import Backend
from ggml_py.core.device import Device, default_threads
from ggml_py.errors import DeviceError, InvalidArgument, OutOfMemory
from ggml_py.raw import checked, ffi, lib

MAX_KERNELS = 4096
_MOST_UPLOADERS = 8  # threads
_USUAL_CORE_COUNT = 32  # where the driver does not say
_STATISTICS_BYTES = 1 << 13
_SILENT_DRIVERS = 4, 13  # on spills: NVIDIA's own, and lavapipe
_LACKS = "it lacks buffer addresses, 64-bit integers, 8-bit storage or subgroup shuffles"


class Driver(NamedTuple):
    """As Vulkan numbers them."""

    device: str
    vendor: int
    id: int
    version: int


def _reported_limits(device: Device) -> Any:
    device.check_process()
    limits = ffi.new("struct ggml_vk_kernel_limits *")
    checked.ggml_backend_vk_get_kernel_limits(device.handle, limits)
    return limits


def why_unusable(device: Device) -> str:
    """Why not even ggml's own kernels can run on this GPU, or "" if they can."""
    device.check_process()
    try:
        _reported_limits(device)
    except (DeviceError, InvalidArgument) as error:  # ggml throws, or asserts, as it starts the device
        fault = "lacks 16-bit storage" if "Unsupported device" in str(error) else f"does not start ({error})"
        return f"{device.description} {fault}; a newer driver may help"
    return ""


def _takes_software_paths(device: Device) -> bool:
    """A software device shares few kernels with real GPUs, unless it is told to."""
    profile = os.environ.get("GGML_PY_GPU_PROFILE", "")
    if profile not in ("", "hardware"):
        raise InvalidArgument(f"GGML_PY_GPU_PROFILE is {profile!r}; it must be 'hardware' or unset")
    return device.is_software and not profile


class Gpu:
    def __init__(self, device: Device) -> None:
        if reason := why_unusable(device):
            raise DeviceError(reason)
        reported = _reported_limits(device)
        self.device = device
        matrix = (reported.matrix_m, reported.matrix_n, reported.matrix_k)
        usable, is_software = all(size in (8, 16) for size in matrix), _takes_software_paths(device)
        self.limits = Limits(
            reported.subgroup_size,
            reported.core_count or _USUAL_CORE_COUNT,
            min(reported.shared_bytes, 48 << 10),
            matrix if usable else None,
            usable and not is_software,
            is_software,
            reported.integer_dots,
            registers=registers_of(reported.vendor_id),
            shares_memory=device.is_integrated or is_software,
        )
        self.speeds = assumed_speeds(self.limits.core_count)
        # Why our own kernels cannot run here, if they cannot. The check at first use may find a `refusal` too.
        self.lacks = self.refusal = "" if reported.supported else _LACKS
        self.buffer_bytes, self.tensor_bytes = reported.buffer_bytes, reported.tensor_bytes
        self.driver = Driver(device.description, reported.vendor_id, reported.driver_id, reported.driver_version)
        self.tuning = Tuning(self.driver)
        self._pipelines: OrderedDict[tuple[bytes, bool], Job[Any]] = OrderedDict()
        self.counts_spills = reported.driver_id not in _SILENT_DRIVERS
        self.tables = Tables(device)
        self._lock = threading.Lock()
        self._compilers = Helpers(default_threads(), "compiler")
        self.uploaders = Helpers(min(default_threads(), _MOST_UPLOADERS), "uploader")
        if self.limits.matrix and not is_software and not self.refusal:
            found = self._run_alone(*fragment_probe(self.limits))
            self.limits = self.limits._replace(fragments=fragments_from(found, self.limits.matrix))
        self.reported_limits = self.limits  # the check at first use may take from `limits`

    def _run_alone(self, spirv: bytes, shape: tuple[int, ...]) -> np.ndarray:
        """One workgroup of a kernel that fills a float32 array."""
        result = np.zeros(shape, np.float32)
        kernel, memory, rows = self._compile("probe", spirv, False), self.allocate(result.nbytes), self.tables.take(1)
        rows.words.view(np.uint64)[0, FIRST_ADDRESS // 2] = memory.address
        launches = ffi.new("struct ggml_vk_launch[]", [(kernel, rows.table, rows.first, (1, 1, 1), True)])
        with busy():
            backend, commands = (
                Backend(self.device),
                checked.ggml_backend_vk_commands_new(self.device.handle, launches, 1),
            )
            checked.ggml_backend_vk_commands_run(
                backend.handle, self.device.own(commands, "ggml_backend_vk_commands_free"), 0
            )
        self.read(memory, result)
        return result

    def allocate(self, nbytes: int) -> Allocation:
        buffer_type = checked.ggml_backend_dev_buffer_type(self.device.handle)
        try:
            return self._owning(checked.ggml_backend_buft_alloc_buffer(buffer_type, nbytes), nbytes)
        except OutOfMemory:
            raise OutOfMemory(f"{self.device.name} has no room for {nbytes:,} bytes") from None

    def allocate_mapped(self, nbytes: int) -> Allocation:
        quotas.check_memory(nbytes)
        memory = ffi.new("void **")
        try:
            buffer = checked.ggml_backend_vk_alloc_mapped_buffer(self.device.handle, nbytes, memory)
        except OutOfMemory:
            raise OutOfMemory(f"the host has no room for {nbytes:,} bytes that {self.device.name} can reach") from None
        return self._owning(buffer, nbytes, address_of(memory[0]))

    def _owning(self, buffer: Any, nbytes: int, host_address: int = 0) -> Allocation:
        owner = self.device.own(buffer, "ggml_backend_buffer_free")
        address, base = lib.ggml_backend_vk_buffer_address(buffer), lib.ggml_backend_buffer_get_base(buffer)
        return Allocation(owner, nbytes, address, host_address, address_of(base), address_of(buffer))

    def write(self, allocation: Allocation, array: np.ndarray, start: int = 0) -> None:
        self._transfer(checked.ggml_backend_tensor_set, allocation, np.asarray(array, order="C"), start)

    def read(self, allocation: Allocation, array: np.ndarray) -> None:
        self._transfer(checked.ggml_backend_tensor_get, allocation, array, 0)

    def _transfer(self, function: Callable[..., None], allocation: Allocation, array: np.ndarray, start: int) -> None:
        self.device.check_process()
        tensor = ffi.new(
            "struct ggml_tensor *",
            {
                "type": lib.GGML_TYPE_I8,
                "buffer": allocation.owner,
                "data": ffi.cast("void *", allocation.tensor_data),
                "ne": [allocation.nbytes, 1, 1, 1],
                "nb": [1, *[allocation.nbytes] * 3],
            },
        )
        with busy():
            function(tensor, ffi.cast("void *", array.ctypes.data), start, array.nbytes)

    def pipeline(self, name: str, spirv: bytes, *, divisible: bool = False) -> Job[Any]:
        """The driver compiles on other cores, while the caller goes on. A `divisible` one can run part of its grid."""
        with self._lock:
            pipeline = self._pipelines.pop((spirv, divisible), None)
        if not pipeline or pipeline.error:
            pipeline = self._compilers.submit(functools.partial(self._compile, name, spirv, divisible))
        with self._lock:
            self._pipelines[spirv, divisible] = pipeline
            if len(self._pipelines) > MAX_KERNELS:
                self._pipelines.popitem(last=False)
        return pipeline

    def _compile(self, name: str, spirv: bytes, divisible: bool) -> Any:
        quotas.check_headroom()
        kernel = checked.ggml_backend_vk_kernel_new(self.device.handle, name.encode(), spirv, len(spirv), divisible)
        return self.device.own(kernel, "ggml_backend_vk_kernel_free")

    def spills(self, name: str, spirv: bytes) -> int:
        """By the driver's count. This waits for the compiler, unless the driver has shown that it gives none."""
        if not self.counts_spills:
            return 0
        text = ffi.new("char[]", _STATISTICS_BYTES)
        checked.ggml_backend_vk_kernel_statistics(self.pipeline(name, spirv).result(), text, len(text))
        count = spills_in(ffi.string(text).decode(errors="replace"))
        self.counts_spills = count is not None
        return count or 0


gpu_for = functools.cache(Gpu)
