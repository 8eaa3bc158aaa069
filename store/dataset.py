"""Many row files as one sequence of rows, cut into shards and read in pieces."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.errors import InputError, NonFiniteRowError
from eigenstream.core.linalg.precision import working_type
from eigenstream.core.subspace.in_memory import golden_order
from eigenstream.store import listings
from eigenstream.store.files import find_rows, placed_at_random
from eigenstream.store.formats import CSV, aligned, is_data, open_rows
from eigenstream.store.formats.base import RowFile, Run, Selection, Source
from eigenstream.store.locations import expect, in_parallel, is_far, is_local, stamp
from eigenstream.store.malloc import unmap_large_blocks
from eigenstream.store.read_ahead import THREADS, WINDOW
from eigenstream.store.text import CODECS, format_of

# Rows that are read together in a shuffled pass. Checkpoints count a shard's position in these,
# along `golden_order`, so neither can change without a new format.
CHUNK = 16
_SMALL = 1 << 20  # values, which take no time to decode again
_REMEDY = "choose the files to read with a glob"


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

    def present(self) -> Tensor:
        """The rows that are not missing."""
        return self.rows if self.missing is None else self.rows[~self.missing]


class Dataset:
    """Files of one width, as if they were joined end to end."""

    def __init__(self, files: Sequence[RowFile], sources: Sequence[Source] = ()) -> None:
        self.files = [file for file in files if file.count]
        if not self.files:
            raise InputError(f"{files[0].path} is empty: it holds no rows")
        given = {source.path: source for source in sources}
        self.sources = [given.get(path) or Source(path) for path in self.paths]
        _check_alike(self.files)
        self._starts = [0, *accumulate(file.count for file in self.files)]
        self.count, self.width = self._starts[-1], self.files[0].width
        self.dtype = reduce(torch.promote_types, (working_type(file.dtype) for file in self.files))
        self.far = any(map(is_far, self.paths))
        self.shufflable = all(file.seekable for file in self.files)
        self.seekable = self.shufflable and not self.far  # whether a shuffle is cheap, too
        self._offsets = [0, *accumulate(stamp(path).size for path in self.paths if self.far)]
        self.at_random: Path | None = None  # a file whose place only a UUID or a hash decides
        self._reading = threading.Lock()  # a file may keep its place between reads

    @classmethod
    def open(
        cls,
        patterns: Sequence[str],
        selection: Selection | None = None,
        without: Collection[Path] = (),
    ) -> Dataset:
        """`without` names files, such as labels, that may lie among the rows."""
        selection = selection or Selection()
        sources, passed = find_rows(patterns, without)
        mixed = len({source.path.suffix for source in sources}) > 1

        def opener(source: Source) -> RowFile:
            try:
                return open_rows(source, selection)
            except InputError as error:
                if not mixed:
                    raise
                raise InputError(f"{error}; if that file is not meant, {_REMEDY}") from error

        files = in_parallel(opener, sources, (source.path for source in sources))
        dataset = cls(aligned(files), sources)
        _check_selected(dataset.files, selection)
        _check_not_rows(passed, dataset.files, selection)
        if len(patterns) < len(sources):  # or else the user has put them in order
            dataset.at_random = placed_at_random(dataset.paths)
        return dataset

    def __getstate__(self) -> dict[str, Any]:
        stamps = {str(path): stamp(path) for path in self.paths if not is_local(path)}
        return vars(self) | {"_reading": None, "stamps": stamps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        listings.known.update(state.pop("stamps"))  # so that a worker need not ask for each again
        vars(self).update(state, _reading=threading.Lock())

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    @property
    def skips(self) -> bool:
        """Whether a row may turn out to be missing."""
        return any(file.skip_missing for file in self.files)

    def splits(self, shards: int, readers: int) -> bool:
        """Whether at most a quarter of a shard's reading would be to reach its start, or past it.

        A lone reader takes the shards in order, and so goes on where it stopped.
        """
        if self.far and self._offsets[-1] < 4 * WINDOW * shards:
            return False
        lead_in = max(file.lead_in for file in self.files)
        cheap = readers == 1 or lead_in * self.width <= _SMALL
        return cheap or 4 * lead_in * shards <= self.count

    def check_order(self, remedy: str) -> None:
        """For work whose result depends on the order of the rows."""
        if self.at_random:
            raise InputError(
                f"{self.at_random} and its neighbours are named at random, so their rows have "
                f"no order; name the files one by one, in order, or {remedy}"
            )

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

        Shuffled shards each sample the whole dataset. The others are its consecutive parts. While
        the caller works on one piece, a thread reads the next.
        """
        chunks, step = -(-self.count // CHUNK), -(-size // CHUNK)
        first, last = (-(-row // CHUNK) for row in self.span(shard, shards))
        starts, buffers = range(first + position, last, step), dict[int, Tensor]()
        coming = self._expecting(last * CHUNK) if self.far and not shuffled else None
        if any(format_of(path) in CSV.suffixes for path in self.paths):
            unmap_large_blocks()

        def read(number: int) -> Piece:
            start, stop = starts[number], min(starts[number] + step, last)
            spans = [(start, stop)]
            if shuffled:
                spans = [(c, c + 1) for c in sorted(golden_order(chunks, start, stop))]
            runs = [(low * CHUNK, min(high * CHUNK, self.count)) for low, high in spans]
            if number < 2:
                buffers[number] = torch.empty((stop - start) * CHUNK, self.width, dtype=self.dtype)
            with self._reading:
                rows, missing = self._read(runs, buffers[number % 2], coming)
            return Piece(rows, runs, stop - first, missing)

        with ThreadPoolExecutor(1, "eigenstream-read") as reader:
            for number in range(len(starts)):
                if not number:
                    following = reader.submit(read, 0)
                piece = following.result()
                if number + 1 < len(starts):
                    following = reader.submit(read, number + 1)
                yield piece

    def each_file(self) -> Iterator[RowFile]:
        """For a caller that reads them in turn itself. Far ones are fetched ahead of it."""
        coming = self._expecting(self.count)
        for number, file in enumerate(self.files):
            if self.far:
                coming(number, 0)
            yield file

    @contextmanager
    def naming_rows(self, piece: Piece, *, present: bool = False) -> Iterator[None]:
        """Reword an error about a piece's row so that it names the file, and the row in that.

        With `present`, the error counts only the rows that are not missing.
        """
        try:
            yield
        except NonFiniteRowError as error:
            index = piece.index()
            if present and piece.missing is not None:
                index = index[~piece.missing]
            file = self._file_of(row := int(index[error.row]))
            cause = NonFiniteRowError(row - self._starts[file])
            raise InputError(f"{self.files[file].path}: {cause}") from None

    def _file_of(self, row: int) -> int:
        return bisect_right(self._starts, row) - 1

    def _expecting(self, stop: int) -> Callable[[int, int], None]:
        """A call to make at each file and row, which fetches the start of the files to come."""
        last, asked = self._file_of(min(stop, self.count) - 1), 0

        def reach(file: int, row: int) -> None:
            nonlocal asked
            start, end = self._offsets[file : file + 2]
            horizon = start + (end - start) * row // self.files[file].count + WINDOW // 2
            furthest = min(bisect_right(self._offsets, horizon) - 1, file + 4 * THREADS, last)
            for each in self.files[max(asked, file) + 1 : furthest + 1]:
                expect(each.path, WINDOW // 4)
            asked = max(asked, furthest)

        return reach

    def _read(
        self, runs: list[Run], buffer: Tensor, coming: Callable[[int, int], None] | None
    ) -> tuple[Tensor, Tensor | None]:
        by_file: dict[int, list[Run]] = {}
        for start, stop in runs:
            while start < stop:
                file = self._file_of(start)
                offset, end = self._starts[file], min(stop, self._starts[file + 1])
                by_file.setdefault(file, []).append((start - offset, end - offset))
                start = end
        filled, missing = 0, torch.zeros(len(buffer), dtype=torch.bool)
        for file, own in by_file.items():
            if coming:
                coming(file, own[0][0])
            count = sum(stop - start for start, stop in own)
            if (null := self.files[file].read(own, buffer[filled : filled + count])) is not None:
                missing[filled : filled + count] = null
            filled += count
        return buffer[:filled], missing[:filled] if missing.any() else None


def _check_alike(files: Sequence[RowFile]) -> None:
    """Refuse files that cannot all be parts of one set of rows."""
    first, stems = files[0], dict[tuple[str, int], Path]()
    for file in files:
        if file.derived != first.derived:
            made, other = (file, first) if file.derived else (first, file)
            raise InputError(
                f"{made.path} was written by transform, but {other.path} was not; {_REMEDY}"
            )
        if file.width != first.width:
            widths = f"{file.path} has width {file.width}, but {first.path} has {first.width}"
            raise InputError(widths)
        if (twin := stems.setdefault((_stem(file.path), file.count), file.path)) != file.path:
            raise InputError(f"{twin} and {file.path} look like copies of the same rows; {_REMEDY}")


def _stem(path: Path) -> str:
    """Without the suffixes of its format and its compression."""
    suffixes = is_data(path) + (path.suffix.lower() in CODECS)
    return str(path).rsplit(".", suffixes)[0]


def _check_selected(files: Sequence[RowFile], selection: Selection) -> None:
    if selection.patterns and not any(file.part for file in files):
        raise InputError(
            f"{files[0].path} is one array with no named columns, so --column "
            f"{selection.patterns[0]} chooses nothing; drop it, or save those columns alone"
        )


def _check_not_rows(passed: Sequence[Path], files: Sequence[RowFile], selection: Selection) -> None:
    """A file of labels that has the rows' own columns is a part of them, with its own labels."""
    kinds = {
        (format_of(file.path), frozenset(file.part), file.width) for file in files if file.part
    }
    formats = {suffix for suffix, _, _ in kinds}
    for path in (path for path in passed if format_of(path) in formats):
        try:
            own = open_rows(Source(path), selection)
        except InputError:
            continue
        if (format_of(path), frozenset(own.part), own.width) in kinds:
            raise InputError(
                f"{path} is given for its targets or weights, but it holds rows like those beside "
                "it; give only --target-column or --weight-column to read each file's own, "
                f"or {_REMEDY}"
            )
