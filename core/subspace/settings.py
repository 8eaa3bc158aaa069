"""What a stream learns, checked against the stated limits when it is made."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from eigenstream.core.errors import InputError, LimitError

MAX_WIDTH = 65_536
MAX_EXACT_WIDTH = 16_384
MAX_RANK = 2_048
MAX_OUTPUTS = 4_096
FEW_ROWS = 1_024
SHORT = 256  # rows for each component, below which one pass needs the tallest sketch


def _choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be positive and finite, not {value}")


def at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise LimitError(f"{name} is {value:,}, above the limit of {limit:,}")


@dataclass(frozen=True)
class SubspaceSettings:
    width: int
    rank: int
    share: float | None = None  # keep only the components that cover this share of the variance
    method: str = "auto"
    center: bool = True
    float64: bool = False  # whether the rows need float64
    oversampling: int = 2  # a sketch keeps this many rows for each component
    rule: str = "summary"
    step: float | None = None  # η under the plain rule, γ under the summary rule
    half_life: float | None = None
    max_age: float | None = None

    def __post_init__(self) -> None:
        _choice("method", self.method, "auto", "sketch", "exact")
        _choice("rule", self.rule, "summary", "plain")
        _positive(width=self.width, rank=self.rank, oversampling=self.oversampling)
        _positive(step=self.step, half_life=self.half_life, max_age=self.max_age)
        if self.rank > self.width:
            raise InputError(f"rank {self.rank} is above the rows' width of {self.width}")
        at_most("the width", self.width, MAX_WIDTH)
        if self.exact:
            at_most("the exact method's width", self.width, MAX_EXACT_WIDTH)
        else:
            at_most("the sketch's rank", self.rank, MAX_RANK)
        if self.share is not None and not 0 < self.share < 1:
            raise InputError(f"a share of variance lies between 0 and 1, not {self.share}")
        if self.rule == "plain" and self.step is None:
            raise InputError("the plain rule needs a step, which depends on the data's scale")
        if self.rule == "summary" and (self.step or 0) > 1:
            raise InputError(f"the summary rule's step is at most 1, not {self.step}")
        if self.rule == "summary" and self.max_age is not None and self.half_life is None:
            raise InputError("a maximum age needs a half-life or the plain rule")

    @property
    def exact(self) -> bool:
        """Whether workers keep the whole covariance. `auto` does where that costs no more."""
        cheap = self.width <= min(max(4 * self.size, 128), MAX_EXACT_WIDTH)
        return self.rule == "summary" and (
            self.method == "exact" or (self.method == "auto" and cheap)
        )

    @property
    def size(self) -> int:
        """p, the number of rows in a sketch."""
        return min(self.width, max(self.oversampling * self.rank, self.rank + 24))

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.float64 else torch.float32

    def for_rows(self, count: int, shards: int = 1, *, shuffled: bool = True) -> SubspaceSettings:
        """Fit the method to a known number of rows.

        A few rows are their own exact summary. A probe aimed from few rows, or from rows in their
        stored order, is rougher, and a taller sketch makes up for it.
        """
        few = count <= FEW_ROWS and self.width <= MAX_EXACT_WIDTH and self.rule == "summary"
        each = count / shards / self.rank if shuffled else 0
        oversampling = 2 if each >= 1024 else 3 if each >= SHORT else 4
        method = "exact" if few and self.method == "auto" else self.method
        return replace(self, method=method, oversampling=oversampling)


@dataclass(frozen=True)
class HeadSettings:
    width: int
    outputs: int = 0  # the number of regression targets, or 0 for a classifier
    loss: str = "squared"
    memory: str = "condensed"
    ridge: float | None = None  # None chooses it by generalised cross-validation
    gain: float = 1.0
    intercept: bool = True
    source: str = ""  # identifies the basis or backbone that made the features
    half_life: float | None = None
    max_age: float | None = None

    def __post_init__(self) -> None:
        _choice("loss", self.loss, "squared", "cross-entropy")
        _choice("memory", self.memory, "condensed", "selected")
        _positive(width=self.width, half_life=self.half_life, max_age=self.max_age)
        at_most("a head's width", self.width, MAX_EXACT_WIDTH - MAX_OUTPUTS)
        at_most("the number of targets", self.outputs, MAX_OUTPUTS)
        if not 0 < self.gain < 2:
            raise InputError(f"the gain must lie between 0 and 2, not {self.gain}")
        if self.ridge is not None and not 0 <= self.ridge < math.inf:
            raise InputError(f"the ridge must be finite and at least 0, not {self.ridge}")
        if self.loss == "cross-entropy" and self.outputs:
            raise InputError("cross-entropy needs class labels, not regression targets")
        if self.memory == "selected" and (self.loss != "squared" or self.ridge):
            raise InputError("the selected memory fits its samples exactly: squared loss, no ridge")
        if self.max_age is not None and self.half_life is None:
            raise InputError("a maximum age needs a half-life")


Settings = SubspaceSettings | HeadSettings
