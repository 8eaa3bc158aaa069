"""Arrow's file and stream formats, which are also those of Feather and of `save_to_disk`."""

import io
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from eigenstream.core.errors import InputError
from eigenstream.store.bus_errors import watch
from eigenstream.store.formats.arrow_layout import BATCH, SCHEMA, Message, expanded_size, messages
from eigenstream.store.formats.base import Source, decoding
from eigenstream.store.formats.limits import check_expansion, check_piece
from eigenstream.store.formats.tabular import BatchTable
from eigenstream.store.locations import cut_short, is_far, read_ranges, reading, stamp

_REACH = 1 << 16  # bytes either side of where a header is expected
_WINDOW = 1 << 25  # bytes of small, far batches that are read together
_HELD = 1 << 28  # bytes past which a batch is mapped
_KIND = "an Arrow file"


class ArrowTable(BatchTable):
    def __init__(self, source: Source) -> None:
        path = source.path
        with reading(path) as file, decoding(path, _KIND):
            if file.read(4) == b"FEA1":
                raise InputError(f"{path} is in Feather's first format; save it again")
            found, ended = messages(file, partial(_fetch_around, path))
            if not ended:
                raise InputError(f"{path} is truncated, or its writer was never closed")
            self._size = file.seek(0, 2)
            file.seek(0)
            stream = bool(found) and found[0].kind == SCHEMA
            schema = (pa.ipc.open_stream if stream else pa.ipc.open_file)(file).schema
            self._messages = [message for message in found if message.kind != SCHEMA]
            super().__init__(source, schema, sum(message.rows for message in found))

    def _batches(self, names: Sequence[str], start: int, parsed: Sequence[str]) -> Iterator[Any]:
        ends = accumulate(message.rows for message in self._messages)
        pairs = list(zip(self._messages, ends, strict=True))
        wanted = [message for message, end in pairs if end > start or message.kind != BATCH]
        row = max((end for _, end in pairs if end <= start), default=0)
        fields = sorted(map(self.schema.get_field_index, names))
        options = pa.ipc.IpcReadOptions(included_fields=fields)
        with _opened(self.path) as file, decoding(self.path, _KIND):
            joined = _Joined(chain([self.schema.serialize()], self._checked(file, wanted)))
            for batch in pa.ipc.open_stream(joined, options=options):
                batch.validate(full=True)  # Arrow trusts a file's offsets
                yield row, batch
                row += len(batch)

    def _checked(self, file: Any, wanted: Iterable[Message]) -> Iterator[Any]:
        if file.size() != self._size:
            raise cut_short(self.path)
        expanded, start, window, far = 0, 0, pa.py_buffer(b""), is_far(self.path)
        for message in wanted:
            if far:
                check_piece(self.path, message.size, "record batch")
            if not start <= message.offset <= start + window.size - message.size:
                source = file if far or message.size <= _HELD else _mapped(self.path)
                source.seek(start := message.offset)
                size = min(max(message.size, _WINDOW if far else 0), self._size - start)
                if (window := source.read_buffer(size)).size < size:
                    raise cut_short(self.path)
            data = window.slice(message.offset - start, message.size)
            if message.compressed:
                size = expanded_size(message, memoryview(data).cast("B"))
                expanded += size
                check_piece(self.path, size, "record batch")
                check_expansion(self.path, expanded, self.selection.max_expansion)
            yield data


def _opened(path: Path) -> Any:
    return pa.PythonFile(reading(path), "r") if is_far(path) else pa.OSFile(str(path))


def _mapped(path: Path) -> Any:
    watch(path)
    return pa.memory_map(str(path))


def _fetch_around(path: Path, offsets: Sequence[int]) -> None:
    """Far headers are fetched together, where one after another they would each cost a wait."""
    if is_far(path):
        size = stamp(path).size
        starts = [max(offset - _REACH, 0) for offset in offsets if offset < size]
        ranges = [(start, min(2 * _REACH, size - start)) for start in starts]
        read_ranges(path, ranges, memoryview(bytearray(sum(length for _, length in ranges))))


class _Joined(io.RawIOBase):
    """Messages as one stream, with no copy. Arrow never reads across the end of one."""

    def __init__(self, buffers: Iterator[Any]) -> None:
        self._buffers, self._rest = buffers, pa.py_buffer(b"")

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        if size and not self._rest.size:
            self._rest = next(self._buffers, self._rest)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken
