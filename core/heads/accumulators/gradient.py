"""The condensed memory of a stream under cross-entropy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.accumulators.condensed import CondensedMemory
from eigenstream.core.heads.batches import concatenated, copied
from eigenstream.core.heads.class_weights import class_weights
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.gradient import batch_rows, head_gradient, representative
from eigenstream.core.heads.targets import Classes, Label
from eigenstream.core.method import age_weight

if TYPE_CHECKING:
    from eigenstream.core.heads.live import LiveHead

_WARM_UP = 2  # rows for each feature before the memory can be trusted to whiten a gradient


class GradientMemory(CondensedMemory):
    """For cross-entropy: also takes gradients of batches that are a fair sample of the classes."""

    def __init__(self, settings: HeadSettings) -> None:
        super().__init__(settings)
        self._tally: dict[Label, Tensor] = {}  # each class's rows and sample weight so far
        self._batches: list[Batch] = []  # too few rows for a gradient

    def _take(self, batch: Batch, live: LiveHead | None) -> None:
        super()._take(batch, live)
        if isinstance(classes := batch.targets, Classes):
            self._count_classes(classes, batch.weights)
        share = min(self.count / max(live.iterate.count, 1), 1.0) if live else 1.0
        gathered = sum(len(each.rows) for each in (*self._batches, batch))
        if gathered < batch_rows(self.settings.width, share):
            self._batches = [*self._batches, copied(batch)]
            return
        batches, self._batches = [*self._batches, batch], []
        if live and live.iterate.count >= _WARM_UP * self.settings.width:
            self._take_gradient(concatenated(batches, self.labels, self.device), live.iterate)

    def _count_classes(self, classes: Classes, weights: Tensor | None) -> None:
        fade, size = age_weight(len(classes), self.settings.half_life), len(classes.labels)
        found = (classes.index.bincount(each, size).double() for each in (None, weights))
        self._tally = {label: totals * fade for label, totals in self._tally.items()}
        for label, totals in zip(classes.labels, torch.stack(list(found), 1), strict=True):
            self._tally[label] = totals + self._tally.get(label, 0)

    def _take_gradient(self, batch: Batch, iterate: Head) -> None:
        totals: list[float] = []
        if isinstance(batch.targets, Classes):
            if not set(self.labels) <= set(iterate.labels):
                return
            none = torch.zeros(2, dtype=torch.float64, device="cpu")
            rows, weights = torch.stack([self._tally.get(each, none) for each in iterate.labels]).T
            found = batch.targets.among(iterate.labels).bincount(minlength=len(rows))
            if not representative(found, rows / rows.sum()):
                return
            totals = weights.tolist()
        factors = class_weights(self.settings.class_weight, iterate.labels, totals)
        self.gradient = head_gradient(iterate, batch, factors, self.count)
