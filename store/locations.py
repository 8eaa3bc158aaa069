"""Where a file is: on a disk, or in object storage."""

from pathlib import Path
from typing import BinaryIO


def locate(name: str | Path) -> Path:
    return Path(name)


def is_local(path: Path) -> bool:
    return isinstance(path, Path)


def reading(path: Path) -> BinaryIO:
    """The file's bytes, for a library to read and seek in."""
    return path.open("rb")
