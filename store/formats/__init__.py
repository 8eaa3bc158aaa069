"""Opening a file by its format."""

from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import RowFile, Selection, Source
from eigenstream.store.formats.npy import open_npy
from eigenstream.store.formats.safetensors import open_safetensors

SUFFIXES = (".npy", ".safetensors", ".parquet")


def open_rows(source: Source, selection: Selection) -> RowFile:
    path, column = source.path, selection.column
    match path.suffix.lower():
        case ".npy":
            return open_npy(path)
        case ".safetensors":
            return open_safetensors(path, column)
        case ".parquet":
            from eigenstream.store.formats.parquet import ParquetFile

            return ParquetFile(path, column)
    raise InputError(f"{path} is not a {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file")
