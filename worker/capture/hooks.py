"""Forward hooks that get along with torch.compile and activation checkpointing."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn


def recomputing() -> bool:
    """Whether this forward is activation checkpointing's second run, inside a backward."""
    return torch._C._current_graph_task_id() != -1


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, kept out of torch.compile's graphs, without importing the compiler for it."""

    def call(*args: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        return (torch.compiler.disable(function) if compiling else function)(*args)

    return call


class Hooks:
    """A set of hooks that come off together.

    Compiled code does not check whether a module that had no hooks has some now. It does check
    for a `forward` on the instance, so a hooked module gets one. Only code that runs that module
    is compiled again, and the earlier code serves once more when the hooks are off.
    """

    def __init__(self) -> None:
        self._undo = ExitStack()

    def add(self, module: nn.Module, on: str, hook: Callable[[Any], Any]) -> None:
        """`hook` gets the module's output, or its (args, kwargs), and may return a replacement."""
        # Both sides get one, since a side with none would go unchecked when the next comes.
        before = _Hook(hook) if on == "input" else _Hook()
        after = _Hook() if on == "input" else _Hook(lambda given: hook(given[1]))
        self._undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        self._undo.enter_context(module.register_forward_hook(after))
        if not isinstance(forward := vars(module).get("forward"), _HookedForward):
            replaced, forward = forward, _HookedForward(module.forward)
            forward.replaced, module.forward = replaced, forward
        forward.hooks += 1
        self._undo.callback(_unhook, module, forward)

    def remove(self) -> None:
        self._undo.close()


class _Hook:
    """Calls a function with what torch gives a hook. In a copy of the model it does nothing."""

    def __init__(self, function: Callable[[Any], Any] | None = None) -> None:
        self._function = function

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        return self._function(given) if self._function else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()


class _HookedForward(partial[Any]):
    """A module's own `forward`, with a count of the hooks that it is there for."""

    hooks = 0
    replaced: Any = None  # what the instance had before


def _unhook(module: nn.Module, forward: _HookedForward) -> None:
    forward.hooks -= 1
    if not forward.hooks and vars(module).get("forward") is forward:
        del module.forward
        if forward.replaced is not None:
            module.forward = forward.replaced
