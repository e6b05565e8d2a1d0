"""Opening a model's file, telling what it is when it is no model, and finding the files that it refers to."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ggml_py import system
from ggml_py.errors import FileNotFound, InvalidArgument, InvalidModel, InvalidType, NotAModel

LLAMA_CPP_ADVICE = (
    "A GGUF file for llama.cpp holds weights and no graph: run it with llama.cpp, Ollama or llama-cpp-python. "
    "ggml_py runs the same model's ONNX export, such as those under huggingface.co/onnx-community"
)
_STAND_INS = {  # what a download gives in place of any file
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|head|\?xml)": "is a web page; download the raw file",
}
_LOOKALIKES = {
    rb"\Z": "is empty",
    **_STAND_INS,
    rb"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint; unpack it, or export the model to ONNX",
    rb"\x80[\x02-\x05]": "is a pickle, such as an old PyTorch checkpoint; export the model to ONNX",
    rb'.{4}\0{4}\{\s*"': "is a safetensors file, which holds weights and no graph; export the model to ONNX",
    rb"GGUF": f"is a GGUF file; if gg.convert made it, open it by its path. {LLAMA_CPP_ADVICE}",
    rb".{4}ORTM": "is in ONNX Runtime's own .ort format; use the .onnx file that it was made from",
    rb".{4}TFL3": "is a TensorFlow Lite model; convert it to ONNX",
    rb"\x89HDF": "is an HDF5 file, such as a Keras model; convert it to ONNX",
    rb"\x1f\x8b": "is compressed with gzip; unpack it",
    rb'(\xef\xbb\xbf)?\s*\{\s*"': "is JSON, not a binary ONNX model",
}


@contextmanager
def open_model(source: Any) -> Iterator[tuple[BinaryIO, Path | None]]:
    """The content of a path, of bytes or of a ModelProto, and the path if there is one."""
    if hasattr(source, "SerializeToString"):
        source = source.SerializeToString()
    if isinstance(source, (bytes, bytearray, memoryview)):
        yield io.BytesIO(source), None
        return
    if not isinstance(source, (str, os.PathLike)):
        raise InvalidType(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    path = Path(os.fsdecode(source))
    with open_file(path, "the model") as file:
        yield file, path


def open_file(path: Path, what: str) -> BinaryIO:
    try:
        if path.is_dir():
            models = sorted(each.name for each in path.iterdir() if each.suffix.lower() == ".onnx")
            raise InvalidModel(f"{what} {str(path)!r} is a folder" + (f"; name one of {models}" if models else ""))
        if not path.exists():
            raise FileNotFound(f"{what} {str(path)!r} does not exist")
        if not path.is_file():
            raise InvalidModel(f"{what} {str(path)!r} is not a regular file")
        return path.open("rb")
    except FileNotFound:
        raise
    except OSError as error:
        raise InvalidArgument(f"cannot read {what} {str(path)!r}: {error.strerror}") from error


def not_a_model(file: BinaryIO, path: Path | None, fault: object) -> InvalidModel:
    verdict = _verdict(file, _LOOKALIKES) or f"is cut short, damaged, or no ONNX model: {fault}"
    return NotAModel(f"{repr(str(path)) if path else 'the given data'} {verdict}")


def refuse_stand_in(file: BinaryIO, path: Path) -> None:
    if verdict := _verdict(file, _STAND_INS):
        raise InvalidModel(f"its external data {str(path)!r} {verdict}")


def _verdict(file: BinaryIO, verdicts: dict[bytes, str]) -> str | None:
    file.seek(0)
    head = file.read(256)
    return next((verdict for pattern, verdict in verdicts.items() if re.match(pattern, head, re.DOTALL)), None)


def external_path(folder: Path | None, location: str) -> Path:
    """Where a tensor's data lies, if a model may read from there."""
    if folder is None:
        raise InvalidModel(
            f"its data is in the file {location!r}, so load the model by its path, or name the folder in external_data"
        )
    # This comes before any look at the path, which on Windows may name another machine.
    is_inside = not Path(location).anchor and ".." not in Path(location).parts
    if not (location and "\0" not in location and is_inside and system.names_a_plain_file(location)):
        raise InvalidModel(f"its external data {location!r} must be a relative path inside the model's folder")
    folder = _real(folder)
    # A hub cache entry, such as models--maker--name, keeps its files in blobs/ and links to them from snapshots/.
    blobs = [each.parent / "blobs" for each in folder.parents if each.match("*--*/snapshots")]
    path = _real(folder / location)
    if not any(map(path.is_relative_to, (folder, *blobs))):
        raise InvalidModel(f"its external data {location!r} is a link that leads out of the model's folder")
    return path


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
