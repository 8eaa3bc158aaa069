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

# Each number has one spelling among these, but for 2 and 2.0.
_SPELLINGS = {
    "whole": r"0|-?[1-9]\d{0,14}",
    "long": r"-?[1-9]\d{15,17}",
    "pointed": r"-?(0|[1-9]\d{0,14})\.0",
    "fraction": r"-?((0|[1-9]\d{0,14})\.\d{0,20}[1-9]|[1-9](\.\d{0,15}[1-9])?e[-+]\d\d)",
}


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
                if field.name in table.partitions and pa.types.is_timestamp(field.type):
                    column = pc.replace_substring_regex(column, "Z$", "").cast(pa.timestamp("us"))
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
    """Each column's type or, where it is text that may be numbers, the spellings in it."""
    table = file.table
    types = dict.fromkeys(names, pa.int64())  # of an index that is stored as its bounds
    types |= {field.name: field.type for field in table.schema}
    for name, value in table.partitions.items():
        spelled = _spellings(pa.array([value], pa.string()))
        if table.declared and name in table.declared.names:
            types[name] = table.declared.field(name).type
        else:  # v=1.1 is as often a version as a number
            types[name] = spelled if spelled <= {"whole", "long"} else pa.string()
    if table.textual:
        unsure = [name for name in names if table.kinds.get(name) in (Kind.NUMBERS, Kind.NULLS)]
        types |= {name: set() for name in unsure}
        for _, batch in table.batches(unsure) if unsure else ():
            for name in unsure:
                types[name] |= _spellings(batch.column(name))
    return types


def _spellings(cells: Any) -> set[str]:
    found, cells = set(), cells.drop_null()
    for name, pattern in _SPELLINGS.items():
        if (own := pc.match_substring_regex(cells, f"^({pattern})$")).true_count:
            found.add(name)
            cells = cells.filter(pc.invert(own))
    return found | {"text"} if len(cells) else found


def _type_of(spellings: set[str]) -> Any:
    """Numbers, unless that would merge cells or lose digits: 007, 1.10 and 12E4 stay text."""
    if spellings <= {"whole", "long"}:
        return pa.int64() if spellings else pa.null()
    exact = spellings <= {"whole", "fraction"} or spellings <= {"pointed", "fraction"}
    return pa.float64() if exact else pa.string()


def _common(name: str, files: Sequence[TableRows], types: Sequence[Any]) -> Any:
    if all(isinstance(own, set) or own == pa.string() for own in types):
        return _type_of(set().union(*(own if isinstance(own, set) else {"text"} for own in types)))
    types = [_type_of(own) if isinstance(own, set) else own for own in types]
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
