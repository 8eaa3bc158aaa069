"""A matrix in a temporary file, so that memory does not grow with its rows."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from eigenstream.core.errors import EigenstreamError

BATCH = 1 << 16  # values that are handled at a time


@contextmanager
def needing_room(what: str) -> Iterator[None]:
    """Word a failure to write a temporary file."""
    try:
        yield
    except OSError as error:
        cause = f"cannot keep {what} in {tempfile.gettempdir()}: {error.strerror}"
        raise EigenstreamError(f"{cause}; set TMPDIR to a folder with room") from error


class Spool:
    """The file lasts as long as this object. A pickled copy reads it, and does not own it."""

    def __init__(self, batches: Iterable[NDArray[Any]], dtype: DTypeLike) -> None:
        descriptor, name = tempfile.mkstemp(prefix="eigenstream-")
        self._path, self._dtype, self.count, self.width = Path(name), np.dtype(dtype), 0, 1
        weakref.finalize(self, self._path.unlink, missing_ok=True)
        os.close(descriptor)
        for batch in batches:
            with needing_room("the targets"), self._path.open("ab") as file:
                file.write(np.ascontiguousarray(batch, dtype).data)
            self.count, self.width = self.count + len(batch), batch.shape[1]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        size, offset = (stop - start) * self.width, start * self.width * self._dtype.itemsize
        return np.fromfile(self._path, self._dtype, size, offset=offset).reshape(-1, self.width)

    def runs(self, width: int = 0) -> Iterator[tuple[int, int]]:
        """All the rows, a batch at a time, as if they had this `width`."""
        step = max(1, BATCH // (width or self.width))
        return ((start, min(start + step, self.count)) for start in range(0, self.count, step))

    def taken(self, order: "Spool", absent: float) -> "Spool":
        """The rows at the places that `order` lists. A place of −1 gives a row of `absent`."""
        rows = np.memmap(self._path, self._dtype, "r", shape=(self.count, self.width))
        places = (order.read(*run) for run in order.runs(self.width))
        return Spool((np.where(at < 0, absent, rows[at[:, 0]]) for at in places), self._dtype)
