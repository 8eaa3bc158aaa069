"""Writing a file so that a crash or an error leaves the earlier one whole."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from eigenstream.core.errors import InputError


def check_writable(path: Path) -> None:
    """Refuse an output path now, before long work is spent on it."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder or a device, not a file to replace")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: its folder is missing or read-only")


def check_not_among(out: Path, inputs: Iterable[Path]) -> None:
    if out.exists() and any(map(out.samefile, inputs)):
        raise InputError(f"{out} is both an input and the output; write the output elsewhere")


@contextmanager
def replacing(path: Path, *, previous: Path | None = None, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a file that takes `path`'s place once it is on disk. The old one becomes `previous`."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if previous is not None and path.exists():
            path.replace(previous)
        partial.replace(path)
        sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
