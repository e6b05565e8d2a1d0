"""The model as onnxruntime-genai's builder lays it out: packed QKV, GroupQueryAttention, and external data."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.language_models.presets import CONTEXT, EPSILON, ROTARY_BASE
from benchmarks.language_models.tensor_file import TensorFile
from benchmarks.language_models.weights import BLOCK, Blocks, Weights

MICROSOFT = "com.microsoft"


class Form(NamedTuple):
    dtype: type  # of activations, the cache and the embedding
    bits: int | None  # of MatMulNBits; None for MatMul
    gguf: str  # the type of its twin
    accuracy_level: int = 0  # 4 lets activations round to 8 bits


FORMS = {
    "q4f16": Form(np.float16, 4, "q4_0"),  # what is published for GPUs
    "q4": Form(np.float32, 4, "q4_0", 4),  # and for CPUs
    "q4f32": Form(np.float32, 4, "q4_0"),
    "q8": Form(np.float32, 8, "q8_0", 4),
    "f16": Form(np.float16, None, "f16"),
    "f32": Form(np.float32, None, "f32"),
}


def write_onnx(weights: Weights, form: str, path: Path, *, all_logits: bool = False, context: int = CONTEXT) -> None:
    """As llama-bench does, it gives the last position's logits only, unless `all_logits`."""
    writer = _Writer(weights, FORMS[form], f"{path.name}.data")
    model = writer.model(all_logits, context)
    writer.file.write(path.with_name(f"{path.name}.data"))
    onnx.save_model(model, path)


class _Writer:
    def __init__(self, weights: Weights, form: Form, data_name: str) -> None:
        self.file = TensorFile(alignment=4096)
        self._weights, self._preset, self._form, self._data_name = weights, weights.preset, form, data_name
        self._shapes = weights.preset.tensors()
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[TensorProto] = []

    def model(self, all_logits: bool, context: int) -> onnx.ModelProto:
        preset = self._preset
        shared = [*self._lengths(), *self._rotary_tables(context)]
        residual, update = self._node("Gather", "embed", [self._dense("token_embd"), "input_ids"]), None
        for layer in range(preset.layers):
            x, residual = self._norm(f"blk.{layer}.attn_norm", residual, update)
            x, residual = self._norm(f"blk.{layer}.ffn_norm", residual, self._attention(layer, x, shared))
            update = self._feed_forward(f"blk.{layer}", x)
        x, _ = self._norm("output_norm", residual, update)
        if not all_logits:
            x = self._node("Gather", "last", [x, self._integer("minus_one", -1)], axis=1)
            x = self._node("Unsqueeze", "last/Unsqueeze", [x, self._integer("step_axis", [1])])
        self._matmul("lm_head", x, ["token_embd" if preset.is_tied else "output"], ["logits"])
        graph = helper.make_graph(self._nodes, "main_graph", *self._ports(all_logits), self._initializers)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def _ports(self, all_logits: bool) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
        preset, port = self._preset, helper.make_tensor_value_info
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self._form.dtype))

        def cache(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
            names = [name for layer in range(preset.layers) for name in _cache_names(prefix, layer)]
            return [port(name, element, ["batch_size", preset.kv_heads, length, preset.head]) for name in names]

        inputs = [
            port("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
            port("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]),
            *cache("past_key_values", "past_sequence_length"),
        ]
        logits = port("logits", element, ["batch_size", "sequence_length" if all_logits else 1, preset.vocabulary])
        return inputs, [logits, *cache("present", "total_sequence_length")]

    def _lengths(self) -> list[str]:
        """Each row's last position, and the mask's length."""
        node, one = self._node, self._integer("one", [1])
        counts = node("ReduceSum", "mask/ReduceSum", ["attention_mask", one], keepdims=0)
        shape = node("Shape", "mask/Shape", ["attention_mask"])
        lengths = [
            node("Sub", "mask/Sub", [counts, one]),
            node("Gather", "mask/Gather", [shape, self._integer("axis", 1)], axis=0),
        ]
        return [node("Cast", f"{each}/Cast", [each], to=TensorProto.INT32) for each in lengths]

    def _rotary_tables(self, context: int) -> list[str]:
        head, dtype = self._preset.head, self._form.dtype
        angles = np.arange(context)[:, None] * ROTARY_BASE ** (-np.arange(0, head, 2) / head)
        return [
            self._initializer("cos_cache", angles.shape, dtype, lambda: np.cos(angles).astype(dtype)),
            self._initializer("sin_cache", angles.shape, dtype, lambda: np.sin(angles).astype(dtype)),
        ]

    def _norm(self, name: str, residual: str, update: str | None) -> tuple[str, str]:
        """The normalised sum, and the sum."""
        gain, kind = self._dense(name), "SimplifiedLayerNormalization"
        if update is None:
            return self._node(kind, name, [residual, gain], epsilon=EPSILON, axis=-1, stash_type=1), residual
        outputs = [f"{name}/output", "", "", f"{name}/sum"]
        self._node(f"Skip{kind}", name, [residual, update, gain], outputs, domain=MICROSOFT, epsilon=EPSILON)
        return outputs[0], outputs[-1]

    def _attention(self, layer: int, x: str, shared: list[str]) -> str:
        at, preset = f"blk.{layer}", self._preset
        qkv = self._matmul(f"{at}.qkv", x, [f"{at}.attn_{each}" for each in "qkv"])
        mixed = self._node(
            "GroupQueryAttention",
            f"{at}.attn",
            [qkv, "", "", *_cache_names("past_key_values", layer), *shared],
            [f"{at}.attn/output", *_cache_names("present", layer)],
            domain=MICROSOFT,
            num_heads=preset.heads,
            kv_num_heads=preset.kv_heads,
            scale=preset.head**-0.5,
            local_window_size=-1,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )
        return self._matmul(f"{at}.o", mixed, [f"{at}.attn_output"])

    def _mixture(self, at: str, x: str) -> str:
        preset, dtype, bits = self._preset, self._form.dtype, self._form.bits
        if bits is None:
            raise SystemExit("a mixture has only quantised forms")
        scores = self._matmul(f"{at}.router", x, [f"{at}.ffn_gate_inp"])
        inputs = [x, self._node("Reshape", f"{at}.scores", [scores, self._integer(f"{at}.rows", [-1, preset.experts])])]
        for name in f"{at}.ffn_up", f"{at}.ffn_down":
            (rows, depth), blocks = self._shapes[name], functools.partial(self._weights.blocks, name)
            shape = preset.experts, rows // preset.experts
            inputs += [
                self._initializer(name, (*shape, depth * bits // 8), np.uint8, lambda of=blocks: _levels(of(), bits)),
                self._initializer(
                    f"{name}_scales", (*shape, depth // BLOCK), dtype, lambda of=blocks: of().scales.astype(dtype)
                ),
                "",
            ]
        settings = {"expert_weight_bits": bits, "block_size": BLOCK, "activation_type": "swiglu", "swiglu_fusion": 1}
        routing = {"k": preset.chosen, "normalize_routing_weights": 1}
        return self._node("QMoE", f"{at}.experts", inputs, domain=MICROSOFT, **settings, **routing)

    def _feed_forward(self, at: str, x: str) -> str:
        if self._preset.experts:
            return self._mixture(at, x)
        gate, up = (self._matmul(f"{at}.{each}", x, [f"{at}.ffn_{each}"]) for each in ("gate", "up"))
        gate = self._node("Mul", f"{at}.silu", [gate, self._node("Sigmoid", f"{at}.sigmoid", [gate])])
        return self._matmul(f"{at}.down", self._node("Mul", f"{at}.gated", [gate, up]), [f"{at}.ffn_down"])

    def _matmul(self, name: str, x: str, matrices: list[str], outputs: list[str] | None = None) -> str:
        """By these matrices, side by side."""
        weights, (dtype, bits, _, accuracy_level) = self._weights, self._form
        rows, depth = sum(self._shapes[each][0] for each in matrices), self._shapes[matrices[0]][1]

        def joined(make: Callable[[str], np.ndarray]) -> Callable[[], np.ndarray]:
            return lambda: np.concatenate([make(each) for each in matrices])

        if bits is None:
            by_rows = joined(lambda each: weights.dense(each, dtype))
            matrix = self._initializer(f"{name}.weight", (depth, rows), dtype, lambda: by_rows().T)
            return self._node("MatMul", name, [x, matrix], outputs)
        levels = joined(lambda each: _levels(weights.blocks(each), bits))
        scales = joined(lambda each: weights.blocks(each).scales.astype(dtype))
        inputs = [
            x,
            self._initializer(f"{name}.weight_Q{bits}", (rows, depth // BLOCK, BLOCK * bits // 8), np.uint8, levels),
            self._initializer(f"{name}.weight_scales", (rows, depth // BLOCK), dtype, scales),
        ]
        sizes = {"K": depth, "N": rows, "bits": bits, "block_size": BLOCK}
        return self._node(
            "MatMulNBits", name, inputs, outputs, domain=MICROSOFT, accuracy_level=accuracy_level, **sizes
        )

    def _dense(self, name: str) -> str:
        make = functools.partial(self._weights.dense, name, self._form.dtype)
        return self._initializer(f"{name}.weight", self._shapes[name], self._form.dtype, make)

    def _initializer(self, name: str, shape: tuple[int, ...], dtype: type, make: Callable[[], np.ndarray]) -> str:
        element, nbytes = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), math.prod(shape) * np.dtype(dtype).itemsize
        tensor = TensorProto(name=name, dims=shape, data_type=element, data_location=TensorProto.EXTERNAL)
        for key, value in {
            "location": self._data_name,
            "offset": self.file.add(nbytes, make),
            "length": nbytes,
        }.items():
            tensor.external_data.add(key=key, value=str(value))
        self._initializers.append(tensor)
        return name

    def _integer(self, name: str, value: int | list[int]) -> str:
        return self._node("Constant", name, [], value=numpy_helper.from_array(np.array(value, np.int64)))

    def _node(self, kind: str, name: str, inputs: list[str], outputs: list[str] | None = None, **more: Any) -> str:
        self._nodes.append(helper.make_node(kind, inputs, outputs or [f"{name}/output"], name, **more))
        return self._nodes[-1].output[0]


def _cache_names(prefix: str, layer: int) -> list[str]:
    return [f"{prefix}.{layer}.key", f"{prefix}.{layer}.value"]


def _levels(blocks: Blocks, bits: int) -> np.ndarray:
    """Without zero points, the middle level stands for 0."""
    return blocks.packed if bits == 4 else blocks.converted(lambda part: part.levels() + np.uint8(128 - 8))
