"""What a decoder's inputs and outputs are for, from their names and from the nodes that read them."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ggml_py.errors import Unsupported
from ggml_py.onnx.graph import Body, Model, OnnxNode, Port
from ggml_py.onnx.operators.control import if_
from ggml_py.onnx.operators.grouped_attention import group_query_attention
from ggml_py.onnx.operators.indexing import gather
from ggml_py.onnx.operators.microsoft_attention import multimodal_rotary, rotary
from ggml_py.onnx.operators.shapes import reshape, shape_of
from ggml_py.onnx.partition import needed
from ggml_py.onnx.value_types import Axis, TensorType
from ggml_py.onnx.values import concrete

EMBEDDINGS = ("inputs_embeds", "per_layer_inputs")  # which a model of their own makes from the tokens
_FED = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache_position",
    "use_cache_branch",
    "num_logits_to_keep",
    "logits_to_keep",
)
_PAST, _PRESENT = (re.compile(f"{word}(?:_key_values?)?(.*)") for word in ("past", "present"))
_QUERY, _KEY, _PAST_KEY, _PAST_VALUE, _LAST_POSITIONS, _COSINES, _SINES = 0, 1, 3, 4, 5, 7, 8  # of GroupQueryAttention
Padding = Literal["left", "right"] | None


class State(NamedTuple):
    """An input that takes the last step's output: a cache of keys or values, or a state of fixed size."""

    past: str
    present: str
    dtype: np.dtype
    shape: tuple[Axis, ...]
    batch_axis: int
    length_axis: int | None
    is_shared: bool  # one buffer is both past and present; otherwise each step gives a longer one
    window: int  # if positions that lie further back are evicted; otherwise 0

    @property
    def unknown_axes(self) -> list[int]:
        known = self.batch_axis, self.length_axis
        return [at for at, size in enumerate(self.shape) if at not in known and not isinstance(size, int)]


class HeadSize(NamedTuple):
    """The size that some caches leave open is the last size of a value, divided by a number."""

    value: int
    divisor: int


@dataclass
class DecoderLayout:
    inputs: dict[str, TensorType]  # but for the states
    logits: Port
    states: list[State]
    head_sizes: dict[Axis, HeadSize]  # by the axis's name, in the order of the graph
    padding: Padding  # of the shorter rows' caches, if rows may differ in length
    takes_batches: bool
    most_positions: int | None
    longest_short: int | None  # sequence that takes the first of two sets of rotary tables, as in LongRoPE

    @property
    def resumes(self) -> bool:
        """Whether several tokens may follow a cache. A merged decoder's second branch was traced for one."""
        return bool(self.states) and "use_cache_branch" not in self.inputs


def layout_of(model: Model) -> DecoderLayout:
    ports = {name: port for name, port in model.inputs.items() if port.value not in model.defaults}
    presents = {match[1]: (name, port) for name, port in model.outputs if (match := _PRESENT.match(name))}
    pairs = {name: presents[match[1]] for name in ports if (match := _PAST.match(name)) and match[1] in presents}
    inputs = {name: _tensor(name, port) for name, port in ports.items() if name not in pairs}
    tokens = inputs.get("input_ids") or inputs.get("inputs_embeds")
    if tokens is None:
        raise Unsupported(f"it is no language model: none of its inputs {list(ports)} is input_ids or inputs_embeds")
    if unknown := [name for name in inputs if name not in (*_FED, *EMBEDDINGS)]:
        raise Unsupported(f"it is no decoder that runs on tokens alone: it also needs {', '.join(map(repr, unknown))}")
    outputs = dict(model.outputs)
    others = [port for name, port in model.outputs if not _PRESENT.match(name) and "hidden_state" not in name]
    if not (logits := outputs.get("logits") or (others[0] if pairs and others else None)):
        raise Unsupported(f"it predicts no tokens: none of its outputs {list(outputs)[:4]} is logits")

    body = model.body()
    attentions = [node for node in body.nodes if node.function is group_query_attention]
    users = {value: node for node in attentions for value in node.inputs[_PAST_KEY : _PAST_VALUE + 1]}
    readers = Counter(value for node in body.nodes for value in node.reads)
    batch = tokens.shape[0] if tokens.shape else None
    states: list[State] = []
    head_sizes: dict[Axis, HeadSize] = {}
    for name, (present, output) in pairs.items():
        node = users.get(ports[name].value)
        shares = node is not None and readers[ports[name].value] == 1 and output.value in node.outputs
        states.append(state := _state(name, present, _tensor(name, ports[name]), batch, node if shares else None))
        if node and state.unknown_axes == [3]:
            head_sizes.setdefault(state.shape[3], _head_size(node))

    takes_batches = bool(states) and not isinstance(batch, int)
    counts_mask = _counts_mask(ports, body, attentions) and all(each.is_shared for each in states)
    padding = _padding(ports, logits, body, counts_mask)
    most_positions = _most_positions(ports, body, attentions, states)
    longest_short = _longest_short(body, attentions) if counts_mask else None
    return DecoderLayout(inputs, logits, states, head_sizes, padding, takes_batches, most_positions, longest_short)


def _counts_mask(ports: dict[str, Port], body: Body, attentions: list[OnnxNode]) -> bool:
    """Whether GroupQueryAttention gets each row's own length."""
    lengths = {value for node in attentions if (value := node.inputs[_LAST_POSITIONS]) is not None}
    return _reads_mask(ports, needed([node for node in body.nodes if node.function is not shape_of], lengths))


def _reads_mask(ports: dict[str, Port], nodes: list[OnnxNode]) -> bool:
    return "attention_mask" in ports and any(ports["attention_mask"].value in node.reads for node in nodes)


def _padding(ports: dict[str, Port], logits: Port, body: Body, counts_mask: bool) -> Padding:
    """GroupQueryAttention pads on the right, where any other reader of the mask would look for the newest token."""
    if not any(node.function is group_query_attention for node in body.numbered):
        return "left" if "attention_mask" in ports and "position_ids" in ports else None
    without_lengths = [
        replace(node, inputs=node.inputs[:_LAST_POSITIONS] + node.inputs[_SINES + 1 :])
        if node.function is group_query_attention
        else node
        for node in body.nodes
    ]
    return "right" if counts_mask and not _reads_mask(ports, needed(without_lengths, [logits.value])) else None


def _position_tables(ports: dict[str, Port], body: Body) -> list[int]:
    """Those in which position_ids are looked up."""
    positions: set[int | None] = {ports["position_ids"].value} if "position_ids" in ports else set()
    for node in body.numbered:
        if node.function is reshape and node.inputs[0] in positions:
            positions.update(node.outputs)
    lookups = [node for node in body.numbered if node.function is gather and not node.attributes.get("axis")]
    return [node.reads[0] for node in lookups if node.inputs[1] in positions]


def _most_positions(ports: dict[str, Port], body: Body, attentions: list[OnnxNode], states: list[State]) -> int | None:
    """As far as the rotary or learned tables reach, and any cache of a fixed size."""
    tables = [value for node in attentions for value in node.inputs[_COSINES:][:1] if value is not None]
    tables += [node.reads[2] for node in body.nodes if node.function in (rotary, multimodal_rotary)]
    tables += _position_tables(ports, body)
    limits: list[Any] = [body.constants[value].shape[0] for value in tables if value in body.constants]
    limits += [each.shape[each.length_axis] for each in states if each.length_axis is not None and not each.window]
    return min((each for each in limits if isinstance(each, int)), default=None)


def _longest_short(body: Body, attentions: list[OnnxNode]) -> int | None:
    """The constant that the total length is compared with, where an If chooses the tables."""
    sources = {value: node for node in body.nodes for value in node.outputs}
    tables = {value for node in attentions for value in node.inputs[_COSINES:][:1]}
    for choice in (node for node in body.nodes if node.function is if_ and tables.intersection(node.outputs)):
        comparison = sources.get(choice.inputs[0])
        if comparison and (bound := body.constants.get(comparison.reads[-1])) is not None and bound.size == 1:
            return int(concrete(bound).item())
    return None


def _tensor(name: str, port: Port) -> TensorType:
    if not isinstance(port.type, TensorType):
        raise Unsupported(f"a language model takes tensors, and its input {name!r} is {port.type}")
    return port.type


def _state(past: str, present: str, declared: TensorType, batch: Axis, attention: OnnxNode | None) -> State:
    if not (shape := declared.shape):
        raise Unsupported(f"its cache {past!r} declares no shape")
    if attention:
        evicts = attention.attributes.get("sliding_window_cache")
        window = attention.attributes.get("local_window_size", 0) if evicts else 0
        return State(past, present, declared.dtype, shape, 0, 2, True, window)
    batch_axis = shape.index(batch) if isinstance(batch, str) and batch in shape else 0
    free = [at for at, size in enumerate(shape) if at != batch_axis and not isinstance(size, int)]
    length_axis = len(shape) - 2 if len(shape) - 2 in free else next(iter(free), None)
    return State(past, present, declared.dtype, shape, batch_axis, length_axis, length_axis is None, 0)


def _head_size(node: OnnxNode) -> HeadSize:
    query, attributes = node.inputs[_QUERY], node.attributes
    assert query is not None
    heads = attributes["num_heads"] + (2 * attributes["kv_num_heads"] if node.inputs[_KEY] is None else 0)
    return HeadSize(query, heads)
