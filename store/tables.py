"""Some columns of a Parquet or Arrow file, as records like those of JSON Lines."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa

from eigenstream.core.errors import InputError
from eigenstream.store.formats.parquet import opened
from eigenstream.store.text import check_expansion

_ROWS = 64  # decoded at a time
_ARROW_FILE = b"ARROW1"  # how Arrow's file format begins; `datasets` writes the stream format


def table_records(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each row after its place, with those of the columns that the file has."""
    read = _parquet_batches if path.suffix.lower() == ".parquet" else _arrow_batches
    numbers = count()
    try:
        for batch in read(path, columns):
            kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
            for row in batch.to_pylist():
                record = {name: _as_saved(value, kinds[name]) for name, value in row.items()}
                yield f"{path}: row {next(numbers)}", record
    except (UnicodeDecodeError, json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} holds text that is not UTF-8, or broken JSON") from error


def _parquet_batches(path: Path, columns: Sequence[str]) -> Iterator[Any]:
    with opened(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_expansion(path, path.stat().st_size, sum(group.total_byte_size for group in groups))
        yield from file.iter_batches(_ROWS, columns=_among(file.schema_arrow, columns))


def _arrow_batches(path: Path, columns: Sequence[str]) -> Iterator[Any]:
    try:
        with pa.memory_map(str(path)) as file:
            if file.read_at(len(_ARROW_FILE), 0) == _ARROW_FILE:
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            for batch in batches:
                check_expansion(path, file.size(), batch.nbytes)
                own = batch.select(_among(batch.schema, columns))
                own.validate(full=True)  # Arrow trusts a file's offsets
                yield from (own.slice(first, _ROWS) for first in range(0, len(own), _ROWS))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is truncated or damaged, or is not an Arrow file") from error


def _among(schema: Any, columns: Sequence[str]) -> list[str]:
    """With none of them, the first column stands in, so that its rows are refused."""
    return [name for name in schema.names if name in columns] or schema.names[:1]


def _as_saved(value: Any, kind: Any) -> Any:
    """Arrow holds unlike objects as JSON, or gives each the others' keys with null values."""
    if isinstance(value, dict) and pa.types.is_struct(kind):
        present = ((key, inner) for key, inner in value.items() if inner is not None)
        return {key: _as_saved(inner, kind.field(key).type) for key, inner in present}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_saved(inner, kind.value_type) for inner in value]
    encoded = value is not None and getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if encoded else value
