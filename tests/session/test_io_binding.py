import gc

import numpy as np
import onnx
import pytest
from small_models import assert_same, model, normal

import ggml_py as gg
from ggml_py.backends.memory import DeviceArray

DECODER = model(
    """g (float[1,3] token, float[n,3] past) => (float[3] mean, float[?,3] present) {
    key = Tanh(token)
    present = Concat<axis = 0>(past, key)
    mean = ReduceMean<keepdims = 0>(present, zero)
}""",
    zero=np.array([0]),
)
NEGATE = model("g (float[n] x) => (float[n] y, float[n] x) { y = Neg(x) }")


def test_a_cache_stays_on_the_device_between_runs(device):
    session, tokens = gg.InferenceSession(DECODER, device=device), normal(6, 3)
    keys, caches = np.tanh(tokens), [gg.OrtValue.ortvalue_from_numpy(normal(0, 3), "gpu")]
    binding = session.io_binding()
    binding.bind_output("present", "gpu")
    binding.bind_output("mean")
    for step in range(6):
        binding.bind_cpu_input("token", tokens[step : step + 1])
        binding.bind_ortvalue_input("past", caches[-1])
        session.run_with_iobinding(binding)
        cache, mean = binding.get_outputs()
        caches.append(cache)
        assert (cache.shape(), cache.device_name(), mean.device_name()) == ([step + 1, 3], "gpu", "cpu")
        assert isinstance(cache.content, DeviceArray) == (device == "gpu")
        assert_same(mean.numpy(), keys[: step + 1].mean(0))
    assert_same(binding.copy_outputs_to_cpu(), [keys, keys.mean(0)])
    # An earlier cache can be continued another way, as in a beam search, and that leaves the later ones as they are.
    assert_same(session.run(["present"], {"token": tokens[:1], "past": caches[2]}), [keys[[0, 1, 0]]])
    assert_same([cache.numpy() for cache in caches], [keys[:length] for length in range(7)])


def test_a_value_passes_from_one_session_to_another(device):
    binding = (first := gg.InferenceSession(NEGATE, device=device)).io_binding()
    binding.bind_cpu_input("x", normal(4))
    binding.bind_output("y", "gpu")
    first.run_with_iobinding(binding)
    for other in device, "cpu":
        (y,) = gg.InferenceSession(NEGATE, device=other).run_with_ort_values(["y"], {"x": binding.get_outputs()[0]})
        assert_same(y.numpy(), normal(4))


def left_on_device(session, x):
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    for output in session.get_outputs():
        binding.bind_output(output.name, "gpu")
    session.run_with_iobinding(binding)
    return binding.get_outputs()


def test_ggmls_operators_take_what_the_generated_kernels_left(gpu):
    first = model("g (float[n] x) => (float[n] y, int64[n] ids) { y = Abs(x)  ids = Cast<to = 7>(y) }")
    second = model("g (float[n] y, int64[n] ids) => (float[n] z, int64[n] n) { z = Gather(y, ids)  n = Neg(ids) }")
    y, ids = left_on_device(gg.InferenceSession(first, device=gpu), x := normal(20))
    assert isinstance(ids.content, DeviceArray)
    actual = gg.InferenceSession(second, device=gpu, kernels="ggml").run(None, {"y": y, "ids": ids})
    assert_same(actual, [abs(x)[np.int64(abs(x))], -np.int64(abs(x))])


def test_a_result_in_a_collected_cycle_leaves_its_memory_usable(gpu):
    session = gg.InferenceSession(NEGATE, device=gpu)
    cycle = left_on_device(session, normal(4))
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert_same(left_on_device(session, normal(4))[0].numpy(), -normal(4))


def test_raw_addresses(device):
    session, x, y = gg.InferenceSession(NEGATE, device=device), normal(4), np.zeros(4, np.float32)
    binding = gg.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, [4], y.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        assert_same(y, -x)


@pytest.mark.parametrize("place", ["cpu", "gpu"])
def test_bound_values_are_read_and_written_on_each_run(device, place):
    session, x = gg.InferenceSession(NEGATE, device=device), gg.OrtValue.ortvalue_from_numpy(normal(4), place)
    y, binding = gg.OrtValue.ortvalue_from_shape_and_type([4], np.float32, place), session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    binding.bind_output("x", "gpu")
    session.run_with_iobinding(binding)
    x.update_inplace(normal(4, seed=1))
    assert_same([value.numpy() for value in binding.get_outputs()], [-normal(4), normal(4)])
    session.run_with_iobinding(binding)
    assert_same(y.numpy(), -normal(4, seed=1))


def test_what_a_value_says_of_itself():
    value = gg.OrtValue.ortvalue_from_numpy(array := np.zeros((2, 3), np.int64))
    assert (value.data_type(), value.element_type(), value.tensor_size_in_bytes()) == ("tensor(int64)", 7, 48)
    assert (value.is_tensor(), value.has_value(), value.is_tensor_sequence()) == (True, True, False)
    assert value.data_ptr() == array.ctypes.data


def test_misuse():
    session = gg.InferenceSession(NEGATE, device="cpu")
    binding = session.io_binding()
    binding.bind_cpu_input("x", normal(4))
    for message, call in {
        "no output is bound": lambda: session.run_with_iobinding(binding),
        "no outputs before": binding.get_outputs,
        "no input named 'z'": lambda: binding.bind_cpu_input("z", 1),
        "no output named": lambda: binding.bind_output("z"),
        "expected an OrtValue": lambda: binding.bind_ortvalue_input("x", normal(4)),
        "no address": lambda: binding.bind_input("x", "cpu", 0, np.float32, [4], 0),
        "host memory": lambda: binding.bind_input("x", "gpu", 0, np.float32, [4], 64),
        "shape": lambda: gg.OrtValue.ortvalue_from_shape_and_type([-1], np.float32),
        "numpy array": lambda: gg.OrtValue.ortvalue_from_numpy([1]),
    }.items():
        with pytest.raises(gg.Error, match=message):
            call()
    binding.bind_ortvalue_output("y", gg.OrtValue.ortvalue_from_numpy(normal(3)))
    with pytest.raises(gg.InvalidArgument, match=r"output 'y' is float32\[4\], and its buffer float32\[3\]"):
        session.run_with_iobinding(binding)


def test_feeds_are_still_checked_after_many_runs(device):
    session = gg.InferenceSession(DECODER, device=device)
    binding, token = session.io_binding(), normal(1, 3)
    binding.bind_output("mean")
    binding.bind_cpu_input("token", token)
    for name, wrong in (("token", normal(1, 4)), ("past", gg.OrtValue.ortvalue_from_numpy(normal(2, 4), "gpu"))):
        binding.bind_ortvalue_input("past", gg.OrtValue.ortvalue_from_numpy(normal(2, 3), "gpu"))
        for _ in range(4):
            token += 1
            session.run_with_iobinding(binding)
            assert_same(binding.copy_outputs_to_cpu(), [np.concatenate([normal(2, 3), np.tanh(token)]).mean(0)])
        binding.bind_cpu_input(name, wrong)
        with pytest.raises(gg.InvalidArgument, match=f"input '{name}' must have shape"):
            session.run_with_iobinding(binding)
        binding.bind_cpu_input("token", token)
    binding.clear_binding_inputs()
    with pytest.raises(gg.InvalidArgument, match="nothing is fed"):
        session.run_with_iobinding(binding)
