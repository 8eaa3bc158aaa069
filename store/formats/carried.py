"""The columns that `transform` carries from a table to its output: ids, labels and the like."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from eigenstream.core.errors import InputError, first_line
from eigenstream.store.formats.base import RowFile, some
from eigenstream.store.formats.columns import Kind
from eigenstream.store.formats.limits import check_piece
from eigenstream.store.formats.tabular import UNNAMED_INDEX, TableRows
from eigenstream.store.formats.vectors import text_sizes

_INTEGER = r"^(0|-?[1-9]\d{0,17})$"
_FRACTION = r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d{1,2})?$"


def carried_schema(files: Sequence[RowFile]) -> Any:
    """One type for each column, that holds its values in every file."""
    indexed = any(isinstance(f, TableRows) and UNNAMED_INDEX in f.table.stored for f in files)
    names = [_names(file, indexed=indexed) for file in files]
    for file, own in zip(files, names, strict=True):
        if differing := set(own) ^ set(names[0]):
            raise InputError(
                f"{file.path} has other columns than {files[0].path}: "
                f"only one has {some(sorted(differing))}"
            )
    tables = [file for file in files if isinstance(file, TableRows)]
    types = [_types(file, names[0]) for file in tables]
    return pa.schema(
        (name, _common(name, tables, [own[name] for own in types])) for name in names[0]
    )


def place_of_rows(file: RowFile, schema: Any) -> int:
    """How many of the carried columns stand before the rows."""
    if not isinstance(file, TableRows):
        return 0
    stored = file.table.schema.names
    return sum(name in schema.names for name in stored[: stored.index(file.part[0])])


def rows_with_columns(
    file: TableRows, schema: Any
) -> Iterator[tuple[int, NDArray[Any], list[Any]]]:
    """Each block's first row's index, its rows, and their carried columns."""
    table = file.table
    stored = [name for name in schema.names if name in table.schema.names]
    table.check_expansion([*file.part, *stored])
    for first, rows, batch in file.beside(stored):
        columns = []
        for field in schema:
            if field.name in stored:
                column = batch.column(field.name)
                check_piece(file.path, int(text_sizes(column).sum()), "block of text")
            elif field.name in table.partitions:
                column = pa.repeat(pa.scalar(table.partitions[field.name], pa.string()), len(rows))
            else:
                span = table.ranges.get(field.name, range(file.count))[first : first + len(rows)]
                column = pa.array(np.arange(span.start, span.stop, span.step))
            try:
                blank = column.null_count == len(column)
                columns.append(
                    pa.nulls(len(rows), field.type) if blank else column.cast(field.type)
                )
            except pa.ArrowException as error:
                raise InputError(
                    f"{file.path}: column {field.name!r} does not fit the other files' type: "
                    + first_line(error)
                ) from error
        yield first, rows, columns


def _names(file: RowFile, *, indexed: bool) -> list[str]:
    if not isinstance(file, TableRows):
        return []
    own = set(file.part)
    names = dict.fromkeys([*file.table.names, *[UNNAMED_INDEX] * indexed])
    return [name for name in names if name not in own]


def _types(file: TableRows, names: Sequence[str]) -> dict[str, Any]:
    table = file.table
    types = dict.fromkeys(names, pa.int64())  # of an index that is stored as its bounds
    types |= {field.name: field.type for field in table.schema}
    types |= {k: _spelled(pa.array([v], pa.string())) for k, v in table.partitions.items()}
    if table.textual:
        unsure = [name for name in names if table.kinds.get(name) in (Kind.NUMBERS, Kind.NULLS)]
        types |= dict.fromkeys(unsure, pa.null())
        for _, batch in table.batches(unsure) if unsure else ():
            types |= {n: _widest([types[n], _spelled(batch.column(n))]) for n in unsure}
    return types


def _spelled(cells: Any) -> Any:
    """The type that text spells, if none of it is lost that way: 007 stays text."""
    if cells.null_count == len(cells):
        return pa.null()
    for pattern, kind in ((_INTEGER, pa.int64()), (_FRACTION, pa.float64())):
        if pc.all(pc.match_substring_regex(cells, pattern)).as_py():
            return kind
    return pa.string()


def _widest(types: Iterable[Any]) -> Any:
    return max(types, key=[pa.null(), pa.int64(), pa.float64(), pa.string()].index)


def _common(name: str, files: Sequence[TableRows], types: Sequence[Any]) -> Any:
    if all(file.table.textual or name in file.table.partitions for file in files):
        return _widest(types)
    if (found := _unified(types)) is not None:
        return found
    # Writers give a column of nothing but nulls whatever type they like.
    filled = [(f, kind) for f, kind in zip(files, types, strict=True) if _has_values(f, name)]
    plain = [kind.value_type if pa.types.is_dictionary(kind) else kind for _, kind in filled]
    if (found := _unified(plain or types[:1])) is not None:
        return found
    file, kind = next(pair for pair in filled if pair[1] != filled[0][1])
    raise InputError(
        f"{file.path} has other column types than {filled[0][0].path}: "
        f"{name!r} is {kind}, not {filled[0][1]}"
    )


def _unified(types: Iterable[Any]) -> Any:
    schemas = [pa.schema([("", kind)]) for kind in types]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def _has_values(file: TableRows, name: str) -> bool:
    if name not in file.table.schema.names:
        return True
    return any(b.column(0).null_count < len(b) for _, b in file.table.batches([name]))
