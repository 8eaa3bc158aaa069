"""Where an Arrow file's messages lie, and what they hold, from their headers alone.

pyarrow tells neither a batch's length nor its expanded size until it has decoded the batch. The
headers are flatbuffers, and the fields' numbers here are those of Arrow's Message.fbs and File.fbs.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

SCHEMA, DICTIONARY, BATCH = 1, 2, 3
_MAGIC = b"ARROW1"  # begins and ends the file format; `datasets` writes the stream format
_CONTINUATION = b"\xff" * 4
_MAX_HEADER = 1 << 26
_AHEAD = 32
Expect = Callable[[Sequence[int]], None]  # is told about where the next headers lie


@dataclass(frozen=True)
class Message:
    kind: int
    offset: int
    header: int  # bytes before the body
    size: int
    rows: int
    compressed: bool


def messages(file: BinaryIO, expect: Expect) -> tuple[list[Message], bool]:
    """The messages in order, and whether the file says that it ends with them."""
    size = file.seek(0, 2)
    file.seek(0)
    if file.read(len(_MAGIC)) == _MAGIC:
        return list(_listed(file, size, expect)), True
    found, offset = [], 0
    while offset < size and (message := _message(file, offset, size)):
        found.append(message)
        offset += message.size
        if message.kind == BATCH and len(found) % _AHEAD == 2:  # batches are much of a size
            expect(range(offset, size, message.size)[:_AHEAD])
    if size - offset > 8:
        raise ValueError("more follows the end of its stream")
    return found, offset < size


def expanded_size(message: Message, data: Any) -> int:
    """Of a message's body. A compressed buffer begins with its length."""
    if not message.compressed:
        return message.size
    start = 8 if data[:4] == _CONTINUATION else 4
    buffers = _batch(_Fields.root(data[start : message.header])).structs(2, "<qq")
    lengths = (struct.unpack_from("<q", data, message.header + at)[0] for at, n in buffers if n)
    return sum(max(length, 0) for length in lengths)


def _listed(file: BinaryIO, size: int, expect: Expect) -> Iterator[Message]:
    """The dictionaries and batches that the footer lists."""
    file.seek(size - 10)
    length, magic = struct.unpack("<I6s", file.read(10))
    if magic != _MAGIC or length > min(size - 10, _MAX_HEADER):
        raise ValueError("it has no footer")
    file.seek(size - 10 - length)
    footer = _Fields.root(file.read(length))
    offsets = [block[0] for field in (2, 3) for block in footer.structs(field, "<qqq")]
    for number, offset in enumerate(offsets):
        if not number % _AHEAD:
            expect(offsets[number : number + _AHEAD])
        if not (message := _message(file, offset, size)):
            raise ValueError("its footer lists a missing batch")
        yield message


def _message(file: BinaryIO, offset: int, size: int) -> Message | None:
    file.seek(offset)
    word, prefix = file.read(4), 4
    if word == _CONTINUATION:
        word, prefix = file.read(4), 8
    if not (length := struct.unpack("<I", word)[0]):
        return None
    if length > _MAX_HEADER:
        raise ValueError("it has no header where one should be")
    fields = _Fields.root(file.read(length))
    kind, header, body = fields.number(1, "<B"), prefix + length, fields.number(3, "<Q")
    if offset + header + body > size:
        raise ValueError("it ends within a batch")
    if kind == SCHEMA:
        return Message(kind, offset, header, header + body, 0, False)
    batch = _batch(fields)
    rows = batch.number(0, "<Q") if kind == BATCH else 0
    return Message(kind, offset, header, header + body, rows, batch.place(3) > 0)


def _batch(message: "_Fields") -> "_Fields":
    header = message.table(2)
    return header.table(1) if message.number(1, "<B") == DICTIONARY else header


@dataclass(frozen=True)
class _Fields:
    """A flatbuffer's table."""

    data: Any
    start: int

    @classmethod
    def root(cls, data: Any) -> "_Fields":
        return cls(data, struct.unpack_from("<I", data)[0])

    def place(self, field: int) -> int:
        """Zero for a field that is left out."""
        slots = self.start - self._at(self.start, "<i")
        slot = 4 + 2 * field
        offset = self._at(slots + slot, "<H") if slot < self._at(slots, "<H") else 0
        return offset and self.start + offset

    def number(self, field: int, form: str) -> int:
        return self._at(place, form) if (place := self.place(field)) else 0

    def table(self, field: int) -> "_Fields":
        return _Fields(self.data, self.place(field) + self.number(field, "<I"))

    def structs(self, field: int, form: str) -> list[tuple[int, ...]]:
        if not self.place(field):
            return []
        start = self.table(field).start + 4
        end = start + self._at(start - 4, "<I") * struct.calcsize(form)
        return list(struct.iter_unpack(form, self.data[start:end]))

    def _at(self, place: int, form: str) -> int:
        return int(struct.unpack_from(form, self.data, place)[0])
