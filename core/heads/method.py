"""The server's side of a head: pool the memories, orthogonalise, correct.

Under cross-entropy each worker's gradient, with its memory as the curvature, is a quadratic model
of that worker's loss. The minimum of their sum is again a ridge regression, on other targets, so
the same basis and correction serve. A stale model holds the head near where it was taken, where a
stale gradient alone would push it on without end.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.heads.cross_entropy import CURVATURE, LOGIT_SCALE, HeadGradient
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.result import Head, relabelled, united
from eigenstream.core.heads.ridge import Excitation, System, condensed_system, selected_system
from eigenstream.core.linalg.gram_schmidt import correct
from eigenstream.core.subspace.settings import HeadSettings
from eigenstream.core.subspace.summary import Summary, pool


@dataclass(frozen=True)
class LiveHead:
    version: int
    head: Head  # under cross-entropy, a running average of the iterates
    iterate: Head  # where the next gradients should be taken
    built: int  # the version at which the memory last changed
    excitation: Excitation | None = None


class Learner:
    def __init__(self, settings: HeadSettings, live: LiveHead | None = None) -> None:
        self.settings = settings
        weight = torch.zeros(settings.outputs, settings.width, dtype=torch.float64)
        head = Head(weight, weight.new_zeros(len(weight)), weight.new_zeros(settings.width))
        self.live = live or LiveHead(0, head, head, 0)
        self._system: System | None = None
        self._parts: dict[str, Summary] = {}
        self._pooled, self._samples = Summary.empty(0), weight
        self._models: dict[str, tuple[HeadGradient, Tensor]] = {}
        self._averaged = 0.0

    def remember(self, memories: Mapping[str, Memory]) -> None:
        """Rebuild the basis from memories whose weights already hold their age."""
        memories = {name: memory for name, memory in memories.items() if memory.summary.weight > 0}
        if not memories:
            return
        labels = united(self.live.head.labels, *(memory.labels for memory in memories.values()))
        aligned = {name: memory.relabelled(labels) for name, memory in memories.items()}
        parts = {name: memory.summary for name, memory in aligned.items()}
        pooled = pool(list(parts.values()))
        if self.settings.memory == "selected":
            kept = [memory.samples for memory in aligned.values() if memory.samples is not None]
            samples = torch.cat(kept)
            same = self._system if torch.equal(samples, self._samples.to(samples)) else None
            system, self._samples = same or selected_system(samples, self.settings), samples
            pooled = replace(Summary.of(samples), count=pooled.count) if len(samples) else pooled
        else:
            if len(pooled.matrix) >= self.settings.width:
                pooled = replace(pooled, matrix=pooled.covariance(), dense=True)
            system = condensed_system(pooled, self.settings)
        spread = system.excitation.spread

        def renewed(head: Head) -> Head:
            return Head(
                weight=relabelled(head.weight.to(spread), head.labels, labels),
                bias=relabelled(head.bias.to(spread), head.labels, labels),
                mean=system.mean,
                labels=labels,
                count=pooled.count,
                excited_rank=len(spread),
                smallest_singular_value=float(spread.min()) if len(spread) else 0.0,
                ridge=system.ridge,
            )

        self._system, self._parts, self._pooled, self._models = system, parts, pooled, {}
        live = self.live
        heads = renewed(live.head), renewed(live.iterate)
        self.live = LiveHead(live.version, *heads, live.version + 1, system.excitation)

    def step(self, gradients: Mapping[str, HeadGradient], gain: float | None = None) -> LiveHead:
        """One correction towards the solution of the memories and the cached gradients."""
        if (system := self._system) is None:
            return self.live
        gain, old = gain or self.settings.gain, self.live.iterate
        targets, target_mean, trust, loss = system.targets, system.target_mean, 0.0, 0.0
        if system.operator is not None:
            extra, trust, loss = self._refinement(gradients)
            targets = (LOGIT_SCALE * targets).addmm_(system.operator, extra[:, :-1].T)
            target_mean = LOGIT_SCALE * target_mean + extra[:, -1] * self.settings.intercept
        weight = correct(old.weight, system.excitation.basis, targets, gain)
        at_mean = torch.lerp(old.bias + old.weight @ system.mean, target_mean, gain)
        iterate = replace(old, weight=weight, bias=at_mean - weight @ system.mean)

        # The average leans on the last quarter of the steps, and starts over as trust is lost.
        self._averaged = min(trust * (self._averaged + 1), self._longest_average())
        rate, head = 4 / (self._averaged + 4), self.live.head
        head = replace(
            head,
            weight=head.weight.lerp(iterate.weight, rate),
            bias=head.bias.lerp(iterate.bias, rate),
            loss=self._squared_error(iterate)
            if system.operator is None
            else head.loss + rate * (loss - head.loss),
        )
        self.live = replace(self.live, version=self.live.version + 1, head=head, iterate=iterate)
        return self.live

    def _longest_average(self) -> float:
        half_life = self.settings.half_life
        return torch.inf if half_life is None else half_life / max(self.settings.width, 256)

    def _refinement(self, gradients: Mapping[str, HeadGradient]) -> tuple[Tensor, float, float]:
        """What the gradients add to the first guess, the trust in them, and their loss."""
        head = self.live.iterate
        extra = head.weight.new_zeros(len(head.weight), self.settings.width + 1)
        trust = loss = 0.0
        for name, gradient in gradients.items():
            if (part := self._parts.get(name)) is None or gradient.labels != head.labels:
                continue
            # A gradient stops counting once a quarter of its worker's rows are newer than it.
            fresh = min(max(4 * gradient.count / part.count - 3, 0), 1)
            if share := fresh * part.weight / self._pooled.weight:
                if name not in self._models or self._models[name][0] is not gradient:
                    self._models[name] = gradient, self._model(part, gradient, head.mean)
                extra.add_(self._models[name][1], alpha=share)
                trust, loss = trust + share, loss + share * gradient.loss
        return extra, trust, loss / trust if trust else 0.0

    def _model(self, part: Summary, cached: HeadGradient, centre: Tensor) -> Tensor:
        """The moments, about the centre, of one worker's working targets less its first guess."""
        width = self.settings.width
        anchor, gradient = cached.anchor.to(centre), cached.matrix.to(centre) / CURVATURE
        guess = -LOGIT_SCALE * torch.eye(len(anchor)).to(anchor)
        mixing = torch.cat([anchor[:, :width], guess], 1)
        rows = part.matrix.double()
        cross = (mixing if part.dense else mixing @ rows.T) @ rows[:, :width]
        at_mean = mixing @ part.mean + anchor[:, width]
        cross.addr_(at_mean, part.mean[:width] - centre)
        cross -= gradient[:, :width].addr(gradient[:, width], centre, alpha=-1)
        return torch.cat([cross, (at_mean - gradient[:, width])[:, None]], 1)

    def _squared_error(self, head: Head) -> float:
        pooled = self._pooled
        mixing = torch.cat([head.weight, -torch.eye(len(head.weight)).to(head.weight)], 1)
        mixed = mixing @ pooled.matrix.double().T
        spread = (mixed * (mixing if pooled.dense else mixed)).sum()
        return max(float(spread + (mixing @ pooled.mean + head.bias).square().sum()), 0.0)
