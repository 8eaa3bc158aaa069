"""Parquet files, through pyarrow."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate, chain, groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from eigenstream.store.formats.base import BLOCK_VALUES, Source, decoding
from eigenstream.store.formats.limits import check_expansion, check_width
from eigenstream.store.formats.tabular import BatchTable
from eigenstream.store.formats.vectors import TEXT
from eigenstream.store.locations import is_far, reading

_FEW_COLUMNS = 32  # which may be read side by side however large they are, at 3 MB or so each
_SLAB = 1 << 25  # bytes of a row group's columns that may, however many they are


@contextmanager
def _opened(path: Path, **options: Any) -> Iterator[Any]:
    with (
        reading(path) if is_far(path) else nullcontext(path) as source,
        decoding(path, "a Parquet file"),
        pq.ParquetFile(source, page_checksum_verification=True, **options) as file,
    ):
        yield file


class ParquetTable(BatchTable):
    def __init__(self, source: Source) -> None:
        with _opened(source.path) as file:
            super().__init__(source, file.schema_arrow, file.metadata.num_rows)
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
            self._lengths = [group.num_rows for group in groups]
            # For each column: its bytes once decoded.
            self._expanded = Counter[str]()
            owners = [field.name for field in self.schema for _ in range(_leaves(field.type))]
            # Text that is stored as a dictionary is read as one, since it may expand without end.
            self._coded = {field.name for field in self.schema if field.type in TEXT}
            for group in groups:
                for leaf, name in enumerate(owners):
                    chunk = group.column(leaf)
                    self._expanded[name] += max(chunk.total_uncompressed_size, 4 * chunk.num_values)
                    if name in self._coded and not _is_coded(chunk):
                        self._coded.remove(name)
            # From afar, a look at the first vector would cost a request, and much of a small file.
            self._widths = _widths(groups[0], owners) if groups and is_far(self.path) else {}

    @property
    def lead_in(self) -> int:
        return max(self._lengths, default=0)

    def check_expansion(self, names: Sequence[str]) -> None:
        check_expansion(self.path, self.expanded_size(names), self.selection.max_expansion)

    def expanded_size(self, names: Sequence[str]) -> int:
        return sum(self._expanded[name] for name in names)

    def head(self, name: str) -> Any:
        return next(self.read([name], 0, 64))[1].column(0)

    def _width_of(self, name: str) -> int:
        # Not every writer counts a null vector among a column's nulls.
        if self.selection.skip_missing or name not in self._widths:
            return super()._width_of(name)
        check_width(self.path, self._widths[name])
        return self._widths[name]

    def _batches(self, names: Sequence[str], start: int, parsed: Sequence[str]) -> Iterator[Any]:
        values = self.expanded_size(names) // 4
        size = min(BLOCK_VALUES * self.length // max(values, 1), 1 << 16)
        # Each column of a batch has a cost, however few its rows.
        size = max(size, min(len(names) * 8, 4096), 1)
        return self.read(names, start, size)

    def read(self, names: Sequence[str], start: int, size: int) -> Iterator[tuple[int, Any]]:
        """Batches of `size` rows, from the row group that holds `start`."""
        row, slabs = 0, self._slabs(names)
        with self._reader(slabs[0]) as file:
            for group, length in enumerate(self._lengths):
                if row + length <= start:
                    row += length
                    continue
                if len(slabs) == 1:
                    batches = file.iter_batches(size, [group], names, use_threads=len(names) > 1)
                else:
                    batches = self._spilled(file.metadata, group, slabs, size)
                for batch in batches:
                    yield row, batch
                    row += len(batch)

    def _reader(self, names: Sequence[str], metadata: Any = None) -> Any:
        """Through buffers, so that a huge row group is never held whole.

        From afar that would take a request for each of many small columns, so they come together.
        """
        together = is_far(self.path) and len(names) > 1 and self._in_group(names) <= 2 * _SLAB
        return _opened(
            self.path,
            metadata=metadata,
            pre_buffer=together,
            buffer_size=0 if together else max(min(_SLAB // len(names), 1 << 20), 1 << 16),
            read_dictionary=[name for name in names if name in self._coded],
        )

    def _in_group(self, names: Sequence[str]) -> int:
        """About how many bytes these columns have in the largest row group."""
        return self.expanded_size(names) * max(self._lengths, default=0) // max(self.length, 1)

    def _slabs(self, names: Sequence[str]) -> list[list[str]]:
        """The columns, in sets that can be read side by side in little memory."""
        if len(names) <= _FEW_COLUMNS or self._in_group(names) <= 2 * _SLAB:
            return [list(names)]
        ends = accumulate(self._in_group([name]) for name in names)
        slabs = groupby(zip(names, ends, strict=True), lambda pair: pair[1] // _SLAB)
        return [[name for name, _ in slab] for _, slab in slabs]

    def _spilled(
        self, metadata: Any, group: int, slabs: list[list[str]], size: int
    ) -> Iterator[Any]:
        """A row group, decoded to temporary files a slab at a time, and mapped from there."""
        columns: dict[str, Any] = {}
        with tempfile.TemporaryDirectory(prefix="eigenstream-") as folder:
            for number, names in enumerate(slabs):
                step = max(size, 4 * BLOCK_VALUES * self.length // (self.expanded_size(names) + 1))
                with self._reader(names, metadata) as file:
                    batches = file.iter_batches(step, [group], names)
                    if (first := next(batches, None)) is None:
                        return
                    with pa.ipc.new_stream(spill := f"{folder}/{number}", first.schema) as writer:
                        for batch in chain([first], batches):
                            writer.write_batch(batch)
                table = pa.ipc.open_stream(pa.memory_map(spill)).read_all()
                columns |= zip(table.column_names, table.columns, strict=True)
            yield from pa.table(columns).to_reader(size)


def _widths(group: Any, owners: Sequence[str]) -> dict[str, int]:
    """Where a row group's footer shows dense vectors with no null. Reading checks every one."""
    widths = {}
    for name, leaves in groupby(range(len(owners)), owners.__getitem__):
        *others, values = map(group.column, leaves)
        if not group.num_rows or getattr(values.statistics, "null_count", None) != 0:
            continue
        spark = bool(others) and others[0].path_in_schema == f"{name}.type"
        dense = spark and getattr(others[0].statistics, "min", 0) == 1
        if not others or (dense and values.path_in_schema.startswith(f"{name}.values.")):
            width, extra = divmod(values.num_values, group.num_rows)
            if width > 1 and not extra:
                widths[name] = width
    return widths


def _is_coded(chunk: Any) -> bool:
    """Whether the pages after a column's dictionary hold no more than indices into it."""
    if not chunk.has_dictionary_page:
        return False
    dictionary = chunk.data_page_offset - chunk.dictionary_page_offset
    return bool(chunk.total_compressed_size - dictionary <= 4 * chunk.num_values + (1 << 14))


def _leaves(kind: Any) -> int:
    """How many of Parquet's columns hold one of Arrow's."""
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves(kind.field(index).type) for index in range(kind.num_fields)) or 1
