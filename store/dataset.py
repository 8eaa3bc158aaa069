"""Many row files as one sequence of rows, cut into shards and read in pieces."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from eigenstream.core.errors import InputError, NonFiniteRowError
from eigenstream.core.linalg.precision import working_type
from eigenstream.core.subspace.in_memory import golden_order
from eigenstream.store.files import find_sources
from eigenstream.store.formats import open_rows
from eigenstream.store.formats.base import RowFile, Run, Selection
from eigenstream.store.formats.npy import MappedFile
from eigenstream.store.formats.raw import RawFile

# Rows that are read together in a shuffled pass. Checkpoints count a shard's position in these,
# along `golden_order`, so neither can change without a new format.
CHUNK = 16


@dataclass(frozen=True)
class Piece:
    """Rows that were read together, and the runs of the dataset that they came from."""

    rows: Tensor  # overwritten by the next piece
    runs: list[Run]
    position: int  # where the shard goes on after this piece
    missing: Tensor | None = None  # flags the rows that were null, where those are skipped

    def index(self) -> Tensor:
        """Each row's place in the whole dataset."""
        return torch.cat([torch.arange(*run) for run in self.runs])


class Dataset:
    """Files of one width, as if they were joined end to end."""

    def __init__(self, files: Sequence[RowFile]) -> None:
        self.files = [file for file in files if file.count]
        if not self.files:
            raise InputError(f"{files[0].path} is empty: it holds no rows")
        first = self.files[0]
        for file in self.files:
            if file.width != first.width:
                widths = f"{file.path} has width {file.width}, but {first.path} has {first.width}"
                raise InputError(widths)
        self._starts = [0, *accumulate(file.count for file in self.files)]
        self.count, self.width = self._starts[-1], first.width
        self.dtype = reduce(torch.promote_types, (working_type(file.dtype) for file in self.files))
        self.seekable = all(isinstance(file, RawFile | MappedFile) for file in self.files)

    @classmethod
    def open(cls, patterns: Sequence[str], selection: Selection | None = None) -> Dataset:
        selection = selection or Selection()
        return cls([open_rows(source, selection) for source in find_sources(patterns)])

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    def span(self, shard: int, shards: int) -> Run:
        """The rows of one of `shards` consecutive parts."""
        chunks = -(-self.count // CHUNK)
        start, stop = (end * chunks // shards * CHUNK for end in (shard, shard + 1))
        return min(start, self.count), min(stop, self.count)

    def pieces(
        self,
        size: int,
        shard: int = 0,
        shards: int = 1,
        position: int = 0,
        *,
        shuffled: bool = False,
    ) -> Iterator[Piece]:
        """A shard's rows from `position` on, about `size` at a time.

        Shuffled shards each sample the whole dataset. The others are its consecutive parts.
        """
        chunks, step = -(-self.count // CHUNK), -(-size // CHUNK)
        first, last = (-(-row // CHUNK) for row in self.span(shard, shards))
        buffer = torch.empty(min(step, last - first) * CHUNK, self.width, dtype=self.dtype)
        for start in range(first + position, last, step):
            stop = min(start + step, last)
            spans = [(start, stop)]
            if shuffled:
                spans = [(c, c + 1) for c in sorted(golden_order(chunks, start, stop))]
            runs = [(low * CHUNK, min(high * CHUNK, self.count)) for low, high in spans]
            rows, missing = self._read(runs, buffer)
            yield Piece(rows, runs, stop - first, missing)

    @contextmanager
    def naming_rows(self, piece: Piece) -> Iterator[None]:
        """Reword an error about a piece's row so that it names the file, and the row in that."""
        try:
            yield
        except NonFiniteRowError as error:
            row = int(piece.index()[error.row])
            file = bisect_right(self._starts, row) - 1
            cause = NonFiniteRowError(row - self._starts[file])
            raise InputError(f"{self.files[file].path}: {cause}") from None

    def _read(self, runs: list[Run], buffer: Tensor) -> tuple[Tensor, Tensor | None]:
        by_file: dict[int, list[Run]] = {}
        for start, stop in runs:
            while start < stop:
                file = bisect_right(self._starts, start) - 1
                offset, end = self._starts[file], min(stop, self._starts[file + 1])
                by_file.setdefault(file, []).append((start - offset, end - offset))
                start = end
        filled, missing = 0, torch.zeros(len(buffer), dtype=torch.bool)
        for file, own in by_file.items():
            count = sum(stop - start for start, stop in own)
            if (null := self.files[file].read(own, buffer[filled : filled + count])) is not None:
                missing[filled : filled + count] = null
            filled += count
        return buffer[:filled], missing[:filled] if missing.any() else None
