"""oneDNN has other kernels for each instruction set and each odd shape, so many layers are tried under each set."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import drawn_layers
import pytest
from platforms import needs_onednn

import ggml_py as gg
from ggml_py.backends.onednn.library import find_library

pytestmark = needs_onednn

# The values of ONEDNN_MAX_CPU_ISA, and their features as in dnnl_cpu_isa_t.
INSTRUCTION_SETS = {
    "SSE41": 0x1,
    "AVX": 0x3,
    "AVX2": 0x7,
    "AVX2_VNNI": 0xF,
    "AVX2_VNNI_2": 0x1F,
    "AVX512_CORE": 0x27,
    "AVX512_CORE_VNNI": 0x67,
    "AVX512_CORE_BF16": 0xE7,
    "AVX10_1_512": 0x1EF,
    "AVX10_1_512_AMX": 0xFEF,
    "AVX10_1_512_AMX_FP16": 0x1FEF,
    "AVX10_2": 0x201FF,
    "AVX10_2_AMX_2": 0x22FFF,
}


def python(isa, *arguments):
    environment = {"ONEDNN_MAX_CPU_ISA": isa, "OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200, check=False)


def verdicts(isa, first, stop):
    """Each layer's description and verdict. After a crash, a new process goes on with the next seed."""
    found = []
    while first + len(found) < stop:
        child = python(isa, drawn_layers.__file__, first + len(found), stop)
        lines = child.stdout.splitlines()
        if child.returncode:
            assert len(lines) % 2, child.stderr
            lines.append(f"WRONG: it ended with {child.returncode} {child.stderr[-400:]}")
        found += zip(lines[::2], lines[1::2])
    return found


def assert_all_right(isa, first, count):
    processes = min(gg.default_threads(), count // 32)
    bounds = [first + count * at // processes for at in range(processes + 1)]
    with ThreadPoolExecutor(processes) as pool:
        found = [each for part in pool.map(verdicts, [isa] * processes, bounds, bounds[1:]) for each in part]
    if wrong := [f"{layer}\n    {verdict}" for layer, verdict in found if not verdict.startswith("right")]:
        pytest.fail("\n".join([f"{len(wrong)} of {count} under ONEDNN_MAX_CPU_ISA={isa}", *wrong]), pytrace=False)
    assert sum("oneDNN" in verdict for _, verdict in found) > count / 2


@pytest.mark.parametrize(("isa", "first"), [("DEFAULT", 0), ("AVX2", 48)])
def test_a_few_layers(isa, first):
    assert_all_right(isa, first, 48)


@pytest.mark.slow
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_many_layers(isa):
    ask = f"from {find_library.__module__} import find_library; print(find_library().c.dnnl_get_effective_cpu_isa())"
    if int(python(isa, "-c", ask).stdout) != INSTRUCTION_SETS[isa]:
        pytest.skip(f"this processor lacks {isa}")
    assert_all_right(isa, 10_000 * (1 + list(INSTRUCTION_SETS).index(isa)), 1024)
