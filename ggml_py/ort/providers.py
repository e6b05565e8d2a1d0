"""Between the names of execution providers and our devices."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from ggml_py.backends.vulkan.device import why_unusable
from ggml_py.core.device import Device, devices
from ggml_py.runtime.runtime import best_device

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
    for name, options in _paired(providers or (), provider_options or ()):
        number = str(options.get("device_id", ""))
        if name == CPU:
            return "cpu"
        if name == VULKAN:
            return f"gpu:{number}" if number else "auto"
        if name in _OTHER_GPUS:
            # Their default of 0 says nothing, and their users expect the CPU where there is no such GPU.
            named = (each for each in devices() if each.name == f"gpu:{number}" and not why_unusable(each))
            return f"gpu:{number}" if number != "0" and any(named) else "auto"
        warnings.warn(f"ggml_py has no provider {name!r}, and passes it over", stacklevel=3)
    return "auto"


def _paired(providers: Any, provider_options: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Lenient, since ONNX Runtime runs on the CPU when these are misspelled, and so programs misspell them."""
    names = [providers] if isinstance(providers, str) else providers
    settings = [provider_options] if isinstance(provider_options, Mapping) else provider_options
    for provider, separate in zip(names, chain(settings, repeat(None))):
        name, options = provider if isinstance(provider, (tuple, list)) and len(provider) == 2 else (provider, separate)
        yield str(name), options if isinstance(options, Mapping) else {}
