"""Checks on settings, each of which names the value that it refuses."""

import math
from collections.abc import Sequence

from eigenstream.core.errors import InputError, LimitError


def one_of(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be positive and finite, not {value}")


def at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise LimitError(f"{name} is {value:,}, above the limit of {limit:,}")


def listed(names: Sequence[str], most: int = 5) -> str:
    """Some names, for a message of one line."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
