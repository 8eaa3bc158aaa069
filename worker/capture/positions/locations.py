"""Which sample and which position of a call's input each of a layer's positions comes from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves

from eigenstream.core.errors import InputError
from eigenstream.core.transfers import to_device
from eigenstream.worker.capture.positions.call import Call
from eigenstream.worker.capture.positions.given import Given
from eigenstream.worker.capture.positions.labels import (
    GAP,
    OTHER,
    Unlabelled,
    Untraceable,
    common_device,
)
from eigenstream.worker.capture.positions.routes import Layout, Plain, Route
from eigenstream.worker.capture.positions.rows import Shape, layouts_of
from eigenstream.worker.capture.positions.scopes import Scope, is_pretrained
from eigenstream.worker.capture.positions.sequences import Sequence


@dataclass(frozen=True)
class Location:
    """Its tensors broadcast with the layer's positions. They may hold `GAP` and `OTHER`."""

    lineage: tuple[Sequence, ...]  # the layer's own sequence first, and the caller's last
    samples: Tensor
    order: Tensor  # rises along each sample
    places: Tensor | None  # in the caller's flattened sequence, if each row is one position's
    pooled: bool  # whether each row stands for a whole sample

    @property
    def shape(self) -> Shape:
        """Of the positions that the caller gave."""
        return self.lineage[-1].given.shape

    @property
    def role(self) -> str:
        return self.lineage[0].role

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Location:
        samples, order = function(self.samples), function(self.order)
        places = None if self.places is None else function(self.places)
        return replace(self, samples=samples, order=order, places=places)

    def picked(self, rows: Tensor, count: int) -> Location:
        """Of some of `count` positions, which lie along one axis."""
        return self.mapped(lambda values: to_device(values, rows.device).expand(count)[rows])


def first_input(scope: Scope, named: dict[str, Any], shapes: Iterable[Shape]) -> Given | None:
    """In a call with no sequence, the first input along the first of these shapes that it has."""
    if not shapes:
        return None
    names = [getattr(scope.module, "main_input_name", ""), *scope.parameters, *named]
    leaves = tree_leaves([named.get(name) for name in names if "mask" not in name])
    chief = next((leaf for leaf in leaves if isinstance(leaf, Tensor)), None)
    if chief is None or chief.is_nested or not chief.ndim:
        return None
    channels_second = 0, *range(2, chief.ndim)
    for shape in shapes:
        spare = chief.ndim - chief.is_floating_point() - len(shape)  # beside the channels' axis
        fits = spare == 0 or (spare > 0 and not is_pretrained(scope.module))
        for axes in (tuple(range(len(shape))), channels_second) if fits else ():
            if len(shape) > 1 and tuple(chief.shape[axis] for axis in axes) == shape:
                return Given("", shape, [(chief, axes)])
    return Given("", (len(chief),), [(chief, (0,))], of_samples=True)


def locate(call: Call, name: str, route: Route, shape: Shape) -> Location:
    layouts = layouts_of(call, name, route, shape) if call.has_targets else ()
    # With nothing but the samples to go by, a shape is proof only if one axis alone fits them.
    if isinstance(route, Unlabelled) and layouts and call.sequences[0].given.of_samples:
        layouts = () if shape[0] > 1 and shape[0] in shape[1:] else layouts
    try:
        return _agreed([_along(call, call.sequences[x.number], x, shape) for x in layouts])
    except Untraceable:
        if call.tracer is None and call.plan:
            call.plan.distrust()
    if route is Unlabelled.FREE:
        raise InputError(
            "it does not come from the model's tokens or its first input, so its targets are "
            "unknown; call its own part of the model, on its own input"
        )
    raise InputError(
        f"its positions, {shape}, could not be matched with the model's input, so their targets "
        "are unknown"
    )


def locate_nested(call: Call, lengths: list[int]) -> Location:
    """A nested tensor holds each sample's first positions, and they are taken end to end."""
    found = [each for each in call.nearest() if each.grid.batch == len(lengths)]
    if len(found) != 1 or max(lengths) > found[0].grid.length:
        return locate(call, "", Unlabelled.LOST, (len(lengths),))
    grid = found[0].grid
    real = torch.arange(grid.length, device="cpu") < torch.tensor(lengths, device="cpu")[:, None]
    whole = locate(call, "", (Plain(grid.number, ("b", "t")),), real.shape)
    return whole.mapped(lambda values: values.expand(real.shape)[to_device(real, values.device)])


def _along(call: Call, sequence: Sequence, layout: Layout, shape: Shape) -> Location:
    """For a tensor that lies so on one sequence."""
    own = layout.places(sequence.grid, shape)

    def look_up(values: Tensor) -> Tensor:
        device = common_device([values, own])
        table = pad(pad(values.flatten(), (0, 1), value=OTHER), (0, 1), value=GAP)  # −2 and −1
        return to_device(table, device)[to_device(own, device)]

    found = _of_grid(call, sequence).mapped(look_up)
    samples, order = found.samples, found.order
    if isinstance(layout, Plain) or not layout.label.routed:
        samples = _spread(samples, found.shape[0])
    if sequence.given.of_samples:
        order = _own_order(samples, shape, sequence.grid.batch)
    places = None if layout.pooled or layout.windowed else found.places
    return Location(found.lineage, samples, order, places, found.pooled or layout.pooled)


def _of_grid(call: Call, sequence: Sequence) -> Location:
    """Of a sequence's own batch×length positions."""
    grid, shape = sequence.grid, sequence.given.shape
    if sequence in call.frames[0].sequences:
        places = grid.positions
        return Location((sequence,), places // grid.length, places, places, pooled=False)
    outer = _agreed([_along(call, parent, layout, shape) for parent, layout in sequence.parents])
    # What an outer model adds to its input, such as a soft prompt, is known to be no token.
    outer = outer.mapped(lambda x: x.where(x >= 0, OTHER).expand(shape).reshape(grid[1:]))
    return replace(outer, lineage=(sequence, *outer.lineage), order=grid.positions)


def _agreed(found: list[Location]) -> Location:
    """A row that stands for several positions has only what they have in common. It may wait."""
    if not found or len({each.lineage[-1].grid.batch for each in found}) > 1:
        raise Untraceable
    first = found[0]
    for other in found[1:]:
        if not _same(first.samples, other.samples):
            raise Untraceable
        if other.lineage[-1] is not first.lineage[-1] or not _same(first.places, other.places):
            first = replace(first, places=None)
    return first


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is not None and second is not None and bool((first.cpu() == second.cpu()).all())


def _spread(samples: Tensor, batch: int) -> Tensor:
    """Without the axes that run within samples. A soft prompt on one takes that sample's number."""
    for axis in reversed(range(batch == 1, samples.ndim)) if samples.is_cpu else ():
        if samples.shape[axis] > 1 and samples.numel() >= batch * samples.shape[axis]:
            known = samples.amax(axis, keepdim=True)
            samples = known if ((samples == known) | (samples < 0)).all() else samples
    return samples


def _own_order(samples: Tensor, shape: Shape, batch: int) -> Tensor:
    """Where only samples are followed, the positions are in order if they lie along one axis."""
    within = [size if own == 1 else 1 for own, size in zip(samples.shape, shape, strict=True)]
    if samples.numel() > batch or math.prod(within) > max(within, default=1):
        return torch.zeros_like(samples)
    return torch.arange(math.prod(within), device="cpu").view(within)
