"""A cross-entropy fit of rows that can be read again: choose the ridge by folds, and converge."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from eigenstream.core.heads.descent import Descent, Point
from eigenstream.core.heads.pooled import Guess, Pooled
from eigenstream.core.heads.result import CONVERGED
from eigenstream.core.heads.sample import SIZE
from eigenstream.core.heads.spectrum import Spectrum
from eigenstream.core.heads.trials import FOLDS, Deal, Report, Trial, is_far

MOST_PASSES = 2000
PASSES_TO_VALIDATE = 200  # a fit that is allowed fewer spends them all on its own head
_STEP = math.sqrt(10)  # between the ridges that are tried
_MOST_STEPS = 16
_ROUGH, _ROUGH_PASSES = 3e-4, 50  # the shortfall that a fold's head may have, and its most passes
_GAIN = 2e-3  # the share of the held-out loss that a step, or standardising, must save
_CROWDED = 1.5


@dataclass(frozen=True)
class Verdict:
    """The outcome of a fit."""

    affine: Tensor  # [weight | bias]
    ridge: float
    standardised: bool
    loss: float
    shortfall: float
    score: float | None
    count: int  # of the rows that it is for


@dataclass(frozen=True)
class _Stop:
    """The folds' heads at one ridge."""

    ridge: float
    loss: float  # on the rows held out
    point: Point
    spectrum: Spectrum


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
            return (yield from self._converge(spectrum, start, guess.ridge, guess.score))
        spectra, deal = self._pooled.spectra, Deal.of(self._repeats)
        best = yield from self._walk(spectra.raw, deal, choose)
        if choose and (margin := spectra.margin(self._repeats.independent)) < math.inf:
            other = yield from self._walk(self._pooled.standardised, deal, choose)
            best = other if other.loss < best.loss * math.exp(-margin) else best
        _, right, weight = best.point.report.held_out.sum(0).tolist()
        start, score = best.point.heads.mean(0, True), right / weight if weight else None
        return (yield from self._converge(best.spectrum, start, best.ridge, score))

    def _converge(
        self, spectrum: Spectrum, start: Tensor, ridge: float, score: float | None
    ) -> Generator[Trial, Report, Verdict]:
        descent, loss = Descent(spectrum, partial(self._pose, None)), 0.0
        if self._left > 0:
            point = yield from descent.measure(start)
            point = yield from descent.minimise(
                point, ridge * self._pooled.penalty, CONVERGED / 5, self._left - 1
            )
            start, loss = point.heads, float(point.report.losses[0]) / spectrum.weight
        weight, bias = spectrum.affine(start[0, :, :-1].T, start[0, :, -1])
        affine = torch.cat([weight, bias[:, None]], 1)
        figures = loss, descent.shortfall, score, self._pooled.summary.count
        return Verdict(affine, ridge, spectrum.standardised, *figures)

    def _walk(
        self, spectrum: Spectrum, deal: Deal, choose: bool
    ) -> Generator[Trial, Report, _Stop]:
        """From ridge to ridge while the held-out loss falls, and then between the best three.

        The heads start from nothing, since any other start has seen the rows that they lack.
        """
        descent, rows = Descent(spectrum, partial(self._pose, deal)), self._repeats.independent
        folds, (codes, outputs) = min(math.ceil(FOLDS * SIZE / rows), FOLDS), spectrum.cross.shape
        budget = self._left // 3
        origin = yield from descent.measure(spectrum.cross.new_zeros(folds, outputs, codes + 1))

        def stop_at(ridge: float, start: Point) -> Generator[Trial, Report, _Stop]:
            passes = min(_ROUGH_PASSES * (1 if choose else 3), budget - descent.passes)
            point = yield from descent.minimise(start, ridge * self._pooled.penalty, _ROUGH, passes)
            return _Stop(ridge, float(point.report.held_out[:, 0].sum()), point, spectrum)

        first, least = self._first_ridge(spectrum) if choose else (self._guess.ridge, 0)
        stops = [(yield from stop_at(first, origin))]
        for factor in (1 / _STEP, _STEP) if choose else ():
            best = min(stops, key=lambda stop: stop.loss)
            while best is stops[-1] and len(stops) < _MOST_STEPS and best.ridge * factor >= least:
                stops.append((yield from stop_at(best.ridge * factor, best.point)))
                if not stops[-1].loss < best.loss * (1 - _GAIN):
                    break
                best = stops[-1]
            stops.reverse()
        self._left -= descent.passes
        return _least(stops)

    def _first_ridge(self, spectrum: Spectrum) -> tuple[float, float]:
        """Where to begin, and the least ridge that the folds can vouch for."""
        guess, repeats = self._guess, self._repeats
        own = guess.regression.spectrum
        scale = float(spectrum.variances.log().median().exp() / own.variances.log().median().exp())
        ridge = guess.ridge * scale if len(spectrum.variances) else 1.0
        # Near-copies that were not sampled, or whose rows are withheld, fall into several folds.
        leaks = repeats.crowding > _CROWDED and not (repeats.whole and repeats.sample.has_rows)
        return ridge * _STEP, ridge / _STEP / 1.01 if leaks else 0.0

    def _pose(self, deal: Deal | None, weights: Tensor, at_mean: Tensor) -> Trial:
        return replace(self._blank, weights=weights, at_mean=at_mean, deal=deal)


def _least(stops: list[_Stop]) -> _Stop:
    """The best stop, with its ridge moved to the least of the parabola through its neighbours."""
    stops = sorted(stops, key=lambda stop: stop.ridge)
    place, best = min(enumerate(stops), key=lambda pair: pair[1].loss)
    if not 0 < place < len(stops) - 1:
        return best
    below, above = stops[place - 1].loss - best.loss, stops[place + 1].loss - best.loss
    shift = (below - above) / (below + above) / 2 if below + above else 0.0
    return replace(
        best, ridge=best.ridge * _STEP**shift, loss=best.loss - (below - above) * shift / 4
    )
