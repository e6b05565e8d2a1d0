"""Running a trial in a process of its own, and what most trials need there."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from platforms import WINDOWS

from benchmarks.load import expected

HERE = Path(__file__).parent
unsanitized = pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer's own memory is in the way")


def start(trial, *arguments, **environment):
    call = f"import {trial.__module__} as trials; trials.{trial.__name__}(*{arguments!r})"
    usual = {
        "PYTHONPATH": os.pathsep.join([str(HERE), *sys.path]),
        "OPENBLAS_NUM_THREADS": "1",
        # The driver's cache stays warm when a trial moves ours.
        "MESA_SHADER_CACHE_DIR": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
    }
    return subprocess.Popen(
        [sys.executable, "-c", call],
        env=os.environ | usual | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, patience=600):
    """Its output. It must end well, and print nothing on stderr."""
    try:
        output, errors = process.communicate(timeout=patience)
    finally:
        with suppress(ProcessLookupError):
            process.kill() if WINDOWS else os.killpg(process.pid, signal.SIGKILL)
    print(output)
    errors = "\n".join(line for line in errors.splitlines() if "AddressSanitizer failed to allocate" not in line)
    assert (process.returncode, errors) == (0, ""), errors
    return output


def alone(trial, *arguments, **environment):
    return finish(start(trial, *arguments, **environment))


class Driver:
    """The variables of faulty_driver.c. Make it before Vulkan starts."""

    def __init__(self, path):
        self.__dict__["library"] = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)

    def __getattr__(self, name):
        return ctypes.c_int64.in_dll(self.library, name).value

    def __setattr__(self, name, value):
        ctypes.c_int64.in_dll(self.library, name).value = value


def assert_right(outputs, feeds):
    np.testing.assert_allclose(outputs[0], expected(feeds), rtol=1e-4, atol=1e-5, strict=True)


def assert_works(session, feeds):
    assert_right(session.run(None, feeds), feeds)
