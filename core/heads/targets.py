"""Class labels and regression targets, and the checks on a batch of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.checks import at_most
from eigenstream.core.devices import CPU
from eigenstream.core.errors import InputError, NonFiniteRowError, OneClassError
from eigenstream.core.heads.settings import MAX_OUTPUTS, ClassWeight, HeadSettings
from eigenstream.core.heads.settings import Label as Label
from eigenstream.core.linalg.precision import finite_rows, working_type
from eigenstream.core.subspace.weighted import selected
from eigenstream.core.transfers import to_device

IGNORED_LABEL = -100  # the label that torch's own losses skip


@dataclass(frozen=True)
class Classes:
    """One class a row, as an index into `labels`. It is on the CPU, to be counted at no wait.

    An index of −1 marks a row with no label, which is skipped.
    """

    labels: tuple[Label, ...]
    index: Tensor

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice | Tensor) -> Classes:
        return Classes(self.labels, self.index[rows])

    def among(self, labels: Sequence[Label]) -> Tensor:
        """The same classes, as an index into a wider list of labels."""
        if labels == self.labels:
            return self.index
        place = {label: index for index, label in enumerate(labels)}
        return self.index.new_tensor([*(place[label] for label in self.labels), -1])[self.index]


Targets = Classes | Tensor  # or one row of regression targets a row


def united(*label_sets: Sequence[Label]) -> tuple[Label, ...]:
    """Every label once, sorted."""
    labels = set().union(*label_sets)
    at_most("the number of classes", len(labels), MAX_OUTPUTS)
    if len({isinstance(label, str) for label in labels}) > 1:
        raise InputError("the labels mix strings and numbers")
    return tuple(sorted(labels))


def relabelled(
    values: Tensor, old: Sequence[Label], new: Sequence[Label], *, start: int = 0, dim: int = 0
) -> Tensor:
    """Move the entries from `start` on, one for each old label, to their places among the new."""
    if old == new:
        return values
    place = {label: start + index for index, label in enumerate(new)}
    index = torch.tensor([*range(start), *map(place.get, old)], dtype=torch.long)
    shape = list(values.shape)
    shape[dim] = start + len(new)
    return values.new_zeros(shape).index_copy_(dim, to_device(index, values.device), values)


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
        weights = torch.cat(
            [ones(len(b.rows)) if b.weights is None else b.weights for b in batches]
        )
    targets: Targets
    if labels:
        targets = Classes(labels, joined((each.targets.among(labels) for each in batches), CPU))
    else:
        targets = joined(each.targets for each in batches)
    return Batch(joined(each.rows for each in batches), targets, weights=weights, finite=True)


def target_columns(rows: Tensor, classes: Tensor, settings: HeadSettings, outputs: int) -> Tensor:
    """What is regressed on, for a sample's rows: one-hot classes, flags as ±1, or the targets."""
    if not settings.outputs:
        return (classes[:, None] == torch.arange(outputs, device=classes.device)).double()
    values = rows[:, settings.width :].double()
    return 2 * values - 1 if settings.multilabel else values


def class_weights(given: ClassWeight, labels: Sequence[Label], totals: Sequence[float]) -> Tensor:
    """Each class's factor, on the CPU. Only "balanced" needs the classes' `totals`."""
    if given == "balanced":
        mean = sum(totals) / max(sum(total > 0 for total in totals), 1)
        factors = [mean / total if total else 0.0 for total in totals]
    else:
        table = dict(given)
        factors = [table.get(label, 1.0) for label in labels]
    return torch.tensor(factors or [1.0], dtype=torch.float64, device="cpu")


def resolved(
    settings: HeadSettings, batch_targets: Targets, weights: Tensor | None
) -> HeadSettings:
    """For a fit whose labels are all at hand: "balanced" as numbers, which need one memory only."""
    if not isinstance(batch_targets, Classes) or not settings.class_weight:
        return settings
    labels, labelled = batch_targets.labels, batch_targets.index >= 0
    if settings.class_weight != "balanced":
        strangers = [label for label, _ in settings.class_weight if label not in labels]
        if strangers and len(strangers) + len(labels) > len(settings.class_weight):
            raise InputError(f"class_weight names {strangers[0]!r}, which is none of the labels")
        return settings
    if settings.half_life:
        return settings
    weights = weights[labelled] if weights is not None and settings.balances_weight else None
    totals = batch_targets.index[labelled].bincount(weights, len(labels)).tolist()
    factors = class_weights("balanced", labels, totals).tolist()
    return replace(settings, class_weight=tuple(zip(labels, factors, strict=False)))


def refuse_one_class(labels: Sequence[Label]) -> None:
    if len(labels) == 1:
        raise OneClassError(f"every row is of one class, {labels[0]!r}; a classifier needs two")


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
