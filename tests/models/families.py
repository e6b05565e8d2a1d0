"""Tiny language models with random weights, as onnxruntime-genai's builder writes each family."""

import contextlib
import io
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

VOCABULARY = 256
# fmt: off
COMMON = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.15,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}
WINDOWS = {"head_dim": 32, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"]}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
FAMILIES = {
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {"sliding_window": 8}),
    "qwen2": ("Qwen2ForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 32}),
    "phi3": ("Phi3ForCausalLM", {"original_max_position_embeddings": 256}),
    "smollm3": ("SmolLM3ForCausalLM", {"no_rope_layers": [1, 1]}),  # the builder fails on a layer without rotation
    "gemma2": ("Gemma2ForCausalLM", WINDOWS | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 3.0}),
    "gemma3": ("Gemma3ForCausalLM", WINDOWS | {"query_pre_attn_scalar": 32}),
    "lfm2": ("Lfm2ForCausalLM", CONVOLUTIONS | {"block_auto_adjust_ff_dim": False}),
    "lfm2-moe": ("Lfm2MoeForCausalLM", CONVOLUTIONS | {
        "num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
    }),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", {
        "head_dim": 64, "rope_parameters": SECTIONS | {"partial_rotary_factor": 0.5},
        "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    }),
    "qwen3-vl": ("Qwen3VLForConditionalGeneration", {"head_dim": 32, "rope_parameters": SECTIONS}),
    "gpt-oss": ("GptOssForCausalLM", WINDOWS | {
        "intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2,
    }),
}
# fmt: on


def save_checkpoint(family, folder):
    """And give the model."""
    import tokenizers
    import torch
    import transformers

    architecture, settings = FAMILIES[family]
    kind, settings = getattr(transformers, architecture), COMMON | settings
    if architecture.endswith("ForConditionalGeneration"):
        settings = {"text_config": settings, "vision_config": VISION}
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings, attn_implementation="eager")).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # no bias stays 0, and no gain 1
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(VOCABULARY)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return model


def build(checkpoint, folder, precision, provider, *options):
    import onnxruntime_genai

    with (
        contextlib.chdir(Path(onnxruntime_genai.__file__).parent / "models"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        sys.path.insert(0, os.getcwd())  # it is written as a script
        import builder

        arguments = "", str(checkpoint), str(folder), precision, provider, str(folder / "cache")
        settings = builder.parse_extra_options(*arguments, ["hf_token=false", *options])
        config = settings["hf_details"]["hf_config"]
        if config.model_type == "gemma3_text":  # the builder reads the layout of transformers 4
            config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
            config.rope_parameters = config.rope_parameters["full_attention"]
        builder.create_model(*arguments, **settings)
