"""Finding a model on disk and on a hub, and the `chat` command."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
from platforms import needs_terminal
from tiny_decoders import save, save_reciter, save_settings, user

import ggml_py as gg
from ggml_py.cli.__main__ import main
from ggml_py.generation.choice import choose, decoders_among, embedder_for

ROOT = Path(__file__).parents[2]
COMMUNITY = [f"onnx/model{each}.onnx" for each in ("", "_bnb4", "_fp16", "_int8", "_q4", "_q4f16", "_quantized")]
MICROSOFT = ["cpu_and_mobile/cpu-int4-rtn-block-32-acc-level-4/a.onnx", "cpu_and_mobile/cpu-int4-rtn-block-32/a.onnx"]
MICROSOFT += ["cuda/cuda-fp16/a.onnx", "cuda/cuda-int4-rtn-block-32/a.onnx", "directml/directml-int4/a.onnx"]
OPTIMUM = ["decoder_model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx"]
PARTS = [f"onnx/{a}{b}.onnx" for a in ("decoder_model_merged", "embed_tokens", "vision_encoder") for b in ("", "_q4")]


@pytest.fixture
def folder(tmp_path):
    save_reciter(list(b"Yes\x1b!"), tmp_path / "model/onnx/model_q4.onnx")
    save_reciter(list(b"No"), tmp_path / "model/onnx/model.onnx")
    return save_settings(tmp_path / "model")


@pytest.mark.parametrize(
    ("names", "on_cpu", "on_gpu"),
    [(COMMUNITY, 4, 5), (COMMUNITY[:4], 0, 2), (MICROSOFT, 0, 3), (OPTIMUM, 1, 1), (OPTIMUM[::2], 0, 0), (PARTS, 1, 1)],
)
def test_the_file_suits_the_device(names, on_cpu, on_gpu):
    chosen = [choose(decoders_among(names, ".onnx"), None, is_gpu, "") for is_gpu in (False, True)]
    assert chosen == [names[on_cpu], names[on_gpu]]


def test_the_embedder_is_of_the_decoders_type():
    assert [embedder_for(each, PARTS) for each in PARTS[:2]] == PARTS[2:4]


def test_the_embedder_that_a_config_names(tmp_path):
    wanted = list(gg.LanguageModel(save("hybrid", tmp_path), device="cpu").generate([1], max_tokens=3))
    (tmp_path / "embed_tokens.onnx").rename(tmp_path / "lookup.onnx")
    names = {"decoder": {"filename": "model.onnx"}, "embedding": {"filename": "lookup.onnx"}}
    shutil.copy(tmp_path / "lookup.onnx", tmp_path / "a.onnx")
    save_settings(tmp_path, genai_config={"model": names})
    assert list(gg.LanguageModel(tmp_path, device="cpu").generate([1], max_tokens=3)) == wanted


def test_it_says_which_file_it_picks(folder, caplog):
    assert gg.LanguageModel(folder, device="cpu").file == "onnx/model_q4.onnx"
    assert caplog.messages == ["Of 2 models, onnx/model_q4.onnx suits the CPU."]
    for named in ((folder, "onnx/model.onnx"), (str(folder), "model.onnx"), (folder / "onnx/model.onnx",)):
        assert "".join(gg.LanguageModel(*named, device="cpu").chat(user("Hi"))) == "No"
    assert len(caplog.messages) == 1
    with pytest.raises(gg.FileNotFound, match=r"no model 'q8\.onnx'. It has .*model_q4"):
        gg.LanguageModel(folder, "q8.onnx")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", r"config\.json' is not valid JSON"),
        ("config.json", "[]", "no JSON object"),
        ("generation_config.json", '{"top_p": "high"}', "in the settings of .*top_p must be"),
        ("tokenizer.json", "version https://git-lfs", "cannot read the tokenizer"),
        ("tokenizer_config.json", "{}", "no chat template"),
    ],
)
def test_damaged_settings(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(gg.Error, match=message):
        gg.LanguageModel(folder, device="cpu").chat(user("Hi"))


def test_what_is_no_onnx_model(tmp_path):
    with pytest.raises(gg.FileNotFound, match="does not exist"):
        gg.LanguageModel("models/absent.onnx")
    with pytest.raises(gg.FileNotFound, match=r"no \.onnx file"):
        gg.LanguageModel(tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(gg.InvalidModel, match="PyTorch weights"):
        gg.LanguageModel(tmp_path)
    gg.write_gguf(path := tmp_path / "llama.gguf", {"w": np.ones(4, np.float32)}, {"general.architecture": "llama"})
    for kind, source in ((gg.LanguageModel, path), (gg.LanguageModel, tmp_path), (gg.InferenceSession, path)):
        with pytest.raises(gg.InvalidModel, match=r"architecture 'llama'.*run it with llama\.cpp.*ONNX export"):
            kind(source)


def test_the_extra_is_named_when_it_is_missing(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    model = gg.LanguageModel(folder, "model.onnx", device="cpu")
    assert list(model.generate([1])) == list(b"No")
    with pytest.raises(gg.Unsupported, match=r"needs tokenizers: pip install .ggml-runtime\[chat\]"):
        model.generate("Hi")


def test_the_manual(folder):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/language-models.md").read_text("utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(blocks).replace("HuggingFaceTB/SmolLM2-135M-Instruct", folder.as_posix()), names)
    assert all(reply.finish_reason for reply in names["stream"].replies)


def chat(folder, typed, *words, monkeypatch):
    (folder / "typed").write_bytes(typed)
    with (folder / "typed").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        return main(["chat", str(folder), "--device", "cpu", *words])


def test_the_command_answers_once(folder, monkeypatch, capsys):
    assert chat(folder, b"Two\nlines\n", monkeypatch=monkeypatch) == 0
    out, err = capsys.readouterr()
    assert out == "Yes\\x1b!\n" and re.search(r"\[5 tokens at [\d.]+ a second on .*; 13 read in [\d.]+ s\]", err)
    assert chat(folder, b"\xef\xbb\xbfHi\r\n", "--json", "--stop", "s", "--system", "x", monkeypatch=monkeypatch) == 0
    (answer,) = json.loads(capsys.readouterr().out)["answers"]
    assert (answer["text"], answer["prompt_tokens"], answer["finish_reason"]) == ("Ye", 9, "stop")


@pytest.mark.parametrize(
    ("typed", "words", "message"),
    [(b"\n", [], "no prompt"), (b"\xff", [], "not UTF-8"), (b"Hi", ["--top-p", "2"], "top_p must be")],
)
def test_the_command_refuses(folder, typed, words, message, monkeypatch, capsys):
    assert chat(folder, typed, *words, monkeypatch=monkeypatch) == 2
    assert message in capsys.readouterr().err


@needs_terminal
def test_the_command_converses_on_a_terminal(folder, monkeypatch, capsys):
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"Hi\n\nMore\n" + b"x" * 700 + b"\n/clear\nHi\n\x04")
    with open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert main(["chat", str(folder), "--device", "cpu", "--json"]) == 0
    os.close(keyboard)
    out, err = capsys.readouterr()
    assert [each["prompt_tokens"] for each in json.loads(out)["answers"]] == [6, 19, 6]
    assert "context holds 600" in err


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's protocol as its client needs, for the files of `server.folder`."""

    COMMIT = "a" * 40

    def do_GET(self):
        folder, path = self.server.folder, self.path.partition("?")[0]
        files = {each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        if "/resolve/" in path:
            body = files[path.split("/", 5)[5]]
        elif "/tree/" in path:
            listed = [{"type": "file", "path": k, "size": len(v), "oid": _oid(v)} for k, v in files.items()]
            body = json.dumps(listed).encode()
        else:
            siblings = [{"rfilename": each} for each in files]
            body = json.dumps({"id": "owner/model", "sha": self.COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        for header in {"X-Repo-Commit": self.COMMIT, "ETag": _oid(body), "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _oid(content):
    return hashlib.sha1(content).hexdigest()


def test_a_hub_name_fetches_only_what_is_needed_and_then_works_offline(folder, tmp_path):
    (folder / "modeling.py").write_text("raise SystemExit(9)")
    path = folder / "onnx/model_q4.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model_q4.onnx_data")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        settings |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        command = [sys.executable, ROOT / "examples/chat.py", "owner/model"]
        try:
            for offline in "01":
                environment = os.environ | settings | {"HF_HUB_OFFLINE": offline}
                assert (
                    subprocess.check_output(command, input="Hi\nMore\n", env=environment, text=True) == "Yes\x1b!\n" * 2
                )
        finally:
            server.shutdown()
    fetched = {each.name for each in (tmp_path / "hub").glob("*/snapshots/**/*.*")}
    assert fetched == {"config.json", "tokenizer.json", "tokenizer_config.json", "model_q4.onnx", "model_q4.onnx_data"}


def test_the_context_ends_where_only_webgpu_knows_the_rotary_tables(folder):
    options = {"session_options": {"provider_options": [{"webgpu": {"multiRotaryCacheConcatOffset": "64"}}]}}
    save_settings(folder, genai_config={"model": {"context_length": 512, "decoder": options}})
    for wanted, context in (None, 64), (256, 64), (32, 32):
        assert gg.LanguageModel(folder, device="cpu", context_length=wanted).context_length == context


def test_a_file_is_found_beside_those_of_a_genai_config(folder):
    save_reciter([1], folder / "genai/model.onnx")
    (folder / "genai/genai_config.json").write_text(json.dumps({"model": {"decoder": {"filename": "model.onnx"}}}))
    for place, file in (folder, "model_q4.onnx"), (folder / "onnx", None), (folder, folder / "onnx/model_q4.onnx"):
        assert gg.LanguageModel(place, file, device="cpu").file == "onnx/model_q4.onnx"
