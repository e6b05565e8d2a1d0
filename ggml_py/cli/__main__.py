"""Inspects, runs, times, tunes, checks and converts ONNX models, and chats with language models."""

import argparse
import errno
import json
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ggml_py.cli import bench, chat, check, convert, devices, inspect, run, tune
from ggml_py.cli.report import one_line, show
from ggml_py.errors import Error, printable

COMMANDS = devices, inspect, run, bench, tune, check, convert, chat
FAILED = 2
CLOSED_PIPE = 141  # what a shell reports for SIGPIPE, which Windows lacks


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(FAILED, f"{self.prog}: {printable(message)} (see --help)\n")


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


def _parsed(words: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(words)
    if rest and ("inputs" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # files that came after an option
        arguments.inputs += rest
    return arguments


def main(words: Sequence[str] | None = None) -> int:
    try:
        arguments = _parsed(words)
        report = arguments.main(arguments)
        if text := json.dumps(report.facts, allow_nan=False) if arguments.json else report.text:
            show(text)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (Error, OSError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno == errno.EPIPE:
            return CLOSED_PIPE
        print(f"ggml-py: {one_line(error)}", file=sys.stderr)
        return FAILED
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
