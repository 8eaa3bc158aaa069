"""What a subspace stream is asked to learn, and the sizes that tuning resolves that to."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import ClassVar

import torch

from eigenstream.core.checks import at_most, one_of, positive
from eigenstream.core.errors import InputError, LimitError

MAX_WIDTH = 65_536
MAX_EXACT_WIDTH = 16_384  # a float64 covariance of this width takes 2 GB
MAX_RANK = 2_048
UNCAPPED = MAX_WIDTH  # as the rank of a share, it lets that take as many components as it needs
WIDEST_UNCAPPED = 8_192  # such a share needs a whole eigensolve, which takes minutes at this size
FEW_ROWS = 1_024  # so few are their own exact summary, and solving them takes about 0.1 s
# A sketch aims itself from the rows so far, so it is rougher with few rows for each component.
# With at least these many, a height of 3·k or of 2·k keeps the excess residual near 1e-4.
ROWS_FOR_3K, ROWS_FOR_2K = 256, 1_024


def sketch_height(width: int, rank: int, oversampling: int = 2) -> int:
    """At least 24 more than the rank: 8 random rows, and 16 for the components just past it."""
    return min(width, max(oversampling * rank, rank + 24))


@dataclass(frozen=True)
class SubspaceOptions:
    """What a user asks for, before the rows are known."""

    rank: int
    share: float | None = None  # of the variance to cover, with at most `rank` components
    method: str = "auto"
    center: bool = True
    rule: str = "summary"
    step: float | None = None  # η under the plain rule, γ under the summary rule
    half_life: float | None = None
    max_age: float | None = None

    def __post_init__(self) -> None:
        one_of("method", self.method, "auto", "sketch", "exact")
        one_of("rule", self.rule, "summary", "plain")
        positive(rank=self.rank, step=self.step, half_life=self.half_life, max_age=self.max_age)
        if self.share is not None and not 0 < self.share < 1:
            raise InputError(f"a share of variance lies between 0 and 1, not {self.share}")
        if self.rule == "plain" and self.step is None:
            raise InputError("the plain rule needs a step, which depends on the data's scale")
        if self.rule == "summary" and (self.step or 0) > 1:
            raise InputError(f"the summary rule's step is at most 1, not {self.step}")
        if self.rule == "summary" and self.max_age is not None and self.half_life is None:
            raise InputError("a maximum age needs a half-life or the plain rule")

    def resolve(
        self,
        width: int,
        dtype: torch.dtype = torch.float32,
        count: int | None = None,
        shards: int = 1,
        *,
        shuffled: bool = True,
    ) -> SubspaceSettings:
        """Choose between a covariance and a sketch, for `count` rows or for an endless stream."""
        asked = {option.name: getattr(self, option.name) for option in fields(SubspaceOptions)}
        rank = min(self.rank, width) if self.share else self.rank
        method, summarised, oversampling = self.method, self.rule == "summary", 2
        # Rows that never fade are their own exact summary, until there are more than the width.
        own = width if count is None or self.half_life else min(count + shards, width)
        if count is not None:
            each = count / shards / rank if shuffled else 0
            oversampling = 2 if each >= ROWS_FOR_2K else 3 if each >= ROWS_FOR_3K else 4
            few = count <= FEW_ROWS and width <= (MAX_RANK if self.half_life else MAX_EXACT_WIDTH)
            method = "exact" if method == "auto" and summarised and few else method
        height = sketch_height(width, rank, oversampling)
        # A row costs d² operations in a covariance's triangle, and 4·p·d in a sketch.
        cheap = width <= min(max(4 * height, 128), MAX_EXACT_WIDTH)
        exact = summarised and (method == "exact" or (method == "auto" and cheap))
        if self.share and self.rank >= width:
            _check_uncapped(width, own, exact, method)
            rank = rank if exact or width <= MAX_RANK else own
            height = sketch_height(width, rank, oversampling)
        if exact:
            height = own if own < width else 0
        asked |= {"rank": rank, "method": method}
        return SubspaceSettings(
            **asked,
            width=width,
            float64=dtype == torch.float64,
            exact=exact,
            height=height if summarised else 0,
        )


def _check_uncapped(width: int, most: int, exact: bool, method: str) -> None:
    """One pass cannot know how many components a share will take, so it must keep the `most`."""
    affordable = (method == "exact" or most <= WIDEST_UNCAPPED) if exact else most <= MAX_RANK
    if not affordable:
        other = ", or the exact method" if width <= MAX_EXACT_WIDTH else ""
        raise LimitError(
            f"at width {width:,}, a share of the variance needs a cap on its components "
            f"(--max-rank, or max_components in PCA){other}"
        )


@dataclass(frozen=True, kw_only=True)
class SubspaceSettings(SubspaceOptions):
    """Options as resolved for one stream. They are stored whole, and never resolved again."""

    width: int
    float64: bool  # whether the rows need float64
    exact: bool = field(compare=False)  # whether workers keep the whole covariance
    # p, the rows of a sketch. Of an exact summary, the rows to expect, if they are under the width.
    height: int = field(compare=False)
    widest: ClassVar[int] = MAX_WIDTH

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank > self.width:
            raise InputError(f"rank {self.rank} is above the rows' width of {self.width}")
        at_most("the width", self.width, self.widest)
        if self.exact:
            at_most("the exact method's width", self.width, MAX_EXACT_WIDTH)
        else:
            at_most("the sketch's rank", self.rank, MAX_RANK)
        if self.rule == "summary" and not self.exact and not self.rank <= self.height <= self.width:
            raise InputError(f"a sketch's height of {self.height} is outside its rank and width")

    @property
    def stream_height(self) -> int:
        """p for rows that may drift. A short half-life forgets too soon to gain by more."""
        brief = (self.half_life or math.inf) < ROWS_FOR_3K * self.rank
        rows = max(self.height, 4 * self.rank, min(5 * self.rank, 256))
        return self.height if brief else min(rows + -rows % 16, self.width)

    @property
    def lost_dtype(self) -> torch.dtype:
        """Of the lost rows when sent or stored. They need the rows' range, and few digits."""
        return torch.float64 if self.float64 else torch.bfloat16

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.float64 else torch.float32
