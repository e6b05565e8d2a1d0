"""A GPU's first use: known answers show which of our kernels it runs rightly, and how fast. The findings are cached."""

import json
import math
import os
import threading
import warnings
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ggml_py import disk_cache
from ggml_py.backends.cpu import CpuTarget
from ggml_py.backends.vulkan.device import Gpu
from ggml_py.backends.vulkan.kernel import Limits
from ggml_py.backends.vulkan.target import GpuTarget
from ggml_py.compiler.costs import Speeds, assumed_speeds
from ggml_py.core.device import default_threads
from ggml_py.errors import DeviceError, InvalidArgument
from ggml_py.runtime.known_answers import Case, cases_for, has_feature, matmul_case, without
from ggml_py.runtime.trials import Times, Trial

_MOST_GAIN = 32  # over the assumed speeds: a shorter time is the clock's fault
_lock = threading.RLock()
_prepared: WeakKeyDictionary[Gpu, bool] = WeakKeyDictionary()


class Outcome(NamedTuple):
    case: str
    error: float  # as a share of the largest value
    tolerance: float
    message: str = ""  # the driver's, if it failed

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class Findings(NamedTuple):
    faulty: list[str]  # features
    refusal: str  # why our kernels cannot run even without those
    speeds: Speeds


def prepare(gpu: Gpu) -> None:
    """Leaves in `gpu` what its kernels may use, and its speeds."""
    setting = os.environ.get("GGML_PY_GPU_CHECK", "")
    if setting not in ("", "off"):
        raise InvalidArgument(f"GGML_PY_GPU_CHECK is {setting!r}; it must be 'off' or unset")
    with _lock:
        if setting or gpu.refusal or gpu in _prepared:
            return
        if content := disk_cache.read(_key(gpu)):
            faulty, refusal, speeds = json.loads(content)
            findings = Findings(faulty, refusal, Speeds(*speeds))
        else:
            findings, _ = examine(gpu, in_full=False)
        for feature in findings.faulty:
            gpu.limits = without(gpu.limits, feature)
        if findings.speeds.split >= findings.speeds.plain:
            gpu.limits = gpu.limits._replace(splits=False)
        gpu.speeds, gpu.refusal, _prepared[gpu] = findings.speeds, findings.refusal, True
    if findings.faulty and not findings.refusal:
        fault = f"{gpu.device.description} gives wrong results with {' and '.join(findings.faulty)}"
        warnings.warn(f"{fault}, so ggml_py does without; see `ggml-py devices --check`", RuntimeWarning, stacklevel=2)


def examine(gpu: Gpu, *, in_full: bool) -> tuple[Findings, list[Outcome]]:
    """After a failure, all is tried again without the feature that is to blame.

    If split arithmetic is slow, other kernels will take its place, so the short check goes on to those.
    """
    limits = gpu.reported_limits
    faulty: list[str] = []
    outcomes: list[Outcome] = []
    while True:
        cases = cases_for(limits, in_full=in_full)
        latest, times = _run(cases, GpuTarget(gpu.device, default_threads(), limits))
        outcomes += [each for each in latest if each not in outcomes]
        failed = [case for case, outcome in zip(cases, latest) if not outcome.passed]
        blamed = list(dict.fromkeys(case.feature for case in failed if has_feature(limits, case.feature)))
        if not blamed:
            speeds = _speeds(limits, cases, times)
            if in_full or not limits.splits or speeds.split < speeds.plain:
                break
            limits = without(limits, "split arithmetic")
        for feature in blamed:
            if has_feature(limits, feature):
                limits = without(limits, feature)
                faulty.append(feature)
    refusal = f"it gives wrong results for {' and '.join(case.name for case in failed)}" if failed else ""
    findings = Findings(faulty, refusal, speeds)
    if not any(outcome.message for outcome in outcomes):  # such a failure may pass
        disk_cache.write(_key(gpu), json.dumps(findings).encode())
    return findings, outcomes


def _key(gpu: Gpu) -> bytes:
    return repr(("first use", gpu.driver, gpu.reported_limits)).encode()


def _run(cases: list[Case], target: GpuTarget) -> tuple[list[Outcome], dict[str, Times]]:
    trials: dict[str, Trial] = {}
    outcomes: dict[str, Outcome] = {}
    times: dict[str, Times] = {}
    for is_compiled in False, True:
        for case in (each for each in cases if each.name not in outcomes):
            try:
                if not is_compiled:
                    trials[case.name] = Trial(case, target)
                    continue
                error, timed = trials.pop(case.name).run()
                outcomes[case.name] = Outcome(case.name, error, case.tolerance)
                times |= {case.times: timed} if timed else {}
            except DeviceError as fault:
                outcomes[case.name] = Outcome(case.name, math.inf, case.tolerance, str(fault))
    return [outcomes[case.name] for case in cases], times


def _speeds(limits: Limits, cases: list[Case], times: dict[str, Times]) -> Speeds:
    assumed = assumed_speeds(limits.core_count)
    found: dict[str, float] = {}
    for case in (each for each in cases if each.times in times):
        (kernels, run), x = times[case.times], case.arguments[0]
        if case.times == "submission":
            found |= {"submission": run, "dispatch": kernels}
        elif case.times == "memory":
            found |= {"memory": kernels / (2 * x.nbytes), "transfer": max(run - kernels, 0) / x.nbytes}
        else:
            found[case.times] = kernels / (x.size * len(x))
    _, on_cpu = Trial(case := matmul_case(256, "plain"), CpuTarget(1)).run()
    if on_cpu:
        found["cpu"] = on_cpu.kernels / (case.arguments[0].size * 256)
    if "plain" in found:
        found = {"half": found["plain"], "split": found["plain"]} | found
    return assumed._replace(**{name: max(each, getattr(assumed, name) / _MOST_GAIN) for name, each in found.items()})
