"""Hooks that see every call of a module, and get along with torch.compile and checkpointing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

Method = Callable[..., Any]
Hook = Callable[[Any], Any]
# Takes a method and its (args, kwargs). Returns what to run instead, and what to call afterwards.
Around = Callable[[Method, tuple[Any, ...], dict[str, Any]], tuple[Method, Method | None]]


def recomputing() -> bool:
    """Whether this forward is activation checkpointing's second run, inside a backward."""
    return torch._C._current_graph_task_id() != -1


def eagerly(function: Method) -> Method:
    """The function, kept out of torch.compile's graphs, without importing the compiler for it."""
    if "torch._dynamo" in sys.modules:
        disabled: Method = torch.compiler.disable(function)
        return disabled

    def call(*args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        return (torch.compiler.disable(function) if compiling else function)(*args, **kwargs)

    return call


class Hooks:
    """A set of hooks that come off together.

    They sit in a `forward` on the instance. torch's own hooks miss a direct call of `forward`, and
    compiled code does not notice new ones. It does check the instance, so only code that runs that
    module is compiled again, and the earlier code serves once more when the hooks are off.
    """

    def __init__(self) -> None:
        self._undo = ExitStack()

    def add(self, module: nn.Module, on: str, hook: Hook) -> None:
        """`hook` gets the module's output, or its (args, kwargs), and may return a replacement."""
        method = self._hooked(module, "forward")
        # The user's earlier hooks may change the output, so this one must come after them.
        earlier = any(not isinstance(each, _TorchHook) for each in module._forward_hooks.values())
        late = on == "output" and earlier and not method.around
        # An idle one is of use too: torch's fused layers run their parts only if those have hooks.
        self._undo.enter_context(module.register_forward_hook(_TorchHook(hook if late else None)))
        self._join(module, "forward", on, (lambda _: None) if late else hook)

    def around(self, module: nn.Module, hook: Around, name: str = "forward") -> None:
        """`hook` encloses the method's call, with all of its other hooks."""
        self._join(module, name, "around", eagerly(hook))

    def remove(self) -> None:
        self._undo.close()

    def _hooked(self, module: nn.Module, name: str) -> _Hooked:
        if not isinstance(method := vars(module).get(name), _Hooked):
            method = vars(module)[name] = _Hooked(getattr(module, name), replaced=method)
        return method

    def _join(self, module: nn.Module, name: str, kind: str, hook: Method) -> None:
        def leave() -> None:
            setattr(method, kind, tuple(each for each in getattr(method, kind) if each is not hook))
            unused = not (method.around or method.input or method.output)
            if unused and vars(module).get(name) is method:
                del vars(module)[name]
                vars(module).update({} if method.replaced is None else {name: method.replaced})

        method = self._hooked(module, name)
        setattr(method, kind, (*getattr(method, kind), hook))
        self._undo.callback(leave)


class _Hooked:
    """A module's method within its hooks. In a copy of the model it has none."""

    def __init__(self, method: Method, replaced: Method | None) -> None:
        self.__wrapped__, self.replaced = method, replaced  # the latter was on the instance
        self.around: tuple[Around, ...] = ()
        self.input: tuple[Hook, ...] = ()
        self.output: tuple[Hook, ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the method is still compiled, on its own
            return torch.compiler.disable(_run, recursive=False)(self, args, kwargs)
        return _run(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """Libraries read a method's `__code__` or `__name__`."""
        if name in ("__code__", "__name__", "__qualname__", "__self__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[type, tuple[Method]]:
        return partial, (self.__wrapped__,)


def _run(hooked: _Hooked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    method, endings = hooked.__wrapped__, []
    try:
        for around in hooked.around:
            method, ending = around(method, args, kwargs)
            endings.append(ending)
        for hook in hooked.input:
            args, kwargs = hook((args, kwargs)) or (args, kwargs)
        output = method(*args, **kwargs)
        for hook in hooked.output:
            output = output if (changed := hook(output)) is None else changed
        return output
    finally:
        for ending in reversed(endings):
            if ending is not None:
                ending()


class _TorchHook:
    """Calls a function with a module's output. In a copy of the model it does nothing."""

    def __init__(self, function: Hook | None = None) -> None:
        self._function = function

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._function(output) if self._function else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _TorchHook, ()
