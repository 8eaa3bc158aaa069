"""Text with one value a line.

Nothing in such a file says whether its first line is a header, or whether a blank line is a missing
value. So this offers each reading that is plausible, and the number of rows decides among them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from eigenstream.store.formats.base import Values
from eigenstream.store.labels import MISSING, brief, number_in
from eigenstream.store.targets.columns import Column, Request
from eigenstream.store.text import lines

_HEADINGS = {"label", "labels", "target", "targets", "class", "category", "y", "weight", "weights"}
_TOP = 3  # lines of title and header
_COUNTED = 5000  # distinct values, which is more than there may be classes
_ENOUGH = 20  # lines, for one that occurs only once to stand out
_LINES = 4096  # read at a time


@dataclass(frozen=True)
class _Outline:
    top: list[tuple[int, str]]  # the first lines that are not blank, with their numbers
    filled: int  # how many are not blank
    last: int  # the number of the last of those
    uses: Counter[str]


def is_headed_by(path: Path, names: Sequence[str]) -> bool:
    """Whether it may be one column of this name, or of any name if none is given."""
    return not names or any((word,) == tuple(names) for _, word in islice(_words(path), _TOP))


def has_separators(path: Path, *, spaces: bool) -> bool:
    """Whether its first lines may have several cells."""
    marks = set(",;|\t" + " " * spaces)
    return any(marks & set(word) for _, word in islice(_words(path), _ENOUGH))


def readings(path: Path, request: Request) -> list[Column]:
    """The likeliest comes first."""
    outline = _outline(path)
    if not outline.filled:
        return []
    least, most = _header_lines(outline, request)
    doubt, found = _doubt(outline, request, least), []
    for above in range(least, most + 1):
        end, name = outline.top[above - 1] if above else (0, "")
        names, filled = (name,) if above and name != "0" else (), outline.filled - above
        begin = outline.top[above][0] if filled else end + 1
        # Blank lines are missing values; or only those after the first value are; or none is.
        for count, first in {
            filled: 0,
            outline.last - begin + 1: begin,
            outline.last - end: end + 1,
        }.items():
            batches = partial(_batches, path, first or begin, blanks=bool(first))
            found.append(Column(path, names, (count,), batches, False, first, doubt))
    return found


def _outline(path: Path) -> _Outline:
    top, filled, last, uses = list(islice(_words(path), _TOP + 1)), 0, 0, Counter[str]()
    every = _words(path)
    while batch := list(islice(every, _LINES)):
        uses.update(word for _, word in batch if len(uses) < _COUNTED or word in uses)
        filled, last = filled + len(batch), batch[-1][0]
    return _Outline(top, filled, last, uses)


def _header_lines(outline: _Outline, request: Request) -> tuple[int, int]:
    """How many lines surely are a title or a header, and how many may be."""
    top, uses = [word for _, word in outline.top[:_TOP]], outline.uses
    if request.names:
        return (top.index(request.names[0]) + 1,) * 2
    words = sum(map(_is_word, uses))

    def is_odd(word: str) -> bool:
        unnamed = word == "0" and words >= len(uses.keys() - MISSING) - 1  # pandas's header
        return uses[word] == 1 and word not in request.kept and (_is_word(word) or unnamed)

    first = list(takewhile(lambda word: is_odd(word) or (not word and top[0]), top))
    odd = [place + 1 for place, word in enumerate(first) if word]  # "" may follow a title
    named = [count for count in odd if top[count - 1].casefold() in _HEADINGS]
    above_numbers = words == len(odd) < len(uses)
    alone = outline.filled >= _ENOUGH and [*uses.values()].count(1) == len(odd)
    return max(named, default=int(bool(odd) and (above_numbers or alone))), max(odd, default=0)


def _doubt(outline: _Outline, request: Request, header_lines: int) -> str:
    first, blank = outline.top[0][1], outline.last - outline.filled
    if header_lines and not request.names:
        return f"{brief(first)} was taken for a header; if it is a label, pass it to --keep-label"
    if blank:
        return f"{blank:,} of its lines are blank; write NA for a missing value"
    if request.names:
        return ""
    return (
        f"if {brief(first)} is a header, pass it to --{request.noun}-column; "
        "write NA for a missing last value"
    )


def _is_word(text: str) -> bool:
    """Whether it is more than a number, a list of numbers or a missing value."""
    return text not in MISSING and number_in(text) is None and any(map(str.isalpha, text))


def _words(path: Path) -> Iterator[tuple[int, str]]:
    for number, line in lines(path):
        word = line.strip()
        quoted = len(word) > 1 and word[0] == word[-1] == '"'
        yield number, word[1:-1].replace('""', '"').strip() if quoted else word


def _batches(path: Path, first: int, *, blanks: bool) -> Iterator[Values]:
    def values() -> Iterator[str]:
        following = first
        for number, word in _words(path):
            if number >= first:
                yield from ("" for _ in range(following, number if blanks else 0))
                yield word
                following = number + 1

    every = values()
    while batch := list(islice(every, _LINES)):
        yield np.ma.MaskedArray(np.array(batch, object)[:, None])
