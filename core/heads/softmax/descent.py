"""Minimising the penalised cross-entropy of several heads at once, by preconditioned L-BFGS.

It never sees a row. It yields heads and is sent their sums, from this process or from many.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.heads.softmax.trials import Report, Trial
from eigenstream.core.heads.spectrum import Spectrum
from eigenstream.core.transfers import numbers

_HISTORY = 12
_NOISE = 1e-7  # in a loss that is a mean over float32 logits, for each unit of it and at least
_SMALL_LOSS = 1e-4  # below which a shortfall is a share of this, as separable rows have no least
_PATIENCE = 10  # passes in which neither the loss nor the shortfall falls
_FLAT = 1e-12  # a floor on a curvature, which is zero for a class with no rows


@dataclass(frozen=True)
class Point:
    """Heads, as heads×outputs×(codes + 1) with the logits at the mean last, and what was found."""

    heads: Tensor
    gradient: Tensor  # of the loss alone, for each unit of weight
    report: Report


class Descent:
    """Keeps what it has learned of the curvature from one ridge to the next."""

    def __init__(
        self, spectrum: Spectrum, pose: Callable[[Tensor, Tensor], Trial], penalty: float
    ) -> None:
        self._spectrum, self._pose, self.passes = spectrum, pose, 0
        self._pairs: list[tuple[Tensor, Tensor]] = []  # steps, and the gradient's changes over them
        ones = torch.ones_like(spectrum.variances)
        self._penalised = torch.cat([ones * penalty / spectrum.weight, ones.new_zeros(1)])
        self._variances = torch.cat([spectrum.variances, ones.new_ones(1)])
        self.shortfall = 1.0  # the last loss's estimated excess over the least, as a share of it

    def measure(self, heads: Tensor) -> Generator[Trial, Report, Point]:
        spectrum, self.passes = self._spectrum, self.passes + 1
        report = yield self._pose(heads[..., :-1] @ spectrum.directions, heads[..., -1])
        slopes, intercepts = report.gradient.tensor_split([-1], -1)
        parts = slopes @ spectrum.directions.T, intercepts * spectrum.intercept
        return Point(heads, torch.cat(parts, -1) / spectrum.weight, report)

    def minimise(
        self, point: Point, ridges: Sequence[float], tolerance: float, passes: int
    ) -> Generator[Trial, Report, Point]:
        """Until the shortfall is within the tolerance, or for at most so many more passes."""
        penalty = numbers(ridges, point.heads.device)[:, None] * self._penalised
        last, lowest, nearest, idle = self.passes + passes, math.inf, math.inf, 0
        # With no history, the mean curvature promises too much.
        lengths = torch.full_like(point.heads[:, :1, :1], 1.0 if self._pairs else 0.3)
        while True:
            loss, gradient = self._loss(point, penalty), point.gradient + penalty * point.heads
            direction = -self._newton(gradient, point.report.curvature, penalty)
            slope = _dot(gradient, direction)
            figures = (-slope / 2 / (loss + _SMALL_LOSS)).max(), loss.sum()
            self.shortfall, total = torch.stack(figures).tolist()
            idle = 0 if total < lowest or self.shortfall < nearest else idle + 1
            lowest, nearest = min(lowest, total), min(nearest, self.shortfall)
            # However little a head at zero can gain, its first steps decide its predictions.
            near = self.shortfall <= (tolerance if len(self._pairs) > 1 else 0)
            if near or self.passes >= last or idle > _PATIENCE:
                return point
            new = yield from self.measure(point.heads + lengths * direction)
            rise, promised = self._loss(new, penalty) - loss, lengths * slope
            fell = rise <= 1e-4 * promised + _NOISE * (loss + 1)
            step, change = new.heads - point.heads, new.gradient - point.gradient
            self._pairs = [
                *self._pairs[1 - _HISTORY :],
                (step.where(fell, 0), change.where(fell, 0)),
            ]
            # A step that failed is tried again at the least of the parabola through it.
            shorter = (promised / (promised - rise) / 2).nan_to_num(0).clamp(0.1, 0.5)
            lengths, point = (lengths * shorter).where(~fell, 1), _chosen(fell, new, point)

    def _loss(self, point: Point, penalty: Tensor) -> Tensor:
        loss = point.report.losses[:, None, None] / self._spectrum.weight
        return loss + _dot(penalty * point.heads, point.heads) / 2

    def _newton(self, gradient: Tensor, curvature: Tensor, penalty: Tensor) -> Tensor:
        """The two-loop recursion."""
        precondition, steps = self._preconditioner(curvature, penalty), []
        scale, scaled = torch.ones_like(gradient[:, :1, :1]), False
        for step, change in reversed(self._pairs):
            change = change.addcmul(penalty, step)
            bend = _dot(step, change)
            reach = (1 / bend).where(bend > 0, 0)
            if not scaled:
                scale, scaled = (bend / _dot(change, precondition(change))).where(bend > 0, 1), True
            along = reach * _dot(step, gradient)
            gradient = gradient.addcmul(along, change, value=-1)
            steps.append((step, change, reach, along))
        found = scale * precondition(gradient)
        for step, change, reach, along in reversed(steps):
            found.addcmul_(along - reach * _dot(change, found), step)
        return found

    def _preconditioner(self, curvature: Tensor, penalty: Tensor) -> Callable[[Tensor], Tensor]:
        """The inverse Hessian, were every row's curvature in the logits the mean one."""
        curvature, turn = curvature / self._spectrum.weight, None
        if (classes := curvature.shape[-1]) > 1:
            # A shift of all the logits has no curvature, and no gradient either. Give it some.
            mean = curvature.diagonal(0, 1, 2).mean(1)[:, None, None]
            values, turn = torch.linalg.eigh(curvature + mean / classes)
            curvature = values.clamp_min(0)[..., None]
        inverse = 1 / ((curvature + _FLAT) * self._variances + penalty)
        return inverse.mul if turn is None else lambda heads: turn @ (inverse * (turn.mT @ heads))


def _dot(left: Tensor, right: Tensor) -> Tensor:
    """For each head."""
    return (left * right).sum((1, 2), keepdim=True)


def _chosen(take: Tensor, new: Point, old: Point) -> Point:
    """Each head from the new point where `take` says so, and else from the old."""

    def either(first: Tensor, second: Tensor) -> Tensor:
        return first.where(take.view(-1, *[1] * (first.ndim - 1)), second)

    names = ("losses", "curvature", "held_out")
    sums: dict[str, Any] = {
        name: either(getattr(new.report, name), getattr(old.report, name)) for name in names
    }
    heads, gradient = either(new.heads, old.heads), either(new.gradient, old.gradient)
    return Point(heads, gradient, replace(new.report, **sums))
