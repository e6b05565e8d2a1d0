"""Every way to write a file, when the writing fails or is cut short."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from platforms import WINDOWS, needs_limits, only_windows, windows_lacks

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
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        return write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


UNWRITABLE_ON_LINUX = [
    ("/dev/full", gg.WriteError, "No space left"),
    ("/sys/read-only", gg.WriteError, "cannot write '/sys/read-only'"),
    ("folder", IsADirectoryError, "Is a directory"),
    ("absent/", gg.WriteError, "Is a directory"),
    ("x" * 300, gg.WriteError, "too long"),
]
UNWRITABLE_ON_WINDOWS = [
    ("folder", PermissionError, "cannot write 'folder'"),
    ("absent/", gg.WriteError, "cannot write"),
    ("absent\\", gg.WriteError, "cannot write"),
    ("what?", gg.WriteError, "cannot write"),
    ("x" * 300, gg.WriteError, "cannot write"),
]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("target", "error", "cause"),
    [
        *(UNWRITABLE_ON_WINDOWS if WINDOWS else UNWRITABLE_ON_LINUX),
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
@needs_limits
def test_running_out_of_room_keeps_the_earlier_file(writer):
    WRITERS[writer]("out")
    before = contents()
    with pytest.raises(gg.WriteError, match="cannot write 'out': File too large") as raised:
        with_room_for(50, lambda: WRITERS[writer]("out"))
    assert raised.value.errno == errno.EFBIG and contents() == before


@pytest.mark.parametrize("command", COMMANDS)
@needs_limits
def test_a_command_that_runs_out_of_room_says_so(command, capsys):
    words = [*command.split(), "out"]
    assert main(words) == 0
    before = contents()
    assert with_room_for(50, lambda: main(words)) == 2
    assert capsys.readouterr().err == "ggml-py: cannot write 'out': File too large\n" and contents() == before


INTERRUPTED = """
import os, sys
from ggml_py.cli.__main__ import main
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
os.fsync = lambda _: signal.raise_signal(int(sys.argv[1]))  # when all has been written
sys.exit(main(["convert", "m.onnx", "out"]))
"""


def interrupted(number):
    return subprocess.run([sys.executable, "-c", INTERRUPTED, str(int(number))], timeout=300).returncode


def test_ctrl_c_leaves_nothing():
    WRITERS["write_gguf"]("out")
    before = contents()
    assert interrupted(signal.SIGINT) == 130 and contents() == before


@windows_lacks("SIGKILL or file modes")
def test_killed_conversions_leave_one_draft_which_the_next_write_removes():
    WRITERS["write_gguf"]("out")
    os.chmod("out", 0o400)
    before = contents()
    for number in signal.SIGTERM, signal.SIGKILL:
        assert interrupted(number) == -number
        (draft,) = contents().keys() - before.keys()
        assert contents().items() > before.items() and draft.stat().st_mode & 0o777 == 0o600
    with replacing("out") as file:
        file.write(b"short")
    assert contents() == before | {Path("out"): b"short"} and os.stat("out").st_mode & 0o777 == 0o400


@only_windows
def test_the_next_write_removes_what_a_terminated_one_left():
    WRITERS["write_gguf"]("out")
    before = contents()
    assert interrupted(signal.SIGTERM) == 3 and contents().items() > before.items()
    with replacing("out") as file:
        file.write(b"short")
    assert contents() == before | {Path("out"): b"short"}


def test_writers_of_different_targets_do_not_meet():
    with replacing("first" * 51) as file:
        file.write(b"whole")
        gg.convert(MODEL, "second")
    assert Path("first" * 51).read_bytes() == b"whole"


def test_writers_of_one_target_take_turns():
    def assert_whole():
        data = Path("out").read_bytes()
        assert data[0] % 3 and data == data[:1] * data[0]

    def write(number):
        with suppress(ZeroDivisionError), replacing("out") as file:
            assert_whole()
            for _ in range(number):
                file.write(bytes([number])), file.flush()
            1 / (number % 3)
        if not WINDOWS:  # where a reader keeps the next writer from replacing the file
            assert_whole()

    Path("out").write_bytes(b"\1")
    names = contents().keys()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(2, 100)))
    assert contents().keys() == names


@pytest.mark.parametrize("number", [errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ENOENT, errno.EPIPE, errno.EIO])
def test_a_write_error_is_still_of_its_built_in_kind(number):
    error = OSError(number, os.strerror(number))
    with pytest.raises(type(error), match="cannot write 'out'") as raised, replacing("out"):
        raise error
    assert isinstance(raised.value, gg.WriteError) and raised.value.errno == number
