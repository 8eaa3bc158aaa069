"""What an estimator was asked for, and all that it holds once it has rows."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.checks import positive
from eigenstream.core.concealing import concealed
from eigenstream.core.errors import InputError
from eigenstream.core.linalg.decompose import outside
from eigenstream.core.linalg.precision import isolated, working_type
from eigenstream.core.method import Contribution, StreamState
from eigenstream.core.subspace import in_memory
from eigenstream.core.subspace.likelihood import Gaussian, likeliest_rank
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.pieces import Pieces
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import (
    MAX_EXACT_WIDTH,
    MAX_RANK,
    MAX_WIDTH,
    UNCAPPED,
    SubspaceOptions,
    SubspaceSettings,
)
from eigenstream.core.subspace.sparse import SparseRows, WideSettings
from eigenstream.core.subspace.summary import Summary, energy
from eigenstream.core.subspace.weighted import Weighing
from eigenstream.core.weights import refuse_weightless

Rows = Tensor | Pieces  # a tensor here has two axes
_TRIED_RANKS = (256, 1024, MAX_RANK)  # in turn, for a share with no cap


@dataclass(frozen=True)
class Request:
    """`PCA`'s arguments."""

    components: Any  # a number of them, a share of the variance, "mle", or None for all
    cap: int | None
    method: str
    center: bool
    half_life: float | None
    seed: int

    def __post_init__(self) -> None:
        if not (isinstance(wanted := self.components, Real) or wanted in (None, "mle")):
            raise InputError(f"n_components must be a number, 'mle' or None, not {wanted!r}")
        positive(max_components=self.cap)

    @property
    def share(self) -> float | None:
        fraction = isinstance(self.components, Real) and not isinstance(self.components, Integral)
        return float(self.components) if fraction else None

    def uncapped(self, width: int) -> bool:
        return (self.cap or width) >= width

    def fit(self, rows: Rows, weights: Tensor | None, kind: Tensor | None) -> Fitted:
        refuse_weightless(weights)
        count = len(rows) if weights is None else int(weights.count_nonzero())
        tally = None if weights is None else Weighing.of(count, weights)
        everything = min(max(count, int(tally.total) if tally else 0), rows.shape[-1])
        if self.half_life is not None:
            return self.begin(rows, everything).extended(rows, weights, kind)

        def at(rank: int) -> Fitted:
            settings = self._settings(rows, rank, count)
            if settings.exact and self.share and not self.cap:  # it holds every component anyway
                settings = replace(settings, rank=settings.width)
            if isinstance(rows, Tensor):
                return Fitted(*in_memory.fit(rows, settings, weights, self.seed), kind, tally, self)
            return Fitted(*rows.fit(settings, weights, self.seed), kind, tally, self)

        if not (share := self.share) or self.cap:
            return at(self._rank(everything))
        fitted = at(_TRIED_RANKS[0])
        for rank in _TRIED_RANKS[1:]:
            if fitted.solved.falls_short(share) and _could_hold(fitted.solved, rank) >= share:
                fitted = at(rank)
        whole = self.method == "auto" and rows.shape[-1] <= MAX_EXACT_WIDTH
        return at(UNCAPPED) if whole and fitted.solved.falls_short(share) else fitted

    def begin(self, rows: Rows, everything: int) -> Fitted:
        """An empty stream for rows like these."""
        method = SummaryRule(self._settings(rows, self._rank(everything), None))
        return Fitted(method, method.accumulator(self.seed), None, None, None, self)

    def chosen(self, found: Subspace, count: float) -> Subspace:
        """The components that were asked for, among those found."""
        if self.components == "mle":
            return found.truncated(likeliest_rank(found, count))
        if self.components == 0:
            none = found.explained_variance[:0]
            return replace(found, components=found.components[:0], explained_variance=none)
        if self.share and self.uncapped(found.width):
            found.require(self.share, "fit again with max_components, or with a smaller share")
        return found

    def _rank(self, everything: int) -> int:
        if self.share is not None:
            return self.cap or UNCAPPED
        return everything if self.components in (None, "mle") else int(self.components) or 1

    def _settings(self, rows: Rows, rank: int, count: int | None) -> SubspaceSettings:
        options = SubspaceOptions(
            rank, self.share, self.method, self.center, half_life=self.half_life
        )
        width, dtype = rows.shape[-1], working_type(rows.dtype)
        if isinstance(rows, SparseRows) and width > MAX_WIDTH and self.method != "exact":
            wide = WideSettings(**vars(options.resolve(MAX_WIDTH, dtype, count)))
            return replace(wide, width=width)
        return options.resolve(width, dtype, count, shuffled=isinstance(rows, Tensor))


@dataclass
class Fitted:
    """Each fit or batch makes a new one."""

    method: SummaryRule
    accumulator: Accumulator[Summary]
    measured: Subspace | None  # the subspace, if `fit` has made it
    kind: Tensor | None  # attributes are tensors on this one's device, or else arrays
    tally: Weighing | None  # of all the rows, if any had weights
    request: Request

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds none of the rows that are their own summary, or are yet to be summed."""
        state, settings = vars(self), self.method.settings
        if not self.accumulator.count:
            return state
        summary = concealed(self.accumulator.snapshot())
        if not summary.dense:
            summary = replace(summary, matrix=summary.matrix.to(settings.dtype))
        (accumulator := self.method.accumulator(self.request.seed)).restore(summary)
        # What is left of a sketch's rows would solve to a slightly other answer.
        measured = self.measured or (None if summary.dense else self.solved)
        return state | {"accumulator": accumulator, "measured": measured}

    def extended(self, rows: Rows, weights: Tensor | None, kind: Tensor | None) -> Fitted:
        accumulator, tally = copy.copy(self.accumulator), None
        if isinstance(rows, Tensor):
            accumulator.add(Batch(rows, weights=weights))
        else:
            accumulator = rows.feed(self.method, accumulator, weights)
        if weights is not None or self.tally:
            tally = Weighing.of(len(rows), weights) + self.weighed
        return replace(self, accumulator=accumulator, measured=None, kind=kind, tally=tally)

    @property
    def weighed(self) -> Weighing:
        return self.tally or Weighing.of(self.accumulator.count, None)

    @property
    def solved(self) -> Subspace:
        if self.measured:
            return self.measured
        held = {"": Contribution(self.accumulator.glance())}
        found: Subspace = StreamState("PCA", self.method, held).solve()
        return found

    @cached_property
    def subspace(self) -> Subspace:
        """Solved only when first needed, so that a stream of small batches pays for it once."""
        found = self.request.chosen(self.solved, self.weighed.total)
        return self.tally.unbiased(found) if self.tally and self.method.settings.center else found

    @cached_property
    def gaussian(self) -> Gaussian:
        """Its noise is the mean of the variances left out, of which there are min(n, d) − k."""
        found, settings = self.subspace, self.method.settings
        rank, total = len(found.components), found.total_variance
        left = min(max(found.count, int(self.weighed.total)), found.width) - rank
        if left <= 0 or found.rank < rank or found.count - settings.center <= rank or not total:
            return Gaussian(found, 0.0)
        share = 1 - float(found.explained_variance.sum()) / total
        if share < (1e-8 if settings.float64 else 1e-4):  # the difference has few digits left
            share = self._share_outside(found.components)
        return Gaussian(found, max(share, 0.0) * total / left)

    @isolated()
    def _share_outside(self, components: Tensor) -> float:
        summary = self.accumulator.glance()
        summary = summary if self.method.settings.center else summary.uncentred()
        rest = outside(summary.matrix.double(), basis := components.to(summary.mean))
        variance = outside(rest.T, basis).trace() if summary.dense else energy(rest)
        if summary.lost is not None:
            variance = variance + energy(outside(summary.lost.double(), basis))
        return float(variance / summary.variance)


def _could_hold(found: Subspace, rank: int) -> float:
    """The most variance that so many components might hold, were the rest as large as the last."""
    shares = found.explained_variance_ratio
    return float(shares.sum() + 1.1 * shares[-1] * (rank - len(shares)))  # a sketch's reads low
