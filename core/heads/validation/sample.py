"""A sample of a head's distinct rows, to validate it on.

A hash of each row decides whether it is kept. So copies of a row are kept together, and workers'
samples merge into the one that a single worker would have drawn. Nothing here waits for a device:
a copy leaves an empty place behind, so that no shape depends on the rows.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce

import torch
from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.targets import Classes, Label, Targets
from eigenstream.core.linalg.precision import working_type
from eigenstream.core.transfers import to_device

SIZE = 4096  # on which an accuracy of 85% has a standard error of 0.6 points
_FOR_CLASSES = 4  # one place in so many is shared evenly among the classes, for the rare ones
_LEAST_AGE_WEIGHT = 1e-280


@dataclass(frozen=True)
class Sample:
    """Each tensor has one entry for each place. A place with a count of zero is empty."""

    ids: Tensor  # a hash of the row with its target
    counts: Tensor  # how many times it has been given, in float64
    weights: Tensor  # the sum of those times' sample weights, less what has faded
    age_weights: Tensor  # what is left of its newest copy, from 1
    classes: Tensor  # zero where the targets are no classes
    rows: Tensor  # [features | targets that are no classes], or no columns if they are withheld

    @classmethod
    def empty(cls) -> Sample:
        whole, real = (torch.zeros(0, dtype=t, device="cpu") for t in (torch.long, torch.float64))
        return cls(whole, real, real, real, whole, real.new_zeros(0, 0))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, places: Tensor) -> Sample:
        return Sample(*(part.index_select(0, places) for part in vars(self).values()))

    @property
    def has_rows(self) -> bool:
        return bool(self.rows.numel())

    def filled(self) -> Sample:
        """Without its empty places. It waits for the device."""
        places = self.counts.nonzero()[:, 0]
        return self if len(places) == len(self) else self[places]

    def withheld(self) -> Sample:
        return replace(self, rows=self.rows.new_zeros(len(self), 0))

    def widened(self, columns: int) -> Sample:
        """With NaN for any rows that were withheld, so that new rows can join them."""
        missing = self.rows.new_full((len(self), columns), math.nan, dtype=torch.float32)
        return self if self.has_rows else replace(self, rows=missing)

    def known(self) -> Sample:
        """Without those rows."""
        return replace(self, counts=self.counts * self.rows[:, :1].isfinite().all(1))

    def faded(self, factor: float) -> Sample:
        if factor == 1:
            return self
        return replace(self, weights=self.weights * factor, age_weights=self.age_weights * factor)

    def relabelled(self, old: tuple[Label, ...], new: tuple[Label, ...]) -> Sample:
        if old == new or not old:
            return self
        places = Classes(old, torch.arange(len(old), device="cpu")).among(new)
        return replace(self, classes=to_device(places, self.ids.device)[self.classes])

    def priorities(self) -> Tensor:
        """The lowest are kept. They are uniform between 0 and 1, and rise as a row fades."""
        uniform = (_shifted(self.ids, 11) + 1).double() / 2**53
        aged = uniform / self.age_weights.clamp_min(_LEAST_AGE_WEIGHT)
        return aged.where(self.counts > 0, math.inf)

    def chances(self, classes: int) -> Tensor:
        """The chance that each row had of being kept, in a sample with no empty places."""
        if len(self) < SIZE:
            return torch.ones_like(self.counts)
        priorities, quota = self.priorities(), _quota(classes)
        bar = priorities.where(_places_in_class(self.classes, priorities) >= quota, 0).max()
        empty = priorities.new_zeros(int(self.classes.max()) + 1)
        bars = empty.scatter_reduce(0, self.classes, priorities, "amax").clamp_min(bar)
        sizes = empty.index_add(0, self.classes, torch.ones_like(priorities))
        bars = bars.where(sizes >= quota, math.inf)
        return (bars[self.classes] * self.age_weights.clamp_min(_LEAST_AGE_WEIGHT)).clamp_max(1)


def extended(before: Sample, batch: Batch, age_weights: Tensor, labels: int) -> Sample:
    """With a batch whose weights have faded, and whose classes are among all `labels` so far."""
    features, targets, device = batch.rows, batch.targets, batch.rows.device
    ids, rows = row_ids(features, targets), features.to(working_type(features.dtype))
    if isinstance(targets, Tensor):
        rows = torch.cat([rows, to_device(targets, device).to(working_type(targets.dtype))], 1)
    classes = to_device(targets.index, device) if isinstance(targets, Classes) else ids * 0
    assert batch.weights is not None
    weights, age_weights = (to_device(each, device) for each in (batch.weights, age_weights))
    new = Sample(ids, torch.ones_like(weights), weights, age_weights, classes, rows)
    return _joined(before if len(before) else new[ids[:0]], new, labels)


def merged(samples: Sequence[Sample], labels: int) -> Sample:
    """The sample of all their rows. It withholds its own if any of them does."""
    given = [sample for sample in samples if len(sample)]
    if len(given) < 2:
        return given[0] if given else Sample.empty()
    if not all(sample.has_rows for sample in given):
        given = [sample.withheld() for sample in given]
    # One at a time, so that many workers need no more memory than two.
    return reduce(partial(_joined, classes=labels), given)


def row_ids(features: Tensor, targets: Targets) -> Tensor:
    """A 64-bit hash of each row with its target, the same on every device."""
    if isinstance(targets, Tensor):
        codes = _mixed(hashed(targets))
    else:
        codes = _label_codes(targets.labels)[targets.index]
    return _mixed(hashed(features) + to_device(codes, features.device))


def hashed(rows: Tensor) -> Tensor:
    """The sum of each 32-bit word times a constant of its own, which wraps around."""
    dtype = working_type(rows.dtype)
    words = rows.shape[1] * dtype.itemsize // 4
    constants = _mixed(torch.arange(1, words + 1, device=rows.device)) | 1
    size = max((1 << 17 if rows.is_cpu else 1 << 25) // words, 1)
    sums = []
    for block in rows.split(size):
        bits = block.new_empty(block.shape, dtype=dtype).copy_(block).view(torch.int32)
        sums.append(bits.long().mul_(constants).sum(1))
    return torch.cat(sums)


@lru_cache(maxsize=16)
def _label_codes(labels: tuple[Label, ...]) -> Tensor:
    digests = (hashlib.sha256(ascii(label).encode()).digest()[:8] for label in labels)
    codes = [int.from_bytes(digest, "little", signed=True) for digest in digests]
    return torch.tensor(codes, dtype=torch.long, device="cpu")


def _mixed(values: Tensor) -> Tensor:
    """SplitMix64's finaliser (Steele, Lea and Flood, 2014), in signed integers."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ _shifted(values, shift)) * (factor - 2**64)
    return values ^ _shifted(values, 31)


def _shifted(values: Tensor, bits: int) -> Tensor:
    return (values >> bits) & ((1 << 64 - bits) - 1)


def _joined(first: Sample, second: Sample, classes: int) -> Sample:
    pairs = zip(*(vars(each.withheld()).values() for each in (first, second)), strict=True)
    kept, sources = _reduced(Sample(*map(torch.cat, pairs)), classes)
    if not (sources.is_cpu and len(first) and first.rows.dtype == second.rows.dtype):
        return replace(kept, rows=torch.cat([first.rows, second.rows]).index_select(0, sources))
    # A CPU can count the few new rows at no wait, and so needs no copy of both samples.
    rows, new = first.rows.index_select(0, sources.clamp_max(len(first) - 1)), sources >= len(first)
    rows[new] = second.rows[sources[new] - len(first)]
    return replace(kept, rows=rows)


def _reduced(sample: Sample, classes: int) -> tuple[Sample, Tensor]:
    """With copies joined, and at most `SIZE` places. Also where each of those came from."""
    ids, order = sample.ids.sort()
    place = torch.cat([ids[:1] * 0, (ids[1:] != ids[:-1]).cumsum(0)])

    def joined(values: Tensor, how: str) -> Tensor:
        return torch.zeros_like(values).scatter_reduce(0, place, values, how)

    sources = joined(order, "amax")
    counts, weights = (joined(each[order], "sum") for each in (sample.counts, sample.weights))
    ages = joined(sample.age_weights[order], "amax")
    distinct = replace(sample[sources], counts=counts, weights=weights, age_weights=ages)
    priorities = distinct.priorities()
    sure = (_places_in_class(distinct.classes, priorities) < _quota(classes)) & (counts > 0)
    kept = priorities.where(~sure, -1).sort(stable=True).indices[:SIZE]
    return distinct[kept], sources[kept]


def _quota(classes: int) -> int:
    return SIZE // (_FOR_CLASSES * classes) if classes else 0


def _places_in_class(classes: Tensor, priorities: Tensor) -> Tensor:
    """How many rows of the same class come before each."""
    order = priorities.argsort()
    ordered, turn = classes[order].sort(stable=True)
    places = torch.arange(len(order), device=order.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(places).scatter_(0, order[turn], places)
