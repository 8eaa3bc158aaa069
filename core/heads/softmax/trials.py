"""One round of a cross-entropy fit: the heads to try, and what a worker's rows say of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.batches import counted
from eigenstream.core.heads.targets import Classes, Label
from eigenstream.core.heads.validation.repeats import Repeats
from eigenstream.core.heads.validation.sample import row_ids
from eigenstream.core.linalg.precision import isolated, working_type
from eigenstream.core.linalg.products import matmul
from eigenstream.core.transfers import to_device

FOLDS = 5
_CENTRED = 30  # spreads from the origin, past which float32 logits need the mean taken off first
_COUPLED = 48  # classes whose confusions are worth summing, as they halve the rounds
_DOUBT = 0.3  # rows that are taken to be wrong, however many are right
_LEAST_CHANCE = 1e-3  # of one row's share; a class that a fold's head never saw costs no more


@dataclass(frozen=True)
class Deal:
    """How rows are dealt into folds: by their ids, except for the sampled ones that are listed."""

    ids: Tensor  # in order
    folds: Tensor
    recurring: Tensor  # the share of a row that is spread over all the folds

    @classmethod
    def of(cls, repeats: Repeats) -> Deal:
        """Near-copies share a fold, and each class's groups go round the folds in turn."""
        sample, groups = repeats.sample, repeats.groups
        leaders = groups.unique()
        turns = leaders[sample.classes[leaders].sort(stable=True).indices]
        places = torch.arange(len(turns), device=turns.device)
        folds = torch.zeros_like(groups).scatter_(0, turns, places % FOLDS)[groups]
        ids, order = sample.ids.sort()
        return cls(ids, folds[order], repeats.recurring[order])

    def held_out(self, ids: Tensor) -> Tensor:
        """The share of each of these rows in each fold, as folds×rows."""
        folds, recurring = ids % FOLDS, torch.zeros(len(ids), device=ids.device)
        if len(self.ids):
            known, own, shares = (to_device(part, ids.device) for part in vars(self).values())
            places = torch.searchsorted(known, ids).clamp_max(len(known) - 1)
            listed = known[places] == ids
            folds, recurring = own[places].where(listed, folds), shares[places].float() * listed
        every = torch.arange(FOLDS, device=ids.device)[:, None]
        return (folds == every) * (1 - recurring) + recurring / FOLDS


@dataclass(frozen=True)
class Trial:
    """Heads to measure on every row."""

    weights: Tensor  # heads×outputs×d
    at_mean: Tensor  # their logits at the features' mean
    mean: Tensor
    far: bool  # whether that mean is far from the origin
    labels: tuple[Label, ...]
    class_weights: Tensor
    rows: float = 1.0  # about how many independent ones there are
    deal: Deal | None = None  # with one, head k is trained without fold k
    id: int = 0  # on a server, which matches reports to it


@dataclass(frozen=True)
class Report:
    """Weighted sums over rows, for each of a trial's heads. They add across workers."""

    losses: Tensor
    gradient: Tensor  # heads×outputs×(d + 1), about the mean, with the intercept's last
    curvature: Tensor  # in the logits: heads×outputs×outputs, or ×1 for its diagonal alone
    # For the rows that a head lacks: the weight that was right, all their weight, and their loss
    # or each flag's.
    held_out: Tensor
    trial: int = 0

    @classmethod
    def total(cls, reports: Sequence[Report]) -> Report:
        names = ("losses", "gradient", "curvature", "held_out")
        sums = (torch.stack([getattr(each, name) for each in reports]).sum(0) for name in names)
        return cls(*sums, reports[0].trial)  # type: ignore[call-arg, arg-type]


def block_rows(rows: Tensor, outputs: int) -> int:
    """For an `Examiner`'s batches: so many that a CPU's cache holds them with their logits."""
    return max(256, (1 << 21 if rows.is_cpu else 1 << 27) // (rows.shape[1] + 8 * outputs))


def is_far(mean: Tensor, spreads: Tensor) -> bool:
    return bool((mean.abs() > _CENTRED * spreads)[spreads > 0].any())


class Examiner:
    """Measures trials on a worker's rows. `read` gives them all, in the same batches each time."""

    def __init__(self, read: Callable[[], Iterable[Batch]]) -> None:
        self._read, self._held_out = read, dict[int, Tensor]()
        self._deal: Deal | None = None

    @isolated()
    def report(self, trial: Trial) -> Report:
        """On the rows' device, with no wait for it."""
        if trial.deal and not (self._deal and _same(self._deal, trial.deal)):
            self._deal, self._held_out = trial.deal, {}
        total, placed = None, None
        for place, batch in enumerate(map(counted, self._read())):
            if not len(batch.rows):
                continue
            placed = placed or _Heads(trial, batch.rows)
            if trial.deal and place not in self._held_out:
                self._held_out[place] = trial.deal.held_out(row_ids(batch.rows, batch.targets))
            sums = placed.sums(batch, self._held_out[place] if trial.deal else None)
            total = sums if total is None else [a.add_(b) for a, b in zip(total, sums, strict=True)]
        assert total is not None
        assert placed is not None
        losses, slopes, intercepts, curvature, held_out = total
        slopes = slopes.view(*intercepts.shape, -1) - intercepts[..., None] * placed.offset
        gradient = torch.cat([slopes, intercepts[..., None]], -1)
        return Report(losses, gradient, curvature, held_out, trial.id)


class _Heads:
    """A trial's heads, on the rows' device and in their type. Rows go along the last axis."""

    def __init__(self, trial: Trial, like: Tensor) -> None:
        self._trial, dtype = trial, working_type(like.dtype)
        weights, at_mean, mean, emphasis = (
            to_device(part, like.device)
            for part in (trial.weights, trial.at_mean, trial.mean, trial.class_weights)
        )
        self._centre = mean.to(dtype) if trial.far else None
        self.offset = mean if self._centre is None else mean - self._centre
        self._weights, self._emphasis = weights.flatten(0, 1).to(dtype), emphasis
        self._bias = (at_mean - weights @ self.offset).to(dtype)[..., None]

    def sums(self, batch: Batch, held_out: Tensor | None) -> list[Tensor]:
        rows, (heads, outputs, _) = batch.rows.to(self._weights.dtype), self._bias.shape
        rows = rows if self._centre is None else rows - self._centre
        logits = matmul(rows, self._weights.T).T.contiguous().view(heads, outputs, -1)
        logits += self._bias
        weights = self._emphasis.new_ones(len(rows))
        if batch.weights is not None:
            weights = to_device(batch.weights, rows.device)
        if isinstance(batch.targets, Classes):
            index = to_device(batch.targets.among(self._trial.labels), rows.device)
            emphasised, logs = weights * self._emphasis[index], logits.log_softmax(1)
            index = index.expand(heads, 1, -1)
            own, chances = logs.gather(1, index)[:, 0], logs.exp()
            errors = chances.scatter_add(1, index, own.new_full(index.shape, -1))
            owns = own[:, None]
        else:
            flags = to_device(batch.targets, rows.device).T.to(rows.dtype)
            owns = torch.nn.functional.logsigmoid(logits * (2 * flags - 1))
            emphasised, chances, own = weights, logits.sigmoid(), owns.sum(1)
            errors, logs = chances - flags, None
        unit = emphasised.max().clamp_min(1e-300)  # so that any weights fit the rows' type
        trained = (emphasised / unit).to(rows.dtype).expand(heads, -1)
        held = weights.new_zeros(heads, 2 + owns.shape[1])
        if held_out is not None:
            trained, held_out = trained * (1 - held_out[:heads]), held_out[:heads, None]
            losses, right = self._held_out(logits, logs, owns)
            parts = weights * right, weights.expand_as(right), emphasised * losses
            held = (torch.cat(parts, 1) * held_out).sum(2)
        errors *= trained[:, None]
        slopes = matmul(errors.flatten(0, 1), rows)
        if logs is not None and outputs <= _COUPLED:
            weighted = chances * trained[:, None]
            curvature = weighted.sum(2).diag_embed() - matmul(weighted, chances.mT)
        else:
            curvature = matmul(chances.addcmul_(chances, chances, value=-1), trained[..., None])
        losses = -(own * trained).sum(1, dtype=torch.float64)
        return [
            *(part.double() * unit for part in (losses, slopes, errors.sum(2), curvature)),
            held,
        ]

    def _held_out(self, logits: Tensor, logs: Tensor | None, owns: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss against a target that is a little unsure, and whether it was right."""
        rows = self._trial.rows
        least, doubt = math.log(_LEAST_CHANCE / rows), _DOUBT / (rows + 2)
        if logs is None:
            others, right = -logits.abs() / 2, (owns > math.log(0.5)).all(1, True)
        else:
            others, best = logs.clamp_min(4 * least).mean(1, True), logs.amax(1, True)
            right = (owns == best) / (logs == best).sum(1, True)  # a tie is a guess among the tied
        return -owns.clamp_min(least).lerp(others, doubt), right


def _same(first: Deal, second: Deal) -> bool:
    pairs = zip(vars(first).values(), vars(second).values(), strict=True)
    return first is second or all(one.equal(other) for one, other in pairs)
