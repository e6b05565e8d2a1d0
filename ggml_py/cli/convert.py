"""Write a model and its weights as one GGUF file."""

import argparse
from pathlib import Path

from ggml_py.cli.model import add_weights
from ggml_py.cli.report import Report
from ggml_py.errors import InvalidArgument
from ggml_py.onnx.loading import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path)
    parser.add_argument("target", metavar="TARGET", type=Path, help="the GGUF file to write")
    add_weights(parser)


def main(arguments: argparse.Namespace) -> Report:
    if arguments.target.resolve() == arguments.model.resolve():
        raise InvalidArgument("the target is the model itself, which would be lost")
    convert(arguments.model, arguments.target, weights=arguments.weights)
    size = arguments.target.stat().st_size
    return Report({"file": str(arguments.target), "bytes": size}, f"Wrote {arguments.target}, {size / 1e6:.1f} MB")
