"""Solving for a head: pool the memories, orthogonalise, correct.

Under cross-entropy each worker's gradient, with its memory as the curvature, is a quadratic model
of that worker's loss, as in Böhning's bound (1992) and Mairal's incremental surrogates (2015). The
minimum of their sum is again a ridge regression, on other targets, so the same basis and correction
serve. A stale model holds the head near where it was taken, where a stale gradient alone would push
it on without end.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from eigenstream.core.devices import mapped
from eigenstream.core.heads.cross_entropy import CURVATURE, LOGIT_SCALE, HeadGradient, batch_rows
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.ridge import Excitation, System, condensed_system, selected_system
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import relabelled, united
from eigenstream.core.linalg.gram_schmidt import correct
from eigenstream.core.method import Contributions
from eigenstream.core.subspace.summary import Summary, pool
from eigenstream.core.transfers import to_device, to_host


@dataclass(frozen=True)
class LiveHead:
    """One version of a head. The last three fields stay in the process that steps it."""

    version: int
    head: Head  # under cross-entropy, a running average of the iterates
    iterate: Head  # where the next gradients should be taken
    built: int  # the version at which the memory last changed
    excitation: Excitation | None = None
    solver: HeadSolver | None = None
    averaged: float = 0.0  # how many iterates `head` is the average of
    # The last step's loss and whether it was finite, until `checked` reads them from the device.
    unread: tuple[Tensor, Tensor] | None = None

    @classmethod
    def start(cls, settings: HeadSettings) -> LiveHead:
        weight = torch.zeros(settings.outputs, settings.width, dtype=torch.float64)
        head = Head(weight, weight.new_zeros(len(weight)), weight.new_zeros(settings.width))
        return cls(0, head, head, 0)

    def checked(self) -> LiveHead:
        """With the last step's loss in `head`, at one wait. It raises if that step overflowed."""
        if self.unread is None:
            return self
        loss, finite = to_host(self.unread)
        if not finite:
            raise ArithmeticError("the head overflowed")
        return replace(self, head=replace(self.head, loss=float(loss)), unread=None)


class HeadSolver:
    """The factored regression on one set of memories. Building it is dear, and a step is cheap."""

    def __init__(
        self, settings: HeadSettings, contributions: Contributions, live: LiveHead
    ) -> None:
        self.settings = settings
        self._memories = {name: c.statistics for name, c in contributions.items() if c.weight}
        self.labels = united(live.head.labels, *(m.labels for m in self._memories.values()))
        aligned = {name: memory.relabelled(self.labels) for name, memory in self._memories.items()}
        self._parts = {n: m.summary.faded(contributions[n].age_weight) for n, m in aligned.items()}
        self._models: dict[str, tuple[HeadGradient, Tensor]] = {}
        pooled = pool(list(self._parts.values()))
        if settings.memory == "selected":
            samples: Tensor = torch.cat([memory.samples for memory in aligned.values()])
            old, self._samples = live.solver, samples
            if old and old._samples.device == samples.device and old._samples.equal(samples):
                self._system: System = old._system
            else:
                self._system = selected_system(samples, settings)
            if len(samples):
                pooled = replace(Summary.of(samples), count=pooled.count)
        else:
            if len(pooled.matrix) >= settings.width:
                pooled = replace(pooled, matrix=pooled.covariance(), dense=True)
            self._system = condensed_system(pooled, settings)
        self._pooled = pooled

    def stands_for(self, contributions: Contributions) -> bool:
        """Whether these hold the very memories that it was built from."""
        held = {name: id(part.statistics) for name, part in contributions.items() if part.weight}
        return held == {name: id(memory) for name, memory in self._memories.items()}

    def adopt(self, live: LiveHead) -> LiveHead:
        """The same heads, with this solver's labels, device and figures."""
        system, spread = self._system, self._system.excitation.spread

        def renewed(head: Head) -> Head:
            return Head(
                weight=relabelled(to_device(head.weight, spread.device), head.labels, self.labels),
                bias=relabelled(to_device(head.bias, spread.device), head.labels, self.labels),
                mean=system.mean,
                labels=self.labels,
                count=self._pooled.count,
                excited_rank=len(spread),
                smallest_singular_value=system.weakest,
                ridge=system.ridge,
                loss=head.loss,
            )

        head, iterate, built = renewed(live.head), renewed(live.iterate), live.version + 1
        unread = mapped(live.unread, partial(to_device, device=spread.device))
        return LiveHead(
            live.version, head, iterate, built, system.excitation, self, live.averaged, unread
        )

    def step(self, contributions: Contributions, live: LiveHead) -> LiveHead:
        """Correct the iterate to the solution of the memories and the workers' gradients.

        It makes no wait, and so cannot raise on an overflow. The iterate then stays where it was.
        """
        system, head, half_life = self._system, live.head, self.settings.half_life
        targets, target_mean, trust = system.targets, system.target_mean, 0.0
        if system.operator is not None:
            extra, trust, loss = self._refinement(contributions)
            targets = (LOGIT_SCALE * targets).addmm_(system.operator, extra[:, :-1].T)
            target_mean = LOGIT_SCALE * target_mean + extra[:, -1] * self.settings.intercept
        weight = correct(live.iterate.weight, system.excitation.basis, targets, 1.0)
        bias, old = target_mean - weight @ system.mean, live.iterate
        finite = bias.isfinite().all()  # every weight has gone into it
        weight, bias = weight.where(finite, old.weight), bias.where(finite, old.bias)
        iterate = replace(old, weight=weight, bias=bias)

        # Polynomial-decay averaging (Shamir and Zhang, 2013) leans on the last quarter of the
        # steps. It spans at most a half-life's rounds, and starts over as trust is lost.
        longest = half_life / batch_rows(self.settings.width) if half_life else torch.inf
        averaged = min(trust * (live.averaged + 1), longest)
        rate, before = 4 / (averaged + 4), live.unread[0] if live.unread else head.loss
        head = replace(head, weight=head.weight.lerp(weight, rate), bias=head.bias.lerp(bias, rate))
        if system.operator is None:
            loss = self._squared_error(iterate)
        else:
            loss = before + rate * (loss - before).where(finite, 0)
        live = replace(live, version=live.version + 1, head=head, iterate=iterate)
        return replace(live, averaged=averaged, unread=(loss, finite))

    def _refinement(self, contributions: Contributions) -> tuple[Tensor, float, Tensor]:
        """What the gradients add to the first guess, the trust in them, and their loss."""
        extra = self._system.mean.new_zeros(len(self.labels), self.settings.width + 1)
        trust, loss = 0.0, extra.new_zeros(())
        for name, part in self._parts.items():
            if not (gradient := contributions[name].gradient) or gradient.labels != self.labels:
                continue
            # A gradient stops counting once a quarter of its worker's rows are newer than it.
            fresh = min(max(4 * gradient.count / part.count - 3, 0), 1)
            if share := fresh * part.weight / self._pooled.weight:
                if name not in self._models or self._models[name][0] is not gradient:
                    self._models[name] = gradient, self._model(part, gradient, self._system.mean)
                extra.add_(self._models[name][1], alpha=share)
                loss.add_(to_device(gradient.loss, loss.device), alpha=share)
                trust += share
        return extra, trust, loss / (trust or 1)

    def _model(self, part: Summary, cached: HeadGradient, centre: Tensor) -> Tensor:
        """The moments, about the centre, of one worker's working targets less its first guess."""
        width = self.settings.width
        anchor = to_device(cached.anchor, centre.device).double()
        gradient = to_device(cached.matrix, centre.device).double() / CURVATURE
        guess = -LOGIT_SCALE * _identity(anchor)
        mixing = torch.cat([anchor[:, :width], guess], 1)
        rows = part.matrix.double()
        cross = (mixing if part.dense else mixing @ rows.T) @ rows[:, :width]
        at_mean = mixing @ part.mean + anchor[:, width]
        cross.addr_(at_mean, part.mean[:width] - centre)
        cross -= gradient[:, :width].addr(gradient[:, width], centre, alpha=-1)
        return torch.cat([cross, (at_mean - gradient[:, width])[:, None]], 1)

    def _squared_error(self, head: Head) -> Tensor:
        pooled = self._pooled
        mixing = torch.cat([head.weight, -_identity(head.weight)], 1)
        mixed = mixing @ pooled.matrix.double().T
        spread = (mixed * (mixing if pooled.dense else mixed)).sum()
        return (spread + (mixing @ pooled.mean + head.bias).square().sum()).clamp_min(0)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=like.dtype, device=like.device)
