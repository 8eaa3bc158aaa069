"""What a rule is given, and the table that rules enter by their operators' names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from eigenstream.worker.capture.positions.labels import (
    Label,
    Origin,
)


@dataclass
class Operation:
    """One call of an operator, some of whose inputs have labels."""

    operator: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    shape: Sequence[int]  # of the first input, before an operator that works in place changed it
    outputs: list[Tensor]
    origin: Callable[[Tensor], Origin]

    @cached_property
    def named(self) -> dict[str, Any]:
        """Every argument, defaults too, by its name in the operator's schema."""
        arguments = self.operator._schema.arguments
        given = {each.name: value for each, value in zip(arguments, self.args, strict=False)}
        return {each.name: each.default_value for each in arguments} | given | self.kwargs

    @property
    def ndim(self) -> int:
        """Of the first output."""
        return self.outputs[0].ndim

    def each(self, move: Callable[[Label], Label], tensor: Tensor | None = None) -> Origin:
        """The origin of a tensor, or else of the first input, with each of its labels moved."""
        origin = self.origin(self.inputs[0] if tensor is None else tensor)
        return tuple(map(move, origin)) if isinstance(origin, tuple) else origin


Rule = Callable[[Operation], Origin | list[Origin]]
RULES: dict[str, Rule] = {}


def rule[R: Rule](names: str) -> Callable[[R], R]:
    """Enter a function as the rule of these operators, and of their forms that work in place."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
