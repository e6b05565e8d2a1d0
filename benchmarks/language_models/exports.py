"""The model as PyTorch exports it from transformers: float32, with attention and rotary embeddings spelled out."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.feeds import causal
from benchmarks.language_models.presets import CONTEXT, EPSILON, ROTARY_BASE, Preset
from benchmarks.random_weights import save_checkpoint
from benchmarks.sources import Export

EXPORTERS = ("torchscript", "dynamo")
_ARCHITECTURE = "LlamaForCausalLM"


def write_export(preset: Preset, exporter: str, path: Path) -> None:
    configuration = {
        "vocab_size": preset.vocabulary,
        "hidden_size": preset.width,
        "intermediate_size": preset.inner,
        "num_hidden_layers": preset.layers,
        "num_attention_heads": preset.heads,
        "num_key_value_heads": preset.kv_heads,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": EPSILON,
        "rope_theta": ROTARY_BASE,
        "tie_word_embeddings": preset.is_tied,
    }
    example = causal(preset.layers, preset.kv_heads, preset.head)(np.random.default_rng(0), 2, 3, 5)
    example["input_ids"] %= preset.vocabulary
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(Path(folder), _ARCHITECTURE, configuration, example)
        Export(folder, _ARCHITECTURE, "batch sequence", dynamo=exporter == "dynamo").write(path, example)
