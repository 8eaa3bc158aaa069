"""Fused experts: one module whose weights have an axis of experts, and which runs them all at once.

What it does inside differs with its kernel. So it is run again for one expert at a time, on the
tokens that were routed there, and hooks see those runs.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from eigenstream.core.errors import InputError
from eigenstream.worker.capture.hooks import Hook, Hooks, Method, eagerly, recomputing
from eigenstream.worker.capture.positions.follower import Positions
from eigenstream.worker.capture.positions.locations import Location
from eigenstream.worker.capture.positions.tracer import untraced

Invocation = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Turn:
    """One expert's run."""

    experts: FusedExperts
    expert: int
    flags: Tensor | None  # which of its tokens are rows
    tokens: Tensor  # those of all the experts
    own: Tensor  # the places of its own among them

    def locate(self) -> Location:
        assert self.experts.positions is not None
        found = self.experts.positions.locate(self.experts.name, self.tokens, -1)
        return found.picked(self.own, len(self.tokens))


class _Turns(threading.local):
    running: tuple[Turn, ...] = ()


_turns = _Turns()


def replaying() -> bool:
    """Whether this forward is an extra one, for the hooks of single experts."""
    return any(not turn.experts.replaces for turn in _turns.running)


def fused_around(name: str, modules: Mapping[str, nn.Module]) -> str:
    """The name of the fused module that is this one, or holds it."""
    around = name
    while not (
        _count(modules[around]) and len(inspect.signature(modules[around].forward).parameters) > 2
    ):
        if not around:
            raise InputError(
                f"{name!r} is not in a fused module that takes tokens, their experts and their "
                "weights; for experts that are modules of their own, use a glob such as 'experts.*'"
            )
        around = around.rpartition(".")[0]
    return around


class FusedExperts:
    """If it `replaces` the module's own run, then what its hooks return reaches the model."""

    def __init__(
        self,
        hooks: Hooks,
        name: str,
        module: nn.Module,
        positions: Positions | None,
        replaces: bool,
    ) -> None:
        self.count, self.replaces = _count(module), replaces
        self._hooks, self.name, self._module, self.positions = hooks, name, module, positions
        self._own: dict[str, list[Hook]] = {"input": [], "output": []}
        self._runs = replaces  # inputs alone need no run
        run = self._replace if replaces else self._replay
        hooks.around(module, lambda forward, *_: (eagerly(partial(run, forward)), None))

    def add(self, module: nn.Module, on: str, hook: Callable[[Turn, Any], Any]) -> None:
        """Hook the fused module, or one within it, in each expert's turn."""

        def in_turn(value: Any) -> Any:
            turn = next((turn for turn in _turns.running if turn.experts is self), None)
            return turn and hook(turn, value)

        self._runs |= module is not self._module or on == "output"
        if module is self._module:
            self._own[on].append(in_turn)
        else:
            self._hooks.add(module, on, eagerly(in_turn))

    def _replay(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        positions = self.positions
        if positions and positions.counts_now() and not recomputing() and not replaying():
            with untraced(), torch.no_grad():
                for _ in self._each(forward, (args, kwargs)):
                    pass
        return forward(*args, **kwargs)

    def _replace(self, forward: Method, /, *args: Any, **kwargs: Any) -> Tensor:
        tokens, choices, weights = self._routing((args, kwargs))
        total = torch.zeros_like(tokens)
        for slots, output in self._each(forward, (args, kwargs)):
            weighted = output * weights.flatten()[slots, None]
            total = total.index_add(0, slots // choices.shape[1], weighted.to(total.dtype))
        return total

    def _each(self, forward: Method, given: Invocation) -> Iterator[tuple[Tensor, Any]]:
        """Each expert's places among the router's choices, and its output. It waits once."""
        tokens, choices, weights = self._routing(given)
        flags = self.positions.rows(self.name, tokens, -1) if self.positions else None
        chosen = choices.long().clamp_max(self.count)  # any beyond belong to another process
        if flags is not None and not self.replaces:
            chosen, flags = chosen.masked_fill(~flags[:, None], self.count), None
        chosen, order = chosen.flatten().sort(stable=True)
        sizes = chosen.new_zeros(self.count + 1).index_add_(0, chosen, torch.ones_like(chosen))
        for expert, slots in enumerate(order.split(sizes.tolist())[:-1]):
            if not len(slots):
                continue
            own = slots // choices.shape[1]
            alone = choices.new_full((len(slots), 1), expert)
            swaps = {id(tokens): tokens[own], id(choices): alone}
            swaps[id(weights)] = torch.ones_like(alone, dtype=weights.dtype)
            with _taking(Turn(self, expert, None if flags is None else flags[own], tokens, own)):
                output = self._alone(forward, tree_map(lambda x, s=swaps: s.get(id(x), x), given))
            yield slots, output

    def _alone(self, forward: Method, given: Invocation) -> Any:
        for hook in self._own["input"]:
            given = hook(given) or given
        output = forward(*given[0], **given[1]) if self._runs else None
        for hook in self._own["output"]:
            output = output if (changed := hook(output)) is None else changed
        return output

    def _routing(self, given: Invocation) -> tuple[Tensor, Tensor, Tensor]:
        found = [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]
        if len(found) >= 3 and found[0].ndim == found[1].ndim == 2:
            tokens, choices, weights = found[:3]
            fitting = len(tokens) == len(choices) and choices.shape == weights.shape
            if fitting and not choices.is_floating_point() and weights.is_floating_point():
                return tokens, choices, weights
        raise InputError(
            f"{self.name!r} was not given n×d tokens, their n×k experts and as many weights"
        )


@contextmanager
def _taking(turn: Turn) -> Iterator[None]:
    before = _turns.running
    _turns.running = (*before, turn)
    try:
        yield
    finally:
        _turns.running = before


def _count(module: nn.Module) -> int:
    """Of its experts, or zero if it is not fused."""
    stacked = [weight for weight in module.parameters(recurse=False) if weight.ndim >= 3]
    return len(stacked[0]) if stacked else 0
