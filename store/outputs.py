"""Streaming a function of rows to a .npy or Parquet file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.heads.targets import IGNORED_LABEL
from eigenstream.store.atomic import replacing
from eigenstream.store.dataset import Dataset, Piece
from eigenstream.store.formats import open_table
from eigenstream.store.formats.array import UNNAMED, ArrayTable
from eigenstream.store.formats.base import DERIVED, RowFile, Source, blank_missing
from eigenstream.store.formats.npy import write_derived_header
from eigenstream.store.locations import fresh_stamps, reading

Mapper = Callable[[Tensor], NDArray[Any]]
# In Parquet: a name for the column of each row's values, or a name for each of them.
Columns = str | tuple[str, ...] | None


@dataclass(frozen=True)
class _Block:
    values: NDArray[Any]
    missing: NDArray[np.bool_] | None
    carried: Sequence[Any] = ()


def write_mapped(
    dataset: Dataset,
    mapper: Mapper,
    out: Path,
    column: Columns,
    watching: AbstractContextManager[object],
) -> int:
    """Write `mapper` of every row, in order, and return how many rows were missing.

    Parquet output keeps a table's other columns. The vectors' place goes to `column`, which by
    default has their name. An error from `watching` leaves any earlier output as it was.
    """
    if (suffix := out.suffix.lower()) not in (".npy", ".parquet"):
        raise InputError(f"{out} must end in .npy or .parquet")
    writer = _Npy(dataset, mapper) if suffix == ".npy" else _Parquet(dataset, mapper, column)
    if isinstance(writer, _Npy) or not writer.schema:
        dataset.check_order("write Parquet from tables that have ids")
    blocks, skipped = writer.blocks(), 0
    first = next(blocks)
    _check_replaceable(out, first.values, dataset.width)

    def counted() -> Iterator[_Block]:
        nonlocal skipped
        for block in chain([first], blocks):
            skipped += 0 if block.missing is None else int(block.missing.sum())
            yield block

    # Parquet packs labels, but hardly codes.
    packed = suffix == ".parquet" and first.values.dtype.kind != "f"
    size = 0 if packed else dataset.count * first.values[:1].nbytes
    with replacing(out, size=size) as file, watching:
        writer.write(counted(), file)
    return skipped


def _check_replaceable(out: Path, values: NDArray[Any], width: int) -> None:
    """Earlier output is, and so is a file that cannot be read. `width` is the input's."""
    try:
        table = open_table(Source(out)) if fresh_stamps([out])[0] else None
    except InputError:
        return
    if table is None or table.derived:
        return
    # Older releases left no mark, so their output is told by its form.
    if isinstance(table, ArrayTable):
        held = table.arrays[UNNAMED]
        alike = (held.dtype.kind, len(held.shape)) == (values.dtype.kind, values.ndim)
        unmarked = alike and (held.shape[1:] != (width,) or values.shape[1:] == (width,))
    else:
        unmarked = _is_bare_parquet(out)
    if not unmarked:
        raise InputError(
            f"{out} holds data, which transform would replace; remove it, or write elsewhere"
        )


def _is_bare_parquet(path: Path) -> bool:
    """Whether Arrow wrote it with no metadata or dictionary, which no library does by default."""
    import pyarrow.parquet as pq

    with reading(path) as file:
        footer = pq.read_metadata(file)
    groups = map(footer.row_group, range(min(footer.num_row_groups, 1)))
    coded = any(g.column(n).has_dictionary_page for g in groups for n in range(g.num_columns))
    arrow = (footer.created_by or "").startswith("parquet-cpp-arrow")
    return arrow and not coded and not footer.schema.to_arrow_schema().metadata


def _mapped(dataset: Dataset, mapper: Mapper, piece: Piece, carried: Sequence[Any] = ()) -> _Block:
    with dataset.naming_rows(piece):
        values = mapper(piece.rows)
    return _Block(values, None if piece.missing is None else piece.missing.numpy(), carried)


def _plain_blocks(dataset: Dataset, mapper: Mapper) -> Iterator[_Block]:
    pieces = dataset.pieces(max(512, (1 << 21) // dataset.width))
    return (_mapped(dataset, mapper, piece) for piece in pieces)


@dataclass(frozen=True)
class _Npy:
    dataset: Dataset
    mapper: Mapper

    def blocks(self) -> Iterator[_Block]:
        return _plain_blocks(self.dataset, self.mapper)

    def write(self, blocks: Iterator[_Block], file: BinaryIO) -> None:
        for number, block in enumerate(blocks):
            values = np.ascontiguousarray(block.values)
            if not number:
                write_derived_header(file, (self.dataset.count, *values.shape[1:]), values.dtype)
            if block.missing is not None and block.missing.any():
                values[block.missing] = _blank(values.dtype)
            file.write(values.data)


def _blank(dtype: np.dtype[Any]) -> float | str:
    """What stands for a missing row, in a format that has no nulls."""
    if dtype.kind not in "fiU":
        raise InputError("a .npy file of flags cannot mark a missing row; write a .parquet file")
    return "" if dtype.kind == "U" else np.nan if dtype.kind == "f" else IGNORED_LABEL


class _Parquet:
    def __init__(self, dataset: Dataset, mapper: Mapper, column: Columns) -> None:
        from eigenstream.store.formats.carried import carried_schema, place_of_rows
        from eigenstream.store.formats.tabular import TableRows

        self.dataset, self.mapper, first = dataset, mapper, dataset.files[0]
        self.schema = carried_schema(dataset.files)
        self.place = place_of_rows(first, self.schema)
        named = first.part[0] if isinstance(first, TableRows) and not first.wide else "vector"
        self.names = column or named
        made = {self.names} if isinstance(self.names, str) else set(self.names)
        if clash := made & set(self.schema.names):
            raise InputError(f"{first.path} already has a column named {min(clash)!r}")

    def blocks(self) -> Iterator[_Block]:
        if not self.schema:
            return _plain_blocks(self.dataset, self.mapper)
        return chain.from_iterable(map(self._carrying, self.dataset.each_file()))

    def _carrying(self, file: RowFile) -> Iterator[_Block]:
        from eigenstream.store.formats.carried import rows_with_columns
        from eigenstream.store.formats.tabular import TableRows

        assert isinstance(file, TableRows)  # since it has the columns that all have
        alone = Dataset([file])
        for first, found, carried in rows_with_columns(file, self.schema):
            rows = torch.tensor(found, dtype=self.dataset.dtype)
            missing = blank_missing(rows) if file.skip_missing else None
            piece = Piece(rows, [(first, first + len(rows))], 0, missing)
            yield _mapped(alone, self.mapper, piece, carried)

    def write(self, blocks: Iterator[_Block], file: BinaryIO) -> None:
        import pyarrow.parquet as pq

        batches = map(self._batch, blocks)
        first = next(batches)
        with pq.ParquetWriter(file, first.schema, use_dictionary=False) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)

    def _batch(self, block: _Block) -> Any:
        import pyarrow as pa

        columns = list(zip(self.schema.names, block.carried, strict=True))
        columns[self.place : self.place] = self._arrays(block).items()
        # The old schema's metadata describes the old vectors, and would mislead its readers.
        return pa.record_batch(dict(columns), metadata=DERIVED)

    def _arrays(self, block: _Block) -> dict[str, Any]:
        import pyarrow as pa

        values, missing = block.values, block.missing
        if not isinstance(self.names, str):
            parts = (pa.array(part, mask=missing) for part in np.ascontiguousarray(values.T))
            return dict(zip(self.names, parts, strict=True))
        if values.ndim == 1:
            return {self.names: pa.array(values, mask=missing)}
        if not self.dataset.files[0].skip_missing:
            flat = pa.array(values.reshape(-1))
            return {self.names: pa.FixedSizeListArray.from_arrays(flat, values.shape[1])}
        # Many readers of Parquet refuse a null among lists of a fixed size.
        null = np.zeros(len(values), bool) if missing is None else missing
        ends = np.append(0, np.cumsum(~null) * values.shape[1]).astype(np.int32)
        flat = pa.array(values[~null].reshape(-1))
        return {self.names: pa.ListArray.from_arrays(ends, flat, mask=pa.array(null))}
