"""A model's modules by name, with or without what wrappers put in front."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping

from torch import nn

from eigenstream.core.errors import InputError

# Names that wrappers put in front of a module's own: compile, FSDP and activation checkpointing.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# What PEFT and sentence-transformers put in front of a model's names.
_HOLDERS = ("base_model.model.", "base_model.", "0.model.", "0.auto_model.")


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Modules by the names that they have without DDP, FSDP, compile or checkpoint wrappers."""
    found = {}

    def visit(name: str, module: nn.Module) -> None:
        wraps = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        for key in ("module",) if wraps else _WRAPPERS:
            if (inner := module._modules.get(key)) is not None:
                return visit(name, inner)
        found[name] = module
        for key, child in module.named_children():
            visit(f"{name}.{key}" if name else key, child)
        return None

    visit("", model)
    return found


def _spellings(name: str, modules: Mapping[str, nn.Module]) -> list[str]:
    """A Hugging Face model with a head names its layers `transformer.h.0`; without, `h.0`."""
    prefix = f"{getattr(modules[''], 'base_model_prefix', '')}."
    names = [name, *(name.removeprefix(each) for each in _HOLDERS if name.startswith(each))]
    names += [each.removesuffix(".base_layer") for each in names if name not in modules]
    if prefix != ".":
        names += [each for own in names for each in (own.removeprefix(prefix), prefix + own)]
    return list(dict.fromkeys(names))


def matches(pattern: str, name: str, modules: Mapping[str, nn.Module]) -> bool:
    wild = {"**": ".*", "*": "[^.]*", "?": "[^.]"}
    parts = re.split(r"(\*\*|\*|\?|\[[0-9A-Za-z_-]+\])", pattern)
    expression = "".join(wild.get(p, p) if i % 2 else re.escape(p) for i, p in enumerate(parts))
    try:
        return any(re.fullmatch(expression, spelling) for spelling in _spellings(name, modules))
    except re.error as error:
        raise InputError(f"{pattern!r} is not a valid pattern: {error}") from error


def select(pattern: str, modules: Mapping[str, nn.Module]) -> list[str]:
    named = (name for name in modules if name or not pattern)  # only "" picks the whole model
    if found := [name for name in named if matches(pattern, name, modules)]:
        return found
    raise _no_such(pattern, modules)


def find(name: str, modules: Mapping[str, nn.Module]) -> str:
    """The name, in this model, of a module that a result names."""
    for spelling in _spellings(name, modules):
        for adapted in ("", *_HOLDERS):
            if adapted + spelling in modules:
                return adapted + spelling
    raise _no_such(name, modules)


def _no_such(pattern: str, modules: Mapping[str, nn.Module]) -> InputError:
    nearest = difflib.get_close_matches(pattern, [name for name in modules if name], 5, 0)
    return InputError(f"no module matches {pattern!r}; the nearest are {', '.join(nearest)}")
