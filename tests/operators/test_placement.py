"""Where operators run: docs/operators.md against the code, and against what `explain` shows."""

import numpy as np
import pytest
from test_node_cases import CASES, as_values

import ggml_py as gg
from codegen import operators as docs


def test_the_page_is_current():
    assert docs.PAGE.read_text("utf-8") == docs.page(), "run `python -m codegen.operators`"


def float_steps_on_the_host(case, gpu):
    """An eager operator's step has no dtype, and counts."""
    with gg.InferenceSession(case.model, device=gpu) as session:
        feeds = dict(zip((each.name for each in session.get_inputs()), as_values(case.data_sets[0][0])))
        return [
            step
            for step in session.explain(feeds)
            if step.where == "host" and ("float" in step.what or "->" not in step.what)
        ]


def is_float32(case):
    inputs, outputs = map(as_values, case.data_sets[0])
    return inputs and all(getattr(x, "dtype", None) == np.float32 for x in (inputs[0], *outputs))


@pytest.mark.slow
def test_nine_float32_cases_in_ten_stay_on_the_gpu(gpu):
    cases, page = list(filter(is_float32, CASES)), docs.page()
    leaving = [(case, steps) for case in cases if (steps := float_steps_on_the_host(case, gpu))]
    print(f"{len(cases) - len(leaving)} of {len(cases)} do all their floating-point work on the GPU")
    assert len(leaving) <= len(cases) / 10
    for case, steps in leaving:
        if len(case.model.graph.node) == 1 and any("numpy" in step.reason for step in steps):
            (row,) = (line for line in page.splitlines() if line.startswith(f"| {case.model.graph.node[0].op_type} |"))
            assert "host" in row
