"""The features' principal directions, along which a ridge regression is solved for any ridge."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from eigenstream.core.linalg.blocks import centred_codes
from eigenstream.core.linalg.decompose import descending_eigh
from eigenstream.core.linalg.graded import BLURRED, graded_svd
from eigenstream.core.linalg.gram_schmidt import EPSILON
from eigenstream.core.linalg.products import gram
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.transfers import to_host

_GRADED = 1e3  # the ratio of two columns' spreads past which a plain eigensolve loses the smaller
_ALIKE = 1.5  # that within which standardising the columns changes little
_PRIOR_ROWS = 4  # how many rows' worth of evidence the columns' scales are
_ROUNDING = 1e-14  # a spread below this share of a column's mean is float64's own


@dataclass(frozen=True)
class Spectrum:
    """Uncorrelated codes of the features. A ridge penalises the squares of the codes' weights."""

    directions: Tensor  # r×d
    variances: Tensor  # of the codes, largest first
    cross: Tensor  # their covariance with the targets, r×outputs
    mean: Tensor
    target_mean: Tensor
    weight: float  # of all the rows
    intercept: bool
    scales: Tensor | None = None  # the directions are orthonormal for columns divided by these

    @property
    def standardised(self) -> bool:
        return self.scales is not None

    def codes(self, features: Tensor) -> Tensor:
        return centred_codes(features, self.mean, self.directions)

    def inverse(self, ridges: Tensor) -> Tensor:
        """1 / (variance + ridge), for each code and each of these ridges."""
        return 1 / (self.variances[:, None] + ridges / self.weight)

    def affine(self, coefficients: Tensor, at_mean: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias of a head with these r×outputs weights on the codes."""
        weight = coefficients.mT @ self.directions
        return weight, at_mean - weight @ self.mean


class Spectra:
    """Those of a pooled summary of [features | targets]: on raw columns, and on standardised ones.

    A direction is excited if its spread is above `EPSILON` of the largest. Where the columns'
    scales differ much, that is judged on standardised columns.
    """

    def __init__(self, pooled: Summary, width: int, *, intercept: bool) -> None:
        self._pooled = pooled = pooled if intercept else pooled.uncentred()
        self._width, self._intercept, matrix = width, intercept, pooled.matrix.double()
        if pooled.dense:
            self._features, self._cross = matrix[:width, :width], matrix[:width, width:]
            variances = matrix.diagonal()
        else:
            self._features, targets = matrix.tensor_split([width], 1)
            self._cross, variances = self._features.T @ targets, matrix.square().sum(0)
        self.target_variances = variances[width:]
        spreads = variances[:width].clamp_min(0).sqrt()
        self.spreads = spreads.where(spreads > _ROUNDING * pooled.mean[:width].abs(), 0)
        values, vectors = self._eigenvectors(self._features)
        found, spreads = to_host((values, self.spreads))
        varying = spreads[spreads > 0]
        self._logs = varying.log()
        self._unlike = float(varying.max() / varying.min()) if len(varying) else 1.0
        clear = int((found > BLURRED * found[:1]).sum())
        if self._unlike > _GRADED and clear < min(len(varying), pooled.count - intercept):
            values, vectors = self._graded()
            found = to_host(values)
        else:
            found = found[: _rank(found) if len(varying) else 0]
        self.raw = self._spectrum(values[: len(found)], vectors[: len(found)])
        self.weakest = float(found[-1].sqrt()) if len(found) else 0.0  # the least spread

    def margin(self, rows: float) -> float:
        """By how much standardising must lower the log of the error that so many rows estimate.

        Few rows estimate it badly, and then the columns' scales say more. Those of a table differ
        by their units, which mean nothing. Those of pixels or activations are alike, and do.
        """
        if len(self._logs) < 2 or self._unlike < _ALIKE + 5 / math.sqrt(rows):
            return math.inf
        low, high = self._logs.quantile(self._logs.new_tensor([0.25, 0.75])).tolist()
        return 0.002 + min(max(1 - (high - low), -1), 1) * _PRIOR_ROWS / rows

    def standardised(self, spiky: Tensor | None = None) -> Spectrum:
        """A `spiky` column's spread rests on a few rows, so it counts as no less than the usual."""
        if spiky is None or not (spiky := spiky & (self.spreads < self._usual)).any():
            return self._scaled
        return self._scaled_by(self.spreads.where(~spiky, self._usual))

    @property
    def _usual(self) -> float:
        return float(self._logs.median().exp())

    @cached_property
    def _scaled(self) -> Spectrum:
        return self._scaled_by(self.spreads)

    def _scaled_by(self, spreads: Tensor) -> Spectrum:
        scales = (1 / spreads).nan_to_num(posinf=0)
        scaled = self._features * scales
        scaled = scaled * scales[:, None] if self._pooled.dense else scaled
        values, vectors = self._eigenvectors(scaled)
        rank = _rank(to_host(values))
        return replace(self._spectrum(values[:rank], vectors[:rank] * scales), scales=spreads)

    def _graded(self) -> tuple[Tensor, Tensor]:
        """The raw spectrum from the standardised one, by an SVD that keeps small values' digits."""
        scaled = self._scaled
        roots = scaled.variances.sqrt()[:, None]
        factor = scaled.directions * self.spreads.square() * roots  # its square is the covariance
        turn, values, vectors = graded_svd(factor, len(factor))
        # A vector's entries for large columns are tiny, and have no digits. Its codes say more.
        error = values.sqrt()[:, None] * turn - vectors @ factor.T
        return values, vectors + error @ (scaled.directions / roots)

    def _eigenvectors(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """A few wide rows need only their own small eigensolve. A null direction may be NaN."""
        if self._pooled.dense:
            return descending_eigh(features)
        values, mixing = descending_eigh(gram(features))
        return values, (mixing * values[:, None].rsqrt()) @ features

    def _spectrum(self, variances: Tensor, directions: Tensor) -> Spectrum:
        pooled, cross = self._pooled, directions @ self._cross
        means = pooled.mean[: self._width], pooled.mean[self._width :]
        return Spectrum(directions, variances, cross, *means, pooled.weight, self._intercept)


def _rank(variances: Tensor) -> int:
    return int((variances > EPSILON**2 * variances[:1].clamp_min(0)).sum())
