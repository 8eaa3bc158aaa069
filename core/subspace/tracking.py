"""The live basis: polar steps on the workers' caches, which turn it as little as possible."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eigenstream.core.linalg import polar
from eigenstream.core.linalg.precision import all_finite, fits_float32, has_kernels
from eigenstream.core.linalg.products import matmul
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary, pool_means

if TYPE_CHECKING:
    from eigenstream.core.kernels.update import FusedUpdate

_ESCAPE_PERIOD = 8  # steps between searches for a direction that the basis is blind to


@dataclass(frozen=True)
class LiveBasis:
    """One version of the live basis. Its rows span the subspace but are not sorted by variance."""

    version: int
    basis: Tensor
    mean: Tensor
    gram: Tensor  # the k×k covariance of the codes, as of the step before
    variance: float = 0.0
    drift: float = 0.0  # the root mean square move of a row in the last step

    @classmethod
    def start(cls, settings: SubspaceSettings) -> LiveBasis:
        basis = polar.starting_basis(settings.rank, settings.width).to(settings.dtype)
        gram = torch.eye(settings.rank, dtype=torch.float64)
        return cls(0, basis, basis.new_zeros(settings.width), gram)


class Tracker:
    def __init__(self, settings: SubspaceSettings, live: LiveBasis | None = None) -> None:
        self.settings = settings
        self.live = live or LiveBasis.start(settings)
        self._fused: FusedUpdate | None = None

    def follow_summaries(self, parts: Sequence[Summary]) -> LiveBasis:
        """One step of the summary rule, on summaries whose weights already hold their age."""
        parts = [part for part in parts if part.weight > 0]
        if not parts:
            return self.live
        centre, shares, offsets = pool_means(parts)
        if not self.settings.center:
            offsets, centre = torch.cat([offsets, centre.mean[None]]), centre.uncentred()
        terms = [(s, part.matrix, part.dense) for s, part in zip(shares, parts, strict=True)]
        terms.append((1.0, offsets, False))
        basis = self.live.basis.to(offsets.device, torch.float64)
        if self.live.version % _ESCAPE_PERIOD == _ESCAPE_PERIOD - 1:
            basis = _escape(basis, terms)
        gain = self.settings.step or polar.GAIN
        if not any(part.dense for part in parts) and self._fusable(centre):
            factors = [(share, matrix) for share, matrix, _ in terms]
            moved, gram = self._kernels(gain).summary_step(basis, factors, centre.variance)
        else:
            image = _image(basis, terms)
            moved, gram = polar.summary_step(basis, image, gain), image @ basis.T
        return self._publish(moved, gram, centre)

    def follow_gradients(
        self, gradients: Sequence[tuple[float, Tensor]], parts: Sequence[Summary]
    ) -> LiveBasis:
        """One step of the plain rule, on (weight, gradient) pairs."""
        total = math.fsum(weight for weight, _ in gradients)
        parts = [part for part in parts if part.weight > 0]
        if not total or not parts or (step := self.settings.step) is None:
            return self.live
        centre = pool_means(parts)[0]
        centre = centre if self.settings.center else centre.uncentred()
        basis = self.live.basis.to(centre.mean.device, torch.float64)
        shared = [(weight / total, gradient) for weight, gradient in gradients]
        mean = sum((share * gradient.double() for share, gradient in shared), basis * 0)
        if self._fusable(centre):
            moved = self._kernels(step).plain_step(basis, shared, centre.variance)
        else:
            moved = polar.plain_step(basis, mean, step)
        return self._publish(moved, mean @ basis.T / -2, centre)

    def _fusable(self, centre: Summary) -> bool:
        return (
            has_kernels(centre.mean.device)
            and not self.settings.float64
            and fits_float32(centre.variance)
        )

    def _kernels(self, step: float) -> FusedUpdate:
        from eigenstream.core.kernels.update import FusedUpdate

        self._fused = self._fused or FusedUpdate(step)
        return self._fused

    def _publish(self, basis: Tensor, gram: Tensor, centre: Summary) -> LiveBasis:
        basis, gram = basis.cpu().to(self.settings.dtype), gram.cpu().double()
        if not polar.defect(basis) < 1e-5:  # float32 kernels cannot resolve every huge step
            basis = polar.polar(basis)
        if not all(map(all_finite, (basis, gram, centre.mean.to(basis)))):
            raise ArithmeticError("the update overflowed")
        self.live = replace(
            self.live,
            version=self.live.version + 1,
            basis=basis,
            mean=centre.mean.to(basis),
            gram=(gram + gram.T) / 2,
            variance=centre.variance,
            drift=float(torch.linalg.matrix_norm(basis - self.live.basis)) / math.sqrt(len(basis)),
        )
        return self.live


_Terms = Sequence[tuple[float, Tensor, bool]]  # share, matrix, whether it is a dense covariance


def _image(rows: Tensor, terms: _Terms) -> Tensor:
    """rows·A, for the pooled covariance A, which is never formed."""
    image = torch.zeros_like(rows)
    narrow = {rows.dtype: rows, torch.float32: rows.float()}
    for share, matrix, dense in terms:
        if dense:
            image.addmm_(rows, matrix, alpha=share)
        elif len(matrix):
            codes = matmul(narrow[matrix.dtype], matrix.T)
            scale = float(codes.abs().max()) or 1.0  # keeps the second product within float32
            image.add_(matmul(codes / scale, matrix), alpha=share * scale)
    return image


def _escape(basis: Tensor, terms: _Terms) -> Tensor:
    """Swap the weakest direction for a far stronger one outside the basis, if a row shows one.

    A power step never finds a direction at right angles to its start. This does.
    """
    best, found = 0.0, basis[0]
    for share, matrix, dense in terms:
        if len(matrix):
            outside = matrix.double() - (matrix.double() @ basis.T) @ basis
            strength = outside.norm(dim=1) if dense else outside.square().sum(1)
            if (top := share * float(strength.max())) > best:
                best, found = top, outside[strength.argmax()]
    if not best:
        return basis
    rows = torch.cat([basis, found[None] / found.norm()])
    gram = _image(rows, terms) @ rows.T
    values, vectors = torch.linalg.eigh(gram[:-1, :-1])
    if gram[-1, -1] <= max(2 * float(values[0]), 1e-9 * float(values[-1])):
        return basis
    weakest = vectors[:, 0]
    return polar.polar(basis.addr(weakest, rows[-1] - weakest @ basis))
