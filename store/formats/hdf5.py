"""HDF5 files, through h5py."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from eigenstream.core.errors import InputError
from eigenstream.store.formats.array import Array, ArrayTable
from eigenstream.store.formats.base import Source, decoding
from eigenstream.store.formats.chunked import ChunkedArray
from eigenstream.store.formats.laid import LaidArray
from eigenstream.store.formats.limits import check_expansion
from eigenstream.store.locations import is_far, reading


def open_hdf5(source: Source) -> ArrayTable:
    path, arrays = source.path, dict[str, Array]()

    def note(name: str, item: Any) -> None:
        if "pandas_type" in item.attrs:  # its blocks mix features with labels of the same type
            raise InputError(f"{path} is a pandas store; save the frame with to_parquet")
        if isinstance(item, h5py.Dataset) and item.shape:
            arrays[name] = _array(path, name, item)

    def note_link(name: str, link: Any) -> None:
        if isinstance(link, h5py.ExternalLink):  # which may be the rows, so is among the choices
            arrays[name] = _Dataset(path, (1, 1), np.dtype("f4"), name, (1, 1))

    with _opened(path) as file:
        file.visititems(note)
        file.visititems_links(note_link)
    return ArrayTable(source, arrays, "dataset")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with (
        reading(path) if is_far(path) else nullcontext(path) as source,
        decoding(path, "an HDF5 file"),
        h5py.File(source, "r", locking="best-effort") as file,
    ):
        yield file


def _array(path: Path, name: str, dataset: Any) -> Array:
    shape, dtype = dataset.shape, dataset.dtype
    plain = dtype.kind in "fiu" and dataset.id.get_type() == h5py.h5t.py_create(dtype)
    if plain and dataset.id.get_storage_size() and (offset := dataset.id.get_offset()):
        return LaidArray(path, shape, dtype, offset)
    dtype = np.dtype("S64") if h5py.check_string_dtype(dtype) else dtype
    return _Dataset(path, shape, dtype, name, dataset.chunks or (1,) * len(shape))


@dataclass
class _Dataset(ChunkedArray):
    def check_expansion(self, limit: float | None) -> None:
        check_expansion(self.path, self.nbytes, limit)

    def blocks(self, lead: int, start: int) -> Iterator[NDArray[Any]]:
        with _opened(self.path) as file:
            dataset = self._whole(file)
            for block in self.bands(dataset, lead, start, 1):
                yield block.astype("S") if block.dtype.hasobject else block

    def _whole(self, file: Any) -> Any:
        """HDF5 gives a fill value, and no error, for what it cannot find."""
        place = f"{self.path}: dataset {self.name!r}"
        linked = isinstance(file.get(self.name, getlink=True), h5py.ExternalLink)
        if linked or (dataset := file[self.name]).is_virtual or dataset.external:
            raise InputError(f"{place} lies in other files; give those instead")
        plist = dataset.id.get_create_plist()
        for code, *_ in map(plist.get_filter, range(plist.get_nfilters())):
            if not h5py.h5z.filter_avail(code):
                raise InputError(f"{place} needs filter {code}; set HDF5_PLUGIN_PATH to its plugin")
        grid = math.prod(
            -(-size // step) for size, step in zip(self.shape, self.chunks, strict=True)
        )
        whole = (
            dataset.id.get_num_chunks() >= grid if dataset.chunks else dataset.id.get_storage_size()
        )
        if not whole and self.refuses_absent(dataset.fillvalue):
            raise self.incomplete()
        return dataset
