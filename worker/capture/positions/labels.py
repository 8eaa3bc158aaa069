"""Labels, which say what position of a sequence each element of a tensor stands for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eigenstream.core.devices import CPU

# Beside positions, an index may hold these.
GAP = -1  # filled in by the model, and so perhaps padding
OTHER = -2  # a row of another input
_MOST_LABELS = 6  # attention's scores have two for each sequence
_MOST_REPEATS = 256  # of each position in one index; more means that they are mixed with channels
_uses = itertools.count(2)


class Grid(NamedTuple):
    """One of a call's sequences: the order in which it was met, and its shape."""

    number: int
    batch: int
    length: int

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.batch * self.length, device="cpu").view(self.batch, self.length)


class Unlabelled(IntEnum):
    """Why a tensor has no labels. One that is made from several takes the highest reason."""

    CONSTANT = 0  # it depends on no input
    FREE = 1  # it depends only on inputs that have no mask, such as images
    UNSEEN = 2  # a kernel or an operator with no rule made it
    LOST = 3  # its rows were moved in a way that could not be followed


@dataclass(frozen=True, eq=False)
class Label:
    """`index` broadcasts to the tensor, and holds places in the flattened grid."""

    grid: Grid
    index: Tensor
    pooled: bool = False  # each stands for all of its sample's positions
    routed: bool = False  # the order depends on the data, and the index is on the data's device
    gaps: bool = False  # whether the index may hold a GAP
    windowed: bool = False  # each stands for a window that ends there, and the first ones are gone
    displaced: bool = False  # cut out, joined or turned, perhaps by amounts that the data chose
    summed: bool = False  # it is one end of a run of positions that were summed
    as_keys: bool = False  # the tensor's rows are another input's, which attends to these positions
    of_samples: bool = False  # its grid has one place for each sample, whatever that holds
    first_use: int = 1  # orders the pieces that a loop cuts out; zero until this one is used

    @property
    def doubts(self) -> tuple[bool, ...]:
        """Of two labels on the same elements, the one with fewer says where those belong."""
        return self.summed, self.gaps, self.routed, self.displaced

    @property
    def is_step(self) -> bool:
        """Whether it is one position of each sample, as in a loop over time."""
        return self.displaced and self.index.numel() <= self.grid.batch

    def equals(self, other: Label) -> bool:
        """As far as can be seen with no wait."""
        own, theirs = self.index, other.index
        same = own is theirs or (own.is_cpu and theirs.is_cpu and own.equal(theirs))
        return same and self.grid == other.grid

    def varies(self, axis: int) -> bool:
        return self.index.shape[axis] != 1

    def moved(self, index: Tensor, **changes: int) -> Label:
        """With another index, of which a broadcast axis keeps one entry."""
        if changes.get("gaps", self.gaps) and index.is_cpu:
            changes["gaps"] = bool((unbroadcast(index) == GAP).any())
        fields: dict[str, Any] = vars(self) | changes | {"index": unbroadcast(index)}
        return Label(**fields)

    def spread(self, shape: Sequence[int], axes: Iterable[int]) -> Tensor:
        """The index at the tensor's full size along some axes."""
        sizes = list(self.index.shape)
        for axis in axes:
            sizes[axis] = shape[axis]
        self.refuse_size(sizes)
        return self.index.expand(sizes)

    def refuse_size(self, shape: Sequence[int]) -> None:
        if math.prod(shape) > _MOST_REPEATS * self.grid.batch * self.grid.length + (1 << 16):
            raise Untraceable

    def tidied(self) -> Label:
        """Without the axes along which it is constant, where that can be seen with no wait."""
        index = self.index
        for axis, size in enumerate(index.shape if index.is_cpu else ()):
            if size > 1 and index.narrow(axis, 1, size - 1).equal(index.narrow(axis, 0, size - 1)):
                index = index.narrow(axis, 0, 1)
        return replace(self, index=index)


class Untraceable(Exception):
    """An operator's rule cannot follow the positions."""


Origin = tuple[Label, ...] | Unlabelled


def labels_of(origin: Origin) -> tuple[Label, ...]:
    return origin if isinstance(origin, tuple) else ()


def common_device(tensors: Iterable[Tensor | None]) -> torch.device:
    """Where to bring them together: on a GPU if any is there, since that way no copy waits."""
    return next((each.device for each in tensors if each is not None and not each.is_cpu), CPU)


def unbroadcast(values: Tensor) -> Tensor:
    for axis, (size, stride) in enumerate(zip(values.shape, values.stride(), strict=True)):
        if size > 1 and not stride:
            values = values.narrow(axis, 0, 1)
    return values


def merged(origins: Iterable[Origin], ndim: int) -> Origin:
    """The origin of a tensor that is made from some others element by element."""
    labels, reason = list[Label](), Unlabelled.CONSTANT
    for origin in origins:
        if isinstance(origin, Unlabelled):
            reason = max(reason, origin)
        else:
            labels += [_with_axes(label, ndim) for label in origin]
    if placed := [label for label in labels if not label.pooled]:
        labels = placed  # a summary that is added to every position leaves them as they are
    elif reason > Unlabelled.CONSTANT:
        labels = []
    labels = [x if x.first_use else replace(x, first_use=next(_uses)) for x in labels]
    if len(labels) > 1:
        labels.sort(key=lambda x: (*x.doubts, -x.index.numel(), -x.first_use))
        labels = [
            new for at, new in enumerate(labels) if not any(_covers(x, new) for x in labels[:at])
        ]
    return Unlabelled.LOST if len(labels) > _MOST_LABELS else tuple(labels) or reason


def _with_axes(label: Label, ndim: int) -> Label:
    missing = ndim - label.index.ndim
    return replace(label, index=label.index[(None,) * missing]) if missing else label


def _covers(first: Label, later: Label) -> bool:
    """Whether a label makes another needless. If not, a row needs both positions to be real."""
    sizes = zip(later.index.shape, first.index.shape, strict=True)
    if first.grid != later.grid or not all(n in (1, size) for n, size in sizes):
        return False
    if first.index.shape != later.index.shape or first.doubts != later.doubts or first.routed:
        return True
    # A recurrent state takes the position of the newest step that went into it.
    return first.is_step or first.equals(later)
