"""One OrtValue as an input and an output: a cache is updated in place, where nothing else can tell."""

import math
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from small_models import assert_same, model, normal

import ggml_py as gg
from ggml_py.compiler.modes import Mode, Retry
from ggml_py.runtime.program import Program
from ggml_py.runtime.runtime import Runtime

SHAPE = (2, 40, 64)
WRITE = "key = Tanh(new) present = TensorScatter(past, key, at)"


def cache_model(body=WRITE, inputs="", outputs="", **initializers):
    ports = f"float[2,40,64] past, float[2,1,64] new, int64[2] at {inputs}"
    return model(f"g ({ports}) => (float[2,40,64] present {outputs}) {{ {body} }}", opset=24, **initializers)


def reference(proto, feeds):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)


def step_feeds(step):
    return {"new": normal(2, 1, 64, seed=step + 1), "at": np.array([step, 39 - 2 * step])}


def bind(session, feeds, shared, place="cpu"):
    """`shared` has the value of each output that has one. The others are allocated."""
    binding = session.io_binding()
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
        if isinstance(feed, gg.OrtValue):
            binding.bind_ortvalue_input(name, feed)
    for output in session.get_outputs():
        binding.bind_output(output.name, place)
        if output.name in shared:
            binding.bind_ortvalue_output(output.name, shared[output.name])
    return binding


def largest_write(session, binding):
    steps = session._runtime.explain(lambda: session.run_with_iobinding(binding))
    return max(math.prod(map(int, re.findall(r"\d+", step.what.rpartition("[")[2]))) for step in steps)


@pytest.fixture(params=["cpu", "gpu"])
def place(request):
    return request.param


@pytest.fixture
def plans(monkeypatch):
    made, compile_ = [], Runtime.compile
    monkeypatch.setattr(Runtime, "compile", lambda *arguments: made.append(compile_(*arguments)) or made[-1])
    return made


def test_one_plan_writes_each_position_and_copies_nothing(device, place, plans):
    proto = cache_model(f"{WRITE} y = ReduceSum(present, one)", outputs=", float[2,1,64] y", one=np.array([1]))
    session, expected = gg.InferenceSession(proto, device=device), normal(*SHAPE)
    cache = gg.OrtValue.ortvalue_from_numpy(expected.copy(), place)
    for step in range(6):
        binding = bind(session, step_feeds(step) | {"past": cache}, {"present": cache})
        session.run_with_iobinding(binding)
        expected, y = reference(proto, step_feeds(step) | {"past": expected})
        assert_same(binding.copy_outputs_to_cpu(), [expected, y])
    assert len(plans) == 1
    crosses_the_bus = (device, place) == ("gpu", "cpu")
    assert (largest_write(session, binding) == math.prod(SHAPE)) == crosses_the_bus
    assert_same(cache.numpy(), expected)


@pytest.mark.parametrize("key", ["Cast<to = 10>(new)", "Neg(half)"])
def test_a_cache_of_16_bits(device, key):
    ports = "float16[2,40,64] past, float[2,1,64] new, int64[2] at"
    body = f"half = Cast<to = 10>(new) key = {key} present = TensorScatter(past, key, at)"
    proto = model(f"g ({ports}) => (float16[2,40,64] present) {{ {body} }}", opset=24)
    session, past = gg.InferenceSession(proto, device=device), normal(*SHAPE).astype(np.float16)
    cache = gg.OrtValue.ortvalue_from_numpy(past, "gpu")
    binding = bind(session, step_feeds(1) | {"past": cache}, {"present": cache})
    assert largest_write(session, binding) < past.size
    assert_same([cache.numpy()], reference(proto, step_feeds(1) | {"past": past}))


def test_a_feed_that_is_not_the_output_is_left_alone(device, place):
    session, feeds = gg.InferenceSession(cache_model(), device=device), step_feeds(1)
    past, present = (gg.OrtValue.ortvalue_from_numpy(normal(*SHAPE), place) for _ in range(2))
    session.run_with_iobinding(bind(session, feeds | {"past": past}, {"present": present}))
    assert_same(
        [past.numpy(), present.numpy()], [normal(*SHAPE), *reference(cache_model(), feeds | {"past": past.numpy()})]
    )


@pytest.mark.parametrize("fault", [Retry(Mode.SAFE), MemoryError()], ids=["retry", "memory"])
def test_a_run_is_repeated_after_it_has_written(device, place, fault, monkeypatch):
    faults, run = [fault], Program.run

    def failing_once(*arguments):
        results = run(*arguments)
        if faults:
            raise faults.pop()
        return results

    monkeypatch.setattr(Program, "run", failing_once)
    session, cache = (
        gg.InferenceSession(cache_model(), device=device),
        gg.OrtValue.ortvalue_from_numpy(normal(*SHAPE), place),
    )
    session.run_with_iobinding(bind(session, step_feeds(1) | {"past": cache}, {"present": cache}))
    assert not faults
    assert_same([cache.numpy()], reference(cache_model(), step_feeds(1) | {"past": normal(*SHAPE)}))


def test_a_value_that_the_first_mode_cannot_carry(device, plans):
    """The CPU rounds the activations to bytes with float16 scales, and a GPU the weights to float16."""
    weights, settings = normal(64, 64) * 1e6, {"weights": "q8_0"} if device == "cpu" else {"precision": "fast"}
    proto = cache_model("key = MatMul(new, w) present = TensorScatter(past, key, at)", w=weights)
    session = gg.InferenceSession(proto, device=device, **settings)
    cache, feeds = gg.OrtValue.ortvalue_from_numpy(normal(*SHAPE), "gpu"), step_feeds(1)
    feeds["new"] *= 1e8
    session.run_with_iobinding(bind(session, feeds | {"past": cache}, {"present": cache}))
    assert len({plan.mode for plan in plans}) > 1 and all(plan.stages[0].aliases for plan in plans)
    (expected,) = reference(proto, feeds | {"past": normal(*SHAPE)})
    np.testing.assert_allclose(cache.numpy(), expected, atol=0.02 * abs(expected).max())
    np.testing.assert_array_equal(cache.numpy()[:, 2:37], expected[:, 2:37])


LATER = "found = NonZero(new) count = Size(found) big = Cast<to = 1>(count)"  # an eager node, which ends a segment
OTHER_READERS = {
    "a node": f"{WRITE} y = Add(past, present)",
    "an output": f"{WRITE} y = Identity(past)",
    "a second name": f"{WRITE} y = Identity(present)",
    "a second update": f"{WRITE} y = TensorScatter(past, new, at)",
    "the update": "key = ReduceSum(past, one) present = TensorScatter(past, key, at) y = Neg(present)",
    "a later segment": f"{WRITE} {LATER} y = Add(past, big)",
    "none, in a later segment": f"{LATER} key = Add(new, big) present = TensorScatter(past, key, at) y = Neg(present)",
    "an earlier loop": f"""y = Loop(never, , past)
        <body = b (int64 i, bool c, float[2,40,64] s) => (bool d, float[2,40,64] t)
        {{ d = Identity(c) t = Identity(s) }}> {LATER} key = Add(new, big) present = TensorScatter(past, key, at)""",
}


@pytest.mark.parametrize("body", OTHER_READERS.values(), ids=OTHER_READERS)
def test_other_readers_see_the_old_cache(device, place, body):
    proto = cache_model(body, outputs=", float[2,40,64] y", one=np.array([1]), never=np.array(0))
    session, past = gg.InferenceSession(proto, device=device), normal(*SHAPE)
    cache, kept, expected = gg.OrtValue.ortvalue_from_numpy(past.copy(), place), [], []
    for step in range(3):
        binding = bind(session, step_feeds(step) | {"past": cache}, {"present": cache}, place)
        session.run_with_iobinding(binding)
        past, y = reference(proto, step_feeds(step) | {"past": past})
        kept.append(binding.get_outputs()[1])
        expected.append(y)
    assert_same([value.numpy() for value in (cache, *kept)], [past, *expected])


@pytest.mark.parametrize("how", ["the value", "its content"])
def test_one_cache_as_two_inputs(device, place, how):
    proto = cache_model(f"{WRITE} y = Add(other, present)", ", float[2,40,64] other", ", float[2,40,64] y")
    session, cache = gg.InferenceSession(proto, device=device), gg.OrtValue.ortvalue_from_numpy(normal(*SHAPE), place)
    binding = bind(session, step_feeds(1) | {"past": cache}, {"present": cache})
    binding.bind_cpu_input("other", cache if how == "the value" else cache.content)
    session.run_with_iobinding(binding)
    expected = reference(proto, step_feeds(1) | {"past": normal(*SHAPE), "other": normal(*SHAPE)})
    assert_same(binding.copy_outputs_to_cpu(), expected)


def test_a_feed_that_is_a_view_of_the_cache():
    proto = cache_model(f"{WRITE} y = Add(row, present)", ", float[64] row", ", float[2,40,64] y")
    session, array = gg.InferenceSession(proto, device="cpu"), normal(*SHAPE)
    feeds = step_feeds(1) | {"past": array, "row": array[0, 1]}
    expected, cache = reference(proto, feeds), gg.OrtValue.ortvalue_from_numpy(array)
    session.run_with_iobinding(binding := bind(session, feeds | {"past": cache}, {"present": cache}))
    assert_same(binding.copy_outputs_to_cpu(), expected)


def test_a_value_that_shares_the_memory_stays_valid(device):
    session, cache = (
        gg.InferenceSession(cache_model(), device=device),
        gg.OrtValue.ortvalue_from_numpy(normal(*SHAPE), "gpu"),
    )
    binding = bind(session, step_feeds(1) | {"past": cache}, {"present": cache})
    kept = gg.OrtValue(cache.content, "gpu")
    assert largest_write(session, binding) == math.prod(SHAPE)
    assert largest_write(session, binding) < math.prod(SHAPE)  # the first run gave the cache memory of its own
    assert_same(kept.numpy(), normal(*SHAPE))
    assert_same([cache.numpy()], reference(cache_model(), step_feeds(1) | {"past": normal(*SHAPE)}))


def test_a_read_only_array_is_not_written():
    session, array = gg.InferenceSession(cache_model(), device="cpu"), normal(*SHAPE)
    array.flags.writeable = False
    cache = gg.OrtValue.ortvalue_from_numpy(array)
    with pytest.raises(gg.InvalidArgument, match="read-only"):
        session.run_with_iobinding(bind(session, step_feeds(1) | {"past": cache}, {"present": cache}))
    assert_same(array, normal(*SHAPE))


def test_indices_on_the_device_stay_there(device):
    session = gg.InferenceSession(cache_model(), device=device, host="forbid")
    feeds = step_feeds(1) | {"past": normal(*SHAPE)}
    values = {name: gg.OrtValue.ortvalue_from_numpy(feed, "gpu") for name, feed in feeds.items()}
    session.run_with_iobinding(bind(session, values, {"present": values["past"]}))
    assert_same([values["past"].numpy()], reference(cache_model(), feeds))


def test_group_query_attention_decodes_in_place(device, plans):
    proto = model(
        """g (float[1,n,64] q, float[1,n,32] k, float[1,n,32] v, float[1,2,24,16] past_k, float[1,2,24,16] past_v,
            int32[1] last, int32 total) => (float[1,n,64] y, float[1,2,24,16] present_k, float[1,2,24,16] present_v) {
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
            q, k, v, past_k, past_v, last, total)
    }"""
    )
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    session, pasts, total = gg.InferenceSession(proto, device=device), list(normal(2, 1, 2, 24, 16)), 0
    keys, values = (gg.OrtValue.ortvalue_from_numpy(past.copy(), "gpu") for past in pasts)
    for steps in [3] + [1] * 12:
        total += steps
        feeds = {name: normal(1, steps, width, seed=total + ord(name)) for name, width in zip("qkv", (64, 32, 32))}
        feeds |= {"last": np.int32([total - 1]), "total": np.array(total, np.int32)}
        binding = bind(session, feeds | {"past_k": keys, "past_v": values}, {"present_k": keys, "present_v": values})
        session.run_with_iobinding(binding)
        y, *presents = reference(proto, feeds | dict(zip(["past_k", "past_v"], pasts)))
        for past, present in zip(pasts, presents):  # a shared buffer's spare room is left alone
            past[:, :, :total] = present[:, :, :total]
        assert_same(binding.copy_outputs_to_cpu(), [y, *pasts])
    assert len(plans) == 2
    assert largest_write(session, binding) < keys.numpy().size


def test_an_update_of_what_was_computed_before_a_host_step(device):
    proto = model(
        """g (float[1,400,64] past, float[2,2] m, float[1,1,64] new) => (float[1,400,64] y) {
        cache = Tanh(past) bent = Tanh(m) factor = Det(bent) key = Mul(new, factor)
        y = TensorScatter(cache, key)
    }""",
        opset=24,
    )
    feeds = {"past": normal(1, 400, 64), "m": normal(2, 2), "new": normal(1, 1, 64)}
    session, expected = gg.InferenceSession(proto, device=device), np.tanh(feeds["past"])
    expected[:, 0] = feeds["new"][:, 0] * np.linalg.det(np.tanh(feeds["m"]))
    binding = bind(session, feeds, {})
    binding.bind_output("y", "gpu")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [expected])


@pytest.mark.parametrize("change", ["kept", "updated", "replaced", "second input", "in a list", "other output"])
def test_what_changes_after_many_runs_of_one_binding_is_seen(device, place, change):
    body = f"{WRITE} first = SequenceAt(more, zero) sum = Add(other, first) y = Add(sum, present)"
    inputs = ", float[2,40,64] other, seq(float[2,40,64]) more"
    proto = cache_model(body, inputs, ", float[2,40,64] y", zero=np.array(0))
    session, past, other = gg.InferenceSession(proto, device=device), normal(*SHAPE), normal(*SHAPE, seed=9)
    cache, more = gg.OrtValue.ortvalue_from_numpy(past.copy(), place), [other]
    sequence = more if change == "in a list" else gg.OrtValue(more)
    binding = bind(session, {"past": cache, "other": other, "more": sequence}, {"present": cache})

    def step(number, past, other, first):
        for name, feed in step_feeds(number).items():
            binding.bind_cpu_input(name, feed)
        session.run_with_iobinding(binding)
        expected = reference(proto, step_feeds(number) | {"past": past, "other": other, "more": [first]})
        assert_same(binding.copy_outputs_to_cpu(), expected)
        return expected[0]

    for number in range(4):
        past = step(number, past, other, other)
    first, untouched = other, None
    if change == "kept" and place == "gpu":
        untouched = gg.OrtValue(cache.content, "gpu"), past
    elif change == "updated":
        cache.update_inplace(past := normal(*SHAPE, seed=5))
    elif change == "replaced":
        untouched = gg.OrtValue.ortvalue_from_numpy(-past, place), -past
        binding.bind_ortvalue_input("past", untouched[0])
        past = -past
    elif change == "second input":
        binding.bind_ortvalue_input("other", cache)
        other = past
    elif change == "in a list":
        more[0], first = cache, past
    elif change == "other output":
        untouched = cache, past
        binding.bind_output("present", place)
    step(4, past, other, first)
    if untouched:
        assert_same(untouched[0].numpy(), untouched[1])
