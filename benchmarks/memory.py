"""This process's memory, as Linux counts it."""

import re
from pathlib import Path


def bytes_of(field: str) -> int:
    """A line of /proc/self/status, such as "VmRSS"."""
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
