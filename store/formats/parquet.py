"""Parquet files, through pyarrow."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from eigenstream.store.formats.base import BLOCK_VALUES, Source, copied, decoding
from eigenstream.store.formats.limits import check_expansion
from eigenstream.store.formats.tabular import BatchTable
from eigenstream.store.formats.vectors import TEXT
from eigenstream.store.locations import is_far, reading

_WHOLE_GROUP = 1 << 27  # bytes of a row group that are fetched together, for many far columns
_FEW_COLUMNS = 4
_BUFFERS = 1 << 25  # bytes that the columns share


@contextmanager
def _opened(path: Path, *, copy: bool = False, **options: Any) -> Iterator[Any]:
    with ExitStack() as stack:
        source: Any = stack.enter_context(reading(path)) if is_far(path) else path
        source = stack.enter_context(copied(source)) if copy else source
        with (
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
            # For each column: its bytes once decoded, and as they are stored.
            self._expanded, self._packed = Counter[str](), Counter[str]()
            owners = [field.name for field in self.schema for _ in range(_leaves(field.type))]
            # Text that is stored as a dictionary is read as one, since it may expand without end.
            self._coded = {field.name for field in self.schema if field.type in TEXT}
            for group in groups:
                for leaf, name in enumerate(owners):
                    chunk = group.column(leaf)
                    self._expanded[name] += max(chunk.total_uncompressed_size, 4 * chunk.num_values)
                    self._packed[name] += chunk.total_compressed_size
                    if name in self._coded and not _is_coded(chunk):
                        self._coded.remove(name)

    def check_expansion(self, names: Sequence[str]) -> None:
        check_expansion(self.path, self.expanded_size(names), self.max_expansion)

    def expanded_size(self, names: Sequence[str]) -> int:
        return sum(self._expanded[name] for name in names)

    def head(self, name: str) -> Any:
        return next(self.read([name], 0, 64))[1].column(0)

    def _batches(self, names: Sequence[str], start: int, parsed: Sequence[str]) -> Iterator[Any]:
        values = self.expanded_size(names) // 4
        size = min(BLOCK_VALUES * self.length // max(values, 1), 1 << 16)
        # Each column of a batch has a cost, however few its rows.
        size = max(size, min(len(names) * 8, 4096), 1)
        return self.read(names, start, size)

    def read(self, names: Sequence[str], start: int, size: int) -> Iterator[tuple[int, Any]]:
        """Batches of `size` rows, from the row group that holds `start`."""
        # Columns are read side by side, through buffers, so that a huge row group is never held
        # whole. From afar that would take many small requests.
        scattered = is_far(self.path) and len(names) > _FEW_COLUMNS
        packed = sum(self._packed[name] for name in names) * max(self._lengths, default=0)
        whole = scattered and packed <= _WHOLE_GROUP * self.length
        buffer = 0 if whole else max(min(_BUFFERS // len(names), 1 << 20), 1 << 16)
        coded = [name for name in names if name in self._coded]
        with _opened(
            self.path,
            copy=scattered and not whole,
            pre_buffer=whole,
            buffer_size=buffer,
            read_dictionary=coded,
        ) as file:
            row = 0
            for group, length in enumerate(self._lengths):
                if row + length <= start:
                    row += length
                    continue
                for batch in file.iter_batches(size, [group], names, use_threads=len(names) > 1):
                    yield row, batch
                    row += len(batch)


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
