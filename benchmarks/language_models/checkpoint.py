"""Trained weights, from a safetensors file of Llama's layout on Hugging Face."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.language_models.presets import Preset
from benchmarks.language_models.weights import BLOCK, Blocks

_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
_NAMES = {  # GGUF's, and those of transformers
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


class TrainedWeights:
    """A preset with fewer layers or tokens than the file gets the first ones."""

    def __init__(self, repository: str, preset: Preset) -> None:
        self.preset, self._shapes = preset, preset.tensors()
        self._path = Path(hf_hub_download(repository, "model.safetensors"))
        with self._path.open("rb") as file:
            self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._start = file.tell()

    def blocks(self, name: str) -> Blocks:
        """As ggml's Q4_0 rounds: a block's largest weight gets the lowest level."""
        values = self.dense(name, np.float32).reshape(self._shapes[name][0], -1, BLOCK)
        scales = (np.take_along_axis(values, abs(values).argmax(2)[..., None], 2) / -8).astype(np.float16)
        levels = np.clip(np.rint(values / np.where(scales, scales, 1)) + 8, 0, 15).astype(np.uint8)
        return Blocks(levels[..., 0::2] | levels[..., 1::2] << 4, scales[..., 0])

    def dense(self, name: str, dtype: type) -> np.ndarray:
        *layer, kind = name.split(".")
        entry = self._header[f"model.layers.{layer[1]}.{_NAMES[kind]}.weight" if layer else f"{_NAMES[kind]}.weight"]
        offset = self._start + entry["data_offsets"][0]
        return np.array(np.memmap(self._path, _DTYPES[entry["dtype"]], "r", offset, self._shapes[name]), dtype)
