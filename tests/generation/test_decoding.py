"""Each form of cache gives the tokens that ONNX Runtime gives when it reads the whole sequence at every step."""

import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from tiny_decoders import CONTEXT, FORMS, GROUPED_IN_BRANCHES, VOCABULARY, WEIGHTS, parsed, save

import ggml_py as gg
from ggml_py.generation import batch, decoder
from ggml_py.runtime.runtime import Runtime

IDENTITY = Runtime.identity
PROMPTS = [np.random.default_rng(size).integers(0, VOCABULARY, size).tolist() for size in (19, 1, 6)]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """So that short prompts go in chunks, caches outgrow their room, and windows evict."""
    monkeypatch.setattr(batch, "CHUNK", 7)
    monkeypatch.setattr(batch, "_ROOM_STEP", 8)
    monkeypatch.setattr(decoder, "_AHEAD", 2)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {form: save(form, tmp_path_factory.mktemp(form)) for form in FORMS}


@pytest.fixture(scope="module")
def opened(paths):
    return functools.cache(lambda form, device="cpu": gg.LanguageModel(paths[form], device=device, host="forbid"))


def expected(path, prompt, count):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, tokens = ort.InferenceSession(path, options), list(prompt)
    for _ in range(count):
        ids, positions = np.array([tokens]), np.arange(len(tokens))[None]
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "use_cache_branch": np.array([False])}
        feeds |= {"inputs_embeds": np.float32(WEIGHTS["table"][ids]), "past_conv.1": np.zeros((1, 32, 2), np.float32)}
        for each in session.get_inputs():
            if each.name == "position_ids":
                feeds[each.name] = np.stack([positions] * 3) if len(each.shape) == 3 else positions
            elif each.name.startswith("past_key"):
                feeds[each.name] = np.zeros((1, each.shape[1], 64 if each.shape[1] == 1 else 0, 16), np.float32)
        (logits,) = session.run(["logits"], {each.name: feeds[each.name] for each in session.get_inputs()})
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def tokens_of(stream):
    pairs = list(stream)
    rows = [[token for at, token in pairs if at == row] for row in range(len(stream.replies))]
    assert rows == [reply.tokens for reply in stream.replies]
    return rows


def check_alone_and_in_a_batch(model, path, prompts):
    wanted = [expected(path, each, 12) for each in prompts]
    assert len(set(wanted[0])) > 5
    assert [list(model.generate(each, max_tokens=12)) for each in prompts] == wanted
    assert tokens_of(model.generate(prompts, max_tokens=12)) == wanted


@pytest.mark.parametrize("form", FORMS)
def test_greedy_tokens_alone_and_in_a_batch(form, opened, paths):
    check_alone_and_in_a_batch(opened(form), paths[form], PROMPTS)


@pytest.mark.parametrize("form", ["grouped", *(pytest.param(each, marks=pytest.mark.slow) for each in list(FORMS)[1:])])
def test_greedy_tokens_on_the_gpu(form, opened, paths, gpu):
    check_alone_and_in_a_batch(opened(form, gpu), paths[form], PROMPTS[::2])


@pytest.mark.parametrize("form", ["grouped", "hybrid"])
def test_greedy_tokens_on_ggmls_own_operators(form, paths, gpu):
    check_alone_and_in_a_batch(gg.LanguageModel(paths[form], device=gpu, kernels="ggml"), paths[form], PROMPTS[::2])


@pytest.mark.parametrize("settings", [{"top_k": 20}, {"top_p": 0.3, "repetition_penalty": 1.5}, {"min_p": 0.01}])
def test_a_seed_gives_a_row_the_same_draws_in_any_batch(settings, opened):
    generate = functools.partial(opened("grouped").generate, max_tokens=10, temperature=3, **settings)
    alone = [list(generate(each, seed=5)) for each in PROMPTS]
    assert tokens_of(generate(PROMPTS, seed=5)) == alone != tokens_of(generate(PROMPTS, seed=6))
    assert len(set(map(tuple, tokens_of(generate([PROMPTS[0]] * 3))))) > 1


@pytest.mark.parametrize("form", ["grouped", "masked", "hybrid"])
def test_rows_end_one_by_one_at_a_stop_or_at_the_end_of_the_context(form, paths):
    model = gg.LanguageModel(paths[form], device="cpu", context_length=22)
    wanted = [expected(paths[form], each, 23 - len(each)) for each in PROMPTS]
    stop = next(token for token in wanted[2][7:] if sum(each.count(token) for each in wanted) == 1)
    stream = model.generate(PROMPTS, stop=stop)
    assert tokens_of(stream) == [*wanted[:2], wanted[2][: wanted[2].index(stop)]]
    assert [each.finish_reason for each in stream.replies] == ["length", "length", "stop"]


@pytest.mark.parametrize(
    ("form", "going_on", "going_back"),
    [("grouped", 22, 10), ("masked", 22, 10), ("hybrid", 22, 0), ("merged", 0, 0), ("long", 22, 10)],
)
def test_the_next_turn_reuses_the_cache(form, going_on, going_back, opened, paths):
    model, first = opened(form), PROMPTS[0]
    answer = list(model.generate(first, max_tokens=4))
    for prompt, cached in (([*first, *answer, 7, 8, 9], going_on), ([*first[:10], 7, 8, 9], going_back)):
        stream = model.generate(prompt, max_tokens=5)
        assert list(stream) == expected(paths[form], prompt, 5)
        assert stream.replies[0].cached_tokens == cached


def test_the_cache_outlasts_a_batch_and_a_stream_that_is_closed_after_its_last_token(opened):
    model = opened("grouped")
    with model.generate(PROMPTS[0], max_tokens=1) as stream:
        token = next(stream)
    list(model.generate(PROMPTS, max_tokens=1))
    stream = model.generate([*PROMPTS[0], token], max_tokens=1)
    list(stream)
    assert stream.replies[0].cached_tokens == len(PROMPTS[0])


@pytest.mark.parametrize(
    "embedding",
    [
        """tokens = Gather(table, input_ids)  new = Shape<start=1>(input_ids)  back = Neg(new)
        tail = Slice(attention_mask, back, far, one)  kept = Cast<to=1>(tail)  column = Unsqueeze(kept, two)
        x = Mul(tokens, column)""",
        """tokens = Gather(table, input_ids)  new = Shape(input_ids)  steps = Gather(new, second)
        start = Sub(total64, steps)  positions = Range(start, total64, second)  placed = Gather(places, positions)
        x = Add(tokens, placed)""",
    ],
)
def test_a_batch_is_right_if_more_than_attention_reads_the_mask(embedding, tmp_path):
    text = FORMS["grouped"].replace("x = Gather(table, input_ids)", "").replace("q = Mat", f"{embedding}  q = Mat")
    onnx.save(parsed(text, WEIGHTS), path := tmp_path / "model.onnx")
    check_alone_and_in_a_batch(gg.LanguageModel(path, device="cpu"), path, PROMPTS)


def test_a_batch_is_right_with_grouped_attention_in_a_branch(tmp_path):
    onnx.save(parsed(GROUPED_IN_BRANCHES, WEIGHTS), path := tmp_path / "model.onnx")
    check_alone_and_in_a_batch(gg.LanguageModel(path, device="cpu"), path, PROMPTS)


def test_the_context_ends_with_the_table_of_learned_positions(opened):
    assert opened("masked").context_length == CONTEXT


def test_streams_that_overlap_share_no_cache(opened, paths):
    model, wanted = opened("grouped"), [expected(paths["grouped"], each, 8) for each in PROMPTS]
    assert list(zip(*(model.generate(each, max_tokens=8) for each in PROMPTS))) == list(zip(*wanted))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda each: list(model.generate(each, max_tokens=8)), PROMPTS * 3)) == wanted * 3


@pytest.mark.parametrize("closes", [False, True])
def test_leaving_a_stream_frees_its_cache(closes, paths, monkeypatch):
    values, make = [], batch.OrtValue

    def noted(*arguments):
        values.append(weakref.ref(value := make(*arguments)))
        return value

    monkeypatch.setattr(batch, "OrtValue", noted)
    gc.disable()
    try:
        model = gg.LanguageModel(paths["grouped"], device="cpu")
        stream = model.generate([250, 251, 252])
        next(stream)
        assert any(each() for each in values)
        stream = stream.close() or stream if closes else None
        assert not any(each() for each in values)
    finally:
        gc.enable()


def test_a_step_is_one_run_that_brings_back_one_token(opened, gpu, monkeypatch):
    results, run = [], gg.InferenceSession._run
    stream = opened("grouped", gpu).generate(PROMPTS[2], max_tokens=3)
    next(stream)
    monkeypatch.setattr(gg.InferenceSession, "_run", lambda *arguments: results.append(run(*arguments)) or results[-1])
    next(stream)
    assert [[each.shape for each in outputs if isinstance(each, np.ndarray)] for outputs in results] == [[(1,)]]


def test_a_converted_file_and_saved_plans(paths, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(Runtime, "identity", IDENTITY)
    gg.convert(paths["grouped"], tmp_path / "model.gguf")
    wanted = expected(paths["grouped"], PROMPTS[2], 4)
    for model in [gg.LanguageModel(tmp_path, device="cpu") for _ in range(2)]:
        assert list(model.generate(PROMPTS[2], max_tokens=4)) == wanted
        monkeypatch.setattr(Runtime, "compile", None)


@pytest.mark.parametrize(
    ("prompt", "settings", "error", "message"),
    [
        ([1] * 601, {}, gg.InvalidArgument, f"601 tokens, and the model's context holds {CONTEXT}"),
        ([], {}, gg.InvalidArgument, "no tokens"),
        ([[1], []], {}, gg.InvalidArgument, "no tokens"),
        ([1, 300], {}, gg.OutOfRange, "token 300, and the model's vocabulary has 300"),
        ([-1], {}, gg.InvalidArgument, "a token id must be an integer of 0 or more, not -1"),
        ([1.5], {}, gg.InvalidType, "not 1.5"),
        (b"Hi", {}, gg.InvalidType, "not bytes"),
        ([{"role": "user"}], {}, gg.InvalidType, "give messages to chat"),
        ("Hi", {}, gg.Unsupported, "no tokenizer.json"),
        ([1], {"temperature": float("nan")}, gg.InvalidArgument, "temperature must be"),
        ([1], {"top_p": 1.5}, gg.InvalidArgument, "top_p must be a number from 0 to 1"),
        ([1], {"top_k": 2.5}, gg.InvalidType, "top_k must be an integer"),
        ([1], {"repetition_penalty": 0}, gg.InvalidArgument, "above 0"),
        ([1], {"stop": [""]}, gg.InvalidArgument, "cannot be empty"),
        ([1], {"max_new_tokens": 3}, gg.InvalidType, "no setting 'max_new_tokens'.*max_tokens"),
    ],
)
def test_a_bad_call_fails_before_its_stream_is_read(prompt, settings, error, message, opened):
    with pytest.raises(error, match=message):
        opened("grouped").generate(prompt, **settings)


def test_the_least_calls_and_a_closed_model(paths):
    with gg.LanguageModel(paths["grouped"], device="cpu") as model:
        assert list(model.generate([1], max_tokens=0)) == []
        assert tokens_of(model.generate(np.array([[1, 2]]), max_tokens=1)) == [expected(paths["grouped"], [1, 2], 1)]
    with pytest.raises(gg.InvalidState, match="closed"):
        list(model.generate([1]))


@pytest.mark.parametrize(
    ("ports", "message"),
    [
        ("(float[1] x) => (float[1] logits)", "no language model"),
        ("(float[1] x, int64[1, n] input_ids) => (float[1] logits)", "also needs 'x'"),
        ("(int64[1, n] input_ids) => (float[1] last_hidden_state)", "predicts no tokens"),
        (
            "(int64[1, n] input_ids, float[b, h, n, 4] past) => (float[1, n, 9] logits, float[1] present)",
            "'past' are not known",
        ),
        ("(float[1, n, 4] inputs_embeds) => (float[1] logits)", "no model that makes them"),
    ],
)
def test_other_models_are_refused(ports, message, tmp_path):
    nodes = " ".join(f"{each} = Constant<value_floats=[1.0]>()" for each in ("logits", "present", "last_hidden_state"))
    onnx.save(parsed(f"g {ports} {{ {nodes} }}", {}), tmp_path / "m.onnx")
    with pytest.raises(gg.Error, match=message):
        gg.LanguageModel(tmp_path / "m.onnx", device="cpu")
