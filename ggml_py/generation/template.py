"""A chat template, run in Jinja's sandbox with what transformers offers it. Messages are only ever its data."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ggml_py.errors import Error, InvalidArgument, InvalidModel, InvalidType, Unsupported, printable
from ggml_py.generation.tokenizer import MARK, Tokenizer

_PROBE = "5309"  # a message that no template has of its own


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], tokenizer: Tokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_now)
        try:
            tree = environment.parse(source)
            literals = [each.value for each in tree.find_all(nodes.Const) if isinstance(each.value, str)]
            self._template = environment.from_string(tree)
        except Exception as error:  # a program from a file can fail in any way
            raise InvalidModel(f"the chat template is not valid: {printable(str(error))}") from error
        self._tokenizer, self._escape_starts = tokenizer, tokenizer.escaping_starts(literals)
        # The template of a model that also sees images may print only parts.
        self._wants_parts = not self._prints(_PROBE) and self._prints(_as_parts(_PROBE))

    def render(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
        checked = [_message(*each) for each in enumerate(messages)]
        if self._wants_parts:
            checked = [each | {"content": _as_parts(each["content"])} for each in checked]
        data = _escaped({**variables, "messages": checked}, self._tokenizer.escape, names_too=True)
        # A template that cuts words out of a message could join the rest into a special token.
        wary = _escaped(data, self._escape_starts, names_too=False)
        return min(self._run(data), self._run(wary), key=self._tokenizer.count_special)

    def _prints(self, content: Any) -> bool:
        with suppress(Error):
            return _PROBE in self._run({"messages": [{"role": "user", "content": content}]})
        return False

    def _run(self, data: dict[str, Any]) -> str:
        try:
            return self._template.render({"add_generation_prompt": True, "tools": None, "documents": None} | data)
        except InvalidArgument:
            raise
        except Exception as error:
            raise InvalidModel(f"the chat template failed: {type(error).__name__}: {printable(str(error))}") from error


class _Generation(Extension):
    """`{% generation %}` only marks the assistant's words for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _message(position: int, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidType(f'message {position} must be like {{"role": "user", "content": "Hi"}}, not {message!r:.60}')
    content = message.get("content")
    if isinstance(content, (list, tuple)):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise Unsupported(f"message {position} has a part that is not text")
        content = "".join(part["text"] for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    elif not isinstance(content, str):
        raise InvalidType(f"the content of message {position} must be a string, not {type(content).__name__}")
    return {**message, "content": content}


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _escaped(value: Any, escape: Callable[[str], str], *, names_too: bool) -> Any:
    """The names are keys and roles."""
    inner = functools.partial(_escaped, escape=escape, names_too=names_too)
    if isinstance(value, Mapping) and names_too:
        return {inner(key): inner(each) for key, each in value.items()}
    if isinstance(value, Mapping):
        return {key: each if key == "role" else inner(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [inner(each) for each in value]
    return escape(value) if isinstance(value, str) else value


def _to_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    """Jinja's own escapes HTML."""
    allowed = {name: style[name] for name in ("indent", "separators", "sort_keys") if name in style}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed).replace(json.dumps(MARK)[1:-1], MARK)


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgument(f"the chat template refuses these messages: {printable(str(reason))}")


def _now(form: str) -> str:
    return datetime.now().strftime(form)
