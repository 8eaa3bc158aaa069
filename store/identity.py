"""Telling one job's data from another's, and noticing when they change during a run."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.store.listings import Stamp
from eigenstream.store.locations import (
    fresh_stamps,
    in_parallel,
    is_far,
    is_local,
    listing,
    read_ranges,
    stamp,
)

_BLOCK = 4096  # bytes
_BLOCKS, _MOST_BLOCKS = 4096, 256  # that are sampled of all the files, and of any one
_FAR_FILES, _FAR_BLOCKS = 12, 3  # where each block costs a round trip


class ChangedError(InputError):
    """An input is no longer what it was when the command began."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} changed while it was being read; run the command again")


@dataclass(frozen=True)
class _Seen:
    """One file, or a folder that is read as one, at one moment."""

    path: Path
    stamp: Stamp
    touched: tuple[int, int] | None  # its inode and change time, which no copy can preserve
    blocks: int
    sample: bytes

    @classmethod
    def now(cls, job: tuple[Path, int]) -> _Seen:
        path, blocks = job
        return cls(path, stamp(path), _touched(path), blocks, _digest(sample(path, blocks)))

    def is_still(self, now: Stamp | None) -> bool:
        if now != self.stamp:
            return False
        untouched = _touched(self.path) == self.touched
        return untouched or _digest(sample(self.path, self.blocks)) == self.sample


@dataclass(frozen=True)
class Fingerprint:
    """Some files as they were at one moment, and the flags that say how they are read."""

    files: tuple[_Seen, ...]
    details: tuple[object, ...]

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    @property
    def digest(self) -> str:
        """Of their names and sampled contents, and of their times for what a sample would miss."""
        seen = [(_name(f.path), f.stamp.size, f.stamp.version, f.sample) for f in self.files]
        return _text_digest((seen, self.details))

    @property
    def former_digest(self) -> str:
        """Of names, sizes and times alone, by which jobs were known before checkpoint format 5."""
        if not all(is_local(file.path) and file.stamp.version.isdigit() for file in self.files):
            return ""
        stats = [(f.path.name, f.stamp.size, int(f.stamp.version)) for f in self.files]
        return _text_digest((stats, self.details))

    def contents(self) -> str:
        """The same for copies of the files on any machine."""
        blocks = _blocks_each(len(self.files))

        def of(file: _Seen) -> object:
            known = file.blocks == blocks
            return (
                file.stamp
                if _has_etag(file.path)
                else (
                    file.stamp.size,
                    file.sample if known else _digest(sample(file.path, blocks)),
                )
            )

        return _text_digest(in_parallel(of, self.files, self.paths))

    def check(self) -> None:
        files = {file.path: file for file in self.files}  # one may hold both rows and labels
        for file, now in zip(files.values(), fresh_stamps(list(files)), strict=True):
            if not file.is_still(now):
                raise ChangedError(file.path)

    def check_since(self, nanoseconds: int) -> None:
        """For files that were opened, from that time on, before their fingerprint was taken."""
        for file in self.files:
            if file.touched and nanoseconds < file.touched[1] <= time.time_ns():
                raise ChangedError(file.path)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Refuse what was read within, if a file has changed. That explains any other error too."""
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()


def fingerprint(paths: Sequence[Path], *details: object) -> Fingerprint:
    """Take it before the files are read."""
    far = dict.fromkeys(filter(is_far, paths), 0)
    far |= dict.fromkeys(_spread([p for p in far if not _has_etag(p)], _FAR_FILES), _FAR_BLOCKS)
    jobs = [(path, far.get(path, _blocks_each(len(paths)))) for path in paths]
    return Fingerprint(tuple(in_parallel(_Seen.now, jobs, far)), details)


def sample(path: Path, count: int) -> list[bytes]:
    """So many blocks, evenly spaced from the first to the last, or else all of it.

    Stored marks are of these blocks, so the choice cannot change without a new format.
    """
    if not count:
        return []
    if inner := _within(path):
        chosen = _spread(inner, count)
        return [block for file in chosen for block in sample(file, max(count // len(chosen), 2))]
    size = stamp(path).size
    if size <= count * _BLOCK:
        ranges = [(0, size)]
    else:
        ranges = [(place * (size - _BLOCK) // (count - 1), _BLOCK) for place in range(count)]
    read_ranges(path, ranges, view := memoryview(bytearray(min(size, count * _BLOCK))))
    return [bytes(view[start : start + _BLOCK]) for start in range(0, len(view), _BLOCK)]


def _within(path: Path) -> list[Path]:
    """The files of a folder."""
    return [path / name for name in sorted(listing(path))] if stamp(path).folder else []


def _has_etag(path: Path) -> bool:
    """An object store changes that with the contents, so they need no sample."""
    return not is_local(path) and stamp(path).version.startswith('"')


def _touched(path: Path) -> tuple[int, int] | None:
    return ((found := path.stat()).st_ino, found.st_ctime_ns) if is_local(path) else None


def _name(path: Path) -> list[str]:
    """With the folders that give its rows a column."""
    return [*(part for part in path.parts[:-1] if "=" in part), path.name]


def _blocks_each(files: int) -> int:
    return max(_FAR_BLOCKS, min(_BLOCKS // max(files, 1), _MOST_BLOCKS))


def _spread[T](items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: -(-len(items) // most) or 1]


def _digest(blocks: Sequence[bytes]) -> bytes:
    return hashlib.sha256(b"".join(blocks)).digest()


def _text_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
