"""Many row files as one sequence of rows, cut into shards and read in pieces."""

from __future__ import annotations

import glob
import hashlib
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from eigenstream.core.errors import InputError, NonFiniteRowError
from eigenstream.core.linalg.precision import working_type
from eigenstream.core.subspace.in_memory import golden_order
from eigenstream.store.arrays import MappedFile, RawFile, Run, open_npy, open_safetensors

# Rows that are read together in a shuffled pass. Checkpoints count a shard's position in these,
# along `golden_order`, so neither can change without a new format.
CHUNK = 16
SUFFIXES = (".npy", ".safetensors", ".parquet")


class RowFile(Protocol):
    """One file of any format, which reads runs of its rows into a buffer."""

    @property
    def path(self) -> Path: ...
    @property
    def count(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def read(self, runs: Sequence[Run], out: Tensor) -> None: ...


def find_files(patterns: Sequence[str], suffixes: Sequence[str]) -> list[Path]:
    """The files that these names, folders and globs stand for, with part-2 before part-10."""

    def choose(files: list[Path]) -> list[Path]:
        return [file for file in files if file.suffix.lower() in suffixes and not file.is_dir()]

    return expand(patterns, choose, " or ".join(suffixes))


def expand(
    patterns: Sequence[str], choose: Callable[[list[Path]], list[Path]], kind: str
) -> list[Path]:
    """As `find_files`. `choose` picks among a folder's files, and its links to other folders."""

    def natural(path: Path) -> list[str | int]:
        parts = re.split(r"([0-9]+)", str(path))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    def within(path: Path) -> list[Path]:
        if not path.is_dir():
            return [path]
        inside = (found for found in path.rglob("*") if found.is_symlink() or not found.is_dir())
        # Names that begin with a dot or an underscore are other programs' bookkeeping.
        shown = (f for f in inside if all(p[0] not in "._" for p in f.relative_to(path).parts))
        return choose(list(shown))

    files: dict[Path, Path] = {}
    for pattern in patterns:
        matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
        if not matches:
            raise InputError(f"{pattern}: no such file")
        found = sorted({f for match in matches for f in within(Path(match))}, key=natural)
        if not found:
            raise InputError(f"{pattern} holds no {kind} file")
        for path in found:
            if path.resolve() in files:
                raise InputError(f"{path} is given twice, so its rows would count twice")
            if not path.stat().st_size:
                raise InputError(f"{path} is empty")
            files[path.resolve()] = path
    return list(files.values())


def fingerprint(paths: Sequence[Path], *details: object) -> str:
    """Tells one set of files from another, by their names, sizes and modification times."""
    stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr((stats, details)).encode()).hexdigest()[:32]


def open_file(path: Path, column: str | None) -> RowFile:
    match path.suffix.lower():
        case ".npy":
            return open_npy(path)
        case ".safetensors":
            return open_safetensors(path, column)
        case ".parquet":
            from eigenstream.store.parquet import ParquetFile

            return ParquetFile(path, column)
    raise InputError(f"{path} is not a {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file")


@dataclass(frozen=True)
class Piece:
    """Rows that were read together, and the runs of the dataset that they came from."""

    rows: Tensor  # overwritten by the next piece
    runs: list[Run]
    position: int  # where the shard goes on after this piece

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
    def open(cls, patterns: Sequence[str], column: str | None = None) -> Dataset:
        return cls([open_file(path, column) for path in find_files(patterns, SUFFIXES)])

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
            yield Piece(self._read(runs, buffer), runs, stop - first)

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

    def _read(self, runs: list[Run], buffer: Tensor) -> Tensor:
        by_file: dict[int, list[Run]] = {}
        for start, stop in runs:
            while start < stop:
                file = bisect_right(self._starts, start) - 1
                offset, end = self._starts[file], min(stop, self._starts[file + 1])
                by_file.setdefault(file, []).append((start - offset, end - offset))
                start = end
        filled = 0
        for file, own in by_file.items():
            count = sum(stop - start for start, stop in own)
            self.files[file].read(own, buffer[filled : filled + count])
            filled += count
        return buffer[:filled]
