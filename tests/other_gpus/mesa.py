"""Runs Python on Mesa's Vulkan driver for a GPU that the machine does not have.

    python -m tests.other_gpus.mesa TARGET SCRIPT [ARGUMENT...]

The driver and its compiler are real, but a shim stands in for the kernel's driver. So limits, refusals and machine code
can be trusted, while results are garbage and times mean nothing. Child processes see no GPU.

Mesa comes from the machine's Debian mirror, since conda-forge has neither these drivers nor the shims. It is unpacked
into the build's cache: nothing is installed.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vendor.cache import locked, short_hash
from vendor.debian import KEYRING, Apt


class Driver(NamedTuple):
    name: str
    shim: str
    variable: str  # that tells the shim which GPU it is
    models: tuple[str, ...]


DRIVERS = {
    "amd": Driver(
        "radeon",
        "amdgpu",
        "AMDGPU_GPU_ID",
        ("polaris10", "renoir", "navi10", "navi21", "raphael_mendocino", "phoenix", "navi31", "strix1", "gfx1201"),
    ),
    "intel": Driver("intel", "intel", "INTEL_STUB_GPU_PLATFORM", ("kbl", "tgl", "dg2", "mtl", "lnl", "bmg")),
    "nv": Driver("nouveau", "nouveau", "NOUVEAU_CHIPSET", ("134", "164", "172")),
    "adreno": Driver("freedreno", "freedreno", "FD_GPU_ID", ("740", "750", "830")),
    "apple": Driver("asahi", "asahi", "", ("m1",)),
}
TARGETS = [f"{vendor}:{model}" for vendor, driver in DRIVERS.items() for model in driver.models]

PROJECT = Path(__file__).parents[2]
_SUITE, _BACKPORTS = "trixie", "trixie-backports"  # the backport knows the latest GPUs
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_STUBS = Path(__file__).with_name("intel_stubs.c")
_SHIM_SOURCES = {
    "intel/tools": "intel_noop_drm_shim",
    "intel/dev": "intel_device_info intel_hwconfig i915/intel_device_info",
    "drm-shim": "device drm_shim",
    "c11/impl": "threads_posix time",
    "util": "anon_file futex hash_table log ralloc rb_tree set simple_mtx u_call_once u_debug u_process vma",
}
# As Mesa's own build would define them on Linux.
_SHIM_MACROS = """
    _GNU_SOURCE NDEBUG MESA_DEBUG=0 MAJOR_IN_SYSMACROS USE_GCC_ATOMIC_BUILTINS PACKAGE_VERSION="" HAVE_PTHREAD
    HAVE_STRUCT_TIMESPEC HAVE_ENDIAN_H HAVE_LINUX_FUTEX_H HAVE_MEMFD_CREATE HAVE_SECURE_GETENV HAVE_LIBDRM
    HAVE_PROGRAM_INVOCATION_NAME HAVE_FUNC_ATTRIBUTE_VISIBILITY HAVE_FUNC_ATTRIBUTE_PACKED
"""


def why_unavailable() -> str:
    if sys.platform != "linux" or platform.machine() != "x86_64" or not KEYRING.exists():
        return "Mesa's drivers for other GPUs need Debian on x86-64"
    missing = [tool for tool in ("apt-get", "dpkg-deb", "cc", "tar", "xz") if not shutil.which(tool)]
    return f"Mesa's drivers for other GPUs need {', '.join(missing)}" if missing else ""


def _run(*command: str | Path, folder: Path, **environment: str) -> str:
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr}")
    return done.stdout


def _build_intel_shim(archive: Path, root: Path, folder: Path) -> None:
    """Debian leaves this one out."""
    parts = ["*/include", *(f"*/src/{name}" for name in ("c11", "compiler", "drm-shim", "intel", "util"))]
    patterns = "--strip-components=1", "--wildcards", "--no-wildcards-match-slash"
    _run("tar", "-xf", archive, *patterns, *parts, folder=folder)
    # Generated files go where their users look for them.
    for generator in (
        ("gen_wa_helpers.py", "mesa_defs.json", "intel_wa.h", "intel_wa.c"),
        ("intel_device_info_gen_h.py", "intel_device_info_gen.h"),
    ):
        mako = str(root / "usr/lib/python3/dist-packages")
        _run(sys.executable, *generator, folder=folder / "src/intel/dev", PYTHONPATH=mako)
    (folder / "src/git_sha1.h").write_text('#define MESA_GIT_SHA1 ""\n')
    shutil.copy(root / "usr/include/xf86drm.h", folder / "include")
    includes = "include", "src", "src/intel", "src/intel/dev", "src/util", root / "usr/include/libdrm"
    sources = [f"src/{path}/{name}.c" for path, names in _SHIM_SOURCES.items() for name in names.split()]
    _run(
        *("cc", "-w", "-shared", "-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-fdata-sections"),
        *(f"-D{macro}" for macro in _SHIM_MACROS.split()),
        *(f"-I{path}" for path in includes),
        *(*sources, "src/intel/dev/intel_wa.c", _STUBS, root / _LIBRARIES / "libdrm.so.2", "-lm"),
        # If a later Mesa needs more stubs, this names them.
        *("-Wl,--gc-sections,--no-undefined", "-o", root / _LIBRARIES / "libintel_noop_drm_shim.so"),
        folder=folder,
    )


def unpacked() -> Path:
    """The root of Mesa's files and of all that they need."""
    with locked(f"mesa-{short_hash((_BACKPORTS, _SHIM_SOURCES, _STUBS.read_text()))}") as root:
        if not (root / ".complete").exists():
            shutil.rmtree(root, ignore_errors=True)
            with tempfile.TemporaryDirectory() as work:
                apt = Apt(Path(work), binaries=[_SUITE, _BACKPORTS], sources=[_BACKPORTS])
                apt.unpack(root, "mesa-vulkan-drivers", "mesa-drm-shim", with_dependencies=True)
                apt.unpack(root, "libdrm-dev", "python3-mako", "python3-markupsafe")
                _build_intel_shim(apt.source("mesa"), root, Path(work))
            (root / ".complete").touch()
        return root


def python_on(target: str, arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """A command and its environment. The drivers need Debian 13's C library, so that one's loader starts Python."""
    if target not in TARGETS:
        raise ValueError(f"no target is called {target!r}; there are {', '.join(TARGETS)}")
    vendor, _, model = target.partition(":")
    driver, root = DRIVERS[vendor], unpacked()
    libraries = root / _LIBRARIES
    # What sets up another driver, or a layer over it, must not reach this one.
    foreign = "VK_", "GGML_VK_VISIBLE_DEVICES", "GGML_PY_GPU_PROFILE"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(foreign)} | {
        "VK_DRIVER_FILES": str(root / f"usr/share/vulkan/icd.d/{driver.name}_icd.json"),
        "NVK_I_WANT_A_BROKEN_VULKAN_DRIVER": "1",  # for the chips that NVK has not certified
        "MESA_SHADER_CACHE_DISABLE": "true",
        "GGML_PY_GPU_CHECK": "off",  # no answer would be right
    }
    if driver.variable:
        environment[driver.variable] = model
    loader = libraries / "ld-linux-x86-64.so.2", "--library-path", libraries
    command = *loader, "--preload", f"lib{driver.shim}_noop_drm_shim.so", sys.executable, *arguments
    return list(map(str, command)), environment


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {' '.join(TARGETS)}")
    if reason := why_unavailable():
        sys.exit(reason)
    command, environment = python_on(sys.argv[1], sys.argv[2:])
    os.execve(command[0], command, environment)
