"""The modules whose calls may say where the padding is: in a model, and in any that holds it."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from eigenstream.worker.capture.modules import named_modules


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a whole Transformers model, or an encoder or decoder within one."""
    return hasattr(type(module), "main_input_name")


@dataclass(frozen=True, eq=False)
class Scope:
    module: nn.Module
    parameters: tuple[str, ...]  # of its `forward`
    within: frozenset[nn.Module]  # it, and all below it
    time_first: list[bool] = field(default_factory=list)  # as in the last call that showed it

    def named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, with those in a batch that is given as one mapping."""
        names = [*self.parameters, *map(str, range(len(args)))]
        named = dict(zip(names, args, strict=False)) | dict(kwargs)
        for name, value in list(named.items()):
            if isinstance(value, Mapping) and "mask" not in name and name != "encoder_outputs":
                named = {key: inner for key, inner in value.items() if isinstance(key, str)} | named
        return named


def scopes_around(model: nn.Module, watched: set[nn.Module], masks: set[str]) -> list[Scope]:
    """The model, its holders, every Transformers model there, and other modules that take masks.

    Within a Transformers model the latter count only above a watched module, for a user who runs
    its layers one at a time.
    """
    found: dict[nn.Module, Scope] = {}
    tops = {named_modules(each)[""] for each in _holders(model)}

    def visit(module: nn.Module, pretrained: bool) -> None:
        parameters = _parameters(module)
        whole = module in tops or is_pretrained(module)
        if whole or masks.intersection(parameters):
            within = frozenset(module.modules())
            if whole or not pretrained or within & watched:
                found[module] = Scope(module, parameters, within)
        for child in module.children():
            if child not in seen:
                seen.add(child)
                visit(child, pretrained or is_pretrained(module))

    seen = set(tops)
    for top in tops:
        visit(top, any(is_pretrained(other) and top in set(other.modules()) for other in tops))
    return list(found.values())


def _parameters(module: nn.Module) -> tuple[str, ...]:
    try:
        every = inspect.signature(module.forward).parameters.values()
    except (AttributeError, ValueError):  # TorchScript has none
        return ()
    return tuple(each.name for each in every if each.kind <= each.POSITIONAL_OR_KEYWORD)


def _holders(model: nn.Module) -> Iterator[nn.Module]:
    """The model, and every module that it is a part of. Only the garbage collector knows those."""
    yield model
    # The search is slow, so first look for a table of children. None has a child with no name.
    tables = (t.values() for t in gc.get_referrers(model) if isinstance(t, dict) and "" not in t)
    if not any(all(issubclass(type(x), nn.Module | None) for x in table) for table in tables):
        return
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module)}
    parents: dict[int, list[nn.Module]] = {}
    for module in [each for each in objects if type(each) in kinds]:
        children = vars(module).get("_modules")
        for child in children.values() if isinstance(children, dict) else ():
            parents.setdefault(id(child), []).append(module)
    waiting = [model]
    while waiting:
        found = parents.pop(id(waiting.pop()), [])
        waiting += found
        yield from found
