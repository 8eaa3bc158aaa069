"""Hooks that are handed a tensor together with the flags of its rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from eigenstream.worker.capture.experts import FusedExperts, Turn, fused_around, replaying
from eigenstream.worker.capture.hooks import Hooks, eagerly, recomputing
from eigenstream.worker.capture.layers import tensor_in, with_tensor
from eigenstream.worker.capture.positions.follower import Positions
from eigenstream.worker.capture.positions.locations import Location
from eigenstream.worker.capture.positions.scopes import is_pretrained
from eigenstream.worker.capture.positions.tracer import note_replacement, untraced
from eigenstream.worker.capture.selection import Selection


@dataclass(frozen=True)
class Sighting:
    """One tensor at one place."""

    tensor: Tensor
    turn: Turn | None  # of the fused expert that it belongs to
    _place: Place
    _positions: Positions | None

    @property
    def expert(self) -> int | None:
        return self.turn.expert if self.turn else None

    def flags(self, axis: int) -> Tensor | None:
        """Given the channels' axis, which positions are rows. None stands for all."""
        if self.turn:
            return self.turn.flags
        return self._positions.rows(self._place, self.tensor, axis) if self._positions else None

    def locate(self, axis: int) -> Location:
        """Where in the model's input those positions come from."""
        assert self._positions is not None
        if self.turn:
            return self.turn.locate()
        return self._positions.locate(self._place, self.tensor, axis)

    def head_axis(self) -> int | None:
        return self._positions.head_axis(self._place, self.tensor) if self._positions else None


@dataclass(frozen=True, eq=False)
class Place:
    """One tensor that a module takes or gives, and what to do with it."""

    module: str
    on: str
    index: int | str
    by_expert: bool
    visit: Callable[[Sighting], Tensor | None]  # it may return a replacement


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
    positions = Positions(hooks, model, layers, selection, remember=changes) if selection else None
    experts = {
        name: FusedExperts(hooks, name, modules[name], positions, changes)
        for name in set(fused.values())
    }

    def visit(place: Place, turn: Turn | None, value: Any) -> Any:
        if not (changes or turn or (positions and _counts(positions))):
            return None
        tensor = tensor_in(value, place.index, place.module)
        with untraced():
            if (changed := place.visit(Sighting(tensor, turn, place, positions))) is None:
                return None
        note_replacement(tensor, changed)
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
