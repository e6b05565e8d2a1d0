"""List the devices, and say what to install if there is no GPU."""

import argparse
import ctypes
import os
from typing import Any

from ggml_py import system
from ggml_py.cli.gpu_check import checked_gpu, versions
from ggml_py.cli.report import Report, table
from ggml_py.core.device import Device, devices
from ggml_py.runtime.runtime import choose_device

if system.IS_WINDOWS:
    _LOADER, _DRIVERS = "It comes with the driver:", "install the current driver from the GPU's maker"
else:
    _LOADER = "Install it (apt install libvulkan1), and"
    _DRIVERS = (
        "install the GPU's Vulkan driver: mesa-vulkan-drivers for AMD and Intel, or NVIDIA's own "
        "(in a container, set NVIDIA_DRIVER_CAPABILITIES=all)"
    )
_SELECTORS = "GGML_VK_VISIBLE_DEVICES", "VK_DRIVER_FILES", "VK_ICD_FILENAMES"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="test each GPU on known answers, for a bug report")


def main(arguments: argparse.Namespace) -> Report:
    found, (best, reason) = devices(), choose_device()
    facts: dict[str, Any] = {
        "devices": [
            {
                "name": each.name,
                "description": each.description,
                "memory": each.memory.total,
                "software": each.is_software,
            }
            for each in found
        ],
        "auto": best.name,
        "advice": "" if best.is_gpu else reason or _why_no_gpu(found),
    }
    rows = [(each.name, each.description, f"{each.memory.total / 2**30:.1f} GiB") for each in found]
    text = f"{table('Devices', rows)}\nauto takes {best.name}. {facts['advice']}".rstrip()
    if not arguments.check:
        return Report(facts, text)
    checks = [checked_gpu(each) for each in found if each.is_gpu]
    facts |= {"versions": versions(), "checks": [each.facts for each in checks]}
    parts = [table("Versions", facts["versions"].items()), text, *(each.text for each in checks)]
    return Report(facts, "\n".join(parts), bool(checks) and all(each.passed for each in checks))


def _why_no_gpu(found: list[Device]) -> str:
    try:
        ctypes.CDLL(system.VULKAN_LOADER)
    except OSError:
        return f"There is no Vulkan loader. {_LOADER} {_DRIVERS}."
    fault = "offers only a software device" if len(found) > 1 else "finds no GPU"
    limits = " and ".join(name for name in _SELECTORS if name in os.environ)
    return f"Vulkan {fault}; {_DRIVERS}." + (f" The choice is narrowed by {limits}." if limits else "")
