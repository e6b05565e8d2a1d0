"""The models and feeds that the operators' trials draw, for other tests to put to other uses."""

import importlib
from unittest import mock

import node_trials

FAMILIES = ("geometry", "microsoft", "movement", "numbers", "quantized", "sequence_layers", "text_and_ml")


class _Unchecked(node_trials.Trial):
    def check(self, op, *inputs, expected=None, terms=0, grow=(), **settings):
        node_trials.one_node(op, *inputs, fed=lambda position: position == 0 or self.pick(0, 1), **settings)


def drawn_models(draws, families=FAMILIES):
    tests = [test for family in families for test in vars(importlib.import_module(f"test_{family}")).values()]
    with mock.patch.object(node_trials, "model_of", wraps=node_trials.model_of) as made:
        for test in filter(lambda test: hasattr(test, "on_one_trial"), tests):
            for number in range(draws):
                test.on_one_trial(_Unchecked("cpu", number))
    return [(node_trials.model_of(*call.args), call.args[1]) for call in made.mock_calls]
