"""Write a model and its weights as one GGUF file."""

import argparse
from functools import partial
from pathlib import Path

from ggml_py.cli.model import add_weights
from ggml_py.cli.report import Report, progress, waiting
from ggml_py.cli.targets import check_target
from ggml_py.errors import printable
from ggml_py.onnx.loading import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path)
    parser.add_argument("target", metavar="TARGET", type=Path, help="the GGUF file to write")
    add_weights(parser)


def main(arguments: argparse.Namespace) -> Report:
    check_target(arguments.target, "GGUF file", [arguments.model])
    with waiting("converting"):
        convert(
            arguments.model, arguments.target, weights=arguments.weights, progress=partial(progress, what="matrices")
        )
    size = arguments.target.stat().st_size
    text = f"Wrote {printable(str(arguments.target))}, {size:,} bytes"
    return Report({"file": str(arguments.target), "bytes": size}, text)
