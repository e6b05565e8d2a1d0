"""Parsing a model without its weights: cut them out of the protobuf, and note where in the file they lie."""

import os
from typing import BinaryIO, NamedTuple

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from ggml_py.onnx.loading.protos import pb

LARGE = 4096  # bytes: a smaller message is left to onnx whole
_DEEPEST = 100  # protobuf's own limit on nesting
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_RAW_DATA = pb.TensorProto.DESCRIPTOR.fields_by_name["raw_data"]


class Span(NamedTuple):
    offset: int
    length: int


Spans = dict[bytes, Span]


class Stripped(NamedTuple):
    """A model in which each large `raw_data` is a key of the spans. Keys are random, so no file can forge one."""

    model: bytes
    spans: Spans


def strip(file: BinaryIO) -> Stripped:
    spans: Spans = {}
    end = file.seek(0, os.SEEK_END)
    file.seek(0)
    return Stripped(_without_weights(file, end, pb.ModelProto.DESCRIPTOR, spans, 0), spans)


def _without_weights(file: BinaryIO, end: int, message: Descriptor, spans: Spans, depth: int) -> bytes:
    if depth > _DEEPEST:
        raise DecodeError("its messages nest too deeply")
    parts = []
    while (start := file.tell()) < end:
        key = _read_varint(file)
        length = _payload_length(file, key & 7)
        stop = file.tell() + length
        if stop > end:
            raise DecodeError(f"the field at byte {start} needs {stop - end} more bytes than there are")
        field = message.fields_by_number.get(key >> 3) if length >= LARGE else None
        if field is _RAW_DATA:
            payload = os.urandom(16)
            spans[payload] = Span(stop - length, length)
            file.seek(stop)
        elif field and field.message_type:
            payload = _without_weights(file, stop, field.message_type, spans, depth + 1)
        else:
            file.seek(start)
            parts.append(file.read(stop - start))
            continue
        parts += _varint(key), _varint(len(payload)), payload
    return b"".join(parts)


def _payload_length(file: BinaryIO, wire_type: int) -> int:
    if wire_type == _DELIMITED:
        return _read_varint(file)
    if wire_type == _VARINT:
        _read_varint(file)
        return 0
    if wire_type not in (_FIXED_32, _FIXED_64):
        raise DecodeError(f"byte {file.tell() - 1} begins no field")
    return 4 if wire_type == _FIXED_32 else 8


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError(f"the number before byte {file.tell()} has no end")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
