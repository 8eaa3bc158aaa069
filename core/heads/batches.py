"""Checking, cutting and joining batches of rows with their targets and weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.devices import CPU, mapped
from eigenstream.core.errors import InputError, NonFiniteRowError
from eigenstream.core.heads.settings import HeadSettings, Label
from eigenstream.core.heads.targets import Classes, Targets
from eigenstream.core.linalg.precision import finite_rows, working_type
from eigenstream.core.subspace.weighted import selected
from eigenstream.core.transfers import to_device


def surely_finite(rows: Tensor) -> Tensor:
    """A mask of the rows whose sums are finite. It is quick, but leaves out any that overflow."""
    return rows.sum(1, dtype=working_type(rows.dtype)).isfinite()


def check_batch(batch: Batch, settings: HeadSettings) -> None:
    """Refuse a batch that does not fit. Unless it is known to be finite, that takes one wait."""
    features, targets = batch.rows, batch.targets
    if features.shape[1] != settings.width:
        raise InputError(f"the features have width {features.shape[1]}, not {settings.width}")
    if len(features) != len(targets):
        raise InputError(f"there are {len(features):,} rows but {len(targets):,} targets")
    outputs = targets.shape[1] if isinstance(targets, Tensor) else 0
    if outputs != settings.outputs:
        kinds = [f"{n} targets a row" if n else "class labels" for n in (outputs, settings.outputs)]
        raise InputError(f"got {kinds[0]}, not {kinds[1]} as before")
    if batch.weights is not None and settings.memory == "selected":
        raise InputError("the selected memory fits its samples exactly, so it takes no weights")
    if not batch.finite:
        _check_values(batch, settings)


def counted(batch: Batch) -> Batch:
    """Without its rows that have no label or no weight, whose features are then never read."""
    targets, weights = batch.targets, batch.weights
    marks = [targets.index >= 0] if isinstance(targets, Classes) else []
    marks += [] if weights is None else [weights > 0]
    if not marks or (kept := marks[0] & marks[-1]).all():
        return batch
    targets = targets[kept] if isinstance(targets, Classes) else selected(targets, kept)
    weights = None if weights is None else weights[kept]
    return replace(batch, rows=selected(batch.rows, kept), targets=targets, weights=weights)


def part_of(batch: Batch, rows: slice) -> Batch:
    weights = None if batch.weights is None else batch.weights[rows]
    return replace(batch, rows=batch.rows[rows], targets=batch.targets[rows], weights=weights)


def parts_of(batch: Batch, size: int) -> list[Batch]:
    return [part_of(batch, slice(at, at + size)) for at in range(0, len(batch.rows), size)]


def concatenated(batches: Sequence[Batch], labels: tuple[Label, ...], device: Any) -> Batch:
    """One batch of all their rows, on that device, with its classes among these labels."""

    def joined(parts: Iterable[Tensor], where: Any = device) -> Tensor:
        placed = [to_device(part, where) for part in parts]
        return torch.cat(placed) if len(placed) > 1 else placed[0]

    weights = None
    if any(each.weights is not None for each in batches):
        ones = partial(torch.ones, dtype=torch.float64, device=CPU)
        given = (ones(len(each.rows)) if each.weights is None else each.weights for each in batches)
        weights = joined(given, CPU)
    targets: Targets
    if labels:
        targets = Classes(labels, joined((each.targets.among(labels) for each in batches), CPU))
    else:
        targets = joined(each.targets for each in batches)
    return Batch(joined(each.rows for each in batches), targets, weights=weights, finite=True)


def copied(batch: Batch) -> Batch:
    """Its caller may overwrite any part of it."""
    own: Batch = mapped(batch, Tensor.clone)
    return own


def _check_values(batch: Batch, settings: HeadSettings) -> None:
    features, targets = batch.rows, batch.targets
    sure = surely_finite(features)
    if isinstance(targets, Tensor):
        usable = _are_flags(targets) if settings.multilabel else surely_finite(targets)
        sure &= to_device(usable, sure.device)
    if sure.all():
        return
    rows = torch.arange(len(features), device="cpu")
    rows = counted(replace(batch, rows=rows)).rows  # the others may hold anything

    def first_without(flags: Tensor) -> int | None:
        faulty = rows[~flags.cpu()[rows]]
        return int(faulty[0]) if len(faulty) else None

    if isinstance(targets, Tensor):
        if (row := first_without(finite_rows(targets))) is not None:
            raise InputError(f"the target of row {row} is NaN or infinite")
        if settings.multilabel and (row := first_without(_are_flags(targets))) is not None:
            raise InputError(f"the flags of row {row} are not all 0 or 1")
    if (row := first_without(finite_rows(features))) is not None:
        raise NonFiniteRowError(row)


def _are_flags(targets: Tensor) -> Tensor:
    return ((targets == 0) | (targets == 1)).all(1)


def age_weights(ages: Tensor, half_life: float) -> Tensor:
    """`core.method.age_weight` for each of some rows."""
    return torch.exp2(-ages / half_life)


def reweighted(batch: Batch, factors: Tensor) -> Batch:
    """With each row's weight, or else 1, times its factor."""
    return replace(batch, weights=factors if batch.weights is None else factors * batch.weights)
