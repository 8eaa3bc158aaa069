"""How much memory a stream takes on a server."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Load:
    """What a stream's size depends on, besides its settings."""

    workers: int  # that contribute to it
    shared: Any = None  # see `Method.reconcile`
    rows: int | None = None  # about how many a fit has, or 0 if that is unknown. None if it is live
    classes: int = 0  # that a fit has announced


@dataclass(frozen=True)
class Footprint:
    """Upper bounds, in bytes."""

    contribution: int  # one worker's, once decoded
    wire: int  # the same in a message
    model: int  # all that stays between steps, beyond the contributions
    answer: int  # the live model in a message or the answer in a result, whichever is larger
    work: int  # the peak of one step or one solve, beyond the contributions and the model
    detail: int = 0  # what a worker may ask for beside the live model, of one stream at a time

    @classmethod
    def around(cls, contribution: int, wire: int) -> Footprint:
        """For a method whose model is like a contribution, and whose solve copies that a little."""
        return cls(contribution, wire, contribution, contribution, 4 * contribution)
