"""Picking streams from a result."""

import re
from collections.abc import Sequence

from eigenstream.core.errors import InputError
from eigenstream.core.heads.result import Head
from eigenstream.store.results import Result

_NUMBER = re.compile(r"[0-9]+")


def stream_name(result: Result, wanted: str | None) -> str:
    names = list(result)
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    listed = ", ".join(names[:8]) + (", …" if len(names) > 8 else "")
    raise InputError(f"pass --stream with one of the result's {len(names)} streams: {listed}")


def heads_of(result: Result) -> dict[str, Head]:
    """In the model's order."""
    names = _by_depth(list(result))
    return {name: found for name in names if isinstance(found := result[name], Head)}


def _by_depth(names: Sequence[str]) -> list[str]:
    """Names that differ only in their numbers trade places until those rise.

    The rest stay as the layers ran. Sorting would put GPT-2's `wte` after its last block.
    """
    rising: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: [int(part) for part in _NUMBER.findall(name)]):
        rising.setdefault(_NUMBER.sub("0", name), []).append(name)
    return [rising[_NUMBER.sub("0", name)].pop(0) for name in names]
