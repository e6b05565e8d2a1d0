"""What a folder's own files say, in onnxruntime-genai's form or in transformers'."""

from typing import Any, NamedTuple

from ggml_py.errors import Error, InvalidModel
from ggml_py.generation.folder import Folder, section
from ggml_py.generation.options import Options, number

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_SECOND_TABLES = "multiRotaryCacheConcatOffset"


class Config(NamedTuple):
    defaults: Options
    samples: bool  # or else it is greedy, unless a call asks for sampling
    eos_tokens: frozenset[int]
    context_length: int | None
    head_size: int | None
    template: str | None
    special_tokens: dict[str, str]  # such as bos_token


def read_config(folder: Folder) -> Config:
    genai, model, generation = map(folder.json, ("genai_config.json", "config.json", "generation_config.json"))
    tokenizer = folder.json("special_tokens_map.json") | folder.json("tokenizer_config.json")
    model = model | _given(section(model, "text_config"))
    search = generation | _given(section(genai, "search"))
    ends = [each.get("eos_token_id") for each in (section(genai, "model"), generation, model)]
    ends = [token for each in ends if each is not None for token in (each if isinstance(each, list) else [each])]
    contexts = (
        section(genai, "model").get("context_length"),
        *map(model.get, ("max_position_embeddings", "n_positions")),
    )
    options = section(genai, "model", "decoder", "session_options").get("provider_options")
    if isinstance(options, list):
        # Past this, ONNX Runtime's WebGPU provider reads other rotary tables, which nothing in the graph shows.
        ends_of_tables = [section(each, "webgpu").get(_SECOND_TABLES) for each in options if isinstance(each, dict)]
        contexts = (*(int(str(each)) for each in ends_of_tables if str(each).isdecimal()), *contexts)
    head_sizes = section(genai, "model", "decoder").get("head_size"), model.get("head_dim")
    settings = {name: search.get(name) for name in _SAMPLING} | {"max_tokens": search.get("max_new_tokens")}
    if isinstance(top_k := settings["top_k"], (int, float)) and top_k % 1 == 0:
        settings["top_k"] = max(int(top_k), 0)  # folders have 50.0, and -1 for all
    template, special_tokens = _template(folder, tokenizer), _special_tokens(tokenizer)
    try:
        return Config(
            Options().overridden(settings),
            bool(search.get("do_sample")),
            frozenset(number("a token id", each) for each in ends if each != -1),
            next((number("context_length", each) for each in contexts if each), None),
            next((number("head_size", each) for each in head_sizes if each), None),
            template,
            special_tokens,
        )
    except Error as error:
        raise InvalidModel(f"in the settings of {str(folder.root)!r}: {error}") from None


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _template(folder: Folder, tokenizer: dict[str, Any]) -> str | None:
    template = folder.text("chat_template.jinja") or (folder.json("chat_template.json") | tokenizer).get(
        "chat_template"
    )
    if isinstance(template, list):
        named = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
        template = next(named, {}).get("template")
    return template if isinstance(template, str) and template else None


def _special_tokens(tokenizer: dict[str, Any]) -> dict[str, str]:
    tokens = {name: each.get("content") if isinstance(each, dict) else each for name, each in tokenizer.items()}
    return {name: each for name, each in tokens.items() if name.endswith("_token") and isinstance(each, str)}
