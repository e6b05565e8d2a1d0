"""What a folder's own files say, in onnxruntime-genai's form or in transformers'."""

from typing import Any, NamedTuple

from ggml_py.errors import Error, InvalidModel
from ggml_py.generation.folder import GENAI_CONFIG, Folder, section
from ggml_py.generation.options import GenerationOptions, number

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_SECOND_TABLES = "multiRotaryCacheConcatOffset"


class Config(NamedTuple):
    defaults: GenerationOptions
    samples: bool  # or else it is greedy, unless a call asks for sampling
    eos_tokens: frozenset[int]
    context_length: int | None
    most_positions: int | None  # which no context may pass
    head_size: int | None
    template: str | None
    tool_template: str | None  # if calls with tools have their own
    special_tokens: dict[str, str]  # such as bos_token


def read_config(folder: Folder) -> Config:
    genai, model, generation = map(folder.json, (GENAI_CONFIG, "config.json", "generation_config.json"))
    tokenizer = folder.json("special_tokens_map.json") | folder.json("tokenizer_config.json")
    model = model | _given(section(model, "text_config"))
    search = generation | _given(section(genai, "search"))
    ends = [each.get("eos_token_id") for each in (section(genai, "model"), generation, model)]
    ends = [token for each in ends if each is not None for token in (each if isinstance(each, list) else [each])]
    contexts = (
        section(genai, "model").get("context_length"),
        *map(model.get, ("max_position_embeddings", "n_positions")),
    )
    head_sizes = section(genai, "model", "decoder").get("head_size"), model.get("head_dim")
    settings = {name: search.get(name) for name in _SAMPLING} | {"max_tokens": search.get("max_new_tokens")}
    if isinstance(top_k := settings["top_k"], (int, float)) and top_k % 1 == 0:
        settings["top_k"] = max(int(top_k), 0)  # folders have 50.0, and -1 for all
    templates = _templates(folder, tokenizer)
    try:
        return Config(
            GenerationOptions().overridden(settings),
            bool(search.get("do_sample")),
            frozenset(number("a token id", each) for each in ends if each != -1),
            next((number("context_length", each) for each in contexts if each), None),
            _end_of_tables(genai),
            next((number("head_size", each) for each in head_sizes if each), None),
            templates.get("default"),
            templates.get("tool_use"),
            _special_tokens(tokenizer),
        )
    except Error as error:
        raise InvalidModel(f"in the settings of {str(folder.root)!r}: {error}") from None


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _end_of_tables(genai: dict[str, Any]) -> int | None:
    """Past this, ONNX Runtime's WebGPU provider reads other rotary tables, which nothing in the graph shows."""
    options = section(genai, "model", "decoder", "session_options").get("provider_options")
    providers = [each for each in options if isinstance(each, dict)] if isinstance(options, list) else []
    ends = [str(section(each, "webgpu").get(_SECOND_TABLES)) for each in providers]
    return next((int(each) for each in ends if each.isdecimal()), None)


def _templates(folder: Folder, tokenizer: dict[str, Any]) -> dict[str, str]:
    found = folder.text("chat_template.jinja") or (folder.json("chat_template.json") | tokenizer).get("chat_template")
    named = found if isinstance(found, list) else [{"name": "default", "template": found}]
    pairs = [(str(each.get("name")), each.get("template")) for each in named if isinstance(each, dict)]
    return {name: text for name, text in pairs if isinstance(text, str) and text}


def _special_tokens(tokenizer: dict[str, Any]) -> dict[str, str]:
    tokens = {name: each.get("content") if isinstance(each, dict) else each for name, each in tokenizer.items()}
    return {name: each for name, each in tokens.items() if name.endswith("_token") and isinstance(each, str)}
