"""Which sampled rows are copies of each other, and so must be held out together."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.heads.validation.sample import SIZE, Sample
from eigenstream.core.linalg.draws import noise
from eigenstream.core.linalg.products import gram, matmul
from eigenstream.core.transfers import to_device

# A row that is given up to this many times as often as others is taken to have been copied. One
# that is given far more often, such as a common word or a category, will come up in new rows too.
_MOST_COPIES = 8
# The squared distance of near-copies, as a share of that of unrelated rows.
_NEAR, _FAIRLY_NEAR, _NEARLY_ALL = 0.08, 0.3, 0.85
_SKETCH = 64  # the dimensions in which distances are measured
_FEW = 16  # fewer large groups than this, with targets alike in each, are classes and not copies
PLENTY = 64  # distinct rows for each feature, among which the choice of ridge is hard to mislead


@dataclass(frozen=True)
class Repeats:
    """A sample with no empty places, in groups that each stand for one row."""

    sample: Sample
    chances: Tensor  # that each row had of being sampled
    groups: Tensor  # for each row, the place of the first in its group
    recurring: Tensor  # the share of each row's copies that new rows will repeat
    distinct: float  # about how many independent rows there are in all, were none near another, less those that have faded
    crowding: float  # how many rows of all, on average, are near-copies of one, with itself
    whole: bool  # whether the sample holds every row

    @property
    def independent(self) -> float:
        return self.distinct / self.crowding


def find_repeats(sample: Sample, count: int, width: int, classes: int) -> Repeats:
    """`count` is of all the rows, with their copies."""
    sample = sample.filled()
    # A memory from an older release has rows that were never offered to its sample.
    offered = float(sample.counts.sum()) / count if len(sample) < SIZE else 1.0
    chances = sample.chances(classes) * offered
    groups, types = torch.arange(len(sample), device=chances.device), float((1 / chances).sum())
    if not len(sample):
        return Repeats(sample, chances, groups, chances, count, 1.0, whole=False)
    if sample.has_rows and 2 < types < PLENTY * width:
        groups = _leaders(sample, width)

    def in_group(values: Tensor) -> Tensor:
        """Each row's own value, and its group's other rows', with those that were not sampled."""
        return (
            values
            + (torch.zeros_like(values).index_add(0, groups, values)[groups] - values) / chances
        )

    members, copies = in_group(torch.ones_like(chances)), in_group(sample.counts)
    # Rows that recur by chance have counts as spread out as Poisson's, and so do sampled copies.
    sizes = groups.bincount()[groups.unique()].double()
    variants = 1 + (_usual(sizes, spread=3.0) - 1) / float(chances.median())
    epochs = _usual(sample.counts, spread=0.5)
    most = _MOST_COPIES * epochs * variants
    copied = (most / copies).clamp_max(1)
    crowding = float((1 + (members.clamp_max(most / epochs) - 1) * copied).mean())
    ages, stood_for = sample.age_weights, (sample.counts / most).clamp_min(1) / chances
    distinct = max(
        float(((stood_for @ ages).square() / (stood_for @ ages.square())).nan_to_num()), 1
    )
    whole = len(sample) < SIZE and offered == 1
    return Repeats(sample, chances, groups, 1 - copied, distinct, crowding, whole)


def spiky_columns(repeats: Repeats, width: int) -> Tensor | None:
    """Those whose variance comes from a few rows. New rows may be far larger there."""
    if not (repeats.sample.has_rows and repeats.whole):
        return None
    features = repeats.sample.rows[:, :width].double()
    squares = (features - features.mean(0)).square_()
    support = squares.sum(0).square() / squares.square_().sum(0)  # n/3 for a Gaussian
    return support < min(len(features) / 8, 5)


def _usual(counts: Tensor, spread: float) -> float:
    """The count that all have in common, as when a data set is given several times, or else 1.

    They have one if the square of their interquartile range is within `spread` times their median.
    """
    low, middle, high = torch.quantile(counts, counts.new_tensor([0.25, 0.5, 0.75])).tolist()
    return float(middle) if (high - low) ** 2 <= spread * middle else 1.0


def _leaders(sample: Sample, width: int) -> Tensor:
    """For each row, the first that is near it, in its features and in its targets."""
    features, targets = sample.rows.double().tensor_split([width], 1)
    features = features - features[0]
    sizes = sample.classes.bincount().clamp_min(1)
    sums = features.new_zeros(len(sizes), width).index_add(0, sample.classes, features)
    # Rows of a tight class are near each other, and yet no copies.
    points = _sketched(features.sub_((sums / sizes[:, None])[sample.classes]))
    spreads, alone = gram(points.T), torch.arange(len(points), device=points.device)
    dimensions = float(spreads.trace().square() / spreads.square().sum())
    if not dimensions >= 0.5:  # every row is its class's mean
        return alone
    chance = (0.1 / len(points)) ** (2 / dimensions)  # in few dimensions, rows lie near by it
    alike = sample.classes[:, None] == sample.classes
    if targets.numel():
        aims = _sketched(targets - targets.mean(0))
        alike &= torch.cdist(aims, aims) <= math.sqrt(
            2 * _NEAR * float(aims.square().sum(1).mean())
        )
    products, squares = gram(points), points.square().sum(1, keepdim=True) / 2
    # Some rows are fairly near others in any real data. If nearly all are, they were made so.
    for reach, least in ((min(_FAIRLY_NEAR, chance), _NEARLY_ALL), (min(_NEAR, chance), 0)):
        near = (products > (1 - reach) * (squares + squares.T)) & alike
        leaders = near.fill_diagonal_(True).byte().argmax(1)
        for _ in range(3):  # a row's leader may have one of its own
            leaders = leaders[leaders]
        sizes = leaders.bincount()
        if (sizes[leaders] > 1).double().mean() >= least or sizes.max() == 1:
            break
    clusters = targets.numel() and sizes.count_nonzero() < min(_FEW, len(leaders) / 4)
    return alone if clusters else leaders


def _sketched(centred: Tensor) -> Tensor:
    """With columns of one scale, in few dimensions, and with about the same distances."""
    scales: Tensor = torch.linalg.vector_norm(centred, dim=0)
    points = (centred / scales.where(scales > 0, 1)).float()
    if points.shape[1] <= _SKETCH:
        return points
    return matmul(points, to_device(noise((points.shape[1], _SKETCH), seed=0), points.device))
