"""Checks on settings, each of which names the value that it refuses."""

import math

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
