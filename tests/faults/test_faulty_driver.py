import gc
import itertools
import warnings

import numpy as np
import pytest
from fault_trials import Driver, alone, assert_right, assert_works

import ggml_py as gg
from benchmarks.load import NETWORK, feeds_for
from ggml_py import ort
from ggml_py.backends.vulkan.device import gpu_for
from ggml_py.cli.__main__ import main


class Session:
    """Our own kernels. Each try compiles them anew."""

    feeds = feeds_for(2, 5)

    def __init__(self):
        gpu_for.cache_clear()
        self.session = gg.InferenceSession(NETWORK, device="gpu")

    def use(self):
        for _ in ("record", "replay"):
            assert_works(self.session, self.feeds)


class Script:
    """ggml's kernels."""

    def __init__(self):
        self.backend = gg.Backend("gpu")

    def use(self):
        with gg.Context() as ctx:
            x = np.arange(64 * 64, dtype=np.float32).reshape(64, 64) % 7
            product = ctx.mul_mat(ctx.tensor(x), ctx.cont(ctx.transpose(ctx.tensor(x))))
            np.testing.assert_array_equal(self.backend.evaluate(product), x.T @ x.T)


USERS = {"session": Session, "script": Script}


def refusing_each_call(path, kind):
    driver = Driver(path)
    gg.Backend("gpu")
    # A discrete GPU makes its staging buffer at some point of the first round. A leak would show in both.
    assert any(len(set(held_after_each_refusal(driver, kind))) == 1 for _ in range(2))


def held_after_each_refusal(driver, kind):
    refusals, held = 0, []
    for call in itertools.count(1):
        driver.refuse_in, user = call, None
        try:
            user = USERS[kind]()
            user.use()
        except gg.OutOfMemory:
            refusals += 1
        was_refused, driver.refuse_in = driver.refuse_in <= 0, 0
        (user or USERS[kind]()).use()
        del user
        gc.collect()
        held.append((driver.objects, driver.bytes))
        if not was_refused:
            break
    assert len(held) > 20 and (refusals or kind == "session")  # a session tries again by itself
    return held


@pytest.mark.parametrize("kind", USERS)
def test_any_one_call_may_run_out_of_memory(driver, kind):
    alone(refusing_each_call, driver, kind)


def within_a_budget(path):
    driver = Driver(path)
    session, small, large = gg.InferenceSession(NETWORK, device="gpu"), feeds_for(1, 40), feeds_for(32, 128)
    assert_works(session, small)  # a batch of 1 has a program of its own
    at_first = driver.bytes
    for driver.budget in itertools.count(at_first, 1 << 20):
        try:
            outputs = session.run(None, large)
            break
        except gg.OutOfMemory:
            assert driver.bytes < at_first  # it keeps nothing of the failed run from other sessions
            assert_works(session, small)
    assert driver.budget > at_first + (4 << 20)
    assert_right(outputs, large)
    # Slightly more fits only without the room that is usually left for growth.
    driver.budget = driver.bytes * 21 // 20
    assert_works(session, feeds_for(32, 130))


def test_a_smaller_run_fits_after_the_device_was_full(driver):
    alone(within_a_budget, driver)


def failing_with_a_new_program(path):
    driver, x = Driver(path), np.ones((1 << 16, 64), np.float32)
    project = gg.jit(lambda x: x @ np.full((64, 4096), int(x.shape[0]), np.float32), device="gpu")
    assert project(x[:64])[0, 0] == 64 * 64
    driver.budget = driver.bytes
    with pytest.raises(gg.OutOfMemory):
        project(x)
    assert project(x[:64])[0, 0] == 64 * 64


def test_a_program_that_never_ran_gives_its_weights_back(driver):
    alone(failing_with_a_new_program, driver)


def losing_the_device(path, kind, call):
    driver, user = Driver(path), USERS[kind]()
    driver.lose_in = call
    with pytest.raises(gg.DeviceError, match="the GPU was lost"):
        while True:
            user.use()
    for again in (user.use, lambda: USERS[kind]().use()):
        with pytest.raises(gg.DeviceError, match="the GPU was lost"):
            again()
    assert_works(gg.InferenceSession(NETWORK, device="cpu"), feeds_for(2, 5))


@pytest.mark.parametrize(("kind", "call"), [("session", 1), ("session", 3), ("session", 9), ("script", 4)])
def test_a_lost_device(driver, kind, call):
    alone(losing_the_device, driver, kind, call)


def using_a_gpu_that_does_not_start(path):
    Driver(path).is_too_old = 1
    gg.Device.is_software = False
    assert main(["devices"]) == 0
    with warnings.catch_warnings(record=True) as said:
        assert ort.get_available_providers() == ["CPUExecutionProvider"]
        assert_works(gg.InferenceSession(NETWORK), feeds_for(2, 5))
        assert gg.jit(lambda x: x + x)(np.ones(1, np.float32)) == 2
    assert len(said) == 1 and "ErrorFeatureNotPresent" in str(said[0].message)
    with pytest.raises(gg.DeviceError, match="does not start"):
        gg.InferenceSession(NETWORK, device="gpu")


def test_auto_takes_the_cpu_where_ggml_refuses_the_gpu(driver):
    listing = alone(using_a_gpu_that_does_not_start, driver)
    assert "auto takes cpu" in listing and "ErrorFeatureNotPresent" in listing
