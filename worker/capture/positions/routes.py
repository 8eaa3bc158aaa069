"""How a tensor's positions lie on a call's sequences, and the plans that remember it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from eigenstream.core.transfers import to_device
from eigenstream.worker.capture.positions.labels import (
    GAP,
    Grid,
    Label,
    Origin,
    Unlabelled,
    Untraceable,
)

_PATIENCE = 4  # traced steps of generation in which a layer has not run, before it is taken not to


@dataclass(frozen=True)
class Plain:
    """All of a sequence in order, whatever its shape.

    Each of the tensor's position axes is "b" for the batch, "t" for time, "bt" for both, or "".
    """

    number: int
    axes: tuple[str, ...]
    pooled: bool = False  # there is one row for each sample
    column: int | None = None  # the position that it was taken from, as BERT's is from the first
    windowed = False

    def take(self, flags: Tensor, shape: Sequence[int], gap: bool | None = None) -> Tensor:
        """A sequence's batch×length flags, laid out to broadcast to the positions' shape."""
        if self.column is not None and not self.pooled:
            flags = flags[:, self.column, None]
        return self._laid(flags.any(1, keepdim=True) if self.pooled else flags, shape)

    def places(self, grid: Grid, shape: Sequence[int]) -> Tensor:
        """Each position's place in the flattened grid, laid out in the same way."""
        whole = self.column is None and not self.pooled
        places = grid.positions if whole else grid.positions[:, self.column or 0, None]
        return self._laid(places, shape)

    def _laid(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        sizes = {"b": values.shape[0], "t": values.shape[1], "bt": values.numel(), "": 1}
        pairs = zip(self.axes, shape, strict=False)
        if len(shape) != len(self.axes) or any(axis and sizes[axis] != n for axis, n in pairs):
            raise Untraceable
        values = values.T if "".join(self.axes) == "tb" else values
        return values.reshape([sizes[axis] for axis in self.axes])


@dataclass(frozen=True)
class Picked:
    """Any other layout: some of the positions, or in another order. It holds for one call."""

    label: Label

    @property
    def number(self) -> int:
        return self.label.grid.number

    @property
    def pooled(self) -> bool:
        return self.label.pooled

    @property
    def windowed(self) -> bool:
        return self.label.windowed

    def take(self, flags: Tensor, shape: Sequence[int], gap: bool | None = None) -> Tensor:
        """`gap` is the flag of positions that the model filled in, if that is known."""
        index = self._without_gaps() if gap is None and self.label.gaps else self.label.index
        flags = flags.any(1, keepdim=True).expand_as(flags) if self.pooled else flags
        flags = to_device(flags, index.device) if flags.is_cpu else flags
        ends = to_device(torch.tensor([True, bool(gap)], device="cpu"), flags.device)  # OTHER, GAP
        return torch.cat([flags.flatten(), ends])[to_device(index, flags.device)]

    def places(self, grid: Grid, shape: Sequence[int]) -> Tensor:
        """They are negative where a row is none of the sequence's."""
        with suppress(Untraceable):
            return self._without_gaps() if self.label.gaps else self.label.index
        return self.label.index

    def _without_gaps(self) -> Tensor:
        """Where all the other rows are back in their places, a gap is its own place. It waits."""
        index, grid = self.label.index, self.label.grid
        if not (gaps := index == GAP).any():
            return index
        for _, order in _orders(grid) if not gaps.all() else ():
            if order.shape == index.squeeze().shape:
                whole = to_device(order, index.device).reshape(index.shape)
                if (gaps | (index == whole)).all():
                    return whole
        raise Untraceable


Layout = Plain | Picked
Route = tuple[Layout, ...] | Unlabelled


def route_of(origin: Origin, shape: Sequence[int], axes: Sequence[int]) -> Route:
    """For a tensor whose positions lie along `axes`. Its other axes must not be positions."""
    if isinstance(origin, Unlabelled):
        return origin
    others, layouts = [axis for axis in range(len(shape)) if axis not in axes], []
    for label in origin:
        if any(map(label.varies, others)):
            return Unlabelled.LOST
        index = label.index.permute(*others, *axes)[(0,) * len(others)]
        # Several rows that each sum a whole sample may be slots that a router filled.
        if label.pooled and index.numel() != math.prod(shape[axis] for axis in axes):
            return Unlabelled.LOST
        layouts.append(_layout(label.moved(index)))
    return tuple(layouts)


def as_steps(route: Route) -> Route:
    """For a recurrent cell, whose one row for each sample is that of a single position."""
    if isinstance(route, Unlabelled):
        return route
    return tuple(
        replace(each, pooled=False) if isinstance(each, Plain) and each.column is not None else each
        for each in route
    )


def _layout(label: Label) -> Layout:
    index, grid, column = label.index, label.grid, None
    if label.routed or not index.is_cpu:
        return Picked(label)
    if label.displaced and not label.pooled and index.shape == (grid.batch,) and grid.length > 1:
        column = int(index[0]) if 0 <= index[0] < grid.length else 0
        column -= grid.length * (column == grid.length - 1)
        column = column if index.equal(grid.positions[:, column]) else None
    if pooled := label.pooled or column is not None:
        index, grid = index // grid.length, grid._replace(length=1)
    elif label.displaced or label.windowed:
        return Picked(label)
    varying = index.squeeze()
    for names, order in _orders(grid):
        if varying.shape == order.shape and varying.equal(order):
            named = iter(names)
            return Plain(
                grid.number,
                tuple(next(named) if n > 1 else "" for n in index.shape),
                pooled,
                column,
            )
    return Picked(label)


def _orders(grid: Grid) -> list[tuple[tuple[str, ...], Tensor]]:
    places = grid.positions
    return [(("bt",), places.flatten().squeeze()), (("b", "t"), places), (("t", "b"), places.T)]


@dataclass
class Plan:
    """The routes that tracing has found for one kind of call, so that later ones need none."""

    routes: dict[Hashable, Route] = field(default_factory=dict)
    _shapes: set[tuple[int, ...]] = field(default_factory=set)
    _traced: int = 0
    _varies: bool = False  # whether some route holds for one call only
    _needed: bool = False  # whether any of these calls had positions to leave out

    def covers(
        self, shapes: tuple[int, ...], layers: Iterable[tuple[Hashable, str]], decoding: bool
    ) -> bool:
        """Whether a call can go untraced, given its sequences' shapes and the layers in it."""
        if not self._needed:
            return self._traced > 0
        # A model may treat a longer input otherwise, and one shape alone may be a special case.
        largest = map(max, zip(*self._shapes, strict=True))
        within = len(self._shapes) > 1 and all(n <= m for n, m in zip(shapes, largest, strict=True))
        if self._varies or not (within or shapes in self._shapes):
            return False
        idle = [name for key, name in layers if key not in self.routes]
        # An encoder never runs in the later steps of generation, though an expert may yet.
        resting = decoding and self._traced >= _PATIENCE and "expert" not in "".join(idle).lower()
        return resting or not idle

    def note(self, key: Hashable, route: Route) -> None:
        plain = isinstance(route, Unlabelled) or all(isinstance(each, Plain) for each in route)
        if not plain or self.routes.setdefault(key, route) != route:
            self.routes[key], self._varies = Unlabelled.LOST, True

    def finish(self, shapes: tuple[int, ...], needed: bool) -> None:
        """Count a traced call."""
        self._traced, self._needed = self._traced + 1, self._needed or needed
        if not self._varies:
            self._shapes = self._shapes | {shapes}  # rebound, as other threads may be reading it

    def distrust(self) -> None:
        self._varies = self._needed = True
