"""Which of a sequence's real tokens are rows."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from eigenstream.core.checks import at_most
from eigenstream.core.errors import InputError

MAX_SKIPPED_TOKENS = 1024
USUAL_MASK = "attention_mask"


@dataclass(frozen=True)
class Selection:
    """How rows are chosen. `attach` describes the fields, and a result records them."""

    skip_first: int = 0
    skip_tokens: Sequence[int] = ()
    loss_only: bool = False
    training_only: bool = False
    mask: str | None = USUAL_MASK

    def __post_init__(self) -> None:
        try:
            first = operator.index(self.skip_first)
            tokens = tuple(sorted(set(map(operator.index, self.skip_tokens))))
        except TypeError:
            raise InputError(
                "skip_first takes a whole number, and skip_tokens a list of token ids"
            ) from None
        if first < 0:
            raise InputError(f"skip_first must not be negative, as {first} is")
        at_most("the number of skip_tokens", len(tokens), MAX_SKIPPED_TOKENS)
        vars(self).update(skip_first=first, skip_tokens=tokens)

    @property
    def skips(self) -> bool:
        """Whether it leaves out any real tokens."""
        return bool(self.skip_first or self.skip_tokens or self.loss_only)

    def describe(self) -> dict[str, Any]:
        """As results, checkpoints and states store it: the fields that are not as by default."""
        stored = ("skip_first", "skip_tokens", "loss_only", "training_only", "mask")
        own = {n: value for n in stored if (value := getattr(self, n)) != getattr(Selection, n)}
        return own | ({"skip_tokens": list(self.skip_tokens)} if self.skip_tokens else {})
