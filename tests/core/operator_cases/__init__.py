"""For each operator, a way to draw valid arguments, and the result as numpy computes it in float64."""

from operator_cases import elementwise, gradients, movement, products, rows, sequences, windows  # noqa: F401
from operator_cases.drawing import CASES, Draw, as_tensor, call, draws
from operator_cases.settings import SETTINGS

__all__ = ["CASES", "SETTINGS", "Draw", "as_tensor", "call", "draws"]
