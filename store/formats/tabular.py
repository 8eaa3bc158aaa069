"""What Parquet, Arrow and CSV files share: Arrow's record batches, as columns and as rows."""

import json
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.core.linalg.precision import working_type
from eigenstream.store.arrays import tensor_of
from eigenstream.store.formats import vectors
from eigenstream.store.formats.base import (
    BLOCK_VALUES,
    DERIVED,
    RowFile,
    Selection,
    SequentialFile,
    Source,
    Table,
    Values,
    some,
)
from eigenstream.store.formats.columns import LISTS, Kind, as_fitted, evident, left_out, matching
from eigenstream.store.formats.limits import check_width
from eigenstream.store.labels import MISSING, number_in

UNNAMED_INDEX = "__index_level_0__"  # as pandas stores one


class BatchTable(Table):
    """A table that is read as record batches."""

    def __init__(self, source: Source, schema: Any, length: int | None = None) -> None:
        self.schema, self._length = schema, length
        if twice := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise InputError(f"{source.path} has more than one column named {twice[0]!r}")
        self.derived = DERIVED.items() <= (schema.metadata or {}).items()
        stated = _pandas_index(schema)
        self.index = [entry for entry in stated if isinstance(entry, str)]
        # pandas stores a RangeIndex as its bounds alone. Each part of a frame has the whole one's.
        self.ranges = {
            str(entry["name"] or UNNAMED_INDEX): span
            for entry in stated
            if isinstance(entry, dict) and entry["name"] not in schema.names
            if len(span := range(entry["start"], entry["stop"], entry["step"])) == length
        }
        telling = [name for name, span in self.ranges.items() if _tells(name, span)]
        self.implied = [name for name in self.ranges if name not in (*telling, *schema.names)]
        super().__init__(source, [*schema.names, *telling])

    @property
    def length(self) -> int:
        return self._length or 0

    @property
    def lead_in(self) -> int:
        """As in a `RowFile`."""
        return self.length

    @abstractmethod
    def _batches(self, names: Sequence[str], start: int, parsed: Sequence[str]) -> Iterator[Any]:
        """Each batch after its first row's index, from the one that holds `start` or earlier."""

    def check_expansion(self, names: Sequence[str]) -> None:
        """Refuse columns that would expand too far. Some formats find out only as they read."""

    def batches(
        self, names: Sequence[str], start: int = 0, parsed: Sequence[str] = ()
    ) -> Iterator[tuple[int, Any]]:
        """Stored columns from a row on, each batch after its first row's index.

        Where cells are text, those of the `parsed` columns are read as numbers or vectors.
        """
        for first, batch in self._batches(names, start, parsed):
            if len(batch) and first + len(batch) > start:
                batch = batch if batch.schema.names == names else batch.select(names)
                yield max(first, start), batch.slice(start - first) if first < start else batch

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return {field.name: vectors.kind_of(field.type) for field in self.schema}

    def number_type(self, name: str) -> np.dtype[Any]:
        return vectors.number_type(self.schema.field(name).type)

    def rows(self, selection: Selection) -> RowFile:
        if self.is_empty():  # and its types may be null, or anything
            return TableRows(self.path, 0, 0, torch.float32, self, wide=False)
        patterns = selection.patterns
        apart = {*selection.beside, *(name for name in self.index if name not in patterns)}
        kinds = {name: kind for name, kind in self.kinds.items() if name not in apart}
        names = self._chosen(kinds, selection)
        if math.prod(shape := getattr(self.schema.field(names[0]).type, "shape", [1])) > shape[-1]:
            raise InputError(
                f"{self.path}: column {names[0]!r} holds tensors of shape {tuple(shape)}, each of "
                "which may be one row or several; save each row as a flat vector"
            )
        self.check_expansion(names)
        wide = len(names) > 1 or kinds[names[0]] is Kind.NUMBERS
        width = len(names) if wide else self._width_of(names[0])
        types = {self.number_type(name) for name in names}
        dtype = working_type(tensor_of(np.empty(0, np.result_type(*types))).dtype)
        rows = TableRows(self.path, self.length, width, dtype, self, wide, part=tuple(names))
        many = f"{width:,} columns, {names[0]!r} to {names[-1]!r}"
        rows.description = many if len(names) > 1 else f"column {names[0]!r}"
        if wide and (out := left_out(kinds, names, selection.patterns)):
            self._refuse_spelled_numbers([name for name in out if kinds[name] is Kind.OTHER])
            rows.description += f", without {listed(out)}"
        if not width and not selection.skip_missing:
            next(rows.blocks(0))  # which names the first row with no vector
        return rows

    def _chosen(self, kinds: Mapping[str, Kind], selection: Selection) -> list[str]:
        fitted = selection.fitted
        if selection.patterns or (fitted and kinds.keys() >= set(fitted)):
            names = matching(self.path, kinds, selection.patterns or fitted, self._is_whole)
        elif kinds.get(selection.vectors) in LISTS:
            names = [selection.vectors]
        else:
            try:
                names = evident(self.path, kinds, self._width_of, self._is_whole)
            except InputError:
                if kinds.keys().isdisjoint(fitted):
                    raise
                names = [name for name in fitted if name in kinds]
        if fitted and kinds[names[0]] is Kind.NUMBERS and self.are_names(names):
            return as_fitted(self.path, names, fitted)
        return names

    def _refuse_spelled_numbers(self, names: Sequence[str]) -> None:
        """Whole numbers in text may be codes, such as postal ones, but fractions are features."""
        for name in () if self.textual else names:  # CSV's kinds are already by their cells
            if self.schema.field(name).type not in (pa.string(), pa.large_string()):
                continue
            cells = self.head(name).slice(0, 64).drop_null().to_pylist()
            numbers = [number_in(cell) for cell in cells if cell.strip() not in MISSING]
            if None not in numbers and any(isinstance(number, float) for number in numbers):
                raise InputError(
                    f"{self.path}: column {name!r} holds numbers as text; save them as numbers, "
                    "or give --column only the others"
                )

    def are_names(self, names: Sequence[str]) -> bool:
        """Whether they say more than where their columns stand."""
        return not set(names) <= set(map(str, range(len(self.stored))))

    def class_names(self, name: str) -> tuple[str, ...]:
        """Those of a Hugging Face ClassLabel."""
        try:
            feature = json.loads(self.schema.metadata[b"huggingface"])["info"]["features"][name]
            return tuple(map(str, feature["names"])) if feature["_type"] == "ClassLabel" else ()
        except (KeyError, TypeError, ValueError):
            return ()

    def is_empty(self) -> bool:
        return not self.length

    def head(self, name: str) -> Any:
        """A parsed column's first values."""
        return next(self.batches([name], parsed=[name]))[1].column(0)

    def _width_of(self, name: str) -> int:
        """That of the first vector, or zero if there is none."""
        self.check_expansion([name])
        lengths = vectors.lengths_of(self.head(name))
        batches = self.batches([name], parsed=[name])
        while not lengths.any() and (found := next(batches, None)):
            lengths = vectors.lengths_of(found[1].column(0))
        check_width(self.path, width := int(lengths[np.argmax(lengths > 0)]))
        return width

    def _is_whole(self, name: str) -> bool:
        if self.kinds[name] is not Kind.NUMBERS:
            return True
        values = vectors.numbers(self.head(name))
        return bool(((values == np.floor(values)) | np.isnan(values)).all())

    def _count(self, name: str | None) -> int:
        return self.length

    def _values(self, name: str, start: int) -> Iterator[Values]:
        self.check_expansion([name])
        if (span := self.ranges.get(name)) is not None:
            for first in range(start, len(span), BLOCK_VALUES):
                part = span[first : first + BLOCK_VALUES]
                yield np.ma.masked_array(np.arange(part.start, part.stop, part.step))
        elif self._is_plain(name):
            yield from (batch[0] for batch in self._plain_values([name], start))
        else:
            width = 0 if self.is_empty() else self._width_of(name) or 1
            rows = TableRows(
                self.path, self.length, width, torch.float64, self, False, part=(name,)
            )
            rows.skip_missing, dtype = True, self.number_type(name)
            for block in rows.blocks(start):
                null = np.isnan(block)
                yield np.ma.masked_array(np.where(null, 0, block).astype(dtype), null)

    def _is_plain(self, name: str) -> bool:
        if (place := self.schema.get_field_index(name)) < 0:
            return False
        return vectors.kind_of(self.schema.field(place).type) not in LISTS

    def _plain_values(self, names: Sequence[str], start: int) -> Iterator[list[Values]]:
        self.check_expansion(names)
        for _, batch in self.batches(names := list(names), start):
            # NumPy pads all text to the longest.
            size = sum(max(vectors.text_sizes(column).max(), 2) for column in batch.columns)
            step = max(1, 4 * BLOCK_VALUES // max(size, 8))
            for low in range(0, len(batch), step):
                yield list(map(self._cells, names, batch.slice(low, step).columns))

    def pointed(self, name: str, cells: Any) -> Any:
        """Where cells are text, with a point for the decimal mark."""
        return cells

    def _cells(self, name: str, column: Any) -> Values:
        if isinstance(column.type, pa.UuidType):
            ids = column.storage.to_pylist()
            column = pa.array([own and str(UUID(bytes=own)) for own in ids], pa.string())
        column = self.pointed(name, getattr(column, "storage", column))
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        null = np.asarray(column.is_null())
        try:
            if vectors.kind_of(column.type) is Kind.NUMBERS:
                found = vectors.numbers(column.drop_null())
            else:
                found = np.array(column.drop_null().cast(pa.large_string()).to_pylist(), str)
        except (pa.ArrowException, UnicodeDecodeError) as error:
            held = str(column.type).partition("<")[0]
            raise InputError(
                f"{self.path}: column {name!r} holds {held} values, not numbers or UTF-8 text"
            ) from error
        cells = np.zeros(len(column), found.dtype)
        cells[~null] = found
        return np.ma.masked_array(cells, null)


@dataclass
class TableRows(SequentialFile):
    """One column of vectors or, if `wide`, a column for each dimension."""

    table: BatchTable
    wide: bool

    @property
    def dimensions(self) -> tuple[str, ...]:
        return self.part if self.wide and self.table.are_names(self.part) else ()

    @property
    def vector_name(self) -> str:
        return "" if self.wide or not self.table.are_names(self.part) else self.part[0]

    @property
    def lead_in(self) -> int:
        return self.table.lead_in

    def blocks(self, start: int) -> Iterator[NDArray[Any]]:
        return (rows for _, rows, _ in self.beside((), start))

    def beside(
        self, others: Sequence[str], start: int = 0
    ) -> Iterator[tuple[int, NDArray[Any], Any]]:
        """Each block's first row's index, its rows, and a batch of the other columns."""
        # A batch of a sparse or mapped file can stand for any number of values.
        step = max(4096 if self.wide else 1, 2 * BLOCK_VALUES // max(self.width, 1))
        for first, batch in self.table.batches([*self.part, *others], start, self.part):
            for low in range(0, len(batch), step):
                part = batch.slice(low, step) if len(batch) > step else batch
                yield first + low, self._matrix(part, first + low), part.select(others)

    def _matrix(self, batch: Any, first: int) -> NDArray[Any]:
        def place(row: int) -> str:
            return f"{self.path}: row {first + row}"

        if not self.wide:
            return vectors.of_vectors(batch.column(0), self.width, place, lenient=self.skip_missing)
        dtype = torch.empty(0, dtype=self.dtype).numpy().dtype
        own = batch.select(self.part) if batch.num_columns > self.width else batch
        return vectors.of_columns(own, dtype, place, lenient=self.skip_missing)


def align(files: Sequence[RowFile]) -> None:
    """Have every table with a column a dimension give the first one's columns, in its order."""
    first = None
    for file in files:
        if not isinstance(file, TableRows) or not file.count:
            continue
        if not file.width:  # every vector is missing
            if not (width := max(other.width for other in files if other.count)):
                raise InputError(f"{file.path} has no vector in {file.description}")
            file.width = width
        if not file.wide:
            continue
        first = first or file
        if differing := set(file.part) ^ set(first.part):
            raise InputError(
                f"{file.path} and {first.path} hold their rows in different columns: "
                f"only one has {some(sorted(differing))}"
            )
        file.part, file.description = first.part, first.description


def _pandas_index(schema: Any) -> list[Any]:
    return list((schema.pandas_metadata or {}).get("index_columns", ()))


def _tells(name: str, span: range) -> bool:
    """Whether an index says more than each row's place."""
    return name != UNNAMED_INDEX or span != range(len(span))
