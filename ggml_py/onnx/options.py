"""Options of one run."""

from dataclasses import dataclass


@dataclass
class RunOptions:
    terminate: bool = False
    """Set this from another thread to make the run raise before its next loop iteration or segment."""
