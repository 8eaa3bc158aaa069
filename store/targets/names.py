"""Which file of targets belongs to which file of rows, by their names."""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile, zip_longest
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.store.files import placed_at_random
from eigenstream.store.formats.base import Source
from eigenstream.store.text import format_of

Key = tuple[str, ...]
Group = tuple[list[int], list[int]]  # some files of rows, and those that hold their values in order

AS_THEY_LIE = "--id-column '' to pair them as they lie"


class Files:
    """Files in the order in which they are read, and the arguments that named them."""

    def __init__(self, sources: Sequence[Source], patterns: Sequence[str]) -> None:
        self.sources, self.patterns = sources, patterns
        self.keys = _keys([source.path for source in sources])
        self.one_by_one = len(patterns) >= len(sources)

    def __len__(self) -> int:
        return len(self.sources)

    def check_order(self, other: Path, *, typed: bool) -> None:
        """Their names must show their order, unless the user `typed` it."""
        if typed and self.one_by_one:
            return
        for (one, key), (following, later) in pairwise(zip(self.sources, self.keys, strict=True)):
            if typed and one.path.parent != following.path.parent:
                continue
            random = placed_at_random([one.path, following.path])
            if random or one.partitions != following.partitions or not _comes_before(key, later):
                raise InputError(
                    f"{other} may not follow the order in which {one.path} is read before "
                    f"{following.path}; name the files in order, quote a glob of numbered ones, "
                    f"or pass --id-column with a column of ids, or {AS_THEY_LIE}"
                )


def groups(ours: Files, theirs: Files, noun: str, *, alike: bool) -> list[Group]:
    """`alike` says that their lengths alone pair the files, in order."""
    pairs = [([place], [place]) for place in range(len(ours))]
    if _cross(ours, theirs):
        if not theirs.one_by_one and (order := _namesakes(ours, theirs)):
            return [([place], [namesake]) for place, namesake in enumerate(order)]
        if theirs.one_by_one:
            raise InputError(
                f"the files of {noun}s, from {theirs.sources[0].path} on, are in another order "
                f"than their namesakes among the rows, from {ours.sources[0].path} on; "
                f"give both in one order, or pass {AS_THEY_LIE}"
            )
    elif alike or _namesakes(ours, theirs):
        return pairs
    elif theirs.one_by_one or len(ours) == 1:
        ours.check_order(theirs.sources[0].path, typed=not _as_a_shell_sorts(ours.patterns))
        theirs.check_order(ours.sources[0].path, typed=len(theirs.patterns) > 1)
        return pairs if len(ours) == len(theirs) else end_to_end(ours, theirs)
    odd = (
        source.path
        for files, other in ((ours, theirs), (theirs, ours))
        for source, key in zip(files.sources, files.keys, strict=True)
        if key not in other.keys
    )
    raise InputError(
        f"{next(odd, theirs.sources[0].path)} has no namesake to pair the rows with their {noun}s; "
        "give the files matching names, name each in order, or pass --id-column with a column of "
        f"ids, or {AS_THEY_LIE}"
    )


def end_to_end(ours: Files, theirs: Files) -> list[Group]:
    """All as one group, however the files are cut."""
    order = [] if theirs.one_by_one else _namesakes(ours, theirs)
    return [(list(range(len(ours))), order or list(range(len(theirs))))]


def _namesakes(ours: Files, theirs: Files) -> list[int]:
    """The place of each of ours among theirs, if every file has just one."""
    places = {key: place for place, key in enumerate(theirs.keys)}
    matched = sorted(ours.keys) == sorted(places) == sorted(theirs.keys)
    return [places[key] for key in ours.keys] if matched else []


def _cross(ours: Files, theirs: Files) -> bool:
    """Whether pairing them in order would part two namesakes."""
    shared = set(ours.keys) & set(theirs.keys)
    if len(ours) == len(theirs):
        pairs = zip(ours.keys, theirs.keys, strict=True)
        return any(one != other and (one in shared or other in shared) for one, other in pairs)
    return [key for key in ours.keys if key in shared] != [k for k in theirs.keys if k in shared]


def _keys(paths: Sequence[Path]) -> list[Key]:
    """What tells the files apart: x_01.npy among x_*.npy has the key of y-1.txt among y-*.txt."""
    stems = (str(path).lower().rpartition(format_of(path) or "\0") for path in paths)
    keys = [re.findall(r"[0-9]+|[^\W0-9_]+", stem or whole) for stem, _, whole in stems]
    for _ in ("from the start", "from the end"):
        shared = sum(1 for _ in takewhile(lambda own: len(set(own)) == 1, zip(*keys, strict=False)))
        keys = [key[shared:][::-1] for key in keys]
    return [tuple(word.lstrip("0") or "0" for word in key) for key in keys]


def _comes_before(one: Key, other: Key) -> bool:
    """Numbers and single letters have an order. Other words, such as months, may have any."""
    unlike = (pair for pair in zip_longest(one, other, fillvalue="") if pair[0] != pair[1])
    first, second = next(unlike, ("", ""))
    if first.isdecimal() and second.isdecimal():
        return int(first) < int(second)
    return first == "train" or (len(first) == len(second) == 1 and first < second)


def _as_a_shell_sorts(patterns: Sequence[str]) -> bool:
    """If so, they may have been a glob. Most locales ignore case and punctuation."""
    plain = [re.sub(r"[\W_]", "", pattern).casefold() for pattern in patterns]
    return any(names == sorted(names) for names in (list(patterns), plain))
