"""Read and write a model's protobuf encoding with its large initializers kept out of memory.

The protobuf library handles only whole messages, and holds each twice as it reads or writes it.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


@dataclass(frozen=True)
class Span:
    """A run of bytes in a file."""

    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass(frozen=True)
class Stream:
    """`size` bytes, which `chunks` produces only when they are written."""

    size: int
    chunks: Callable[[], Iterable[bytes | memoryview]]


def read_without_data(file: IO[bytes], least: int) -> tuple[bytes, dict[int, Span]]:
    """A model's encoding less the data of its initializers of `least` bytes, and where that lies.

    The keys count the main graph's initializers.
    """
    left_out: dict[int, Span] = {}
    count = 0

    def without_data(message: Span, path: tuple[int, ...]) -> bytes:
        nonlocal count
        parts = []
        for number, whole, content in _fields(file, message):
            if content is None or number != path[0] or (len(path) == 1 and content.size < least):
                file.seek(whole.start)
                parts.append(file.read(whole.size))
            elif len(path) == 1:
                left_out[count] = content
            else:
                inner = without_data(content, path[1:])
                parts += [_header(number, len(inner)), inner]
                count += len(path) == 2
        return b"".join(parts)

    whole = Span(0, file.seek(0, io.SEEK_END))
    return without_data(whole, (_GRAPH, _INITIALIZER, _RAW_DATA)), left_out


def write_with_data(file: IO[bytes], model: onnx.ModelProto, data: Mapping[str, Stream]) -> None:
    """Write `model`, with `data` as the raw data of the main graph's initializers of those names.

    The bytes are those that protobuf would write. `model` loses its graph.
    """
    tensors = []
    for tensor in model.graph.initializer:
        content = [[data[tensor.name]]] if tensor.name in data else []
        tensors.append(_spliced(tensor.SerializeToString(), _RAW_DATA, content))
    model.graph.ClearField("initializer")
    graph = _spliced(model.graph.SerializeToString(), _INITIALIZER, tensors)
    model.ClearField("graph")
    for stream in _spliced(model.SerializeToString(), _GRAPH, [graph]):
        file.writelines(stream.chunks())


def _spliced(message: bytes, number: int, contents: Iterable[list[Stream]]) -> list[Stream]:
    """`message`, with one more field `number` for each of `contents`."""
    fields = _fields(io.BytesIO(message), Span(0, len(message)))
    at = next((whole.start for other, whole, _ in fields if other > number), len(message))
    streams = [_ready(message[:at])]
    for content in contents:
        streams += [_ready(_header(number, sum(part.size for part in content))), *content]
    return [*streams, _ready(message[at:])]


def _ready(data: bytes) -> Stream:
    return Stream(len(data), lambda: [data])


def _fields(file: IO[bytes], message: Span) -> Iterator[tuple[int, Span, Span | None]]:
    """Each field's number, all of its bytes, and its content if that has a length."""
    start = message.start
    while start < message.end:
        file.seek(start)
        number, kind = divmod(_read_varint(file), 8)
        content = None
        if kind == _DELIMITED:
            size = _read_varint(file)
            end = (content := Span(file.tell(), size)).end
        elif kind == _VARINT:
            _read_varint(file)
            end = file.tell()
        elif kind in _FIXED_BYTES:
            end = file.tell() + _FIXED_BYTES[kind]
        else:
            raise DecodeError("there is no such wire type")
        if end > message.end or not number:
            raise DecodeError("a field does not fit its message")
        yield number, Span(start, end - start), content
        start = end


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number is cut off")


def _header(number: int, size: int) -> bytes:
    encoded = bytearray()
    for value in (number * 8 + _DELIMITED, size):
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
