"""Which of a table's columns are its rows. See docs/files.md."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cache
from itertools import permutations
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import some

_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_ID = re.compile(r"(.*[\W_])?(ids?|[gu]?uid|key|idx|index)|__index_level_\d+__", re.IGNORECASE)
_LABEL = re.compile(
    r"level_\d+|y|row|fold|split|(.*[\W_])?(indices|labels?|targets?|class|tokens?|tags|mask)",
    re.IGNORECASE,
)
_FLAT = "save vectors as flat lists of numbers, not as text, structs or nested lists"
_WORD_END = re.compile(r"(?<=[a-z])(?=[A-Z])")
_NUMBERED = re.compile(r"(.*?)(\d{1,9})(\D*)", re.DOTALL)


class Kind(Enum):
    VECTORS = auto()
    INTEGER_LISTS = auto()  # which may be token ids or masks
    NUMBERS = auto()
    NULLS = auto()
    OTHER = auto()

    @property
    def is_numeric(self) -> bool:
        return self not in (Kind.NULLS, Kind.OTHER)


LISTS = (Kind.VECTORS, Kind.INTEGER_LISTS)


def is_unnamed(name: str) -> bool:
    """Whether it is what a column with a blank heading is called, as pandas' index has."""
    return bool(_UNNAMED.fullmatch(name))


def is_id(name: str) -> bool:
    """Whether columns of this name usually identify their rows."""
    return bool(_ID.fullmatch(_WORD_END.sub("_", name)))


@cache
def is_about_rows(name: str) -> bool:
    """Whether a name is that of ids, an index, labels or tokens."""
    return is_unnamed(name) or is_id(name) or bool(_LABEL.fullmatch(_WORD_END.sub("_", name)))


def as_fitted(path: Path, names: Sequence[str], fitted: Sequence[str]) -> list[str]:
    """A table's columns, in the order of those that a result was fitted on."""
    if set(names) == set(fitted):
        return list(fitted)
    ours, theirs = (set(map(_stem, own)) for own in (names, fitted))
    if len(ours) == len(theirs) == 1 and ours != theirs and None not in ours | theirs:
        return list(names)  # e0, e1 and dim_0, dim_1 go by their numbers
    lacking, extra = ([n for n in a if n not in b] for a, b in permutations((fitted, names)))
    faults = [f"{words} {some(own)}" for words, own in (("lack", lacking), ("add", extra)) if own]
    raise InputError(
        f"{path} has other columns than the result was fitted on: those read "
        f"{' and '.join(faults)}; give them the same names, and leave out --column"
    )


def matching(
    path: Path, kinds: Mapping[str, Kind], patterns: Sequence[str], is_whole: Callable[[str], bool]
) -> list[str]:
    """The columns that names, ranges and globs stand for: one of vectors, or any of numbers."""
    names, chosen = list(kinds), list[str]()
    for pattern in patterns:
        halves = ((pattern[:n], pattern[n + 1 :]) for n, mark in enumerate(pattern) if mark == ":")
        if pattern in kinds:
            found = [pattern]
        elif ends := next((pair for pair in halves if kinds.keys() >= set(pair)), None):
            found = _between(names, *ends)
        else:
            found = [n for n in names if fnmatchcase(n, pattern) and _is_feature(n, is_whole)]
            stems = {_stem(name) for name in found if kinds[name] is Kind.NUMBERS}
            stems -= {None, ("", "")}
            # Text among numbered columns is damage to refuse, and no column to pass over.
            found = [n for n in found if kinds[n] is not Kind.OTHER or _stem(n) in stems]
            found = _by_number(found) if len(set(map(_stem, found))) == 1 else found
        if not found:
            raise InputError(
                f"{path} has no column of vectors named {pattern!r}; its columns are {some(names)}"
            )
        chosen += found
    chosen = list(dict.fromkeys(chosen))
    for name in chosen:
        if kinds[name] is Kind.OTHER:
            raise InputError(
                f"{path}: column {name!r} holds neither numbers nor flat lists of them; save it so"
            )
        if kinds[name] in LISTS and len(chosen) > 1:
            raise InputError(f"{path}: column {name!r} holds vectors, so must be the only --column")
    return chosen


def left_out(kinds: Mapping[str, Kind], read: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The columns of numbers that only their names kept out, and the text that a glob matched."""

    def is_notable(name: str) -> bool:
        if is_about_rows(name):
            return kinds[name] is Kind.NUMBERS and not is_unnamed(name)
        return kinds[name] is Kind.OTHER and bool(patterns)

    spared = kinds.keys() - read
    notable = [name for name in kinds if name in spared and is_notable(name)]
    return [name for name in notable if any(fnmatchcase(name, p) for p in patterns or "*")]


def _is_feature(name: str, is_whole: Callable[[str], bool]) -> bool:
    """Fractions, as under body_mass_index, identify nothing."""
    return not is_about_rows(name) or (name[-6:].lower() == "_index" and not is_whole(name))


def evident(
    path: Path,
    kinds: Mapping[str, Kind],
    width_of: Callable[[str], int],
    is_whole: Callable[[str], bool],
) -> list[str]:
    """The columns that must be the rows, where the file leaves no doubt."""
    lists = [name for name, kind in kinds.items() if kind in LISTS]
    vectors = [name for name in lists if kinds[name] is Kind.VECTORS or not is_about_rows(name)]
    numbers = [n for n, kind in kinds.items() if kind is Kind.NUMBERS and _is_feature(n, is_whole)]
    family = _largest_family(kinds)
    if len(vectors) == 1:
        # Integers may be tokens beside the real features, and a short list may be a box or a point.
        if kinds[vectors[0]] is Kind.INTEGER_LISTS:
            if sum(not is_whole(name) for name in numbers[:8]) < 2 and not family:
                return vectors
        elif (rival := max(len(family), len(numbers))) < 2 or rival < width_of(vectors[0]):
            return vectors
    elif not vectors and family and set(numbers) <= set(family):
        if _stem(family[0]) == ("", ""):
            _check_ends(path, family, is_whole)
        return matching(path, kinds, [f"{family[0]}:{family[-1]}"], is_whole)
    elif not lists and not numbers:
        if len(nulls := [name for name, kind in kinds.items() if kind is Kind.NULLS]) == 1:
            return nulls  # a part in which every vector is missing
        raise InputError(
            f"{path} has no column of numeric vectors among {some(list(kinds))}; {_FLAT}"
        )
    wide = family if 2 * len(family) > len(numbers) else numbers
    # A range would take in any id or text between its ends.
    offer = _range(wide) if wide and _between(list(kinds), wide[0], wide[-1]) == wide else "'*'"
    offers = sorted(lists) + ([offer] if len(wide) > 1 or not lists else [])
    raise InputError(
        f"{path} leaves in doubt which columns are the rows; pass --column with one of "
        f"{some(offers)}"
        + ("" if vectors else f" (its columns are {some(list(kinds))})")
        + f"; {_FLAT}" * (len(numbers) == 1 and not lists)
    )


def _check_ends(path: Path, family: Sequence[str], is_whole: Callable[[str], bool]) -> None:
    """Where columns have no names, ids and labels show only as whole numbers at either end."""
    first, last = is_whole(family[0]), is_whole(family[-1])
    if first or last:
        rest = family[first : len(family) - last]
        raise InputError(
            f"{path} names no columns, and column {family[0 if first else -1]} holds whole "
            f"numbers or none, as ids and labels may; pass --column {_range(family)} for all"
            + (f", or {_range(rest)} for the others" if rest else "")
        )


@cache
def _stem(name: str) -> tuple[str, str] | None:
    """What stands before and after the number in a name such as e12."""
    found = _NUMBERED.fullmatch(name)
    return (found[1], found[3]) if found else None


def _by_number(names: Sequence[str]) -> list[str]:
    return sorted(names, key=lambda name: int(m[2]) if (m := _NUMBERED.fullmatch(name)) else 0)


def _between(names: Sequence[str], first: str, last: str) -> list[str]:
    """Numbered columns go by their numbers, and others by their places."""
    if (stem := _stem(first)) and stem == _stem(last):
        names = _by_number([name for name in names if _stem(name) == stem])
    return list(names[names.index(first) : names.index(last) + 1])


def _largest_family(kinds: Mapping[str, Kind]) -> list[str]:
    """Two or more columns of numbers whose names differ only by a number."""
    families: dict[tuple[str, str], list[str]] = {}
    for name, kind in kinds.items():
        if kind is Kind.NUMBERS and (stem := _stem(name)) and not is_about_rows(name):
            families.setdefault(stem, []).append(name)
    stem = max(families, key=lambda stem: len(families[stem]), default=None)
    if stem is None or len(families[stem]) < 2:
        return []
    if stem == ("", ""):  # text at either end of a file with no header is its ids or labels
        return _by_number([n for n in kinds if _stem(n) == stem and kinds[n] is not Kind.OTHER])
    return _by_number([name for name in kinds if _stem(name) == stem])


def _range(names: Sequence[str]) -> str:
    return shlex.quote(f"{names[0]}:{names[-1]}" if len(names) > 1 else names[0])
