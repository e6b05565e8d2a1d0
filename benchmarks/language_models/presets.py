"""The shapes of the models."""

from pathlib import Path
from typing import NamedTuple

FOLDER = Path.home() / ".cache/ggml_py/language_models"  # where their files are written
CONTEXT = 8192
EPSILON = 1e-5
ROTARY_BASE = 100000.0


class Preset(NamedTuple):
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    is_tied: bool = True
    experts: int = 0  # each as large as `inner`
    chosen: int = 0

    @property
    def head(self) -> int:
        return self.width // self.heads

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Under GGUF's names. A matrix has a row for each of its results."""
        width, inner, kv_width = self.width, self.inner, self.kv_heads * self.head
        layer = {
            "attn_norm": (width,),
            "attn_q": (width, width),
            "attn_k": (kv_width, width),
            "attn_v": (kv_width, width),
            "attn_output": (width, width),
            "ffn_norm": (width,),
            "ffn_gate": (inner, width),
            "ffn_up": (inner, width),
            "ffn_down": (width, inner),
        }
        if experts := self.experts:
            del layer["ffn_gate"]
            layer["ffn_gate_inp"] = (experts, width)
            layer |= {"ffn_up": (experts * 2 * inner, width), "ffn_down": (experts * width, inner)}
        shapes: dict[str, tuple[int, ...]] = {"token_embd": (self.vocabulary, width), "output_norm": (width,)}
        if not self.is_tied:
            shapes["output"] = (self.vocabulary, width)
        return shapes | {f"blk.{at}.{name}": shape for at in range(self.layers) for name, shape in layer.items()}


PRESETS = {
    "tiny": Preset(128, 256, 2, 2, 1, 512),
    "narrow": Preset(128, 256, 30, 2, 1, 512),  # its steps are mostly the host's work
    "135m": Preset(576, 1536, 30, 9, 3, 49152),  # SmolLM2
    "0.5b": Preset(896, 4864, 24, 14, 2, 151936),  # Qwen2.5, without its biases
    "1b": Preset(2048, 8192, 16, 32, 8, 128256),  # Llama 3.2
    "8b": Preset(4096, 14336, 32, 32, 8, 128256, is_tied=False),  # Llama 3.1
    "mixture": Preset(2048, 1024, 16, 32, 8, 128256, experts=32, chosen=8),  # as many active weights as 1b
    # Nothing is tuned on these two.
    "head256": Preset(1024, 6912, 26, 4, 1, 65536),
    "head96": Preset(1536, 4096, 20, 16, 16, 32064, is_tied=False),
}
