"""From `class_weight` to a factor for each class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.heads.settings import ClassWeight, HeadSettings, Label
from eigenstream.core.heads.targets import Classes, Targets

_FADED = 1e-15  # the share of the weight below which a class is taken to have gone


def class_weights(given: ClassWeight, labels: Sequence[Label], totals: Sequence[float]) -> Tensor:
    """Each class's factor, on the CPU. Only "balanced" needs the classes' `totals`."""
    if given == "balanced":
        mean = sum(totals) / max(sum(total > 0 for total in totals), 1)
        factors = [mean / total if total > _FADED * mean else 0.0 for total in totals]
    else:
        table = dict(given)
        factors = [table.get(label, 1.0) for label in labels]
    return torch.tensor(factors or [1.0], dtype=torch.float64, device="cpu")


def check_kind(given: ClassWeight, labels: Sequence[Label]) -> None:
    """A weight for "1" would never reach the label 1."""
    if given and given != "balanced" and isinstance(given[0][0], str) != isinstance(labels[0], str):
        raise InputError(f"class_weight names {given[0][0]!r}, but labels are like {labels[0]!r}")


def resolved(settings: HeadSettings, targets: Targets, weights: Tensor | None) -> HeadSettings:
    """For a fit whose labels are all at hand: "balanced" as numbers, which need one memory only."""
    if not isinstance(targets, Classes) or not settings.class_weight:
        return settings
    labels, labelled = targets.labels, targets.index >= 0
    if settings.class_weight != "balanced":
        strangers = [label for label, _ in settings.class_weight if label not in labels]
        if strangers and len(strangers) + len(labels) > len(settings.class_weight):
            raise InputError(f"class_weight names {strangers[0]!r}, which is none of the labels")
        factors = class_weights(settings.class_weight, labels, ()).tolist()
        if len(weighed := [x for x, factor in zip(labels, factors, strict=False) if factor]) < min(
            len(labels), 2
        ):
            raise InputError(
                f"class_weight leaves weight to {len(weighed)} class; a classifier needs two"
            )
        return settings
    if settings.half_life:
        return settings
    weights = weights[labelled] if weights is not None and settings.balances_weight else None
    totals = targets.index[labelled].bincount(weights, len(labels)).tolist()
    factors = class_weights("balanced", labels, totals).tolist()
    return replace(settings, class_weight=tuple(zip(labels, factors, strict=False)))
