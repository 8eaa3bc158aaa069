"""Solving for a head under cross-entropy: by rounds in a fit, and from gradients on a stream.

On a stream, each worker's gradient, with its memory as the curvature, is a quadratic model of that
worker's loss, as in Böhning's bound (1992) and Mairal's incremental surrogates (2015). The minimum
of their sum is again a ridge regression, on other targets. A stale model holds the head near where
it was taken, where a stale gradient alone would push it on without end.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.devices import mapped
from eigenstream.core.heads.findings import Findings
from eigenstream.core.heads.live import LiveHead
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.fit import LogisticFit, Verdict
from eigenstream.core.heads.softmax.gradient import CURVATURE, HeadGradient, batch_rows
from eigenstream.core.heads.softmax.trials import Report, Trial
from eigenstream.core.heads.solver import Solver, finite_step, identity, one_or_all, tallies
from eigenstream.core.method import Contributions
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.transfers import numbers, to_device

_FITTED = 256  # the iterates that a fit's head counts as, in the average of a stream after it


class SoftmaxSolver(Solver):
    """A stream that goes on after a fit keeps the fit's ridge."""

    def __init__(
        self, settings: HeadSettings, given: Contributions, live: LiveHead, *, hurried: bool
    ) -> None:
        super().__init__(settings, given, live, hurried=hurried)
        self._guess = guess = self.pooled.guess(tallies(given), scored=False)
        self._spectrum = guess.regression.spectrum
        self._ridges: tuple[float, ...] = (guess.ridge,)
        if earlier := next(self._verdicts(given), None):
            pooled, self._ridges = self.pooled, earlier.ridges
            self._spectrum = pooled.standardised if earlier.standardised else pooled.spectra.raw
        # A step closes about 2 / classes of the gap. Until enough have, the guess is better.
        rounds = self.pooled.summary.count / batch_rows(settings.width)
        self._ripeness = 1.0 if earlier else -math.expm1(-2 * rounds / max(len(self.labels), 1))
        self._models: dict[str, tuple[HeadGradient, Tensor]] = {}
        self._rounds: Generator[Trial, Report, Verdict] | None = None

    def step(self, contributions: Contributions, live: LiveHead) -> LiveHead:
        """Only a fit's rounds wait for the device."""
        findings = [part.measurement for part in contributions.values() if part.weight]
        count = self.pooled.summary.count
        shape = count, len(self._spectrum.target_mean)
        stored = (
            each
            for each in self._verdicts(contributions)
            if (each.count, len(each.affine)) == shape
        )
        if verdict := live.verdict or next(stored, None):
            return self._settled(live, verdict)
        if all(each and each.passes for each in findings):
            return self._next_round(contributions, findings, live)
        return self._follow(contributions, live)

    def answer(self, contributions: Contributions, live: LiveHead) -> Head:
        """Only a fit has held rows out from its own head."""
        head, verdict = super().answer(contributions, live), live.verdict
        score, shortfall = (verdict.score, verdict.shortfall) if verdict else (None, None)
        return replace(head, validation_score=score, shortfall=shortfall, logit_scale=1.0)

    def stationary(self, head: Head, verdict: Verdict) -> HeadGradient:
        """The gradient of all the rows at a fit's optimum, where it balances the penalty's."""
        scales = self.pooled.standardised.scales if head.standardised else None
        slope = head.weight * -self._penalties(verdict.ridges)[:, None] / self._spectrum.weight
        slope = slope if scales is None else slope * scales.square()
        matrix, loss = torch.nn.functional.pad(slope, (0, 1)), slope.new_full((), head.loss)
        return HeadGradient(head.labels, head.affine(), matrix, head.count, loss)

    def _verdicts(self, contributions: Contributions) -> Iterator[Verdict]:
        found = (part.measurement for part in contributions.values() if part.weight)
        verdicts = (each.verdict for each in found if each and each.verdict)
        return (each for each in verdicts if len(each.ridges) in (1, self.settings.outputs))

    def _penalties(self, ridges: tuple[float, ...]) -> Tensor:
        return numbers(ridges, self._spectrum.mean.device) * self.pooled.ridge_factor

    def _figures(self) -> dict[str, Any]:
        chosen = {"ridge": one_or_all(self._ridges), "standardised": self._spectrum.standardised}
        return super()._figures() | chosen

    def _next_round(
        self, given: Contributions, findings: list[Findings], live: LiveHead
    ) -> LiveHead:
        reports, device = [each.report for each in findings if each.report], live.head.mean.device
        report = None
        if self._rounds is None or live.trial is None:
            guess = self.pooled.guess(tallies(given), scored=True)
            fit = LogisticFit(self.pooled, guess, min(each.passes for each in findings))
            self._rounds = fit.run(choose=self.settings.ridge is None)
        elif [each.trial for each in reports] == [live.trial.id] * len(findings):
            report = Report.total(mapped(tuple(reports), partial(to_device, device=device)))
        else:
            return live
        rounds, self._rounds = self._rounds, None  # one that raises is begun again
        try:
            trial = rounds.send(report)  # type: ignore[arg-type]
        except StopIteration as end:
            return self._settled(live, end.value)
        self._rounds = rounds
        # No report from before a restart may be taken for one of this trial.
        return replace(
            live, version=live.version + 1, trial=replace(trial, id=secrets.randbits(62))
        )

    def _settled(self, live: LiveHead, verdict: Verdict) -> LiveHead:
        if live.verdict:
            return live
        weight, bias = to_device(verdict.affine, live.head.mean.device).tensor_split([-1], 1)
        head = replace(live.head, weight=weight, bias=bias[:, 0], loss=verdict.loss)
        head = replace(head, ridge=one_or_all(verdict.ridges), standardised=verdict.standardised)
        unread = bias.new_full((), verdict.loss), bias.isfinite().all()
        live = replace(live, version=live.version + 1, head=head, iterate=head, unread=unread)
        return replace(live, trial=None, verdict=verdict, averaged=_FITTED)

    def _follow(self, contributions: Contributions, live: LiveHead) -> LiveHead:
        """Move the iterate to the least of the workers' models or, with none, to the guess."""
        spectrum, scale, head = self._spectrum, self._guess.logit_scale, live.head
        extra, trust, loss = self._refinement(contributions)
        inverse = spectrum.inverse(self._penalties(self._ridges) / CURVATURE)
        slopes = (trust * scale * spectrum.cross).addmm_(spectrum.directions, extra[:, :-1].T)
        weight, bias = spectrum.affine(slopes * inverse, extra[:, -1] * spectrum.intercept)
        guessed = self._guess.regression.affine()[0] * (scale * (1 - trust))
        bias += scale * spectrum.target_mean - guessed @ spectrum.mean
        iterate, finite = finite_step(live.iterate, weight + guessed, bias)

        # Polynomial-decay averaging (Shamir and Zhang, 2013) leans on the last quarter of the
        # steps. It spans at most a half-life's rounds, and starts over as trust is lost.
        half_life = self.settings.half_life
        longest = half_life / batch_rows(self.settings.width) if half_life else torch.inf
        averaged = min(trust * (live.averaged + 1), longest)
        rate, before = 4 / (averaged + 4), live.unread[0] if live.unread else head.loss
        weight, bias = head.weight.lerp(iterate.weight, rate), head.bias.lerp(iterate.bias, rate)
        loss = before + rate * (loss - before).where(finite, 0)
        live = replace(live, head=replace(head, weight=weight, bias=bias), iterate=iterate)
        return replace(live, version=live.version + 1, averaged=averaged, unread=(loss, finite))

    def _refinement(self, contributions: Contributions) -> tuple[Tensor, float, Tensor]:
        """What the gradients add to the first guess, the trust in them, and their loss."""
        spectrum = self._spectrum
        extra = spectrum.mean.new_zeros(spectrum.cross.shape[1], self.settings.width + 1)
        trust, loss = 0.0, extra.new_zeros(())
        for name, part in self.pooled.parts.items():
            if not (gradient := contributions[name].gradient) or gradient.labels != self.labels:
                continue
            # A gradient stops counting once a quarter of its worker's rows are newer than it.
            fresh = min(max(4 * gradient.count / part.count - 3, 0), 1)
            if share := self._ripeness * fresh * part.weight / spectrum.weight:
                if name not in self._models or self._models[name][0] is not gradient:
                    self._models[name] = gradient, self._model(part, gradient, spectrum.mean)
                extra.add_(self._models[name][1], alpha=share)
                loss.add_(to_device(gradient.loss, loss.device), alpha=share)
                trust += share
        return extra, trust, loss / (trust or 1)

    def _model(self, part: Summary, cached: HeadGradient, centre: Tensor) -> Tensor:
        """The moments, about the centre, of one worker's working targets less its first guess."""
        width = self.settings.width
        anchor = to_device(cached.anchor, centre.device).double()
        gradient = to_device(cached.matrix, centre.device).double() / CURVATURE
        guess = -self._guess.logit_scale * identity(anchor)
        mixing = torch.cat([anchor[:, :width], guess], 1)
        rows = part.matrix.double()
        cross = (mixing if part.dense else mixing @ rows.T) @ rows[:, :width]
        at_mean = mixing @ part.mean + anchor[:, width]
        cross.addr_(at_mean, part.mean[:width] - centre)
        cross -= gradient[:, :width].addr(gradient[:, width], centre, alpha=-1)
        return torch.cat([cross, (at_mean - gradient[:, width])[:, None]], 1)
