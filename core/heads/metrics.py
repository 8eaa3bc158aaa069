"""How well a head's scores match targets, from weighted sums that are taken a batch at a time.

The figures are scikit-learn's. One that is undefined, such as the recall of a class with no rows,
is None.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from eigenstream.core.heads.result import Head
from eigenstream.core.heads.targets import Label

Figures = dict[str, Any]  # as JSON can hold them


class Metrics(ABC):
    """Sums in float64 on the CPU."""

    def __init__(self, head: Head) -> None:
        self._head, self._rows = head, 0

    def add(self, scores: Tensor, targets: Tensor, weights: Tensor) -> None:
        """A row of no weight is no row."""
        counted = weights > 0
        if rows := int(counted.sum()):
            self._add(scores.cpu()[counted].double(), targets[counted], weights[counted].double())
            self._rows += rows

    def figures(self) -> Figures:
        return {"task": self._head.task, "rows": self._rows} | self._figures()

    @abstractmethod
    def _add(self, scores: Tensor, targets: Tensor, weights: Tensor) -> None: ...

    @abstractmethod
    def _figures(self) -> Figures: ...


class ClassMetrics(Metrics):
    """Targets are an index into `labels`: the head's own, and then any that it never saw.

    Those are always wrong. Their log-loss would be infinite, so it leaves them out.
    """

    def __init__(self, head: Head, labels: Sequence[Label]) -> None:
        super().__init__(head)
        self._labels = labels
        # For each class: its rows, their weight, the weight that is right, and their loss.
        self._sums = torch.zeros(len(labels), 4, dtype=torch.float64)

    def _add(self, scores: Tensor, targets: Tensor, weights: Tensor) -> None:
        loss, known = torch.zeros_like(weights), targets < len(self._head.labels)
        if self._head.logit_scale is not None:
            logs = self._head.logits(scores[known]).log_softmax(1)
            loss[known] = -logs.gather(1, targets[known, None])[:, 0]
        right = scores.argmax(1) == targets
        terms = torch.ones_like(weights), weights, weights * right, weights * loss
        self._sums.index_add_(0, targets, torch.stack(terms, 1))

    def _figures(self) -> Figures:
        (rows, weight, right, loss), known = self._sums.T, len(self._head.labels)
        recall, scaled = right / weight, self._head.logit_scale is not None
        return {
            "accuracy": _value(right.sum() / weight.sum()),
            "balanced_accuracy": _value(recall.nanmean()),
            "majority_share": _value(weight.max() / weight.sum()),
            "log_loss": _value(loss.sum() / weight[:known].sum()) if scaled else None,
            "unseen_labels": list(self._labels[known:]),
            "unseen_rows": int(rows[known:].sum()),
            "classes": _each("label", self._labels, rows=rows.long(), recall=recall),
        }


class FlagMetrics(Metrics):
    """For multi-label targets. A row is right only if all its flags are."""

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        # For each label: its rows; the weight that has it, that is given it, and both; its loss.
        self._sums = torch.zeros(5, len(head.weight), dtype=torch.float64)
        self._weight, self._exact = torch.zeros(2, dtype=torch.float64)

    def _add(self, scores: Tensor, targets: Tensor, weights: Tensor) -> None:
        flags, given, loss = targets.double(), (scores > 0).double(), torch.zeros_like(scores)
        if self._head.logit_scale is not None:
            logits = self._head.logits(scores)
            loss = binary_cross_entropy_with_logits(logits, flags, reduction="none")
        weighed = (weights @ terms for terms in (flags, given, flags * given, loss))
        self._sums += torch.stack([flags.sum(0), *weighed])
        self._weight = self._weight + weights.sum()
        self._exact = self._exact + weights[(flags == given).all(1)].sum()

    def _figures(self) -> Figures:
        (rows, has, given, both, loss), total = self._sums, self._weight
        loss = loss / (torch.nan if self._head.logit_scale is None else total)
        labels = _each(
            "label",
            self._head.labels,
            rows=rows.long(),
            accuracy=1 - (has + given - 2 * both) / total,
            precision=both / given,
            recall=both / has,
            f1=2 * both / (has + given),
            log_loss=loss,
        )
        exact = _value(self._exact / total)
        return {"exact_match_accuracy": exact, "log_loss": _value(loss.mean()), "labels": labels}


class RegressionMetrics(Metrics):
    """R² of each target, and their plain mean."""

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        zeros = torch.zeros(len(head.weight), dtype=torch.float64)
        self._weight, self._origin, self._mean, self._spread, self._error = 0.0, *[zeros] * 4

    def _add(self, scores: Tensor, targets: Tensor, weights: Tensor) -> None:
        targets = targets.double()
        self._error = self._error + weights @ (scores - targets).square()
        if not self._weight:  # measured from the first row, a constant target has no spread at all
            self._origin = targets[0]
        targets, weight = targets - self._origin, float(weights.sum())
        mean, total = weights @ targets / weight, self._weight + weight
        between = (mean - self._mean).square() * (self._weight * weight / total)
        self._spread = self._spread + weights @ (targets - mean).square() + between
        self._mean, self._weight = self._mean.lerp(mean, weight / total), total

    def _figures(self) -> Figures:
        exact = (self._error == 0).double()  # what a constant target scores
        r2 = torch.where(self._spread > 0, 1 - self._error / self._spread, exact)
        r2 = r2 if self._rows > 1 else r2 * torch.nan
        targets = _each("target", range(len(r2)), r2=r2, rmse=(self._error / self._weight).sqrt())
        return {"r2": _value(r2.mean()), "targets": targets}


def _value(number: Tensor) -> float | None:
    return number.item() if number.isfinite() else None


def _each(kind: str, names: Sequence[Label], **columns: Tensor) -> list[Figures]:
    return [
        {kind: name} | {figure: _value(values[place]) for figure, values in columns.items()}
        for place, name in enumerate(names)
    ]
