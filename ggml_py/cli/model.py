"""The arguments that name a model, its settings and its inputs."""

import argparse
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ggml_py.cli.report import waiting
from ggml_py.deferred import onnx
from ggml_py.errors import InvalidArgument, OutOfRange
from ggml_py.ir.reference import is_float
from ggml_py.onnx.session import InferenceSession, NodeArg
from ggml_py.ort.transformers.io_binding_helper import TypeHelper
from ggml_py.runtime.pass_names import OPTIONAL_PASSES
from ggml_py.runtime.runtime import CHOICES

Feeds = dict[str, Any]


class NeedsInputs(InvalidArgument):
    """A model failed on inputs that the user did not choose."""


def add_model(parser: argparse.ArgumentParser, *, makes_up_inputs: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("inputs", nargs="*", default=[], metavar="[NAME=]FILE", help=".npy, .npz or ONNX .pb")
    if makes_up_inputs:
        explanation = "the shape of an input that no file gives, such as x=1,3,224,224; otherwise free axes are 1"
        parser.add_argument("--shape", action="append", default=[], type=_shape, metavar="NAME=SIZES", help=explanation)
    add_settings(parser)
    explanation = f"leave out passes of the compiler, such as attention,fusion; there are {', '.join(OPTIONAL_PASSES)}"
    parser.add_argument("--skip-pass", action="extend", default=[], type=_names, metavar="NAMES", help=explanation)
    explanation = "print the IR after each pass, and each plan, on standard error"
    parser.add_argument("--print-passes", action="store_true", help=explanation)


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (default), cpu, gpu or gpu:N")
    parser.add_argument("--precision", default="exact", choices=CHOICES["precision"])
    parser.add_argument("--kernels", default="auto", choices=CHOICES["kernels"], help="ggml: only its own operators")
    parser.add_argument("--threads", type=positive, help="default: one for each core")
    add_weights(parser)


def add_weights(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", metavar="TYPE", help="keep large weights in a smaller type, such as f16 or q8_0")


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive 32-bit integer")
    return int(text)


def open_session(arguments: argparse.Namespace, model: Any = None, **overrides: Any) -> InferenceSession:
    names = ("device", "precision", "threads", "kernels", "weights", "print_passes")
    settings = {name: getattr(arguments, name) for name in names} | {"skip_passes": arguments.skip_pass} | overrides
    with waiting("loading"):
        return InferenceSession(model or arguments.model, **settings)


def given_feeds(session: InferenceSession, arguments: argparse.Namespace) -> Feeds:
    """Arrays without a name go to the inputs that are left, in order."""
    arrays = [pair for word in arguments.inputs for pair in _read(word)]
    feeds: Feeds = {}
    left = [each.name for each in session.get_inputs() if each.name not in dict(arrays)]
    for name, array in arrays:
        if not name and not left:
            raise InvalidArgument(f"there are more arrays than inputs, which are {list(feeds)}")
        if name in feeds:
            raise InvalidArgument(f"input {name!r} is given twice")
        feeds[name or left.pop(0)] = array
    return feeds


def complete_feeds(session: InferenceSession, arguments: argparse.Namespace) -> Feeds:
    """The given ones, and for the rest seeded normal floats, or else ones."""
    feeds, shapes = given_feeds(session, arguments), dict(arguments.shape)
    absent = {each.name: each for each in session.get_inputs() if each.name not in feeds}
    absent = {name: port for name, port in absent.items() if not port.type.startswith("optional")}
    if unknown := sorted(shapes.keys() - absent.keys()):
        raise InvalidArgument(f"--shape names {unknown}, and the inputs that no file gives are {list(absent)}")
    random = np.random.default_rng(0)
    return feeds | {name: _made_up(port, shapes.get(name), random) for name, port in absent.items()}


@contextmanager
def doubting_made_up_inputs(arguments: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except (InvalidArgument, OutOfRange) as error:
        if arguments.inputs or arguments.shape:
            raise
        raise NeedsInputs(f"made-up inputs do not suit the model, so give files or --shape: {error}") from error


def _made_up(port: NodeArg, shape: list[int] | None, random: np.random.Generator) -> np.ndarray:
    if not port.type.startswith("tensor") or port.type == "tensor(string)":
        raise InvalidArgument(f"input {port.name!r} is a {port.type}, which cannot be made up; give a file")
    dtype: np.dtype = np.dtype(TypeHelper.ort_type_to_numpy_type(port.type))
    sizes = [size if isinstance(size, int) else 1 for size in port.shape] if shape is None else shape
    try:
        return random.standard_normal(sizes).astype(dtype) if is_float(dtype) else np.ones(sizes, dtype)
    except (MemoryError, ValueError) as error:
        raise InvalidArgument(f"input {port.name!r} cannot have the shape {sizes}: {error}") from error


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _shape(text: str) -> tuple[str, list[int]]:
    """Sizes may be spelled 1,3 or 1x3, or as `inspect` and numpy print them."""
    name, _, listed = text.rpartition("=")
    listed = listed.strip().strip("[]()").removesuffix(",")
    sizes = [size.strip() for size in re.split("[,x×]", listed)] if listed else []
    if not name or not all(map(str.isdecimal, sizes)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like x=1,3,224,224")
    return name, list(map(int, sizes))


def files_read(arguments: argparse.Namespace) -> list[Path]:
    return [Path(arguments.model), *(_name_and_file(word)[1] for word in arguments.inputs)]


def _name_and_file(word: str) -> tuple[str, Path]:
    name, _, file = word.partition("=") if "=" in word and not os.path.exists(word) else ("", "", word)
    return name, Path(os.path.expanduser(file))  # most shells leave a tilde after "=" alone


def _read(word: str) -> list[tuple[str, np.ndarray]]:
    name, path = _name_and_file(word)
    try:
        arrays = _arrays_in(path)
    except Exception as error:  # a damaged file fails in whichever of numpy, zipfile, zlib or protobuf meets it
        raise InvalidArgument(f"cannot read {str(path)!r}: {getattr(error, 'strerror', None) or error}") from error
    if name and len(arrays) != 1:
        raise InvalidArgument(f"{str(path)!r} holds {len(arrays)} arrays, so it cannot be the one input {name!r}")
    return [(name or own_name, array) for own_name, array in arrays.items()]


def _arrays_in(path: Path) -> Feeds:
    if path.suffix == ".pb":
        tensor = onnx.load_tensor(path)
        if tensor.external_data:
            raise ValueError("its data is in another file")
        return {tensor.name: onnx.numpy_helper.to_array(tensor)}
    if path.suffix not in (".npy", ".npz"):
        raise ValueError("inputs are .npy, .npz or .pb files")
    with path.open("rb") as file:
        if not file.peek().startswith((b"\x93NUMPY", b"PK")):  # or numpy would advise unpickling it
            raise ValueError("it is in neither of numpy's formats")
        loaded = np.load(file)
        return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
