"""All the workers' condensed memories as one, and the ridge regression of their rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from eigenstream.core.heads.class_weights import class_weights
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.ridge import Regression, cross_validated
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.gradient import CURVATURE, LOGIT_SCALE
from eigenstream.core.heads.spectrum import Spectra, Spectrum
from eigenstream.core.heads.targets import Label
from eigenstream.core.heads.validation.repeats import Repeats, find_repeats, spiky_columns
from eigenstream.core.heads.validation.sample import merged
from eigenstream.core.heads.validation.score import Tally, validate
from eigenstream.core.subspace.summary import pool
from eigenstream.core.transfers import to_device


@dataclass(frozen=True)
class Guess:
    """The squared-loss head, with its scores scaled into logits."""

    regression: Regression
    logit_scale: float
    ridge: float  # for cross-entropy: the given one, or else one that suits this guess
    loss: float
    score: float | None


class Pooled:
    """The memories have the same labels, and come with their age weights.

    Each part is worked out when it is first needed.
    """

    def __init__(
        self,
        settings: HeadSettings,
        memories: Mapping[str, tuple[Memory, float]],
        labels: tuple[Label, ...],
    ) -> None:
        self._settings, self._memories, self.labels = settings, list(memories.values()), labels
        apart = [(memory.by_class, age) for memory, age in self._memories if memory.by_class]
        self._apart = [
            (sum(p[c].weight * age for p, age in apart), sum(p[c].count for p, _ in apart))
            for c in range(len(labels) if apart else 0)
        ]
        totals = [weight if settings.balances_weight else count for weight, count in self._apart]
        self._factors = class_weights(settings.class_weight, labels, totals)
        factors = self._factors.tolist()
        self.parts = {name: m.joined(factors).faded(age) for name, (m, age) in memories.items()}
        self.summary = summary = pool(list(self.parts.values()))
        if summary.height >= settings.width:
            self.summary = replace(summary, matrix=summary.covariance(), dense=True)

    @property
    def penalty(self) -> int:
        """On a softmax's weights, for a ridge of 1. Two classes split a logistic regression's."""
        return 2 if len(self.labels) == 2 else 1

    @cached_property
    def spectra(self) -> Spectra:
        return Spectra(self.summary, self._settings.width, intercept=self._settings.intercept)

    @cached_property
    def repeats(self) -> Repeats:
        count, classes = self.summary.count, len(self.labels)
        sample = merged([m.validation.faded(age) for m, age in self._memories], classes)
        found = find_repeats(sample.known(), count, self._settings.width, classes)
        if sample.has_rows:
            return found
        return replace(found, crowding=sum(m.crowding * m.count for m, _ in self._memories) / count)

    @cached_property
    def standardised(self) -> Spectrum:
        return self.spectra.standardised(spiky_columns(self.repeats, self._settings.width))

    @cached_property
    def regression(self) -> Regression:
        """Under cross-entropy, that of the first guess."""
        settings, mean = self._settings, self.summary.mean
        factors = to_device(self._factors, mean.device)
        if settings.ridge is None:
            return cross_validated(
                self.spectra, lambda: self.standardised, self.repeats, factors, settings
            )
        ridge = settings.ridge * (1 if settings.loss == "squared" else self.penalty / CURVATURE)
        return Regression(self.spectra.raw, mean.new_full((1,), ridge), factors)

    @property
    def validatable(self) -> Regression:
        return replace(self.regression, independent=self.repeats.independent)

    def tally(self, workers: Sequence[Tally]) -> Tally | None:
        """From the sampled rows or, if any are withheld, from what those workers found."""
        return self._own_tally if self.repeats.sample.has_rows else Tally.total(workers)

    def guess(self, workers: Sequence[Tally], *, scored: bool) -> Guess:
        """With a given ridge, it is validated only if it must be `scored`."""
        regression, given = self.regression, self._settings.ridge
        tally = self.tally(workers) if scored or given is None else None
        scale = (tally and tally.logit_scale) or LOGIT_SCALE
        if given is None:
            # A logit's weights are larger than a score's by about one over the class's variance.
            rarity = 1 / float(self.spectra.target_variances.mean().clamp_min(1e-12))
            given = (
                CURVATURE * float(regression.ridges.median()) / max(scale, rarity) / self.penalty
            )
        figures = (
            (float(tally.log_losses.min()) / tally.weight, tally.score) if tally else (0, None)
        )
        return Guess(regression, scale, given, *figures)

    def majority_share(self) -> float | None:
        """Of the sample weights, whatever the class weights."""
        shares = self.summary.mean[self._settings.width :].cpu()
        if not self.labels or self._settings.memory == "selected":
            return None
        if self._apart:
            shares = torch.tensor([weight for weight, _ in self._apart], device="cpu")
        else:
            shares = (shares / self._factors).nan_to_num(posinf=0)
        return float(shares.max() / shares.sum())

    @cached_property
    def _own_tally(self) -> Tally | None:
        return validate(self.validatable, self.repeats, self._settings)
