"""Safetensors files. Their library opens only local ones, so the header is read here."""

from pathlib import Path
from typing import Any

import torch

from eigenstream.core.errors import InputError
from eigenstream.store.formats.array import ArrayTable
from eigenstream.store.formats.base import Source, decoding
from eigenstream.store.formats.laid import of_tensor
from eigenstream.store.locations import reading
from eigenstream.store.result_files import safetensors_header

_MAX_HEADER = 100_000_000  # the format's own limit
_TYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}


def is_own(path: Path) -> bool:
    """Whether a file is an eigenstream result or summary."""
    try:
        if path.suffix.lower() == ".parquet":  # whose end is fetched anyway, unlike its start
            with reading(path) as file:
                file.seek(max(file.seek(0, 2) - 4, 0))
                if file.read() == b"PAR1":
                    return False
        return _is_own(_header(path)[0])
    except InputError:
        return False


def open_safetensors(source: Source) -> ArrayTable:
    path, arrays = source.path, {}
    header, start, size = _header(path)
    if _is_own(header):
        raise InputError(f"{path} is an eigenstream result or summary, not rows")
    header.pop("__metadata__", None)
    with decoding(path, "a safetensors file"):
        place = start
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _TYPES:
                raise InputError(f"{path} holds {entry['dtype']!r} values, which cannot be read")
            arrays[name] = array = of_tensor(path, entry["shape"], _TYPES[entry["dtype"]], place)
            if entry["data_offsets"] != [place - start, place - start + array.nbytes]:
                raise ValueError(f"{name!r} is out of place")
            place += array.nbytes
        if place != size:
            raise ValueError(f"it has {size:,} bytes, not {place:,}")
    return ArrayTable(source, arrays, "tensor")


def _header(path: Path) -> tuple[dict[str, Any], int, int]:
    """The header, where the tensors start, and where the file ends."""
    with reading(path) as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or not 0 < length <= _MAX_HEADER:
            raise InputError(f"{path} is truncated, or is not a safetensors file")
        with decoding(path, "a safetensors file"):
            return safetensors_header(start + file.read(length - 1)), 8 + length, file.seek(0, 2)


def _is_own(header: dict[str, Any]) -> bool:
    metadata = header.get("__metadata__")
    return isinstance(metadata, dict) and any(key.startswith("eigenstream") for key in metadata)
