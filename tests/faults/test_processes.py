"""fork, exit and Ctrl-C."""

import atexit
import gc
import itertools
import os
import queue
import signal
import sys
import threading
import time
import traceback

import numpy as np
import pytest
from fault_trials import alone, assert_works
from platforms import WINDOWS, mapped_files, needs_fork

import ggml_py as gg
from benchmarks.load import NETWORK, feeds_for, model
from ggml_py.raw import ffi, libraries

FEEDS = feeds_for(16, 70)  # enough work for a team of threads


def in_daemon(work):
    """Repeats `work`. Returns once it has been done."""
    done = threading.Event()

    def repeat():
        while True:
            work()
            done.set()

    threading.Thread(target=repeat, daemon=True).start()
    assert done.wait(300)


def in_fork(work):
    """The child leaves by a full exit, which runs destructors."""
    if (child := os.fork()) == 0:
        work()
        sys.exit(7)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 7, status


def scripted(device):
    """A back end, a graph and its result, which is to be 4."""
    backend, ctx = gg.Backend(device, threads=2), gg.Context()
    result = ctx.sqr(ctx.tensor(np.full(1 << 16, 2, np.float32)))
    backend.alloc(ctx)
    return backend, ctx.graph(result), result


def forking_in_mid_run():
    session, (backend, graph, result) = gg.InferenceSession(NETWORK, device="cpu", threads=2), scripted("cpu")
    lengths = itertools.count(2)

    def load_and_run():
        assert_works(gg.InferenceSession(NETWORK, device="cpu", threads=2), feeds_for(16, next(lengths)))

    def use_all():
        assert_works(session, FEEDS)
        backend.compute(graph)
        assert result.numpy()[0] == 4
        in_daemon(load_and_run)

    assert_works(session, FEEDS)
    in_daemon(lambda: session.run(None, FEEDS))
    in_daemon(lambda: backend.compute(graph))
    in_daemon(lambda: gg.InferenceSession(NETWORK, device="cpu", threads=2).run(None, FEEDS))
    for _ in range(6):
        in_fork(use_all)


@needs_fork
def test_a_child_forked_in_mid_run_works_on_the_cpu():
    alone(forking_in_mid_run, PYTHONWARNINGS="ignore")


def forking_with_a_gpu():
    session, (backend, graph, result) = gg.InferenceSession(NETWORK, device="gpu"), scripted("gpu")
    binding = session.io_binding()
    binding.bind_output("y", "gpu")
    for name, value in FEEDS.items():
        binding.bind_cpu_input(name, value)
    session.run_with_iobinding(binding)
    backend.compute(graph)

    def use_all():
        for use in (
            lambda: session.run(None, FEEDS),
            lambda: gg.InferenceSession(NETWORK, device="gpu"),
            lambda: binding.get_outputs()[0].numpy(),
            lambda: backend.compute(graph),
            lambda: backend.device.memory,
            result.numpy,
        ):
            with pytest.raises(gg.DeviceError, match="forked after Vulkan had started"):
                use()
        session.close()
        backend.close()
        gc.collect()
        assert_works(gg.InferenceSession(NETWORK, device="cpu"), FEEDS)

    in_daemon(lambda: session.run(None, FEEDS))
    for _ in range(2):
        in_fork(use_all)
    assert_works(session, FEEDS)
    assert result.numpy()[0] == 4


@needs_fork
def test_a_child_is_refused_the_gpu_and_leaves_the_parents_alone(gpu):
    alone(forking_with_a_gpu, PYTHONWARNINGS="ignore")


def forking_first():
    assert_works(gg.InferenceSession(NETWORK, device="cpu"), FEEDS)
    in_fork(lambda: assert_works(gg.InferenceSession(NETWORK, device="gpu"), FEEDS))


@needs_fork
def test_a_child_forked_before_vulkan_started_has_the_gpu(gpu):
    alone(forking_first, PYTHONWARNINGS="ignore")


def exiting_in_mid_run(device):
    global alive
    session, (backend, graph, _) = gg.InferenceSession(NETWORK, device=device), scripted(device)
    alive = [session, scripted(device), gg.jit(lambda x: x + 1, device=device)]
    alive += [alive, alive[2](np.ones(3))]
    large = feeds_for(64, 128)
    in_daemon(lambda: session.run(None, large))
    in_daemon(lambda: backend.compute(graph))
    in_daemon(lambda: gg.InferenceSession(NETWORK, device=device).run(None, FEEDS))


def test_exit_with_live_objects_and_daemon_threads_in_mid_run(device):
    alone(exiting_in_mid_run, device)


def working_after_main(device):
    def work():
        assert_works(gg.InferenceSession(NETWORK, device=device), feeds_for(2, 5))
        print("worked")

    def serve():
        requests.get()()
        requests.task_done()

    requests = queue.Queue()
    threading.Thread(target=serve, daemon=True).start()
    threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
    atexit.register(lambda: (requests.put(work), requests.join(), work()))


def test_threads_and_exit_handlers_work_after_the_main_thread_has_ended(device):
    assert alone(working_after_main, device) == "worked\n" * 3


# The device computes an index, and so must report a bad one.
LOOKUP = model(
    """g (float[n, 64] x, int64 shift) => (float[n, 64] y) {
        scores = MatMul(x, w)
        best = ArgMax<axis = 1, keepdims = 0>(scores)
        at = Add(best, shift)
        y = Gather(w, at)
    }""",
    w=np.eye(64, dtype=np.float32),
)


def interrupted_at(moment, work):
    """Python raises KeyboardInterrupt as a function starts or a call returns. Returns how many such moments passed."""
    passed = 0

    def count(frame, event, _):
        nonlocal passed
        callers = (caller.f_code.co_name for caller, _ in traceback.walk_stack(frame))
        passed += event in ("call", "c_return")
        if passed >= moment and event in ("call", "c_return") and "run" in callers:
            raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        work()
    except (KeyboardInterrupt, gg.OutOfRange):
        pass
    finally:
        sys.setprofile(None)
    return passed


def interrupting_everywhere(device, tries):
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that strikes a destructor

    def feeds(rows, shift=0):
        return {"x": np.eye(64, dtype=np.float32)[np.arange(rows) % 64], "shift": np.array(shift)}

    def attempt(moment, earlier_sizes, shift):
        session = gg.InferenceSession(LOOKUP, device=device)
        for rows in earlier_sizes:
            session.run(None, feeds(rows))
        passed = interrupted_at(moment, lambda: session.run(None, feeds(40, shift)))
        for rows in (40, 33):
            np.testing.assert_array_equal(session.run(None, feeds(rows))[0], feeds(rows)["x"], f"at {moment}")
        return passed

    for case in (([], 0), ([33], 0), ([40], 64)):  # the first run, a new shape, and a run that is to fail
        attempt(np.inf, *case)
        for moment in np.unique(np.linspace(0, attempt(np.inf, *case), tries, dtype=int)):
            attempt(moment, *case)


@pytest.mark.parametrize("tries", [25, pytest.param(1000, marks=pytest.mark.slow)])
def test_ctrl_c_anywhere_leaves_the_session_usable(device, tries):
    alone(interrupting_everywhere, device, tries)


def press_ctrl_c():
    # Windows too runs the handler on another thread than the main one. There, `os.kill` would end the process.
    signal.raise_signal(signal.SIGINT) if WINDOWS else os.kill(os.getpid(), signal.SIGINT)


def interrupting_by_signal(device):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    session = gg.InferenceSession(NETWORK, device=device)
    for delay in (0.01, 0.03, 0.1):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, press_ctrl_c).start()
            for _ in range(2000):
                session.run(None, FEEDS)
            time.sleep(600)
        assert_works(session, FEEDS)


def test_a_real_ctrl_c(device):
    alone(interrupting_by_signal, device)


def closing_the_shim():
    ffi.dlclose(libraries._open("ggml-shim"))
    assert libraries.library_path("ggml-shim").name in {path.name for path in mapped_files()}


def test_a_library_outlives_its_handle_since_finalisers_call_it_at_exit():
    alone(closing_the_shim)
