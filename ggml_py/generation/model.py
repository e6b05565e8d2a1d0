"""`LanguageModel`: text or tokens from a decoder."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggml_py.core.device import Device, find_device
from ggml_py.errors import InvalidArgument, InvalidType, OutOfRange, Unsupported
from ggml_py.generation.config import read_config
from ggml_py.generation.decoder import Decoder
from ggml_py.generation.extra import from_extra
from ggml_py.generation.folder import locate
from ggml_py.generation.options import GenerationOptions, number
from ggml_py.generation.replies import Reply, Stream
from ggml_py.generation.text import TextStream
from ggml_py.generation.tokenizer import Tokenizer
from ggml_py.runtime.runtime import best_device


class LanguageModel:
    """A decoder from a folder, a hub name, or an ONNX or converted file. Threads may share it.

    `file` names one of several models in a folder. `context_length` takes the place of the folder's. The other
    settings are a session's.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        file: str | os.PathLike[str] | None = None,
        *,
        device: str = "auto",
        precision: str = "exact",
        host: str = "allow",
        threads: int | None = None,
        kernels: str = "auto",
        weights: str | None = None,
        context_length: int | None = None,
    ) -> None:
        context = context_length if context_length is None else number("context_length", context_length)
        is_gpu = (best_device() if device == "auto" else find_device(device)).is_gpu
        self._folder, embedder = locate(model, file, is_gpu)
        self._config = config = read_config(self._folder)
        self.file, self.path = self._folder.file, self._folder.root / self._folder.file
        settings = {"device": device, "precision": precision, "host": host, "threads": threads, "weights": weights}
        context = min(filter(None, (context or config.context_length, config.most_positions)), default=None)
        self._decoder = Decoder(self.path, embedder, context, config.head_size, kernels=kernels, **settings)
        self._templates: dict[str, Any] = {}  # by their sources

    def generate(self, prompt: Any, **settings: Any) -> Stream:
        """Continue a string with text, or a list of token ids with ids. A list of either is a batch.

        The settings are max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, stop, seed and ignore_eos.
        Their defaults are the folder's.
        """
        prompt = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        is_batch = _is_list(prompt) and any(isinstance(each, (str, np.ndarray)) or _is_list(each) for each in prompt)
        options = self._options(settings)
        replies = []
        for each in prompt if is_batch else [prompt]:
            if isinstance(each, str):
                tokens = self._tokenizer.encode(self._tokenizer.escape(each), framed=True)
                before = self._tokenizer.encode(".", framed=False)  # or a first word would lose its space
                replies.append(self._reply(tokens, options, self._config.eos_tokens or self._end_of_turn, before))
            else:
                replies.append(self._reply(_token_ids(each), options, self._config.eos_tokens, None))
        return Stream(self._decoder.pieces(replies, options), replies, is_batch)

    def chat(self, messages: Any, *, template_variables: Mapping[str, Any] | None = None, **settings: Any) -> Stream:
        """The text of the next message after these, such as [{"role": "user", "content": "Hi"}].

        A list of conversations is a batch. The settings are those of `generate`. `template_variables` are for the
        folder's chat template, such as {"enable_thinking": False}.
        """
        if not _is_list(messages) or not messages or [] in messages:
            raise InvalidType(f'messages must be like [{{"role": "user", "content": "Hi"}}], not {messages!r:.60}')
        if not isinstance(template_variables, (Mapping, type(None))):
            raise InvalidType(f"template_variables must be a dict, not {type(template_variables).__name__}")
        options, tokenizer, is_batch = self._options(settings), self._tokenizer, all(map(_is_list, messages))
        ends, replies = self._config.eos_tokens | self._end_of_turn, []
        variables = template_variables or {}
        template = self._template(has_tools=bool(variables.get("tools")))
        for each in messages if is_batch else [messages]:
            text = template.render(each, variables)
            replies.append(self._reply(tokenizer.encode(text, framed=False), options, ends, []))
        return Stream(self._decoder.pieces(replies, options), replies, is_batch)

    @property
    def device(self) -> Device:
        return self._decoder.session.device

    @property
    def context_length(self) -> int | None:
        return self._decoder.context

    @property
    def chat_template(self) -> str | None:
        return self._config.template

    @property
    def tokenizer(self) -> Any:
        """The folder's `tokenizers.Tokenizer`."""
        return self._tokenizer.library

    def close(self) -> None:
        """Free the weights and the last conversation's cache now."""
        self._decoder.close()

    def __enter__(self) -> LanguageModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        if not (path := self._folder.find("tokenizer.json")):
            raise Unsupported(f"{str(self.path)!r} has no tokenizer.json beside it, so it works on token ids only")
        return Tokenizer(path)

    @property
    def _end_of_turn(self) -> frozenset[int]:
        token = self._tokenizer.library.token_to_id(self._config.special_tokens.get("eos_token", ""))
        return frozenset(() if token is None else [token])

    def _template(self, has_tools: bool) -> Any:
        config = self._config
        if not (source := config.tool_template if has_tools and config.tool_template else config.template):
            raise Unsupported(f"{str(self._folder.root)!r} has no chat template; generate continues a text")
        if source not in self._templates:
            module = from_extra("ggml_py.generation.template", "a chat")
            self._templates[source] = module.ChatTemplate(source, config.special_tokens, self._tokenizer)
        return self._templates[source]

    def _options(self, settings: Mapping[str, Any]) -> GenerationOptions:
        return self._config.defaults.overridden(settings, self._config.samples)

    def _reply(
        self, prompt: list[int], options: GenerationOptions, ends: frozenset[int], before: list[int] | None
    ) -> Reply:
        """`before` are tokens to decode the reply after. With None, the reply is to be token ids."""
        context, vocabulary = self._decoder.context, self._decoder.vocabulary
        if not prompt:
            raise InvalidArgument("the prompt has no tokens")
        if context and len(prompt) > context:
            raise InvalidArgument(f"the prompt has {len(prompt):,} tokens, and the model's context holds {context:,}")
        if max(prompt) >= vocabulary:
            raise OutOfRange(f"the prompt has token {max(prompt)}, and the model's vocabulary has {vocabulary:,}")
        limits = options.max_tokens, context and context + 1 - len(prompt)  # the last token is never read
        limit = min((each for each in limits if each is not None), default=None)
        stops = [each for each in options.stop if isinstance(each, str)]
        stop_tokens = [each for each in options.stop if isinstance(each, int)]
        stop_tokens += self._tokenizer.special_stops(stops) if stops else []
        ends = frozenset(stop_tokens).union(() if options.ignore_eos else ends)
        text = TextStream(self._tokenizer.decode, stops, before or ()) if stops or before is not None else None
        return Reply(prompt, limit, ends, text, before is not None)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes, bytearray))


def _token_ids(prompt: Any) -> list[int]:
    prompt = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if not _is_list(prompt):
        raise InvalidType(f"a prompt is a string or a list of token ids, not {type(prompt).__name__}")
    if any(isinstance(each, Mapping) for each in prompt):
        raise InvalidType("generate takes a string or token ids; give messages to chat")
    return [number("a token id", each) for each in prompt]
