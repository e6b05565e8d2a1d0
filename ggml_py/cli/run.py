"""Run a model on inputs from files, and save its outputs."""

import argparse
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ggml_py.cli.model import add_model, files_read, given_feeds, open_session
from ggml_py.cli.report import Report, table, waiting
from ggml_py.cli.targets import check_target
from ggml_py.errors import InvalidArgument, printable
from ggml_py.files import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, makes_up_inputs=False)
    parser.add_argument("-o", "--output", default="outputs.npz", type=Path, metavar="FILE", help="default: outputs.npz")


def main(arguments: argparse.Namespace) -> Report:
    check_target(arguments.output, ".npz file", files_read(arguments))
    with replacing(arguments.output) as file:
        session = open_session(arguments)
        with waiting("running"):
            results = session.run(None, given_feeds(session, arguments))
        arrays = named_arrays({port.name: value for port, value in zip(session.get_outputs(), results)})
        _save(file, arrays)
    outputs = {name: {"dtype": str(array.dtype), "shape": list(array.shape)} for name, array in arrays.items()}
    rows = [(name, *described.values()) for name, described in outputs.items()]
    return Report({"file": str(arguments.output), "outputs": outputs}, table(f"Wrote {arguments.output}", rows))


def named_arrays(value: Any, path: str = "") -> dict[str, np.ndarray]:
    """Parts of sequences and maps get names such as "scores/0"."""
    if not isinstance(value, (dict, list)):
        return {} if value is None else {path: np.asarray(value)}
    arrays: dict[str, np.ndarray] = {}
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        # A zip file's names cannot hold NUL, or bytes that are not UTF-8.
        more = named_arrays(part, f"{path}/{printable(str(key))}" if path else printable(str(key)))
        if twice := arrays.keys() & more:
            raise InvalidArgument(f"two outputs would both be named {twice.pop()!r}")
        arrays |= more
    return arrays


def _save(file: BinaryIO, arrays: dict[str, np.ndarray]) -> None:
    """Not np.savez, whose own keywords clash with outputs such as "file"."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(array), allow_pickle=False)


def _storable(array: np.ndarray) -> np.ndarray:
    """In a type that numpy loads by itself. float32 holds bfloat16 and all that is narrower."""
    if array.dtype.hasobject:
        return array.astype(str)
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)
