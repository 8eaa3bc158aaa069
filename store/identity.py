"""Telling one job's data from another's, and noticing when they change during a run."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from eigenstream.core.errors import InputError


class ChangedError(InputError):
    """An input is no longer what it was when the command began."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} changed while it was being read; run the command again")


@dataclass(frozen=True)
class Fingerprint:
    """Some files as they were at one moment, and the flags that say how they are read."""

    paths: tuple[Path, ...]
    stats: tuple[tuple[str, int, int], ...]
    details: tuple[object, ...]

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((list(self.stats), self.details)).encode()).hexdigest()[:32]

    def check(self) -> None:
        for path, before in zip(self.paths, self.stats, strict=True):
            if not path.exists() or _stat(path) != before:
                raise ChangedError(path)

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
    return Fingerprint(tuple(paths), tuple(map(_stat, paths)), details)


def _stat(path: Path) -> tuple[str, int, int]:
    return path.name, path.stat().st_size, path.stat().st_mtime_ns
