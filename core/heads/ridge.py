"""Choosing the ridge, and whether it is on raw or on standardised columns."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.spectrum import Spectra, Spectrum
from eigenstream.core.heads.targets import target_columns
from eigenstream.core.heads.validation.held_out import HeldOut
from eigenstream.core.heads.validation.repeats import PLENTY, Repeats
from eigenstream.core.linalg.draws import noise
from eigenstream.core.transfers import to_device

_PER_DECADE = 3
_MOST_COLUMNS = 32  # of classes that share a ridge; more are mixed at random into so many
_LEAST_GAIN = 0.02  # of the error, for which standardising is worth a second eigensolve
_TIE_BREAK = 1e-3  # of the training error, so that the smallest of equally good ridges wins
_EXACT = 1e-13  # an error below this share of a target's variance is rounding


@dataclass(frozen=True)
class Regression:
    """A ridge regression of all the pooled rows, and what it takes to validate it."""

    spectrum: Spectrum
    ridges: Tensor  # one, or one for each target
    class_weights: Tensor  # by which each class's rows were multiplied; a single 1 with no classes
    independent: float = 0.0  # see `Repeats`

    def affine(self) -> tuple[Tensor, Tensor]:
        spectrum = self.spectrum
        return spectrum.affine(spectrum.cross * spectrum.inverse(self.ridges), spectrum.target_mean)

    def weights(self, repeats: Repeats) -> Tensor:
        """That the sampled rows have in it."""
        return repeats.sample.weights * self.class_weights[repeats.sample.classes]

    def held_out(self, repeats: Repeats) -> HeldOut:
        return HeldOut(self.spectrum, repeats, self.weights(repeats), self.independent)


def cross_validated(
    spectra: Spectra,
    standardised: Callable[[], Spectrum],
    repeats: Repeats,
    class_weights: Tensor,
    settings: HeadSettings,
) -> Regression:
    """With the ridge, for each target, whose error on unseen rows is estimated to be least.

    That error is the training error, which is known exactly, plus what holding out adds to it on
    the sampled rows. The classes of one label share a ridge, since their scores are compared.
    """
    variances = spectra.target_variances
    floor = _EXACT * (variances if settings.outputs else variances.sum(0, True)) + 1e-300

    def best_on(spectrum: Spectrum) -> tuple[Regression, Tensor]:
        start = Regression(spectrum, variances.new_zeros(1), class_weights, repeats.independent)
        ridges, errors = _best_ridges(start, repeats, variances, settings)
        return Regression(spectrum, ridges, class_weights, repeats.independent), errors + floor

    raw, errors = best_on(spectra.raw)
    least = _training_error(spectra.raw, variances, variances.new_zeros(1), settings) + floor
    margin = spectra.margin(repeats.independent)
    if (errors / least).log().mean() < max(2 * margin, _LEAST_GAIN):
        return raw  # not even a perfect ridge could gain enough
    other, other_errors = best_on(standardised())
    return other if (errors / other_errors).log().mean() > margin else raw


def _best_ridges(
    start: Regression, repeats: Repeats, variances: Tensor, settings: HeadSettings
) -> tuple[Tensor, Tensor]:
    """The best ridges and their errors. It stops once the training error alone is worse."""
    spectrum, ridges = start.spectrum, _candidates(start.spectrum)
    squares = float((start.weights(repeats).square() / repeats.chances).sum()) or math.inf
    rows = min(spectrum.weight**2 / squares, repeats.independent)  # uneven weights make them fewer
    if repeats.sample.has_rows and rows <= PLENTY * len(spectrum.mean):
        estimate = _by_sample(start, repeats, settings)
    else:
        estimate = _by_freedom(spectrum, repeats.independent)
    best = ridges[-1].expand(settings.outputs or 1)
    least = torch.full_like(best, math.inf)
    for ridge in ridges[:, None]:
        trained = _training_error(spectrum, variances, ridge, settings)
        if (trained >= least).all():
            break
        error = estimate(ridge, trained) + _TIE_BREAK * trained
        better = error < least  # never if it is NaN
        best, least = ridge.where(better, best), error.where(better, least)
    return best, least


def _candidates(spectrum: Spectrum) -> Tensor:
    """From next to none, to one that leaves next to nothing of the head."""
    if not len(spectrum.variances):
        return spectrum.variances.new_zeros(1)
    top, bottom = spectrum.variances[[0, -1]].log10().tolist()
    if not math.isfinite(top - bottom):
        raise ArithmeticError("the features' variances overflowed")
    steps = torch.arange(math.ceil((top - bottom + 4) * _PER_DECADE), -1, -1, device="cpu")
    powers = top + 2.5 - steps.double() / _PER_DECADE
    powers = torch.cat([powers[0] - powers.new_tensor([7, 3, 1]), powers])
    return to_device(10**powers * spectrum.weight, spectrum.variances.device)


def _training_error(
    spectrum: Spectrum, variances: Tensor, ridge: Tensor, settings: HeadSettings
) -> Tensor:
    explained = spectrum.cross.square() / spectrum.variances[:, None]
    shrunk = (spectrum.inverse(ridge)[:, 0] * ridge / spectrum.weight).square() @ explained
    errors = (variances - explained.sum(0)).clamp_min(0) + shrunk
    return errors if settings.outputs else errors.sum(0, True)


Estimate = Callable[[Tensor, Tensor], Tensor]  # from a ridge and its training error


def _by_sample(start: Regression, repeats: Repeats, settings: HeadSettings) -> Estimate:
    spectrum, sample, held_out = start.spectrum, repeats.sample, start.held_out(repeats)
    cross = spectrum.cross
    targets = target_columns(sample.rows, sample.classes, settings, cross.shape[1])
    targets = targets - spectrum.target_mean
    if not settings.outputs and cross.shape[1] > _MOST_COLUMNS:
        mixing = noise((cross.shape[1], _MOST_COLUMNS), seed=0).sign() / math.sqrt(_MOST_COLUMNS)
        mixing = to_device(mixing.double(), cross.device)
        targets, cross = targets @ mixing, cross @ mixing
    shares = start.weights(repeats) / repeats.chances / spectrum.weight
    recurring = repeats.recurring

    def estimate(ridge: Tensor, trained: Tensor) -> Tensor:
        found = held_out.residuals(targets, cross, ridge)
        added = (shares * (1 - recurring)) @ found.unseen.square()
        added += (shares * recurring) @ found.recurring.square() - shares @ found.trained.square()
        return trained + (added if settings.outputs else added.sum(0, True)).clamp_min(0)

    return estimate


def _by_freedom(spectrum: Spectrum, rows: float) -> Estimate:
    """Generalised cross-validation (Golub, Heath and Wahba, 1979), which needs no rows.

    `rows` are the independent ones. With under one degree of freedom left, its score says nothing.
    """

    def estimate(ridge: Tensor, trained: Tensor) -> Tensor:
        left = rows - spectrum.intercept - spectrum.variances @ spectrum.inverse(ridge)
        return trained / (left.where(left >= min(1, rows / 4), torch.nan) / rows).square()

    return estimate
