"""The files that a command's names, folders and globs stand for."""

import glob
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.store.formats import SUFFIXES
from eigenstream.store.formats.base import Source


def find_sources(patterns: Sequence[str]) -> list[Source]:
    return [Source(path) for path in find_files(patterns, SUFFIXES)]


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
