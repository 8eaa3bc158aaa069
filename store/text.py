"""Documents in plain text, which runs on, or in JSON Lines, which has one a line."""

import json
from collections.abc import Iterator
from pathlib import Path

from eigenstream.core.errors import InputError

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".md")
_LONGEST = 100_000  # characters of running text in one document


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise InputError(f"{path} is not UTF-8 text: line {number} holds a NUL")
                if not line.isspace():
                    yield number, line.rstrip("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def documents(path: Path, field: str) -> Iterator[str]:
    return _records(path, field) if "json" in path.suffix.lower() else _running_text(path)


def _running_text(path: Path) -> Iterator[str]:
    """The text without spaces at the ends of lines, and with runs of blank lines as one."""
    held, length, last = list[str](), 0, 0
    for number, line in lines(path):
        if length > _LONGEST:
            yield "\n".join(held)
            held, length = [], 0
        held += ["", line.rstrip()] if held and number > last + 1 else [line.rstrip()]
        length, last = length + len(line), number
    if held:
        yield "\n".join(held)


def _records(path: Path, field: str) -> Iterator[str]:
    for number, line in lines(path):
        try:
            record = json.loads(line)
        except ValueError as error:
            raise InputError(f"{path}: line {number} is not one JSON value") from error
        text = record.get(field) if isinstance(record, dict) else record
        if not isinstance(text, str):
            raise InputError(f"{path}: line {number} has no text under {field!r}; pass --field")
        if text.strip():
            yield text
