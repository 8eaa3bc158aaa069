"""All the workers' condensed memories as one, and the ridge regression of their rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from eigenstream.core.devices import moved
from eigenstream.core.heads.class_weights import class_weights
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.ridge import Regression, cross_validated
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.gradient import CURVATURE, LOGIT_SCALE
from eigenstream.core.heads.spectrum import Spectra, Spectrum
from eigenstream.core.heads.targets import Label
from eigenstream.core.heads.validation.coverage import Centre, workers_tally
from eigenstream.core.heads.validation.repeats import Repeats, crowded, find_repeats, spiky_columns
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


@dataclass(frozen=True)
class Choice:
    """What cross-validation chose for `count` rows."""

    count: int
    ridges: Tensor
    standardised: bool
    spiky: Tensor | None
    logit_scale: float


class Pooled:
    """The memories have the same labels, and come with their age weights.

    Each part is worked out when it is first needed. An `earlier` choice is kept while it is recent.
    """

    def __init__(
        self,
        settings: HeadSettings,
        memories: Mapping[str, tuple[Memory, float]],
        labels: tuple[Label, ...],
        earlier: Choice | None,
    ) -> None:
        self._settings, self.labels, given = settings, labels, memories.values()
        # It keeps no more of the memories than it needs, since their workers will replace them.
        self.samples = [memory.samples for memory, _ in given if memory.samples is not None]
        self._validation = [(memory.validation, age) for memory, age in given]
        self._crowding = sum(memory.crowding * memory.count for memory, _ in given)
        apart = [(memory.by_class, age) for memory, age in given if memory.by_class]
        self._apart = [
            (sum(p[c].weight * age for p, age in apart), sum(p[c].count for p, _ in apart))
            for c in range(len(labels) if apart else 0)
        ]
        totals = [weight if settings.balances_weight else count for weight, count in self._apart]
        self._factors = class_weights(settings.class_weight, labels, totals)
        factors = self._factors.tolist()
        parts = {name: m.joined(factors).faded(age) for name, (m, age) in memories.items()}
        self.parts = parts if settings.loss == "cross-entropy" else {}  # for their gradients
        self._centres = {name: Centre(p.count, p.weight, p.mean) for name, p in parts.items()}
        self.summary = summary = pool(list(parts.values()))
        if summary.height >= settings.width:
            self.summary = replace(summary, matrix=summary.covariance(), dense=True)
        self.borrowed = earlier if earlier and self._is_recent(earlier) else None

    @property
    def choice(self) -> Choice | None:
        if self.borrowed or self._settings.ridge is not None or self._settings.memory == "selected":
            return self.borrowed
        ridges, spectrum = self.regression.ridges, self.regression.spectrum
        spiky = self._spiky if spectrum.standardised else None
        scale = self.guess({}, scored=False).logit_scale if self._settings.loss != "squared" else 1
        return Choice(self.summary.count, ridges, spectrum.standardised, spiky, scale)

    @property
    def ridge_factor(self) -> int:
        """On a softmax's weights, for a ridge of 1. Two classes split a logistic regression's."""
        return 2 if len(self.labels) == 2 else 1

    @cached_property
    def spectra(self) -> Spectra:
        return Spectra(self.summary, self._settings.width, intercept=self._settings.intercept)

    @cached_property
    def repeats(self) -> Repeats:
        count, classes = self.summary.count, len(self.labels)
        sample = merged([each.faded(age) for each, age in self._validation], classes)
        sample = sample if len(sample) else moved(sample, self.summary.mean.device)
        found = find_repeats(sample.known(), count, self._settings.width, classes)
        if sample.has_rows:
            return found
        return crowded(found, self._crowding / count)

    @cached_property
    def standardised(self) -> Spectrum:
        return self.spectra.standardised(self._spiky)

    @cached_property
    def regression(self) -> Regression:
        """Under cross-entropy, that of the first guess."""
        settings, mean = self._settings, self.summary.mean
        factors = to_device(self._factors, mean.device)
        if kept := self.borrowed:
            spectrum = self.standardised if kept.standardised else self.spectra.raw
            return Regression(spectrum, kept.ridges, factors)
        if settings.ridge is None:
            spectra = self.spectra, lambda: self.standardised
            return cross_validated(*spectra, self.repeats, factors, settings)
        ridge = settings.ridge * (
            1 if settings.loss == "squared" else self.ridge_factor / CURVATURE
        )
        return Regression(self.spectra.raw, mean.new_full((1,), ridge), factors)

    @property
    def validatable(self) -> Regression:
        return replace(self.regression, independent=self.repeats.independent)

    def tally(self, workers: Mapping[str, Tally]) -> Tally | None:
        """From the sampled rows or, if any are withheld, from what those workers found."""
        return self._own_tally if self.repeats.sample.has_rows else self.workers_tally(workers)

    def workers_tally(self, workers: Mapping[str, Tally]) -> Tally | None:
        return workers_tally(workers, self._centres, self.summary, self._settings.width)

    def guess(self, workers: Mapping[str, Tally], *, scored: bool) -> Guess:
        """With a given ridge, it is validated only if it must be `scored`."""
        regression, given = self.regression, self._settings.ridge
        wanted = scored or (given is None and not self.borrowed)
        tally = self.tally(workers) if wanted else None
        scale = self.borrowed.logit_scale if self.borrowed else LOGIT_SCALE
        scale = (tally and tally.logit_scale) or scale
        if given is None:
            # A logit's weights are larger than a score's by about one over the class's variance.
            rarity = 1 / float(self.spectra.target_variances.mean().clamp_min(1e-12))
            squared = float(regression.ridges.median())
            given = CURVATURE * squared / max(scale, rarity) / self.ridge_factor
        if tally is None:
            return Guess(regression, scale, given, 0.0, None)
        loss = float(tally.log_losses.min()) / tally.weight
        return Guess(regression, scale, given, loss, tally.score)

    def majority_share(self) -> float | None:
        """Of the sample weights, whatever the class weights, if the summary shows it."""
        shares = self.summary.mean[self._settings.width :].cpu()
        if not self.labels or self._settings.memory == "selected" or not self._factors.all():
            return None
        if self._apart:
            shares = torch.tensor([weight for weight, _ in self._apart], device="cpu")
        else:
            shares = (shares / self._factors).nan_to_num(posinf=0)
        return float(shares.max() / shares.sum())

    def _is_recent(self, choice: Choice) -> bool:
        """With about as many rows as features, the best ridge changes fast."""
        span = min(choice.count, 4 * (self._settings.half_life or choice.count))
        here = choice.ridges.device == self.summary.mean.device
        return (
            here
            and choice.count > 3 * self._settings.width
            and self.summary.count - choice.count < span
        )

    @cached_property
    def _spiky(self) -> Tensor | None:
        if self.borrowed:
            return self.borrowed.spiky
        return spiky_columns(self.repeats, self._settings.width)

    @cached_property
    def _own_tally(self) -> Tally | None:
        return validate(self.validatable, self.repeats, self._settings)
