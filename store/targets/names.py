"""Which file of targets belongs to which file of rows, by their names."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import Source
from eigenstream.store.targets.columns import Request
from eigenstream.store.text import format_of

Key = tuple[str, ...]
Group = tuple[list[int], list[int]]  # some files of rows, and those that hold their values in order


def groups(
    rows: Sequence[Source], others: Sequence[Path], request: Request, *, in_order: bool
) -> list[Group]:
    """`in_order` says that the files of rows were named one by one."""
    ours, theirs = _keys([source.path for source in rows]), _keys(others)
    whole = [(list(range(len(rows))), list(range(len(others))))]
    remedy = "name the files one by one, in order, or pair the rows by --id-column"
    if len(others) == 1:
        if not in_order and len(rows) > 1 and _may_be_reordered(rows, ours):
            raise InputError(
                f"{others[0]} may not follow the order in which the rows' files are read, "
                f"from {rows[0].path} on; {remedy}"
            )
        return whole
    if sorted(ours) == sorted(set(theirs)) == sorted(theirs):
        places = {key: place for place, key in enumerate(theirs)}
        return [([place], [places[key]]) for place, key in enumerate(ours)]
    if len(rows) == 1 and all(word.isdigit() for key in theirs for word in key):
        return whole
    crossed = any(key in theirs and theirs.index(key) != place for place, key in enumerate(ours))
    if request.in_order and len(rows) != len(others):
        return whole
    if request.in_order and not crossed:
        return [([place], [place]) for place in range(len(rows))]
    odd = [source.path for source, key in zip(rows, ours, strict=True) if key not in theirs]
    odd += [path for path, key in zip(others, theirs, strict=True) if key not in ours]
    raise InputError(
        f"{(odd or others)[0]} has no namesake to pair the rows with their {request.noun}s; "
        f"give the files matching names, {remedy}"
    )


def _keys(paths: Sequence[Path]) -> list[Key]:
    """What tells the files apart: x_01.npy among x_*.npy has the key of y-1.txt among y-*.txt."""
    stems = (str(path).lower().rpartition(format_of(path) or "\0") for path in paths)
    keys = [re.findall(r"[0-9]+|[^\W0-9_]+", stem or whole) for stem, _, whole in stems]
    for _ in ("from the start", "from the end"):
        shared = sum(1 for _ in takewhile(lambda own: len(set(own)) == 1, zip(*keys, strict=False)))
        keys = [key[shared:][::-1] for key in keys]
    return [tuple(word.lstrip("0") or "0" for word in key) for key in keys]


def _may_be_reordered(rows: Sequence[Source], keys: Sequence[Key]) -> bool:
    """Partitioning moves rows about, and "test" sorts before "train"."""
    late = "train" not in keys[0] and any("train" in key for key in keys)
    return late or any(source.partitions != rows[0].partitions for source in rows)
