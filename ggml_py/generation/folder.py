"""Finding a model's files, on disk or on the hub. They are only ever read as data."""

import json
import logging
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ggml_py.errors import FileNotFound, InvalidArgument, InvalidModel, InvalidType
from ggml_py.generation.choice import choose, decoders_among, embedder_for, matching
from ggml_py.generation.hub import Repository, cached
from ggml_py.onnx.loading.files import LLAMA_CPP_ADVICE, open_file

GENAI_CONFIG = "genai_config.json"
_SETTINGS_FILES = (
    GENAI_CONFIG,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_DEPTH = 3  # of the folders in which models are looked for


class Folder(NamedTuple):
    root: Path
    file: str  # the decoder, relative to the root

    def find(self, name: str) -> Path | None:
        """Beside the decoder, or else in the nearest folder above it."""
        return next(filter(Path.exists, (self.root / each for each in _places(self.file, name))), None)

    def text(self, name: str) -> str | None:
        if not (path := self.find(name)):
            return None
        with open_file(path, "the file") as file:
            try:
                return file.read().decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise InvalidModel(f"{str(path)!r} is not UTF-8: {error}") from None

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            content = {} if (text := self.text(name)) is None else json.loads(text)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InvalidModel(f"{str(self.find(name))!r} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise InvalidModel(f"{str(self.find(name))!r} holds no JSON object")
        return content

    def part(self, role: str, names: list[str]) -> str | None:
        """The file that genai_config.json names as the decoder or the embedding."""
        named = section(self.json(GENAI_CONFIG), "model", role).get("filename")
        beside = str(PurePosixPath(self.file).parent / named) if isinstance(named, str) else None
        return beside if beside in names else None


def section(settings: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        settings = inner if isinstance(inner := settings.get(key), dict) else {}
    return settings


def locate(source: Any, file: Any, is_gpu: bool) -> tuple[Folder, Path | None]:
    """And the model that embeds its tokens, if that is apart."""
    if not isinstance(source, (str, os.PathLike)):
        raise InvalidType(f"a language model is a folder, a file or a hub name, not {type(source).__name__}")
    if not isinstance(file, (str, os.PathLike, type(None))):
        raise InvalidType(f"file must be a path within the model's folder, not {type(file).__name__}")
    name, file = os.fsdecode(source), file and Path(file).as_posix()
    path = Path(os.path.expanduser(name)).absolute()  # the tokenizer is read later, perhaps from another folder
    if file and Path(file).is_relative_to(path):
        file = Path(file).relative_to(path).as_posix()
    files: Directory | Repository
    if path.name == "onnx" and os.path.isdir(path) and not any((path / each).exists() for each in _SETTINGS_FILES):
        files, file = Directory(path.parent, 1), f"onnx/{file or ''}"
    elif name and os.path.isdir(path):
        files = Directory(path)
    elif name and os.path.exists(path):
        if file:
            raise InvalidArgument(f"{name!r} is a file itself, so it has no file {file!r}")
        root, depth = (path.parents[1], 1) if path.parent.name == "onnx" else (path.parent, 0)
        files, file = Directory(root, depth), path.relative_to(root).as_posix()
    elif isinstance(source, str) and _is_hub_name(name):
        files = _from_hub(name)
    else:
        raise FileNotFound(f"the model {name!r} does not exist, and is no hub name such as 'owner/model'")
    names = files.names
    if not (os.path.isfile(path) or (file in names and file.lower().endswith((".onnx", ".gguf")))):
        file = choose(_decoders(files, file, name), file, is_gpu, name)
    settings = [place for each in _SETTINGS_FILES for place in _places(file, each) if place in names]
    folder = Folder(files.fetch([*settings, *_with_data(file, names)]), file)
    embedder = folder.part("embedding", names) or embedder_for(file, names)
    return folder, files.fetch(_with_data(embedder, names)) / embedder if embedder else None


class Directory:
    """The same as a `Repository`, on disk."""

    def __init__(self, root: Path, depth: int = _DEPTH) -> None:
        self._root = root
        found = (path for level in range(depth + 1) for path in root.glob("*/" * level + "*"))
        paths = [path.relative_to(root) for path in found if not os.path.isdir(path)]
        self.names = [path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts)]

    def fetch(self, names: list[str]) -> Path:
        return self._root


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not name.endswith((".onnx", ".gguf"))


def _from_hub(name: str) -> Directory | Repository:
    try:
        return Repository(name)
    except FileNotFound:
        if root := cached(name):
            logging.getLogger("ggml_py").warning("The hub cannot be reached, so only files fetched before can serve.")
            return Directory(root)
        raise


def _places(file: str, name: str) -> list[str]:
    return [str(folder / name) for folder in PurePosixPath(file).parents]


def _with_data(file: str, names: list[str]) -> list[str]:
    """Such as model.onnx.data, model.onnx_data_1 and model.data."""
    return [name for name in names if name.startswith((file, f"{file.rpartition('.')[0]}.data"))]


def _decoders(files: Directory | Repository, wanted: str | None, source: str) -> list[str]:
    names = files.names
    if configs := [name for name in names if PurePosixPath(name).name == GENAI_CONFIG]:
        root = files.fetch(configs)
        named = [file for each in configs if (file := Folder(root, each).part("decoder", names))]
        if matching(named, wanted):
            return named
    ggufs = decoders_among(names, ".gguf")
    # On the hub a GGUF file is all but sure to be llama.cpp's, and too large to fetch just to see.
    if decoders := decoders_among(names, ".onnx") or (ggufs if isinstance(files, Directory) else []):
        return decoders
    if ggufs:
        raise InvalidModel(f"{source!r} has GGUF files and no ONNX model. {LLAMA_CPP_ADVICE}")
    if any(name.endswith((".safetensors", ".bin")) for name in names):
        raise InvalidModel(
            f"{source!r} has PyTorch weights and no ONNX model. Look for an export under "
            "huggingface.co/onnx-community, or make one with onnxruntime-genai's model builder"
        )
    raise FileNotFound(f"{source!r} has no .onnx file")
