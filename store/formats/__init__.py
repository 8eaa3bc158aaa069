"""Opening a file by its format. A format's library is imported only when one of its files is."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import DoubtError, RowFile, Selection, Source, Spelling, Table
from eigenstream.store.formats.safetensors import is_own as is_own
from eigenstream.store.locations import is_local, listing
from eigenstream.store.text import format_of


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    opener: str  # in this package, as module:name
    extra: str = ""


CSV = Format("CSV", (".csv", ".tsv"), "csv:CsvTable", "csv")
ZARR = Format("Zarr", (".zarr",), "zarr:open_zarr", "zarr")
FORMATS = (
    Format(".npy", (".npy",), "npy:open_npy"),
    Format(".npz", (".npz",), "npy:open_npz"),
    Format("safetensors", (".safetensors",), "safetensors:open_safetensors"),
    Format(".pt", (".pt", ".pth"), "pt:open_pt"),
    Format("Parquet", (".parquet", ".parq", ".pq", ".pqt"), "parquet:ParquetTable", "parquet"),
    Format("Arrow", (".arrow", ".arrows", ".feather", ".ipc"), "arrow:ArrowTable", "parquet"),
    CSV,
    Format("HDF5", (".h5", ".hdf5", ".hdf"), "hdf5:open_hdf5", "hdf5"),
    ZARR,
    Format(".fvecs", (".fvecs",), "vecs:open_vecs"),
    Format(".bvecs", (".bvecs",), "vecs:open_vecs"),
)
SUFFIXES = tuple(suffix for known in FORMATS for suffix in known.suffixes)
KINDS = f"{', '.join(known.name for known in FORMATS[:-1])} or {FORMATS[-1].name}"
_STORE_MARKS = ("zarr.json", ".zarray", ".zgroup")


def is_data(path: Path) -> bool:
    """By name alone. Of compressed files only CSV can be read, and the others are refused."""
    return format_of(path) in SUFFIXES


def is_store(names: Collection[str]) -> bool:
    """Whether a folder with these entries is a Zarr store, and so one source."""
    return any(mark in names for mark in _STORE_MARKS)


def open_table(
    source: Source, header: bool | None = None, selection: Selection | None = None
) -> Table:
    """A file that goes with the rows, such as their labels. A .txt file is read as CSV.

    `header` says whether a CSV file's first line names its columns. The rows' `selection` gives
    the limit on expansion, and its spelling settles only what this file leaves in doubt.
    """
    selection = selection or Selection()
    found = CSV if format_of(source.path) == ".txt" else _format(source.path)
    try:
        unsaid = Spelling(header, quote=selection.spelling.quote)
        return _opened(source, found, replace(selection, spelling=unsaid))
    except DoubtError:
        stated = replace(selection.spelling, header=header) if header is not None else None
        return _opened(source, found, replace(selection, spelling=stated or selection.spelling))


def _opened(source: Source, found: Format, selection: Selection) -> Table:
    path = source.path
    if found is not CSV and format_of(path) != path.suffix.lower():
        raise InputError(f"{path} is compressed as a whole, which only CSV may be; unpack it")
    module, _, name = found.opener.partition(":")
    try:
        opener = getattr(import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        remedy = f"install eigenstream with its [{found.extra}] extra"
        raise InputError(f"{path} needs {error.name}: {remedy}") from error
    try:
        table: Table = opener(source, selection.spelling) if found is CSV else opener(source)
    except InputError:
        if found is not ZARR and is_own(path):
            raise InputError(f"{path} is an eigenstream result or summary, not rows") from None
        raise
    table.selection = selection
    return table


def open_rows(source: Source, selection: Selection) -> RowFile:
    rows = (table := _opened(source, _format(source.path), selection)).rows(selection)
    rows.table, rows.skip_missing, rows.derived = table, selection.skip_missing, table.derived
    return rows


def aligned(files: Sequence[RowFile]) -> Sequence[RowFile]:
    """The files of one dataset, with the same columns in the same order, or an error."""
    if tabular := sys.modules.get(f"{__name__}.tabular"):  # which needs pyarrow
        tabular.align(files)
    return files


def dimensions(files: Sequence[RowFile]) -> tuple[str, ...]:
    """The names of aligned files' columns, where they have a named column a dimension."""
    return next((file.dimensions for file in files if file.dimensions), ())


def vector_name(files: Sequence[RowFile]) -> str:
    """That of the column or array of the rows, in the first file that names one."""
    return next((file.vector_name for file in files if file.vector_name), "")


def describe(files: Sequence[RowFile]) -> str:
    """What was read, such as "3 Parquet files, column 'embedding'"."""
    names = list(dict.fromkeys(_format(file.path).name for file in files))
    noun = ("store" if names == [ZARR.name] else "file") + "s" * (len(files) != 1)
    parts = [part for part in dict.fromkeys(file.description for file in files) if part]
    parts[2:] = ["others"] if parts[2:] else []
    counted = f"{len(files):,} {' and '.join(names)} {noun}"
    return f"{counted}, {' and '.join(parts)}" if parts else counted


def _entries(path: Path) -> Collection[str]:
    if is_local(path):
        return [entry.name for entry in path.iterdir()] if path.is_dir() else []
    return listing(path)


def _format(path: Path) -> Format:
    if found := next((known for known in FORMATS if format_of(path) in known.suffixes), None):
        return found
    if is_store(_entries(path)):
        return ZARR
    raise InputError(f"{path} is not a {KINDS} file")
