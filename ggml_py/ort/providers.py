"""Between the names of execution providers and our devices."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from ggml_py.core.device import Device, devices
from ggml_py.errors import InvalidArgument, InvalidType
from ggml_py.plan.runtime import best_device

CPU, VULKAN = "CPUExecutionProvider", "VulkanExecutionProvider"
# Never advertised: clients that see CUDA move their own tensors there.
_OTHER_GPUS = {
    f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX", "Dml", "WebGpu")
}


def get_all_providers() -> list[str]:
    return [VULKAN, CPU]


def get_available_providers() -> list[str]:
    return list(providers_on(best_device()))


def get_device() -> str:
    """Always "CPU", since clients take "GPU" to mean CUDA."""
    return "CPU"


def preload_dlls(*_: object, **__: object) -> None:
    """There are no CUDA libraries to load."""


def providers_on(device: Device) -> dict[str, dict[str, str]]:
    """The providers that a session on this device reports, with their options."""
    return ({VULKAN: {"device_id": device.name.removeprefix("gpu:")}} if device.is_gpu else {}) | {CPU: {}}


def device_for(providers: Sequence[Any] | None, provider_options: Sequence[Mapping[str, Any]] | None) -> str:
    """The device of the first provider that we know."""
    if not providers:
        return "auto"
    if isinstance(providers, str):
        raise InvalidType(f"providers must be a list of names, not {providers!r}")
    if provider_options and len(providers) != len(provider_options):
        raise InvalidArgument("providers and provider_options must be of the same length")
    for provider, separate in zip_longest(providers, provider_options or ()):
        name, options = provider if isinstance(provider, tuple) else (provider, separate)
        number = str((options or {}).get("device_id", ""))
        if name == CPU:
            return "cpu"
        if name == VULKAN:
            return f"gpu:{number}" if number else "auto"
        if name in _OTHER_GPUS:
            # Their default of 0 says nothing, and their users expect the CPU where there is no such GPU.
            return f"gpu:{number}" if number != "0" and f"gpu:{number}" in [each.name for each in devices()] else "auto"
        warnings.warn(f"ggml_py has no provider {name!r}, and passes it over", stacklevel=2)
    return "auto"
