"""Which of a folder's or a repository's files is the decoder to run."""

import logging
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from ggml_py.errors import FileNotFound, printable

_OTHER_PARTS = {"embed", "embedding", "embeddings", "vision", "audio", "speech", "encoder", "mtp"}
_OTHER_HARDWARE = {"npu", "qnn", "openvino", "vitis", "vitisai", "trt", "tensorrt", "directml", "dml"}
_FOR_GPU = {"gpu", "webgpu", "cuda"}
_TYPES = {  # by the words in a file's path
    "q4f16": {"q4f16"},
    "q4": {"q4", "int4"},
    "fp16": {"fp16", "f16"},
    "q8": {"q8", "int8", "uint8", "quantized"},
    "other": {"bnb4", "bf16", "q2", "q2f16"},
}
_ON_GPU, _ON_CPU = ("q4f16", "q4", "fp16", "", "q8", "other"), ("q4", "q4f16", "", "fp16", "q8", "other")


def decoders_among(names: Collection[str], suffix: str) -> list[str]:
    models = [name for name in names if name.lower().endswith(suffix)]
    return sorted(name for name in models if not _words(PurePosixPath(name).name) & _OTHER_PARTS) or sorted(models)


def matching(decoders: Collection[str], file: str | None) -> list[str]:
    """`file` may be a whole path, its last part, or a folder that holds the file."""
    if file is None:
        return list(decoders)
    wanted, paths = PurePosixPath(file), {name: PurePosixPath(name) for name in decoders}
    found = [name for name, path in paths.items() if path == wanted]
    return found or [name for name, path in paths.items() if path.name == file or wanted in path.parents]


def choose(names: Collection[str], file: str | None, is_gpu: bool, source: str) -> str:
    if not (decoders := matching(names, file)):
        raise FileNotFound(f"{source!r} has no model {file!r}. It has {sorted(names)}")
    best = min(decoders, key=lambda name: _rank(name, is_gpu))
    if len(decoders) > 1:
        device = "GPU" if is_gpu else "CPU"
        logging.getLogger("ggml_py").warning("Of %d models, %s suits the %s.", len(decoders), printable(best), device)
    return best


def embedder_for(decoder: str, names: Collection[str]) -> str | None:
    """The `embed_tokens` beside it: of its own type if there is one."""
    path = PurePosixPath(decoder)
    beside = [name for name in names if PurePosixPath(name).parent == path.parent]
    found = [name for name in beside if PurePosixPath(name).match("embed_tokens*.onnx")]
    return min(found, key=lambda name: (_type(name) != _type(decoder), len(name), name), default=None)


def _words(name: str) -> set[str]:
    return set(re.split("[^a-z0-9]+", name.lower()))


def _type(name: str) -> str:
    return next((kind for kind, words in _TYPES.items() if words & _words(name)), "")


def _rank(name: str, is_gpu: bool) -> tuple[object, ...]:
    words = _words(name)
    return (
        {"with", "past"} <= words,  # optimum's half that cannot read a prompt
        bool(words & _OTHER_HARDWARE),
        "decoder" in words and "merged" not in words,  # its other half, which keeps no cache
        bool(words & ({"cpu"} if is_gpu else _FOR_GPU)),
        (_ON_GPU if is_gpu else _ON_CPU).index(_type(name)),
        "acc" not in words,  # Microsoft's accuracy level 4 is the faster
        len(name),
        name,
    )
