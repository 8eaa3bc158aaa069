"""Learning a head from batches as they come: the worker's part, and both parts in one process."""

from __future__ import annotations

import copy
from typing import Self

import torch
from torch import Tensor

from eigenstream.core.ages import age_weight
from eigenstream.core.heads.cross_entropy import (
    HeadGradient,
    batch_rows,
    head_gradient,
    representative,
    rounds_for,
)
from eigenstream.core.heads.memory import Classes, Recorder, Targets, check_batch
from eigenstream.core.heads.method import Learner, LiveHead
from eigenstream.core.heads.result import Head, Label
from eigenstream.core.linalg.precision import precise
from eigenstream.core.subspace.settings import HeadSettings

_WARM_UP = 2  # rows for each feature before the memory can be trusted to whiten a gradient


class Student:
    """A worker's memory, and under cross-entropy its latest gradient. `copy.copy` snapshots it."""

    def __init__(self, settings: HeadSettings) -> None:
        self.settings = settings
        self.recorder = Recorder(settings)
        self.gradient: HeadGradient | None = None
        self._tally: dict[Label, float] = {}
        self._batches: tuple[tuple[Tensor, Classes], ...] = ()

    @precise()
    def extended(self, features: Tensor, targets: Targets, iterate: Head | None) -> Self:
        """A copy that has also seen this batch."""
        after = copy.copy(self)
        after.recorder = self.recorder.extended(features, targets)
        if self.settings.loss == "cross-entropy" and isinstance(targets, Classes):
            fade = age_weight(len(features), self.settings.half_life)
            counts = targets.index.bincount(minlength=len(targets.labels)).tolist()
            after._tally = {label: weight * fade for label, weight in self._tally.items()}
            for label, count in zip(targets.labels, counts, strict=True):
                after._tally[label] = after._tally.get(label, 0) + count
            after._batches = (*self._batches, (features.clone(), targets))
            after._take_gradient(iterate)
        return after

    def outgrown(self, count: int) -> bool:
        """Whether a basis built from `count` of its rows is worth rebuilding.

        While gradients keep the head current, the memory only whitens them, and can be older.
        """
        settings, now = self.settings, self.recorder.count
        span = min(count, settings.half_life or count)
        guided = self.gradient and now - self.gradient.count < 2 * batch_rows(settings.width)
        return now - count > (span / 4 if guided else max(span / 32, min(span, settings.width) / 2))

    def _take_gradient(self, iterate: Head | None) -> None:
        count, width = self.recorder.count, self.settings.width
        share = min(count / max(iterate.count, 1), 1.0) if iterate else 1.0
        if sum(len(features) for features, _ in self._batches) < batch_rows(width, share):
            return
        batches, self._batches, labels = self._batches, (), self.recorder.labels
        if iterate is None or iterate.count < _WARM_UP * width or set(labels) - set(iterate.labels):
            return
        classes = Classes(labels, torch.cat([own.among(labels).cpu() for _, own in batches]))
        shares = torch.tensor([self._tally.get(label, 0) for label in labels], dtype=torch.float64)
        if representative(classes.index.bincount(minlength=len(labels)), shares / shares.sum()):
            features = torch.cat([features for features, _ in batches])
            self.gradient = head_gradient(iterate, features, classes, count)


class LocalHead:
    """A student and a learner with no server between them."""

    def __init__(self, settings: HeadSettings) -> None:
        self.settings = settings
        self.student = Student(settings)
        self._learner = Learner(settings)
        self._built_from = self.student.recorder
        self._stepped_with: HeadGradient | None = None

    def observe(self, features: Tensor, targets: Targets) -> None:
        """Take in a batch. If it is refused, nothing changes."""
        if self.settings.loss == "squared":
            self.student = self.student.extended(features, targets, None)
            return
        check_batch(features, targets, self.settings)
        size = batch_rows(self.settings.width)
        for start in range(0, len(features), size):
            batch = features[start : start + size], targets[start : start + size]
            self.student = self.student.extended(*batch, self._learner.live.iterate)
            # Until someone asks for the head, only gradients need the basis, and a rough one does.
            self._advance(self.student.recorder.count > 1.25 * self._built_from.count)

    def live(self, *, fresh: bool) -> LiveHead:
        """The head of every row so far or, if not `fresh`, of nearly all of them."""
        changed = self.student.recorder is not self._built_from
        if changed and (fresh or self.student.outgrown(self._built_from.count)):
            self._advance(rebuild=True)
        return self._learner.live

    def refresh(self, features: Tensor) -> None:
        """Give the selected samples new features."""
        self.student.recorder = self.student.recorder.refreshed(features)
        self._advance(rebuild=True)

    @precise()
    def fit(self, features: Tensor, targets: Targets, passes: int | None = None) -> None:
        """Take in rows that can be read again, in any order."""
        self.student.recorder = self.student.recorder.extended(features, targets)
        self._advance(rebuild=True)
        if self.settings.loss == "cross-entropy" and isinstance(targets, Classes):
            count, size = len(features), batch_rows(self.settings.width)
            generator, batches = torch.Generator().manual_seed(0), list[Tensor]()
            for _ in range(rounds_for(count, self.settings.width, passes)):
                if not batches:
                    order = torch.randperm(count, generator=generator, device="cpu")
                    batches = list(order.tensor_split(max(count // size, 1)))
                rows, iterate = batches.pop(), self._learner.live.iterate
                batch = features.index_select(0, rows.to(features.device)), targets[rows]
                self.student.gradient = head_gradient(iterate, *batch, count)
                self._advance(rebuild=False)

    @precise()
    def _advance(self, rebuild: bool) -> None:
        gradient = self.student.gradient
        if rebuild:
            self._built_from = self.student.recorder
            self._learner.remember({"": self._built_from.memory()})
        if rebuild or gradient is not self._stepped_with:
            self._stepped_with = gradient
            self._learner.step({"": gradient} if gradient else {}, gain=1.0)
