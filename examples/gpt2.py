"""GPT-2, written by hand and run from a GGUF file. The tokenizer and the first run's weights come from transformers.

Usage: python examples/gpt2.py "The meaning of life is" [--device gpu] [--file gpt2.gguf]
"""

import argparse
from pathlib import Path

import numpy as np

import ggml_py as gg


def convert(model, path):
    """Save a transformers GPT-2. Its products keep their matrices transposed, unlike ggml's."""
    weights = {name: values.numpy() for name, values in model.transformer.state_dict().items()}
    weights = {name: values.T if name.startswith("h.") else values for name, values in weights.items()}
    # In F32 the vocabulary is over 128 MiB, the most that some Vulkan devices can bind.
    weights["wte.weight"] = weights["wte.weight"].astype(np.float16)
    sizes = {"gpt2.block_count": model.config.n_layer, "gpt2.attention.head_count": model.config.n_head}
    gg.write_gguf(path, weights, {"general.architecture": "gpt2", **sizes})


class GPT2:
    def __init__(self, path, device="cpu"):
        file = gg.GGUF(path)
        self.layers, self.heads = (
            int(file.metadata["gpt2.block_count"]),
            int(file.metadata["gpt2.attention.head_count"]),
        )
        self.backend = gg.Backend(device)
        self.allocator = gg.GraphAllocator(self.backend)
        self.weights = file.load(self.backend)
        self.width, positions, _, _ = self.weights["wpe.weight"].ne
        cache = gg.Context()
        self.keys, self.values = (
            [cache.new_tensor(gg.Type.F32, self.width, positions) for _ in range(self.layers)] for _ in range(2)
        )
        self.backend.alloc(cache)

    def linear(self, ctx, name, x):
        return ctx.mul_mat(self.weights[f"{name}.weight"], x) + self.weights[f"{name}.bias"]

    def norm(self, ctx, name, x):
        return ctx.norm(x, 1e-5) * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def by_head(self, ctx, x, tokens):
        """The first rows of [width, rows], as [head size, tokens, heads]."""
        size = self.width // self.heads
        return ctx.view_3d(x, size, tokens, self.heads, x.nb[1], 4 * size, 0)

    def attention(self, ctx, layer, x, positions, mask):
        seen, tokens, _, _ = mask.ne
        qkv = self.linear(ctx, f"h.{layer}.attn.c_attn", x)
        q, k, v = (ctx.view_2d(qkv, self.width, tokens, qkv.nb[1], 4 * self.width * part) for part in range(3))
        k = self.by_head(ctx, ctx.set_rows(self.keys[layer], k, positions), seen)
        v = self.by_head(ctx, ctx.set_rows(self.values[layer], v, positions), seen)
        mixed = ctx.flash_attn_ext(self.by_head(ctx, q, tokens), k, v, mask, k.ne[0] ** -0.5, 0, 0)
        return self.linear(ctx, f"h.{layer}.attn.c_proj", ctx.reshape_2d(mixed, self.width, tokens))

    def next_logits(self, tokens, past):
        """The scores for what follows `tokens`, which themselves follow `past` cached ones."""
        seen = past + len(tokens)
        with gg.Context() as ctx:
            positions = ctx.tensor(np.arange(past, seen), gg.Type.I32)
            mask = ctx.tensor(np.triu(np.full((len(tokens), seen), -np.inf), past + 1), gg.Type.F16)
            x = ctx.get_rows(self.weights["wte.weight"], ctx.tensor(tokens))
            x += ctx.get_rows(self.weights["wpe.weight"], positions)
            for layer in range(self.layers):
                x += self.attention(ctx, layer, self.norm(ctx, f"h.{layer}.ln_1", x), positions, mask)
                hidden = self.linear(ctx, f"h.{layer}.mlp.c_fc", self.norm(ctx, f"h.{layer}.ln_2", x))
                x += self.linear(ctx, f"h.{layer}.mlp.c_proj", ctx.gelu(hidden))
            last = ctx.view_1d(x, self.width, (len(tokens) - 1) * x.nb[1])
            logits = ctx.mul_mat(self.weights["wte.weight"], self.norm(ctx, "ln_f", last))
            graph = ctx.graph(logits)
            self.allocator.alloc(graph)
            self.backend.compute(graph)
            return logits.numpy()

    def generate(self, prompt, count):
        tokens, past = list(prompt), 0
        for _ in range(count):
            best, past = int(self.next_logits(tokens[past:], past).argmax()), len(tokens)
            tokens.append(best)
        return tokens


if __name__ == "__main__":
    from transformers import AutoTokenizer, GPT2LMHeadModel

    parser = argparse.ArgumentParser()
    parser.add_argument("prompt")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--file", type=Path, default=Path("gpt2.gguf"))
    arguments = parser.parse_args()
    if not arguments.file.exists():
        convert(GPT2LMHeadModel.from_pretrained("openai-community/gpt2"), arguments.file)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    print(tokenizer.decode(GPT2(arguments.file, arguments.device).generate(tokenizer.encode(arguments.prompt), 20)))
