"""A chat template, run in Jinja's sandbox with what transformers offers it. Messages are only ever its data."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ggml_py.errors import InvalidArgument, InvalidModel, InvalidType, Unsupported, printable


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_now)
        try:
            self._template = environment.from_string(source)
        except Exception as error:  # a program from a file can fail in any way
            raise InvalidModel(f"the chat template is not valid: {printable(str(error))}") from error

    def render(self, messages: Sequence[Any], variables: Mapping[str, Any], escape: Callable[[str], str]) -> str:
        data = _escaped({**variables, "messages": [_message(*each) for each in enumerate(messages)]}, escape)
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


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_escaped(key, escape): _escaped(each, escape) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_escaped(each, escape) for each in value]
    return escape(value) if isinstance(value, str) else value


def _to_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    """Jinja's own escapes HTML."""
    allowed = {name: style[name] for name in ("indent", "separators", "sort_keys") if name in style}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgument(f"the chat template refuses these messages: {printable(str(reason))}")


def _now(form: str) -> str:
    return datetime.now().strftime(form)
