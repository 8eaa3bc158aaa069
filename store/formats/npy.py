"""NumPy's .npy and .npz files."""

import zipfile
import zlib
from dataclasses import replace
from itertools import accumulate
from operator import mul
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from eigenstream.core.errors import InputError
from eigenstream.store.formats.array import UNNAMED, ArrayTable
from eigenstream.store.formats.base import Source, decoding
from eigenstream.store.formats.laid import LaidArray, member_offset
from eigenstream.store.locations import reading

_DERIVED = b" # eigenstream"


def open_npy(source: Source) -> ArrayTable:
    with reading(source.path) as file:
        size = file.seek(0, 2)
        file.seek(0)
        array = _array(source.path, file, size)
        table = ArrayTable(source, {UNNAMED: array}, noun="")
        file.seek(0)
        table.derived = _DERIVED in file.read(array.offset)
    return table


def write_derived_header(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """NumPy reads a header as Python, so a comment in it marks the file and does no harm."""
    text = repr({"descr": dtype.str, "fortran_order": False, "shape": shape}).encode() + _DERIVED
    text += b" " * (-(len(text) + 11) % 64) + b"\n"
    file.write(np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text)


def open_npz(source: Source) -> ArrayTable:
    path, arrays = source.path, {}
    with reading(path) as file, decoding(path, "a .npz file"), zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if (name := member.filename.removesuffix(".npy")) == member.filename:
                continue
            if name in arrays or member.compress_type > zipfile.ZIP_DEFLATED:
                raise InputError(f"{path} was not written by NumPy; save it with np.savez")
            with archive.open(member) as own:
                array = _array(path, own, member.file_size)
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(start := member_offset(file, member))
                checksums = zlib.crc32(file.read(array.offset)), member.CRC
                arrays[name] = replace(array, offset=start + array.offset, checksums=checksums)
            else:
                arrays[name] = replace(array, member=member.filename)
    return ArrayTable(source, arrays)


def _array(path: Path, file: IO[bytes], size: int) -> LaidArray:
    formats = np.lib.format
    try:
        short = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if short else formats.read_array_header_2_0
        shape, fortran, dtype = read(file)
        if min(shape, default=0) < 0:
            raise ValueError(shape)
    except (ValueError, EOFError, TokenError, SyntaxError, TypeError) as error:
        raise InputError(f"{path} is not a .npy file of numbers") from error
    strides = tuple(accumulate([dtype.itemsize, *shape[:-1]], mul)) if fortran else None
    array = LaidArray(path, shape or (1,), dtype, file.tell(), strides)
    extra = 0 if dtype.hasobject else size - array.offset - array.nbytes
    if extra < 0:
        raise InputError(f"{path} is truncated")
    if extra:
        raise InputError(
            f"{path} has {extra:,} bytes after its array, as when np.save is called twice on "
            "one file; save each array to a file of its own"
        )
    return array
