"""Streaming a function of rows to a .npy or Parquet file."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.store.atomic import replacing
from eigenstream.store.dataset import Dataset, Piece

Mapper = Callable[[Tensor], NDArray[Any]]
# In Parquet: a name for the column of each row's values, or a name for each of them.
Columns = str | tuple[str, ...] | None


def write_mapped(dataset: Dataset, mapper: Mapper, out: Path, column: Columns = None) -> None:
    """Write `mapper` of every row, in order.

    Parquet output keeps Parquet input's other columns. The vectors' place goes to `column`, which
    by default has their name.
    """
    writers = {".npy": _write_npy, ".parquet": _write_parquet}
    if out.suffix.lower() not in writers:
        raise InputError(f"{out} must end in .npy or .parquet")
    with replacing(out) as file:
        writers[out.suffix.lower()](dataset, mapper, file, column)


def _mapped(dataset: Dataset, mapper: Mapper, piece: Piece) -> NDArray[Any]:
    with dataset.naming_rows(piece):
        return mapper(piece.rows)


def _pieces(dataset: Dataset) -> Iterator[Piece]:
    return dataset.pieces(max(512, (1 << 21) // dataset.width))


def _write_npy(dataset: Dataset, mapper: Mapper, file: BinaryIO, _: Columns) -> None:
    for piece in _pieces(dataset):
        values = np.ascontiguousarray(_mapped(dataset, mapper, piece))
        if not file.tell():
            header = np.lib.format.header_data_from_array_1_0(values)
            header["shape"] = (dataset.count, *values.shape[1:])
            np.lib.format.write_array_header_1_0(file, header)
        file.write(values.data)


def _write_parquet(dataset: Dataset, mapper: Mapper, file: BinaryIO, column: Columns) -> None:
    import pyarrow.parquet as pq

    batches = _record_batches(dataset, mapper, column)
    _, first = next(batches)
    with pq.ParquetWriter(file, first.schema, use_dictionary=False) as writer:
        writer.write_batch(first)
        for path, batch in batches:
            if sorted(batch.schema.names) != sorted(first.schema.names):
                raise InputError(f"{path} has other columns than {dataset.paths[0]}")
            try:
                writer.write_batch(batch.select(first.schema.names).cast(first.schema))
            except (ValueError, NotImplementedError) as error:
                raise InputError(
                    f"{path} has other column types than {dataset.paths[0]}"
                ) from error


def _record_batches(
    dataset: Dataset, mapper: Mapper, column: Columns
) -> Iterator[tuple[Path, Any]]:
    import pyarrow as pa

    from eigenstream.store.formats.parquet import ParquetFile

    for file in dataset.files:
        alone = Dataset([file])
        if not isinstance(file, ParquetFile):
            for piece in _pieces(alone):
                made = _arrays(_mapped(alone, mapper, piece), column or "vector")
                yield file.path, pa.record_batch(made)
            continue
        for first, batch in file.batches():
            piece = Piece(file.rows_of(batch, first), [(first, first + len(batch))], 0)
            made = _arrays(_mapped(alone, mapper, piece), column or file.column)
            if clash := (made.keys() & batch.schema.names) - {file.column}:
                raise InputError(f"{file.path} already has a column named {min(clash)!r}")
            fields, arrays = list(batch.schema), batch.columns
            place = slice(index := batch.schema.get_field_index(file.column), index + 1)
            fields[place] = [pa.field(name, array.type) for name, array in made.items()]
            arrays[place] = made.values()
            # The old schema's metadata describes the old vectors, and would mislead its readers.
            yield file.path, pa.record_batch(arrays, schema=pa.schema(fields))


def _arrays(values: NDArray[Any], names: str | tuple[str, ...]) -> dict[str, Any]:
    import pyarrow as pa

    if not isinstance(names, str):
        return dict(zip(names, map(pa.array, np.ascontiguousarray(values.T)), strict=True))
    flat, width = pa.array(values.reshape(-1)), len(values.T)
    return {names: flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, width)}
