"""Hooks that see every call of a module, and get along with torch.compile and checkpointing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from eigenstream.core.errors import InputError

Method = Callable[..., Any]
Hook = Callable[[Any], Any]
# Takes a method and its (args, kwargs). Returns what to run instead, and what to call afterwards.
Around = Callable[[Method, tuple[Any, ...], dict[str, Any]], tuple[Method, Method | None]]
_FUSED_LAYERS = nn.TransformerEncoderLayer, nn.MultiheadAttention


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
        self._undo, self._chains = ExitStack(), set[_Chain]()

    def add(self, module: nn.Module, on: str, hook: Hook) -> None:
        """`hook` gets the module's output, or its (args, kwargs), and may return a replacement."""
        # The user's earlier hooks may change the output, so this one must come after them.
        earlier = any(not isinstance(each, _TorchHook) for each in module._forward_hooks.values())
        if on == "output" and earlier and not _Chain.of(module, "forward").around:
            self._undo.enter_context(module.register_forward_hook(_TorchHook(hook)))
            hook = _nothing
        self._join(module, "forward", on, hook)

    def around(self, module: nn.Module, hook: Around, name: str = "forward") -> None:
        """`hook` encloses the method's call, with all of its other hooks."""
        self._join(module, name, "around", eagerly(hook))

    def mend_before(self, module: nn.Module) -> None:
        """At each of its calls, enclose the methods that were replaced, as by fast kernels."""

        def mend(method: Method, *_: Any) -> tuple[Method, None]:
            for chain in self._chains:
                chain.mend()
            return method, None

        self.around(module, mend)

    def remove(self) -> None:
        self._chains = set()
        self._undo.close()

    def _join(self, module: nn.Module, name: str, kind: str, hook: Method) -> None:
        def leave() -> None:
            hooks = getattr(chain, kind)
            setattr(chain, kind, hooks[: (at := hooks.index(hook))] + hooks[at + 1 :])
            chain.release()

        self._chains.add(chain := _Chain.of(module, name))
        setattr(chain, kind, (*getattr(chain, kind), hook))
        self._undo.callback(leave)
        # Such a hook makes one of torch's fused layers run its parts, which only a watch needs.
        if name == "forward" and (kind != "around" or not isinstance(module, _FUSED_LAYERS)):
            self._undo.enter_context(module.register_forward_hook(_TorchHook(chain.check)))


class _Chain:
    """All the hooks on one method of one module."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.around: tuple[Around, ...] = ()
        self.input: tuple[Hook, ...] = ()
        self.output: tuple[Hook, ...] = ()
        self._module, self._name = module, name
        self.entry = self._enclose()

    @classmethod
    def of(cls, module: nn.Module, name: str) -> _Chain:
        method = vars(module).get(name)
        current = isinstance(method, _Entry) and method.chain.entry is method
        return method.chain if method and current else cls(module, name)

    def mend(self) -> bool:
        """Whether there was any need to."""
        if replaced := vars(self._module).get(self._name) is not self.entry:
            self.entry = self._enclose()
        return replaced

    def check(self, _: Any) -> None:
        """After a forward. A replacement that had called this one would have been mended."""
        if not torch.compiler.is_compiling() and self.mend():
            raise InputError(
                f"a {type(self._module).__name__}'s forward was replaced while it had hooks, "
                "which missed this call; patch the model before attach or apply"
            )

    def release(self) -> None:
        own = vars(self._module)
        if not (self.around or self.input or self.output) and own.get(self._name) is self.entry:
            del own[self._name]
            own.update({} if self.entry.replaced is None else {self._name: self.entry.replaced})

    def _enclose(self) -> _Entry:
        own = vars(self._module)
        own[self._name] = _Entry(self, getattr(self._module, self._name), own.get(self._name))
        entry: _Entry = own[self._name]
        return entry


class _Entry:
    """Stands in for a method, and runs it within its hooks. In a copy of the model it has none."""

    def __init__(self, chain: _Chain, method: Method, replaced: Method | None) -> None:
        self.chain, self.__wrapped__ = chain, method
        self.replaced = replaced  # what the instance had before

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


def _run(entry: _Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    chain, method, endings = entry.chain, entry.__wrapped__, []
    if chain.entry is not entry:  # a later one encloses it
        return method(*args, **kwargs)
    chain.mend()
    try:
        for around in chain.around:
            method, ending = around(method, args, kwargs)
            endings.append(ending)
        for hook in chain.input:
            args, kwargs = hook((args, kwargs)) or (args, kwargs)
        output = method(*args, **kwargs)
        for hook in chain.output:
            output = output if (changed := hook(output)) is None else changed
        return output
    finally:
        for ending in reversed(endings):
            if ending is not None:
                ending()


def _nothing(_: Any) -> None:
    return None


class _TorchHook:
    """Calls a function with a module's output. In a copy of the model it does nothing."""

    def __init__(self, function: Hook = _nothing) -> None:
        self._function = function

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._function(output)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _TorchHook, ()
