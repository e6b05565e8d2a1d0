"""The model as llama.cpp reads it. All matrices have one type, as from `llama-quantize --pure`; it has no tokenizer."""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.language_models.presets import CONTEXT, EPSILON, ROTARY_BASE
from benchmarks.language_models.tensor_file import TensorFile
from benchmarks.language_models.weights import BLOCK, Blocks, Weights


class Kind(NamedTuple):
    tensor_type: int
    file_type: int
    block_bytes: int


KINDS = {"f32": Kind(0, 0, 128), "f16": Kind(1, 1, 64), "q4_0": Kind(2, 2, 18), "q8_0": Kind(8, 7, 34)}


def write_gguf(weights: Weights, kind: str, path: Path) -> None:
    preset, file = weights.preset, TensorFile(alignment=32)
    facts = {
        "general.architecture": "llama",
        "general.file_type": KINDS[kind].file_type,
        "llama.vocab_size": preset.vocabulary,
        "llama.context_length": CONTEXT,
        "llama.embedding_length": preset.width,
        "llama.block_count": preset.layers,
        "llama.feed_forward_length": preset.inner,
        "llama.attention.head_count": preset.heads,
        "llama.attention.head_count_kv": preset.kv_heads,
        "llama.attention.layer_norm_rms_epsilon": EPSILON,
        "llama.rope.dimension_count": preset.head,
        "llama.rope.freq_base": ROTARY_BASE,
        "tokenizer.ggml.model": "none",
    }
    header = b"GGUF" + struct.pack("<IQQ", 3, len(preset.tensors()), len(facts))
    header += b"".join(_text(key) + _fact(value) for key, value in facts.items())
    for name, shape in preset.tensors().items():
        if len(shape) == 1:
            stored, make = KINDS["f32"], functools.partial(weights.dense, name, np.float32)
        else:
            stored, make = KINDS[kind], functools.partial(_matrix, weights, name, kind)
        offset = file.add(math.prod(shape) // BLOCK * stored.block_bytes, make)
        header += _text(f"{name}.weight") + struct.pack(f"<I{len(shape)}Q", len(shape), *reversed(shape))
        header += struct.pack("<IQ", stored.tensor_type, offset)
    file.write(path, header)


def _text(value: str) -> bytes:
    return struct.pack("<Q", len(value)) + value.encode()


def _fact(value: object) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + _text(value)
    return struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)


def _matrix(weights: Weights, name: str, kind: str) -> np.ndarray:
    blocks = weights.blocks(name)
    if name.endswith(("attn_q", "attn_k")):  # llama.cpp rotates neighbours, and ONNX the halves of a head
        halves = np.arange(len(blocks.scales)).reshape(-1, 2, weights.preset.head // 2)
        blocks = blocks.rows(halves.swapaxes(1, 2).ravel())
    if kind in ("f16", "f32"):
        return blocks.dense(np.float16 if kind == "f16" else np.float32)
    return blocks.converted(functools.partial(_encoded, kind))


def _encoded(kind: str, blocks: Blocks) -> np.ndarray:
    levels = blocks.levels()
    body = levels[..., :16] | levels[..., 16:] << 4 if kind == "q4_0" else levels - np.uint8(8)
    return np.concatenate([blocks.scales[..., None].view(np.uint8), body], -1)
