"""Which sampled rows are copies, and so must be held out together, and which simply recur."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.heads.validation.near_copies import FEW, leaders
from eigenstream.core.heads.validation.sample import SIZE, Sample, hashed

PLENTY = 64  # distinct rows for each feature, among which the choice of ridge is hard to mislead
_OFTEN = 8  # times as often as the usual row
_NOTABLE = 0.1  # of the rows


@dataclass(frozen=True)
class Repeats:
    """A sample with no empty places, in groups that each stand for one row."""

    sample: Sample
    chances: Tensor  # that each row had of being sampled
    groups: Tensor  # for each row, the place of the first in its group
    recurring: Tensor  # the share of each row's copies that new rows will repeat
    independent: float  # about how many rows in all are neither copies nor faded
    whole: bool  # whether the sample holds every row
    crowding: float = 1.0  # how many rows, on average, are near-copies of one, with itself


def find_repeats(sample: Sample, count: int, width: int, classes: int) -> Repeats:
    """`count` is of all the rows, with their copies."""
    sample = sample.filled()
    # A memory from an older release has rows that were never offered to its sample.
    offered = float(sample.counts.sum()) / max(count, 1) if len(sample) < SIZE else 1.0
    alone = groups = torch.arange(len(sample), device=sample.ids.device)
    if not len(sample):
        return Repeats(sample, sample.counts, alone, sample.counts, count, whole=False)
    chances = sample.chances(classes) * offered
    if sample.has_rows and 2 < float((1 / chances).sum()) < PLENTY * width:
        groups = leaders(sample, width)
    epochs = _usual(sample.counts, spread=0.5) if len(sample) >= FEW else 1.0
    most = _most_copies(sample, groups, epochs, float(chances.median()), width)
    groups = groups if most > 1 else alone

    def in_group(values: Tensor) -> Tensor:
        """Each row's own value, and its group's other rows', with those that were not sampled."""
        others = torch.zeros_like(values).index_add(0, groups, values)[groups] - values
        return values + others / chances

    members, copies = in_group(torch.ones_like(chances)), in_group(sample.counts) / epochs
    copied = (most / copies).clamp_max(1) if most > 1 else (copies < 1.5).double()
    crowding = float((1 + (members.clamp_max(most) - 1) * copied).mean())
    ages, rows = sample.age_weights, (sample.counts / epochs / most).clamp_min(1) / chances
    distinct = max(float(((rows @ ages).square() / (rows @ ages.square())).nan_to_num()), 1)
    whole = len(sample) < SIZE and offered == 1
    return Repeats(sample, chances, groups, 1 - copied, distinct / crowding, whole, crowding)


def crowding_in(sample: Sample, count: int, width: int, classes: int) -> float:
    """By what factor the independent rows would be overcounted with the sample's rows withheld."""
    blind, seeing = (find_repeats(x, count, width, classes) for x in (sample.withheld(), sample))
    return blind.independent / seeing.independent if seeing.independent else 1.0


def crowded(repeats: Repeats, crowding: float) -> Repeats:
    return replace(repeats, independent=repeats.independent / crowding, crowding=crowding)


def spiky_columns(repeats: Repeats, width: int) -> Tensor | None:
    """Those whose variance comes from a few rows. New rows may be far larger there."""
    if not (repeats.sample.has_rows and repeats.whole):
        return None
    features = repeats.sample.rows[:, :width].double()
    squares = (features - features.mean(0)).square_()
    support = squares.sum(0).square() / squares.square_().sum(0)  # n/3 for a Gaussian
    return support < min(len(features) / 8, 5)


def _most_copies(sample: Sample, groups: Tensor, epochs: float, chance: float, width: int) -> float:
    """How many rows of a group, in one epoch, are taken for copies. Any more will recur."""
    if sample.has_rows and epochs * len(sample) < sample.counts.sum() and _disagree(sample, width):
        return 1.0
    firsts = groups.unique()
    members = groups.bincount()[firsts].double()
    if (members > 1).double().mean() > 0.8 and (usual := _usual(members, spread=3.0)) > 1:
        return _OFTEN * (1 + (usual - 1) / chance)  # every row was augmented
    sizes = torch.zeros_like(sample.counts).index_add(0, groups, sample.counts)[firsts] / epochs
    singles, several = (sizes < 1.5).sum(), ((sizes >= 1.5) & (sizes <= _OFTEN / 2)).sum()
    if sizes[sizes > _OFTEN].sum() < _NOTABLE * sizes.sum() or singles < len(sizes) / 5:
        return _OFTEN
    # Words come once, twice and often. Oversampling leaves nothing in between.
    return 1.0 if several > singles / 20 else math.inf


def _disagree(sample: Sample, width: int) -> bool:
    """Whether the same features often come with other targets, as those of copies would not."""
    _, places, kinds = hashed(sample.rows[:, :width]).unique(
        return_inverse=True, return_counts=True
    )
    return bool(sample.counts[kinds[places] > 1].sum() > _NOTABLE * sample.counts.sum())


def _usual(counts: Tensor, spread: float) -> float:
    """The count that all have in common, as when a data set is given several times, or else 1.

    They have one if the square of their interquartile range is within `spread` times their median.
    For rows that recur by chance, and for a sample of copies, it is 1.8 times.
    """
    low, middle, high = torch.quantile(counts, counts.new_tensor([0.25, 0.5, 0.75])).tolist()
    return float(middle) if (high - low) ** 2 <= spread * middle else 1.0
