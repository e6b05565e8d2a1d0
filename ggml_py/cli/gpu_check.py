"""The report of `ggml-py devices --check`: what a GPU says of itself, and its answers to known problems."""

import importlib.metadata
import math
import platform
from typing import Any

from ggml_py.backends.vulkan.device import gpu_for, why_unusable
from ggml_py.cli.report import Report, table, waiting
from ggml_py.compiler.costs import Speeds
from ggml_py.core.device import Device
from ggml_py.runtime.first_use import Outcome, examine


def versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in ("ggml-runtime", "numpy")}
    return packages | {"python": platform.python_version(), "system": platform.platform()}


def checked_gpu(device: Device) -> Report:
    title = f"{device.name}, {device.description}"
    if reason := why_unusable(device):
        return Report({"name": device.name, "verdict": reason}, table(title, [("verdict", reason)]), passed=False)
    gpu = gpu_for(device)
    driver, limits = gpu.driver, gpu.reported_limits._asdict()
    limits |= {"fragments": bool(limits["fragments"]), "buffer_bytes": gpu.buffer_bytes}
    facts: dict[str, Any] = {"name": device.name, "driver": driver._asdict(), "limits": limits}
    rows = [("driver", f"vendor {driver.vendor:#x}, id {driver.id}, version {driver.version:#x}"), *limits.items()]
    refusal, faulty, outcomes = gpu.lacks, list[str](), list[Outcome]()
    if not refusal:
        with waiting(f"checking {device.name}"):
            (faulty, refusal, speeds), outcomes = examine(gpu, in_full=True)
        facts |= {"speeds": _in_units(speeds), "cases": list(map(_as_facts, outcomes))}
        rows += [(name, f"{value:.4g}") for name, value in facts["speeds"].items()]
    facts["verdict"] = _verdict(refusal, faulty)
    text = [table(title, rows), *([table("Known answers", map(_as_row, outcomes))] if outcomes else [])]
    return Report(facts, "\n".join([*text, f"Verdict: {facts['verdict']}."]), passed=not (refusal or faulty))


def _verdict(refusal: str, faulty: list[str]) -> str:
    if refusal:
        return f"only ggml's own operators are used, since {refusal}"
    return f"the generated kernels do without {' and '.join(faulty)}" if faulty else "every answer is right"


def _in_units(speeds: Speeds) -> dict[str, float]:
    return {
        "submission_us": 1e6 * speeds.submission,
        "memory_gb_per_s": 1e-9 / speeds.memory,
        "transfer_gb_per_s": 1e-9 / speeds.transfer,
        **{f"{name}_gflop_per_s": 2e-9 / getattr(speeds, name) for name in ("plain", "half", "split")},
    }


def _as_facts(outcome: Outcome) -> dict[str, Any]:
    error = outcome.error if math.isfinite(outcome.error) else None
    return outcome._asdict() | {"error": error, "passed": outcome.passed}


def _as_row(outcome: Outcome) -> tuple[str, ...]:
    errors = f"error {outcome.error:.1e}", f"allowed {outcome.tolerance:.0e}"
    return "right" if outcome.passed else "WRONG", outcome.case, *errors, outcome.message
