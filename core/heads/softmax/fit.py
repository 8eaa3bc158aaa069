"""A cross-entropy fit of rows that can be read again: choose the ridge by folds, and converge."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from eigenstream.core.heads.pooled import Guess, Pooled
from eigenstream.core.heads.result import CONVERGED
from eigenstream.core.heads.softmax.descent import Descent, Point
from eigenstream.core.heads.softmax.trials import FOLDS, Deal, Report, Trial, is_far
from eigenstream.core.heads.spectrum import Spectrum
from eigenstream.core.heads.validation.sample import SIZE

MOST_PASSES = 2000
PASSES_TO_VALIDATE = 200  # a fit that is allowed fewer spends them all on its own head
_STEP = math.sqrt(10)  # between the ridges that are tried
_LEAST_START = 0.1  # of the usual direction's variance
_MOST_STEPS = 16
_ROUGH, _ROUGH_PASSES = 3e-4, 50  # the shortfall that a fold's head may have, and its most passes
_FINE = CONVERGED / 5
_GAIN = 2e-3  # the share of a held-out loss that a step must save
_CROWDED = 1.5


@dataclass(frozen=True)
class Verdict:
    """The outcome of a fit."""

    affine: Tensor  # [weight | bias]
    ridges: tuple[float, ...]  # one, or one for each flag
    standardised: bool
    loss: float
    shortfall: float
    score: float | None
    count: int  # of the rows that it is for


@dataclass(frozen=True)
class _Stop:
    """The folds' heads at one ridge."""

    ridge: float
    losses: list[float]  # on the rows held out: one, or one for each flag
    score: float | None
    point: Point


@dataclass(frozen=True)
class _Choice:
    """What the whole head is to be fitted with, and from where."""

    spectrum: Spectrum
    ridges: tuple[float, ...]
    head: Tensor
    loss: float
    score: float | None


class LogisticFit:
    """`run` yields trials and is sent their reports. `passes` counts the memory's own."""

    def __init__(self, pooled: Pooled, guess: Guess, passes: int) -> None:
        self._pooled, self._repeats, self._guess = pooled, pooled.repeats, guess
        spectra, labels, repeats = pooled.spectra, pooled.labels, pooled.repeats
        self._left, mean = passes - 1, spectra.raw.mean
        far, weights = is_far(mean, spectra.spreads), guess.regression.class_weights
        self._blank = Trial(mean, mean, mean, far, labels, weights, repeats.independent, None)

    def run(self, *, choose: bool) -> Generator[Trial, Report, Verdict]:
        guess, spectrum = self._guess, self._guess.regression.spectrum
        if self._left + 1 < PASSES_TO_VALIDATE:
            slopes = spectrum.cross * spectrum.inverse(guess.regression.ridges)
            start = guess.logit_scale * torch.cat([slopes, spectrum.target_mean[None]]).T[None]
            best = _Choice(spectrum, (guess.ridge,), start, guess.loss, guess.score)
            return (yield from self._converge(best))
        spectra, deal = self._pooled.spectra, Deal.of(self._repeats)
        best = yield from self._walk(spectra.raw, deal, choose)
        if choose and (margin := spectra.margin(self._repeats.independent)) < math.inf:
            other = yield from self._walk(self._pooled.standardised, deal, choose)
            best = other if other.loss < best.loss * math.exp(-margin) else best
        return (yield from self._converge(best))

    def _converge(self, choice: _Choice) -> Generator[Trial, Report, Verdict]:
        spectrum, head, loss = choice.spectrum, choice.head, choice.loss
        descent = Descent(spectrum, partial(self._pose, None), self._pooled.ridge_factor)
        if self._left > 0:
            point = yield from descent.measure(head)
            point = yield from descent.minimise(point, choice.ridges, _FINE, self._left - 1)
            head, loss = point.heads, float(point.report.losses[0]) / spectrum.weight
        weight, bias = spectrum.affine(head[0, :, :-1].T, head[0, :, -1])
        figures = loss, descent.shortfall, choice.score, self._pooled.summary.count
        affine = torch.cat([weight, bias[:, None]], 1)
        return Verdict(affine, choice.ridges, spectrum.standardised, *figures)

    def _walk(
        self, spectrum: Spectrum, deal: Deal, choose: bool
    ) -> Generator[Trial, Report, _Choice]:
        """Down from ridge to ridge while some held-out loss falls, and then up in the same way.

        The heads start from nothing, since any other start has seen the rows that they lack.
        """
        descent = Descent(spectrum, partial(self._pose, deal), self._pooled.ridge_factor)
        folds = min(math.ceil(FOLDS * SIZE / self._repeats.independent), FOLDS)
        (codes, outputs), budget = spectrum.cross.shape, self._left // 3
        origin = yield from descent.measure(spectrum.cross.new_zeros(folds, outputs, codes + 1))

        def stop_at(ridge: float, start: Point) -> Generator[Trial, Report, _Stop]:
            passes = min(_ROUGH_PASSES * (1 if choose else 3), budget - descent.passes)
            point = yield from descent.minimise(start, (ridge,), _ROUGH, passes)
            right, weight, *losses = point.report.held_out.sum(0).tolist()
            return _Stop(ridge, losses, right / weight if weight else None, point)

        first, least = self._first_ridge(spectrum) if choose else (self._guess.ridge, 0)
        stops = [(yield from stop_at(first, origin))]
        for factor in (1 / _STEP, _STEP) if choose else ():
            while _still_falls(stops) and (ridge := stops[-1].ridge * factor) >= least:
                stops.append((yield from stop_at(ridge, stops[-1].point)))
            stops.reverse()
        self._left -= descent.passes
        return _chosen(spectrum, stops)

    def _first_ridge(self, spectrum: Spectrum) -> tuple[float, float]:
        """Where to begin, and the least ridge that the folds can vouch for."""
        guess, repeats = self._guess, self._repeats
        if not len(variances := spectrum.variances):
            return 1.0, 0.0
        usual = float(variances.quantile(0.5))
        ridge = guess.ridge * usual / float(guess.regression.spectrum.variances.quantile(0.5))
        # A guess that fits its few rows exactly has next to no ridge, far below any that is of use.
        ridge = max(ridge, _LEAST_START * usual * spectrum.weight / repeats.independent)
        # Near-copies that were not sampled, or whose rows are withheld, fall into several folds.
        leaks = repeats.crowding > _CROWDED and not (repeats.whole and repeats.sample.has_rows)
        return ridge * _STEP, ridge / _STEP / 1.01 if leaks else 0.0

    def _pose(self, deal: Deal | None, weights: Tensor, at_mean: Tensor) -> Trial:
        return replace(self._blank, weights=weights, at_mean=at_mean, deal=deal)


def _still_falls(stops: list[_Stop]) -> bool:
    *earlier, last = stops
    lowest = (min(losses) for losses in zip(*(stop.losses for stop in earlier), strict=True))
    gains = (own < other * (1 - _GAIN) for own, other in zip(last.losses, lowest, strict=True))
    return len(stops) < _MOST_STEPS and (not earlier or any(gains))


def _chosen(spectrum: Spectrum, stops: list[_Stop]) -> _Choice:
    """The score is that of the stop which is best over all."""
    stops = sorted(stops, key=lambda stop: stop.ridge)
    places, losses = zip(*map(_least, zip(*(s.losses for s in stops), strict=True)), strict=True)
    ridges = tuple(stops[0].ridge * _STEP**place for place in places)
    best = min(stops, key=lambda stop: sum(stop.losses))
    head = best.point.heads.mean(0, True)
    return _Choice(spectrum, ridges if stops[1:] else (best.ridge,), head, sum(losses), best.score)


def _least(losses: Sequence[float]) -> tuple[float, float]:
    """The place and value of the least of the parabola through the best three, if it has one."""
    best = losses.index(min(losses))
    if len(losses) >= 3:
        middle = min(max(best, 1), len(losses) - 2)
        below, above = (losses[middle + side] - losses[middle] for side in (-1, 1))
        if abs(below - above) < 2 * (below + above):
            shift = (below - above) / (below + above) / 2
            return middle + shift, losses[middle] - (below - above) * shift / 4
    return best, losses[best]
