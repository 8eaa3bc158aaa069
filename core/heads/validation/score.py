"""A head's score on rows that did not train it, as sums that add across workers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.heads.result import Head
from eigenstream.core.heads.ridge import Regression
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import target_columns
from eigenstream.core.heads.validation.repeats import Repeats
from eigenstream.core.transfers import to_device

LOGIT_SCALES = tuple(2 ** (step / 2) for step in range(-2, 26))  # those that are tried
_NO_RIDGE = 1e-5  # of the least variance; held-out predictions need some ridge to be defined


@dataclass(frozen=True)
class Tally:
    """Weighted sums over held-out rows. Those that the task has no use for are empty."""

    weight: float
    right: float  # the rows whose prediction was
    commonest: float  # the rows of the commonest class, or set of flags
    errors: Tensor  # squared, for each regression target
    spreads: Tensor  # the same, had the prediction been the mean
    means: Tensor  # of those targets
    log_losses: Tensor  # for each of `LOGIT_SCALES`
    count: int = 0  # of the rows in the head that a worker scored

    @classmethod
    def total(cls, parts: Sequence[Tally], count: int) -> Tally:
        sums: Any = (sum(values) for values in zip(*(vars(x).values() for x in parts), strict=True))
        total = cls(*sums)
        means = torch.stack([each.means * (each.weight / total.weight) for each in parts]).sum(0)
        between = sum(each.weight * (each.means - means).square() for each in parts)
        return replace(total, spreads=total.spreads + between, means=means, count=count)

    @property
    def score(self) -> float:
        """Accuracy, or the targets' mean R². A constant target counts as fully explained."""
        if not len(self.errors):
            return self.right / self.weight
        return float((1 - self.errors / self.spreads).where(self.spreads > 0, 1).mean())

    @property
    def logit_scale(self) -> float | None:
        return LOGIT_SCALES[int(self.log_losses.argmin())] if len(self.log_losses) else None


def validate(regression: Regression, repeats: Repeats, settings: HeadSettings) -> Tally | None:
    """Each sampled row is predicted by the regression that lacks it, and its copies."""
    spectrum, sample = regression.spectrum, repeats.sample
    if not sample.has_rows:
        return None
    held_out = regression.held_out(repeats)
    targets = target_columns(sample.rows, sample.classes, settings, spectrum.cross.shape[1])
    centred = targets - spectrum.target_mean
    least = _NO_RIDGE * spectrum.weight * spectrum.variances[-1:].sum()
    found = held_out.residuals(centred, spectrum.cross, regression.ridges.clamp_min(least))
    unseen = targets - found.unseen
    if not settings.outputs and spectrum.intercept:
        # Holding a row out makes its class the rarer, which alone would lose every close call.
        shares = held_out.group_shares[:, None]
        unseen += centred * shares / (1 - shares)
    weights, recurring = sample.weights / repeats.chances * ~held_out.pinned, repeats.recurring
    weights = torch.cat([weights * (1 - recurring), weights * recurring])
    predictions = torch.cat([unseen, targets - found.recurring])
    rows = ((weights > 0) & predictions.isfinite().all(1)).nonzero()[:, 0]
    places = rows % len(sample)
    emphasis = regression.class_weights[sample.classes[places]]
    return _tallied(predictions[rows], targets[places], weights[rows], emphasis, settings)


def validate_exact(head: Head, repeats: Repeats, settings: HeadSettings) -> Tally | None:
    """For the selected memory, whose validation sample has only rows that it did not select."""
    if not (sample := repeats.sample).has_rows:
        return None
    weight, bias = (to_device(part, sample.rows.device) for part in (head.weight, head.bias))
    scores = sample.rows[:, : settings.width].double() @ weight.T + bias
    targets = target_columns(sample.rows, sample.classes, settings, len(weight))
    weights = sample.weights / repeats.chances
    return _tallied(scores, targets, weights, torch.ones_like(weights), settings)


def _tallied(
    scores: Tensor, targets: Tensor, weights: Tensor, emphasis: Tensor, settings: HeadSettings
) -> Tally | None:
    """Of a head's scores for held-out rows. The log-loss weighs them by their `emphasis` too."""
    if len(scores) < 2:
        return None
    total, nothing = float(weights.sum()), torch.zeros(0, dtype=torch.float64, device="cpu")
    if settings.outputs and not settings.multilabel:
        means = targets[0] + weights @ (targets - targets[0]) / total
        sums = (weights @ (targets - guess).square() for guess in (scores, means))
        return Tally(total, 0, 0, next(sums).cpu(), next(sums).cpu(), means.cpu(), nothing)
    kinds = targets.unique(dim=0, return_inverse=True)[1] if settings.outputs else targets.argmax(1)
    commonest = float(kinds.cpu().bincount(weights.cpu()).max())
    right = float(weights @ _are_right(scores, targets, settings).double())
    narrow, soft = scores.float(), _softened(targets, len(scores), settings).float()
    losses = torch.stack([_log_losses(narrow * scale, soft, settings) for scale in LOGIT_SCALES])
    return Tally(
        total,
        right,
        commonest,
        nothing,
        nothing,
        nothing,
        (losses.double() @ (weights * emphasis)).cpu(),
    )


def _are_right(scores: Tensor, targets: Tensor, settings: HeadSettings) -> Tensor:
    if settings.multilabel:
        return ((scores > 0) == (targets > 0)).all(-1)
    return scores.argmax(-1) == targets.argmax(-1)


def _softened(targets: Tensor, rows: float, settings: HeadSettings) -> Tensor:
    """As probabilities, and a little unsure: so many rows, all right, do not prove certainty."""
    sure = targets.clamp_min(0)
    return sure + ((0.5 if settings.multilabel else 1 / sure.shape[-1]) - sure) / (rows + 2)


def _log_losses(logits: Tensor, wanted: Tensor, settings: HeadSettings) -> Tensor:
    """For each row, against the probabilities that are wanted."""
    if settings.multilabel:
        return (torch.nn.functional.softplus(logits) - wanted * logits).sum(-1)
    return -(logits.log_softmax(-1) * wanted).sum(-1)
