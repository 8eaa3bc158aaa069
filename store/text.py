"""UTF-8 files, compressed or not, read in pieces: as lines, as running text or as JSON."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from eigenstream.core.errors import InputError, LimitError
from eigenstream.store.locations import reading

MAX_RECORD = 1 << 24  # characters in a line or a record, which takes gigabytes to tokenise
MAX_EXPANSION = 200  # by decompression; prose expands 3 to 5 times
# Characters of running text in one document. A checkpoint's position depends on it.
_DOCUMENT = 100_000
_BLOCK = 1 << 18  # characters that are split into lines at a time
_OPENING, _COMMA, _CLOSED, _EMPTY = (
    re.compile(rf"\s*{mark}\s*") for mark in (r"\[", ",", "]", r"\[\s*]")
)


def _zstd(file: BinaryIO) -> Any:
    import pyarrow

    return pyarrow.input_stream(file, "zstd")


CODECS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstd,
    ".zstd": _zstd,
}


def format_of(path: Path) -> str:
    """The suffix, under that of any compression."""
    return (Path(path.stem) if path.suffix.lower() in CODECS else path).suffix.lower()


def check_text_size(path: Path, *, stored: int, expanded: int) -> None:
    if expanded >= MAX_RECORD and expanded > MAX_EXPANSION * stored:
        raise LimitError(
            f"{path} expands more than the limit of {MAX_EXPANSION} times; "
            "if that is right, store it uncompressed"
        )


def too_long(where: str) -> LimitError:
    return LimitError(f"{where} is longer than the limit of {MAX_RECORD:,} characters")


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    first, rest = 1, ""
    for block in _blocks(path, _BLOCK):
        *whole, rest = parts = (rest + block).split("\n")
        if len(parts[0]) > MAX_RECORD:  # the others lie within one block
            raise too_long(f"{path}: line {first}")
        if "\0" in block:
            number = first + block.count("\n", 0, block.index("\0"))
            raise InputError(f"{path} is not UTF-8 text: line {number} holds a NUL")
        yield from ((number, line) for number, line in enumerate(whole, first) if line.strip())
        first += len(whole)
    if rest.strip():
        yield first, rest


def running_text(path: Path) -> Iterator[str]:
    """The text without spaces at the ends of lines, and with runs of blank lines as one."""
    held, length, last = list[str](), 0, 0
    for number, line in lines(path):
        if length > _DOCUMENT:
            yield "\n".join(held)
            held, length = [], 0
        held += ["", line.rstrip()] if held and number > last + 1 else [line.rstrip()]
        length, last = length + len(line), number
    if held:
        yield "\n".join(held)


def json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """The values of JSON Lines, or of a .json file that is one array, each after its place."""
    if format_of(path) == ".json" and next(_blocks(path), "").lstrip().startswith("["):
        yield from _array_items(path)
        return
    for number, line in lines(path):
        try:
            yield f"{path}: line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: line {number} is not one JSON value") from error


def _array_items(path: Path) -> Iterator[tuple[str, Any]]:
    blocks, decoder, text, at = _blocks(path), json.JSONDecoder(), "", 0
    for number in count(1):
        if len(text) - at < MAX_RECORD and (block := next(blocks, "")):
            text, at = text[at:] + block, 0
        before, end = (_COMMA, _CLOSED) if number > 1 else (_OPENING, _EMPTY)
        if end.fullmatch(text, at) and not any(block.strip() for block in blocks):
            return
        if not (mark := before.match(text, at)):
            raise InputError(f"{path} is not one JSON array: it breaks after item {number - 1}")
        try:
            item, at = decoder.raw_decode(text, mark.end())
        except (ValueError, RecursionError) as error:
            limit = f"within the limit of {MAX_RECORD:,} characters"
            raise InputError(f"{path}: item {number} is not one JSON value {limit}") from error
        yield f"{path}: item {number}", item


def _blocks(path: Path, size: int = MAX_RECORD) -> Iterator[str]:
    with reading(path) as stored:
        codec, expanded = CODECS.get(path.suffix.lower()), 0
        try:
            with io.TextIOWrapper(codec(stored) if codec else stored, "utf-8-sig") as file:
                while block := file.read(size):
                    expanded += len(block)
                    check_text_size(path, stored=stored.tell(), expanded=expanded)
                    yield block
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"{path} is truncated or damaged: {error}") from error
