"""Some columns of a Parquet or Arrow file, as records like those of JSON Lines."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa

from eigenstream.core.errors import InputError
from eigenstream.store.formats.arrow import ArrowTable
from eigenstream.store.formats.base import Source
from eigenstream.store.formats.parquet import ParquetTable
from eigenstream.store.formats.tabular import BatchTable
from eigenstream.store.locations import stamp
from eigenstream.store.text import check_text_size

_ROWS = 64  # turned into Python objects at a time


def table_records(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each row after its place, with those of the columns that the file has."""
    table = (ParquetTable if path.suffix.lower() == ".parquet" else ArrowTable)(Source(path))
    # With none of them, the first column stands in, so that its rows are refused.
    names = [name for name in table.schema.names if name in columns] or table.schema.names[:1]
    numbers = count()
    try:
        for batch in _batches(table, names):
            kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
            for row in batch.to_pylist():
                record = {name: _as_saved(value, kinds[name]) for name, value in row.items()}
                yield f"{path}: row {next(numbers)}", record
    except (UnicodeDecodeError, json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} holds text that is not UTF-8, or broken JSON") from error


def _batches(table: BatchTable, names: Sequence[str]) -> Iterator[Any]:
    """Text is held to a tighter limit than vectors are, since a tokeniser needs far more memory."""
    size = stamp(table.path).size
    batches = table.batches(names)
    if isinstance(table, ParquetTable):
        check_text_size(table.path, stored=size, expanded=table.expanded_size(names))
        batches = table.read(names, 0, _ROWS)
    for _, batch in batches:
        check_text_size(table.path, stored=size, expanded=batch.nbytes)
        yield from (batch.slice(first, _ROWS) for first in range(0, len(batch), _ROWS))


def _as_saved(value: Any, kind: Any) -> Any:
    """Arrow holds unlike objects as JSON, or gives each the others' keys with null values."""
    if isinstance(value, dict) and pa.types.is_struct(kind):
        present = ((key, inner) for key, inner in value.items() if inner is not None)
        return {key: _as_saved(inner, kind.field(key).type) for key, inner in present}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_saved(inner, kind.value_type) for inner in value]
    encoded = value is not None and getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if encoded else value
