"""Rows in a safetensors file."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from eigenstream.core.errors import InputError
from eigenstream.store.arrays import safetensors_header
from eigenstream.store.formats.base import choose, rows_and_width
from eigenstream.store.formats.raw import RawFile


def open_safetensors(path: Path, column: str | None) -> RawFile:
    try:
        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            name = choose(path, "tensor", [key for key in shapes if len(shapes[key]) > 1], column)
            dtype = file.get_slice(name)[:0].dtype
    except SafetensorError as error:
        raise InputError(f"{path} is truncated, or is not a safetensors file") from error
    if dtype.is_complex:
        raise InputError(f"{path} holds {dtype} values, not real numbers")
    with path.open("rb") as stream:
        size = stream.read(8)
        start = size + stream.read(int.from_bytes(size, "little"))
    offset = len(start) + safetensors_header(start)[name]["data_offsets"][0]
    return RawFile(path, *rows_and_width(path, shapes[name]), dtype, offset)
