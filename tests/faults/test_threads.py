import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from fault_trials import alone, assert_right, assert_works

import ggml_py as gg
from benchmarks.load import NETWORK, feeds_for, model
from ggml_py import array as xp
from ggml_py.backends import cpu
from ggml_py.backends.onednn.packing import Packer
from ggml_py.backends.vulkan.uploads import GpuWeights
from ggml_py.runtime import contexts, runtime
from ggml_py.runtime.attachments import Attachments
from ggml_py.runtime.program import Program

THREADS = 8
SHAPES = [(1, 1), (2, 5), (3, 7), (8, 40)]
ENDLESS = model("""g (float[n] x) => (float[n] y) {
    y = Loop("", "", x) <body = b (int64 i, bool go, float[n] a) => (bool go, float[n] next) { next = Tanh(a) }>
}""")


@pytest.fixture(autouse=True)
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.fixture(autouse=True)
def cores_to_spare(monkeypatch):
    """So that runs overlap on any machine."""
    monkeypatch.setattr(runtime, "default_threads", lambda: 1024)


def together(work):
    start = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda number: (start.wait(), work(number))[1], range(THREADS)))


def requests(number):
    """Read-only, so that numpy would refuse a write. One from native code shows against a second copy."""
    all_feeds = [feeds_for(*shape, seed=number) for shape in SHAPES * 2]
    for feeds in all_feeds:
        for value in feeds.values():
            value.flags.writeable = False
    return all_feeds


def test_eight_threads_on_one_session(device):
    session, sent = gg.InferenceSession(NETWORK, device=device), [requests(number) for number in range(THREADS)]

    def work(number):
        return [session.run(None, feeds) for feeds in sent[number]]

    while_tracing, once_traced = together(work), together(work)
    np.testing.assert_equal(once_traced, [work(number) for number in range(THREADS)])
    np.testing.assert_equal(sent, [requests(number) for number in range(THREADS)])
    for outputs, feeds in zip(itertools.chain(*while_tracing), itertools.chain(*sent)):
        assert_right(outputs, feeds)


W = np.random.default_rng(0).standard_normal((256, 256), np.float32) / 16


def two_layers(device, between, **settings):
    """`between` sees the hidden values on the host, in mid-run."""

    def network(x):
        hidden = xp.tanh(x @ W)
        return xp.on_host(lambda h: (between(h), h)[1], hidden, shape=hidden.shape, dtype=hidden.dtype) @ W + hidden

    return gg.jit(network, device=device, **settings)


def assert_two_layers(actual, x):
    hidden = np.tanh(x.astype(float) @ W)
    np.testing.assert_allclose(actual, hidden @ W + hidden, atol=1e-4)


def test_runs_overlap_on_one_copy_of_the_weights_and_give_a_lone_run_s_bits(device):
    meeting = [threading.Barrier(1)]
    network = two_layers(device, lambda _: meeting[0].wait(60))
    inputs = [np.random.default_rng(rows).standard_normal((rows, 256), np.float32) for rows in (40, 33, 50, 60)]
    for _ in range(2):  # the second time, the rows are known to vary
        one_by_one = [network(x) for x in inputs]
    meeting[0] = threading.Barrier(2)
    with (
        mock.patch.object(cpu, "_in_place", side_effect=AssertionError),
        mock.patch.object(GpuWeights, "_upload", side_effect=AssertionError),
        mock.patch.object(Packer, "_pack", side_effect=AssertionError),
        ThreadPoolExecutor(1) as pool,
    ):
        for first, second in itertools.permutations(range(len(inputs)), 2):
            other = pool.submit(network, inputs[second])
            np.testing.assert_equal([network(inputs[first]), other.result()], [one_by_one[first], one_by_one[second]])
    for pair in zip(one_by_one, inputs):
        assert_two_layers(*pair)


def call_with_interruption(pool, work, line, interruption):
    """Stops before that many lines of the pool's own code have run. Says whether there were so many."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            interruption()
        return trace if frame.f_code.co_filename == contexts.__file__ else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        pool.do(work, ())
    finally:
        sys.settrace(before)
    return next(lines) > line


def arrive_together(line):
    pool = contexts.ContextPool(2, lambda _: contexts.ExecutionContext({}))
    has_entered, may_leave, taken = threading.Event(), threading.Event(), []

    def stay(context):
        taken.append(context)
        has_entered.set()
        may_leave.wait(20)
        taken.remove(context)

    def overtake():
        other.submit(pool.do, stay, ())
        assert has_entered.wait(20)

    def work(context):
        sys.settrace(None)
        assert not has_entered.is_set() or (taken and taken != [context])

    with ThreadPoolExecutor(1) as other:
        try:
            return call_with_interruption(pool, work, line, overtake)
        finally:
            may_leave.set()


def test_two_callers_get_two_contexts_wherever_the_threads_switch():
    assert len(list(itertools.takewhile(arrive_together, itertools.count()))) > 5


def test_a_signal_handler_may_call_wherever_a_context_is_being_chosen():
    pool, used = contexts.ContextPool(2, lambda _: contexts.ExecutionContext({})), []
    line = 0
    while call_with_interruption(pool, used.append, line, lambda: pool.do(used.append, ())):
        line += 1
        assert len(used) == 2 * line and not any(context.callers for context in used)


def test_only_a_small_call_overtakes_when_the_cores_are_taken(monkeypatch):
    monkeypatch.setattr(runtime, "default_threads", lambda: 2)
    monkeypatch.setattr(runtime, "_FEWEST_CPU_RUNS", 1)
    started, may_end = threading.Event(), threading.Event()
    network = two_layers("cpu", lambda h: len(h) == 100 and (started.set(), may_end.wait(60)), threads=2)
    large, alike, small = (np.ones((rows, 256), np.float32) for rows in (100, 90, 2))
    network(alike)
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(network, large)
        assert started.wait(60)
        waiting = pool.submit(network, alike)
        with mock.patch.object(Packer, "_pack", side_effect=AssertionError):
            assert_two_layers(network(small), small)
        assert not running.done() and not waiting.done()
        may_end.set()
        assert_two_layers(running.result(), large)
        assert_two_layers(waiting.result(), alike)


def test_runs_that_do_not_fit_together_take_turns(device, monkeypatch):
    session, run, room = gg.InferenceSession(NETWORK, device=device), Program.run, threading.Lock()
    meeting, met = threading.Barrier(2), set()

    def run_in_little_memory(*arguments):
        fits = room.acquire(blocking=False)
        if threading.get_ident() not in met:
            met.add(threading.get_ident())
            meeting.wait(60)
        if not fits:
            raise gg.OutOfMemory("there is room for one run")
        try:
            return run(*arguments)
        finally:
            room.release()

    monkeypatch.setattr(Program, "run", run_in_little_memory)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda seed: assert_works(session, feeds_for(2, 5, seed)), range(2)))


def test_an_explanation_has_only_its_own_thread_s_steps(device):
    session, feeds = gg.InferenceSession(NETWORK, device=device), feeds_for(2, 5)
    expected = [step.what for step in session.explain(feeds)]

    def work(number):
        for _ in range(3):
            if number % 2:
                assert [step.what for step in session.explain(feeds)] == expected
            assert_works(session, feeds)

    together(work)


def eight_sessions(device):
    def work(number):
        session = gg.InferenceSession(NETWORK, device=device)
        return [session.run(None, feeds) for feeds in requests(number)]

    results = together(work)
    np.testing.assert_equal(results, [work(number) for number in range(THREADS)])
    for number, outputs in enumerate(results):
        for pair in zip(outputs, requests(number)):
            assert_right(*pair)


def test_eight_threads_on_eight_sessions_from_a_cold_start(device, tmp_path):
    alone(eight_sessions, device, XDG_CACHE_HOME=str(tmp_path))


def test_threads_pass_values_on_the_device(device):
    sessions = [gg.InferenceSession(NETWORK, device=device) for _ in range(2)]

    def work(number):
        feeds = feeds_for(2, 5 + number, seed=number)
        x = gg.OrtValue.ortvalue_from_numpy(feeds["x"], "gpu")
        for step in range(10):
            session = sessions[(number + step) % 2]
            binding = session.io_binding()
            binding.bind_cpu_input("ids", feeds["ids"])
            binding.bind_ortvalue_input("x", x)
            binding.bind_output("y", "gpu")
            session.run_with_iobinding(binding)
            (x,) = binding.get_outputs()
            assert_right([x.numpy()], feeds)
            feeds["x"] = x.numpy()

    together(work)


def test_one_threads_bad_feeds_leave_the_others_alone(device):
    session = gg.InferenceSession(NETWORK, device=device)

    def work(number):
        feeds = feeds_for(2, 5, seed=number)
        for _ in range(20):
            if number % 2:
                with pytest.raises(gg.OutOfRange):
                    session.run(None, feeds | {"ids": feeds["ids"] + 100})
            else:
                assert_works(session, feeds)

    together(work)


def test_a_later_run_leaves_outputs_alone_and_writing_them_changes_no_run(device):
    session = gg.InferenceSession(NETWORK, device=device)
    kept = [(session.run(None, feeds), feeds) for feeds in requests(1)]
    for feeds in requests(2):
        session.run(None, feeds)[0][...] = np.nan
        assert_works(session, feeds)
    session.close()
    for pair in kept:
        assert_right(*pair)


@pytest.mark.parametrize("runs_first", [0, 1, 20])
def test_closing_in_mid_run(device, runs_first):
    session, feeds, done = gg.InferenceSession(NETWORK, device=device), feeds_for(4, 40), threading.Semaphore(0)

    def work(number):
        if number == 0:
            assert all(done.acquire(timeout=300) for _ in range(runs_first))
            return session.close()
        with pytest.raises(gg.InvalidState, match="closed"):
            while True:
                assert_works(session, feeds)
                done.release()

    together(work)


def test_closing_ends_an_endless_loop(device):
    session = gg.InferenceSession(ENDLESS, device=device)
    threading.Timer(0.2, session.close).start()
    with pytest.raises(gg.InvalidState, match="closed"):
        session.run(None, {"x": np.ones(8, np.float32)})


def test_python_runs_during_compute(device):
    """With the GIL held, one product would be nearly all of the processor time between two steps of this thread."""
    side = 512 if gg.find_device(device).is_software else 2048 if device == "cpu" else 8192
    graph = "g (float[n, 1] x) => (float y) { row = Transpose(x) a = Mul(x, row) b = Softmax(a) c = MatMul(b, a)"
    session = gg.InferenceSession(model(graph + " y = ReduceMax<keepdims = 0>(c) }"), device=device, threads=1)
    feeds = {"x": np.ones((side, 1), np.float32)}
    assert session.run(None, feeds)[0] == pytest.approx(1, rel=1e-4)

    def largest_share():
        times = [time.process_time()]
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(session.run, None, feeds)
            while not running.done():
                time.sleep(1e-4)
                times.append(time.process_time())
        return np.diff([*times, time.process_time()]).max() / (time.process_time() - times[0])

    assert any(largest_share() < 0.25 for _ in range(20))


def test_a_call_from_within_itself_is_refused(device):
    x, refusals = np.ones((4, 256), np.float32), []

    def again(_):
        with pytest.raises(gg.InvalidState, match="within its own call") as refusal:
            network(2 * x)
        refusals.append(refusal)

    network = two_layers(device, again)
    for _ in range(2):
        assert_two_layers(network(x), x)
    assert len(refusals) == 2


def test_closing_from_within_a_run_leaves_its_memory(device):
    session, feeds, attach = gg.InferenceSession(NETWORK, device=device), feeds_for(8, 40), Attachments.attach
    contexts = session._runtime._shared.contexts

    def as_a_signal_handler(*arguments):
        session.close()
        assert any(
            arena.allocations for each in contexts.current().executors.values() for arena in each.arenas.values()
        )
        attach(*arguments)

    with mock.patch.object(Attachments, "attach", as_a_signal_handler):
        assert_right(session.run(None, feeds), feeds)
