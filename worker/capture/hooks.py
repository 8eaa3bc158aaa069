"""Forward hooks that get along with torch.compile and activation checkpointing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


def recomputing() -> bool:
    """Whether this forward is activation checkpointing's second run, inside a backward."""
    return torch._C._current_graph_task_id() != -1


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, kept out of torch.compile's graphs, without importing the compiler for it."""

    def call(*args: Any) -> Any:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(
            *args
        )

    return call


class Hooks:
    """A set of hooks that come off together."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    def add(self, module: nn.Module, on: str, hook: Callable[[Any], Any]) -> None:
        """`hook` gets the module's output, or its (args, kwargs), and may return a replacement."""
        if on == "output":
            handle = module.register_forward_hook(lambda _, __, output: hook(output))
        else:
            handle = module.register_forward_pre_hook(
                lambda _, *given: hook(given), with_kwargs=True
            )
        self._handles.append(handle)

    def commit(self) -> None:
        """Compiled code does not notice hooks that come or go, so have it compiled again."""
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()

    def remove(self) -> None:
        if self._handles:
            while self._handles:
                self._handles.pop().remove()
            self.commit()
