"""Chat with a language model, or answer the prompt on standard input."""

import argparse
import re
import sys
import time
from contextlib import suppress
from io import TextIOWrapper
from typing import Any, cast

from ggml_py import system
from ggml_py.cli.model import add_settings
from ggml_py.cli.report import Report, one_line, show, waiting
from ggml_py.errors import InvalidArgument, printable
from ggml_py.generation import LanguageModel, Stream
from ggml_py.generation.options import GenerationOptions

_NUMERIC_FLAGS = {
    "max_tokens": (int, "the most in one answer"),
    "temperature": (float, "0 always takes the likeliest token"),
    "top_k": (int, "draw among so many of the likeliest tokens; 0 for all"),
    "top_p": (float, "draw among the likeliest tokens that have this share of the probability"),
    "min_p": (float, "draw among tokens with this share of the likeliest one's probability"),
    "repetition_penalty": (float, "above 1, earlier tokens are less likely"),
    "seed": (int, "makes the draws repeatable"),
}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's words must not steer the terminal
Message = dict[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, a file in one, or a hub name such as owner/model")
    parser.add_argument("--file", help="which of its models, such as onnx/model_q4.onnx")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    for name, (kind, explanation) in _NUMERIC_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=explanation)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end an answer before this text")
    add_settings(parser)


def _piped_prompt() -> str | None:
    """None on a terminal."""
    if sys.stdin:
        cast(TextIOWrapper, sys.stdin).reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
        if sys.stdin.isatty():
            return None
    prompt = sys.stdin.read().rstrip("\n") if sys.stdin else ""
    if not prompt.strip():
        raise InvalidArgument("there is no prompt on standard input")
    if re.search("[\udc80-\udcff]", prompt):
        raise InvalidArgument("standard input is not UTF-8")
    return prompt


def main(arguments: argparse.Namespace) -> Report:
    settings = {name: getattr(arguments, name) for name in (*_NUMERIC_FLAGS, "stop")}
    GenerationOptions().overridden(settings)  # before a long download
    prompt = _piped_prompt()
    with waiting("loading"):
        names = ("file", "device", "precision", "threads", "kernels", "weights")
        model = LanguageModel(arguments.model, **{name: getattr(arguments, name) for name in names})
    _ = model.tokenizer  # a model without one fails now, before the user has typed
    if not model.chat_template:
        if arguments.system is not None:
            raise InvalidArgument("the model has no chat template, so it takes no system message")
        _note("The model has no chat template, so it continues your text.")
    chat = _Chat(model, arguments.system, settings, is_shown=not arguments.json)
    if prompt is None:
        _converse(chat)
    else:
        chat.answer(prompt)
    return Report({"file": model.file, "device": model.device.name, "answers": chat.answers}, "")


class _Chat:
    def __init__(self, model: LanguageModel, system: str | None, settings: dict[str, Any], is_shown: bool) -> None:
        self._model, self._settings, self._is_shown = model, settings, is_shown
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[Message] = []
        self.answers: list[dict[str, Any]] = []

    def answer(self, prompt: str) -> None:
        asked, model, start = {"role": "user", "content": prompt}, self._model, time.perf_counter()
        if model.chat_template:
            stream = model.chat([*self._opening, *self.turns, asked], **self._settings)
        else:
            stream = model.generate(prompt, **self._settings)
        try:
            self._read(stream, start)
        finally:  # an answer that was interrupted is still part of the conversation
            stream.close()
            self.turns += [asked, {"role": "assistant", "content": stream.replies[0].text}]

    def _read(self, stream: Stream, start: float) -> None:
        (reply,), first, last, early, late = stream.replies, None, start, 0, 0
        for piece in stream:
            last, late = time.perf_counter(), len(reply.tokens)
            if first is None:
                first, early = last, late
            if self._is_shown:
                show(_CONTROLS.sub(lambda match: printable(match[0]), piece), end="")
        first = first or time.perf_counter()
        speed = (late - early) / (last - first) if late > early and first < last else None
        facts = {"text": reply.text, "finish_reason": reply.finish_reason, "tokens": len(reply.tokens)}
        facts |= {"prompt_tokens": len(reply.prompt), "cached_tokens": reply.cached_tokens}
        self.answers.append(facts | {"first_token_seconds": first - start, "tokens_per_second": speed})
        if self._is_shown:
            show("")
            rate = f" at {speed:.1f} a second" if speed else ""
            cut = "; cut short" if reply.finish_reason == "length" else ""
            read = f"{len(reply.prompt) - reply.cached_tokens:,} read in {first - start:.2f} s"
            _note(f"[{len(reply.tokens):,} tokens{rate} on {self._model.device.name}; {read}{cut}]")


def _converse(chat: _Chat) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  # which gives `input` editing and a history
    end = "Ctrl-Z and Enter" if system.IS_WINDOWS else "Ctrl-D"
    _note(f"/clear forgets the conversation, Ctrl-C stops an answer, and {end} ends the chat.")
    while True:
        try:
            line = input("> " if sys.stdout.isatty() else "")
        except EOFError:
            return _note("")
        try:
            if line.strip() == "/clear":
                chat.turns.clear()
            elif line.strip():
                chat.answer(line)
        except KeyboardInterrupt:
            _note("")
        except InvalidArgument as error:
            _note(f"ggml-py: {one_line(error)}" + (". /clear starts afresh." if chat.turns else ""))


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
