"""Arrow's columns as matrices. Each `place` words a row's place in its file, for messages."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from eigenstream.core.errors import InputError
from eigenstream.store.formats.columns import Kind

Place = Callable[[int], str]
TEXT = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType
_SPARK = {"type", "size", "indices", "values"}  # `type` is 0 for a sparse vector, and 1 for a dense


def kind_of(kind: Any) -> Kind:
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_struct(kind) and {field.name for field in kind} == _SPARK:
        return Kind.VECTORS
    if isinstance(kind, _LISTS) and kind_of(inner := kind.value_type) is Kind.NUMBERS:
        whole = pa.types.is_integer(inner) or pa.types.is_boolean(inner)
        return Kind.INTEGER_LISTS if whole else Kind.VECTORS
    if pa.types.is_null(kind):
        return Kind.NULLS
    tests = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal
    return Kind.NUMBERS if any(test(kind) for test in tests) else Kind.OTHER


def number_type(kind: Any) -> np.dtype[Any]:
    """That of a column's numbers, or of those in its vectors."""
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_struct(kind):
        return number_type(kind.field("values").type)
    if isinstance(kind, _LISTS):
        return number_type(kind.value_type)
    if pa.types.is_null(kind):
        return np.dtype(np.float32)
    if pa.types.is_integer(kind):
        return np.dtype(f"{'i' if pa.types.is_signed_integer(kind) else 'u'}{kind.byte_width}")
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    return np.dtype(f"f{kind.byte_width}" if pa.types.is_floating(kind) else "f8")


def lengths_of(vectors: Any) -> NDArray[Any]:
    """Zero where there is no vector."""
    vectors = getattr(vectors, "storage", vectors)
    if pa.types.is_null(vectors.type):
        return np.zeros(len(vectors), int)
    if pa.types.is_struct(vectors.type):
        form, size, values = (pc.struct_field(vectors, key) for key in ("type", "size", "values"))
        lengths = pc.if_else(pc.equal(form, 0), size, pc.list_value_length(values))
    else:
        lengths = pc.list_value_length(vectors)
    return numbers(lengths.fill_null(0) if lengths.null_count else lengths)


def of_vectors(vectors: Any, width: int, place: Place, *, lenient: bool) -> NDArray[Any]:
    """If `lenient`, what is null becomes NaN."""
    vectors, lengths = getattr(vectors, "storage", vectors), lengths_of(vectors)
    absent = lengths == 0
    if (wrong := np.flatnonzero(np.where(absent, not lenient, lengths != width))).size:
        if absent[row := int(wrong[0])]:
            raise _missing(place(row), "no vector")
        raise InputError(f"{place(row)} has {lengths[row]} numbers, not {width}")
    if absent.all():
        return np.full((len(vectors), width), np.nan, np.float32)
    present = vectors.filter(pa.array(~absent)) if absent.any() else vectors
    if pa.types.is_struct(vectors.type):
        rows = _of_spark(present, width, lambda row: place(int(np.flatnonzero(~absent)[row])))
    else:
        values = present.flatten()
        if values.null_count and not lenient:
            row = pc.index(values.is_null(), True).as_py() // width
            raise _missing(place(row), "a missing number")
        rows = numbers(values).reshape(-1, width)
    if not absent.any():
        return rows
    whole = np.full((len(vectors), width), np.nan, np.result_type(rows, np.float32))
    whole[~absent] = rows
    return whole


def of_columns(batch: Any, dtype: np.dtype[Any], place: Place, *, lenient: bool) -> NDArray[Any]:
    """A column for each dimension, as a matrix in Fortran order."""
    with suppress(pa.ArrowTypeError, pa.ArrowNotImplementedError):  # nulls, flags or decimals
        if (matrix := np.asarray(batch.to_tensor(row_major=False))).dtype != np.int64:
            return matrix  # beside signed integers, uint64 would have wrapped
    columns = np.empty((batch.num_columns, len(batch)), dtype)
    for own, name, column in zip(columns, batch.schema.names, batch.columns, strict=True):
        if column.null_count and not lenient:
            row = int(np.argmax(column.is_null()))
            raise _missing(place(row), f"no number in column {name!r}")
        own[:] = numbers(column)
    return columns.T


def numbers(values: Any) -> NDArray[Any]:
    """A null becomes NaN."""
    if not values.null_count and (pa.types.is_floating(values.type) or values.type == pa.int32()):
        return np.from_dlpack(values)  # `to_numpy` imports pandas, which takes half a second
    found: NDArray[Any] = values.to_numpy(zero_copy_only=False)
    return numbers(values.cast(pa.float64(), safe=False)) if found.dtype.hasobject else found


def text_sizes(column: Any) -> NDArray[Any]:
    """The bytes of each cell of text, even through a dictionary. Other cells have none."""
    if pa.types.is_dictionary(column.type):
        sizes = np.append(text_sizes(column.dictionary), 0)
        return np.asarray(sizes[column.indices.cast(pa.int64()).fill_null(-1)])
    if column.type not in TEXT:
        return np.zeros(len(column), int)
    return np.asarray(pc.binary_length(column).fill_null(0), int)


def _of_spark(vectors: Any, width: int, place: Place) -> NDArray[Any]:
    form, indices, values = (pc.struct_field(vectors, key) for key in ("type", "indices", "values"))
    sparse, flat = np.asarray(pc.equal(form, 0).fill_null(False)), numbers(values.flatten())
    if not sparse.any():
        return flat.reshape(-1, width)
    counts = lengths_of(values)
    if (wrong := np.flatnonzero(lengths_of(indices) != counts * sparse)).size:
        raise InputError(f"{place(int(wrong[0]))} has unlike numbers of indices and values")
    owners, columns = np.repeat(np.arange(len(counts)), counts), numbers(indices.flatten())
    scattered = sparse[owners]
    if (wrong := np.flatnonzero(~((columns >= 0) & (columns < width)))).size:
        raise InputError(f"{place(int(owners[scattered][wrong[0]]))} has an index past its size")
    rows = np.zeros((len(counts), width), flat.dtype)
    rows[~sparse] = flat[~scattered].reshape(-1, width)
    rows[owners[scattered], columns] = flat[scattered]
    return rows


def _missing(place: str, what: str) -> InputError:
    return InputError(f"{place} has {what}; pass --skip-missing to leave such rows out")
