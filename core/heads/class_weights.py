"""From `class_weight` to a factor for each class."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.core.heads.settings import ClassWeight, HeadSettings, Label
from eigenstream.core.heads.targets import Classes, Targets, refuse_one_class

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


def unknown_labels(given: ClassWeight, labels: Collection[Label]) -> list[Label]:
    """Those that have a weight, but are none of the labels."""
    return [] if given == "balanced" else [label for label, _ in given if label not in labels]


def check_classes(given: ClassWeight, labels: Sequence[Label]) -> None:
    """For all the classes of a fit: two or more must be left with some weight.

    As in scikit-learn, weights may name other classes too, if they name every one of these.
    """
    refuse_one_class(labels)
    if given == "balanced":
        return
    if (unknown := unknown_labels(given, labels)) and len(unknown) + len(labels) > len(given):
        known = listed([str(label) for label in labels], 10)
        raise InputError(
            f"a class weight names {unknown[0]!r}, which is none of the labels {known}"
        )
    if (left := int(class_weights(given, labels, ()).count_nonzero())) < min(len(labels), 2):
        raise InputError(f"the class weights leave {left} of the classes; a classifier needs two")


def balanced(
    settings: HeadSettings, labels: Sequence[Label], totals: Sequence[float]
) -> HeadSettings:
    """Given the classes' totals, "balanced" becomes numbers, which need one memory only."""
    if settings.class_weight != "balanced" or settings.half_life:
        return settings
    factors = class_weights("balanced", labels, totals).tolist()
    return replace(settings, class_weight=tuple(zip(labels, factors, strict=False)))


def resolved(settings: HeadSettings, targets: Targets, weights: Tensor | None) -> HeadSettings:
    """For a fit whose labels are all at hand: check the class weights, and balance them."""
    if not isinstance(targets, Classes) or not settings.class_weight:
        return settings
    labels, labelled = targets.labels, targets.index >= 0
    check_classes(settings.class_weight, labels)
    weights = weights[labelled] if weights is not None and settings.balances_weight else None
    return balanced(
        settings, labels, targets.index[labelled].bincount(weights, len(labels)).tolist()
    )
