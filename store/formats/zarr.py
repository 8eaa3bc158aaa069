"""Zarr stores, of format 2 or 3."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from eigenstream.store.formats.array import UNNAMED, ArrayTable
from eigenstream.store.formats.base import Source, decoding
from eigenstream.store.formats.chunked import ChunkedArray
from eigenstream.store.formats.limits import check_expansion
from eigenstream.store.locations import cut_short, filesystem, is_local, reporting


def open_zarr(source: Source) -> ArrayTable:
    path = source.path
    with _decoding(path), warnings.catch_warnings(action="ignore"):
        root = _opened(path, "")
        if isinstance(root, zarr.Array):
            return ArrayTable(source, {UNNAMED: _array(path, "", root)}, noun="")
        members = sorted(root.members(max_depth=None), key=lambda member: member[0])
        arrays = {k: _array(path, k, item) for k, item in members if isinstance(item, zarr.Array)}
    return ArrayTable(source, arrays)


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    with decoding(path, "a Zarr store"), nullcontext() if is_local(path) else reporting(path):
        yield


def _opened(path: Path, name: str) -> Any:
    store: Any = path
    if not is_local(path):
        fs, key = filesystem(path)
        store = zarr.storage.FsspecStore(_asynchronous(fs), read_only=True, path=key)
    return zarr.open(store, mode="r", path=name)


def _asynchronous(fs: Any) -> Any:
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

    return AsyncFileSystemWrapper(fs, asynchronous=True)


def _array(path: Path, name: str, array: Any) -> ChunkedArray:
    stated = array.metadata.to_dict()
    codecs = [stated.get(key) for key in ("filters", "compressor", "codecs")]
    dtype = np.dtype("U16") if array.dtype.kind == "T" else array.dtype
    if "pickle" in json.dumps(codecs, default=repr).lower():  # decoding would run its code
        dtype = np.dtype(object)
    return _Array(path, array.shape or (0,), dtype, name, array.chunks)


@dataclass
class _Array(ChunkedArray):
    def check_expansion(self, limit: float | None) -> None:
        check_expansion(self.path, self.nbytes, limit)

    def blocks(self, lead: int, start: int) -> Iterator[NDArray[Any]]:
        with _decoding(self.path):
            array = _opened(self.path, self.name)
            if _array(self.path, self.name, array) != self:
                raise cut_short(self.path)
            lenient = not self.refuses_absent(array.fill_value)
            array = array.with_config({"read_missing_chunks": lenient})
            # Zarr fetches and decodes a band's chunks at once, so a band holds several.
            try:
                for block in self.bands(array, lead, start, 8):
                    yield np.array(block.tolist(), str) if block.dtype.kind == "T" else block
            except zarr.errors.ChunkNotFoundError as error:
                raise self.incomplete() from error
