"""Every way to write a file, when the writing fails or is cut short."""

import errno
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ggml_py as gg
from ggml_py.cli.__main__ import main
from ggml_py.files import replacing

MODEL = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["": 18]> g (float[64] x) => (float[64] y) { y = Neg(x) }'
)
WRITERS = {
    "convert": lambda target: gg.convert(MODEL, target),
    "write_gguf": lambda target: gg.write_gguf(target, {"w": np.ones(64, np.float32)}),
}
COMMANDS = ["convert m.onnx", "run m.onnx x.npy --device cpu -o", "bench m.onnx --device cpu --runs 1 --trace"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.save("x.npy", np.ones(64, np.float32))
    os.mkdir("folder")


def contents():
    return {path: path.is_dir() or path.read_bytes() for path in Path().rglob("*")}


def with_room_for(nbytes, write):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        return write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("target", "error", "cause"),
    [
        ("/dev/full", gg.WriteError, "No space left"),
        ("/sys/read-only", gg.WriteError, "cannot write '/sys/read-only'"),
        ("folder", gg.WriteError, "Is a directory"),
        ("absent/", gg.WriteError, "Is a directory"),
        ("x" * 300, gg.WriteError, "too long"),
        ("absent/out", gg.FileNotFound, "no folder absent"),
        ("x.npy/out", gg.FileNotFound, "no folder x.npy"),
        ("", gg.InvalidArgument, "name"),
        ("a\0b", gg.InvalidArgument, "name"),
        (1, gg.InvalidType, "path"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_target_that_cannot_be_written(writer, target, error, cause):
    before = contents()
    with pytest.raises(error, match=cause):
        WRITERS[writer](target)
    assert contents() == before


@pytest.mark.parametrize("writer", WRITERS)
def test_running_out_of_room_keeps_the_earlier_file(writer):
    WRITERS[writer]("out")
    before = contents()
    with pytest.raises(gg.WriteError, match="cannot write 'out': File too large") as raised:
        with_room_for(50, lambda: WRITERS[writer]("out"))
    assert raised.value.errno == errno.EFBIG and contents() == before


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_that_runs_out_of_room_says_so(command, capsys):
    words = [*command.split(), "out"]
    assert main(words) == 0
    before = contents()
    assert with_room_for(50, lambda: main(words)) == 2
    assert capsys.readouterr().err == "ggml-py: cannot write 'out': File too large\n" and contents() == before


INTERRUPTED = """
import os, sys, ggml_py.files
if sys.argv[2] == "named":  # as on NFS
    os.O_TMPFILE, refusal, real = 1 << 30, OSError(95, "no such thing"), os.open
    def opening(path, flags, *rest):
        if flags & os.O_TMPFILE:
            raise refusal
        return real(path, flags, *rest)
    os.open = opening
from ggml_py.cli.__main__ import main
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
os.fsync = lambda _: signal.raise_signal(int(sys.argv[1]))  # when all has been written
sys.exit(main(["convert", "m.onnx", "out"]))
"""


def interrupted(number, drafts):
    return subprocess.run([sys.executable, "-c", INTERRUPTED, str(int(number)), drafts], timeout=300).returncode


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)])
def test_an_interrupted_conversion_leaves_nothing(number, status):
    WRITERS["write_gguf"]("out")
    before = contents()
    assert interrupted(number, "unnamed") == status and contents() == before


def test_where_a_draft_needs_a_name_the_next_write_removes_it():
    before = contents()
    assert interrupted(signal.SIGKILL, "named") == -9 and len(contents()) == len(before) + 1
    gg.convert(MODEL, "another")
    assert contents().keys() == {*before, Path("another")}


def test_writers_leave_each_others_drafts_alone(monkeypatch):
    monkeypatch.setattr("ggml_py.files._new_draft", lambda draft: os.open(draft, os.O_WRONLY | os.O_CREAT))
    with replacing("first") as file:
        file.write(b"whole")
        gg.convert(MODEL, "second")
    assert Path("first").read_bytes() == b"whole"
