"""Hooks that are handed a tensor together with the flags of its rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from eigenstream.worker.capture.experts import FusedExperts, Turn, fused_around, replaying
from eigenstream.worker.capture.hooks import Hooks, eagerly, recomputing
from eigenstream.worker.capture.layers import tensor_in, with_tensor
from eigenstream.worker.capture.positions.follower import Positions
from eigenstream.worker.capture.positions.scopes import is_pretrained
from eigenstream.worker.capture.selection import Selection

# Given the channels' axis, the flags of the positions that are rows, or None for all.
RowFlags = Callable[[int], Tensor | None]
# Takes a tensor, those flags, and the fused expert that it belongs to. It may return a replacement.
Visit = Callable[[Tensor, RowFlags, Turn | None], Tensor | None]


@dataclass(frozen=True, eq=False)
class Place:
    """One tensor that a module takes or gives, and what to do with it."""

    module: str
    on: str
    index: int
    by_expert: bool
    visit: Visit


def hook_places(
    hooks: Hooks,
    model: nn.Module,
    modules: Mapping[str, nn.Module],
    places: Sequence[Place],
    selection: Selection | None,
    *,
    changes: bool,
) -> Positions | None:
    """With no selection, every position is a row. Visits that `changes` the model miss no run."""
    fused = {place: fused_around(place.module, modules) for place in places if place.by_expert}
    layers: dict[Hashable, tuple[str, nn.Module]] = {
        fused.get(place, place): (name := fused.get(place, place.module), modules[name])
        for place in places
    }
    positions = selection and Positions(hooks, model, layers, selection, remember=changes)
    experts = {
        name: FusedExperts(hooks, name, modules[name], positions, changes)
        for name in set(fused.values())
    }

    def visit(place: Place, turn: Turn | None, value: Any) -> Any:
        if not (changes or turn or (positions and _counts(positions))):
            return None
        tensor = tensor_in(value, place.index, place.module)

        def flags(axis: int) -> Tensor | None:
            return turn.flags if turn else positions and positions.rows(place, tensor, axis)

        with positions.untraced() if positions else nullcontext():
            if (changed := place.visit(tensor, flags, turn)) is None:
                return None
        if positions:
            positions.replace(tensor, changed)
        return with_tensor(value, tensor, changed)

    for name, module in modules.items():  # a wrapper may call an inner model and not the outer
        if not name or is_pretrained(module):
            hooks.mend_before(module)
    for place in places:
        if place.by_expert:
            experts[fused[place]].add(modules[place.module], place.on, partial(visit, place))
        else:
            hooks.add(modules[place.module], place.on, eagerly(partial(visit, place, None)))
    return positions


def _counts(positions: Positions) -> bool:
    return not recomputing() and not replaying() and positions.counts_now()
