"""Checkpoints with seeded random weights, for machines that have no network."""

from pathlib import Path
from typing import Any

from benchmarks.feeds import Feeds

# Each model's differences from its architecture's default configuration.
# fmt: off
CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "resnet50": {"num_labels": 1000},
    "vit-base": {"num_labels": 1000},
    "minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    "whisper-encoder": {},
    "smollm2": {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
                "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192,
                "rms_norm_eps": 1e-5, "rope_theta": 100000.0, "tie_word_embeddings": True},
    "gpt2": {},
    "distilbert": {},
    "t5-encoder": {},
    "bert-base": {},
    "convnext-tiny": {"num_labels": 1000},
    "mobilenet-v2": {"num_labels": 1000, "tf_padding": False},
    "swin-tiny": {"num_labels": 1000},
}
# fmt: on


def save_checkpoint(folder: Path, architecture: str, configuration: dict[str, Any], example: Feeds) -> None:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**configuration))
    randomise(model, example)
    model.save_pretrained(folder)


def randomise(model: Any, example: Feeds) -> None:
    import torch

    with torch.no_grad():
        for layer in model.modules():
            _initialise(layer)
        if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules()):
            # One training step gives each batch norm the statistics of what reaches it.
            model.train()(**{name: torch.from_numpy(array) for name, array in example.items()})


def _initialise(layer: Any) -> None:
    """Keep activations near 1, and leave no bias at 0 or scale at 1, where an exporter would drop or share it."""
    from torch import nn

    for name, parameter in layer.named_parameters(recurse=False):
        if isinstance(layer, nn.BatchNorm2d):
            # Mostly positive outputs: a deep stack of centred random ReLUs amplifies rounding, as trained ones do not.
            parameter.uniform_(0.4, 0.8)
            layer.momentum = 1.0
        elif name == "bias":
            parameter.normal_(0, 0.05)
        elif parameter.ndim == 1:
            parameter.uniform_(0.6, 1.2)
        elif isinstance(layer, nn.Conv1d | nn.Conv2d):
            parameter.normal_(0, parameter[0].numel() ** -0.5)
