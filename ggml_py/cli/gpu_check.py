"""The report of `ggml-py devices --check`: what a GPU says of itself, and its answers to known problems."""

import importlib.metadata
import math
import platform
from typing import Any

from ggml_py.backends.vulkan.device import gpu_for, why_unusable
from ggml_py.cli.report import Report, table, waiting
from ggml_py.compiler.costs import Speeds
from ggml_py.core.device import Device
from ggml_py.runtime.first_use import Findings, Outcome, examine, examine_ggml

_SOUND = "every answer is right"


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
    with waiting(f"checking {device.name}"):
        of_ggml, outcomes = examine_ggml(gpu)
        findings = of_ggml._replace(refusal=gpu.reported_refusal)
        if not findings.refusal:
            findings, generated = examine(gpu, in_full=True)
            outcomes = generated + outcomes
    verdict = _verdict(findings, of_ggml)
    facts |= {"speeds": _in_units(findings.speeds), "cases": list(map(_as_facts, outcomes)), "verdict": verdict}
    rows += [(name, f"{value:.4g}") for name, value in facts["speeds"].items()]
    text = [table(title, rows), table("Known answers", map(_as_row, outcomes)), f"Verdict: {verdict}."]
    return Report(facts, "\n".join(text), passed=verdict == _SOUND)


def _verdict(generated: Findings, of_ggml: Findings) -> str:
    faults = []
    if generated.refusal:
        faults.append(f"the generated kernels are not used, since {generated.refusal}")
    elif generated.faulty:
        faults.append(f"the generated kernels do without {' and '.join(generated.faulty)}")
    if of_ggml.refusal:
        faults.append(f"ggml's own operators are not used, since {of_ggml.refusal}")
    return "; ".join(faults) or _SOUND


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
