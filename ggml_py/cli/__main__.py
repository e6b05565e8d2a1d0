"""Inspects, runs, times, checks and converts ONNX models."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import NoReturn

from ggml_py.cli import bench, check, convert, devices, inspect, run
from ggml_py.errors import Error

COMMANDS = devices, inspect, run, bench, check, convert
FAILED, INTERRUPTED = 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(FAILED, f"{self.prog}: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ggml-py", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for command in COMMANDS:
        own = commands.add_parser(
            command.__name__.rpartition(".")[2], help=command.__doc__, description=command.__doc__
        )
        command.add_arguments(own)
        own.add_argument("--json", action="store_true", help="print one JSON object")
        own.set_defaults(main=command.main)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(words)
    try:
        report = arguments.main(arguments)
        print(json.dumps(report.facts, allow_nan=False) if arguments.json else report.text)
    except (Error, OSError, MemoryError) as error:
        first, *rest = map(str.strip, str(error).splitlines() or [type(error).__name__])
        print(f"ggml-py: {first} {'; '.join(rest)}".rstrip(), file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
