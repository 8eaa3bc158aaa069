"""A short forward before a fit, to learn its streams and which weights they depend on."""

import re
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from eigenstream.core.errors import InputError
from eigenstream.worker.capture.layers import ActivationSite, Layer, named_modules, select
from eigenstream.worker.capture.selection import Selection
from eigenstream.worker.capture.watcher import RowSink, Sites, Watcher
from eigenstream.worker.tasks.batches import Sample
from eigenstream.worker.tasks.pretrained import Pretrained, reporting

_TOKENS = 8

Streams = dict[str, tuple[ActivationSite, torch.dtype]]


def probe(
    pretrained: Pretrained, layers: Sequence[Layer], selection: Selection, sample: Sample
) -> Streams:
    """Each stream's site and type. An expert that these few tokens miss takes a sibling's."""
    modules = named_modules(pretrained.body)
    wanted = [name for layer in layers for name in select(layer.pattern, modules)]
    roles = set(map(_role, wanted))
    siblings = sorted({name for name in modules if _role(name) in roles}.difference(wanted))
    watched = [*layers, *(replace(layers[0], pattern=name) for name in siblings)]
    seen: Streams = {}
    reads, harmful = _FaultyReads(pretrained), dict[str, None]()

    def note(sites: Sites, _: Layer, dtype: torch.dtype) -> RowSink:
        seen.update({name: (site, dtype) for name, site in sites.items()})
        harmful.update(reads.so_far)
        return lambda rows, keep: harmful.update(reads.so_far)

    with (
        closing(Watcher(pretrained.body, watched, note, selection)),
        reporting(f"{pretrained.name!r} cannot run on text alone"),
        reads if pretrained.faults else nullcontext(),
    ):
        pretrained.run([Sample(sample.ids[:_TOKENS], sample.target[:_TOKENS])])
    if harmful:
        raise _unloaded(pretrained, list(harmful))
    ran = {site.module for site, _ in seen.values()}
    speakers = {_role(name): name for name in sorted(ran)}
    streams = {name: found for name, found in seen.items() if found[0].module in wanted}
    for idle in (name for name in wanted if name not in ran):
        if (sibling := speakers.get(_role(idle))) is None:
            hint = ": a decoder needs --target-field" if pretrained.lacks_target else " on text"
            raise InputError(f"{idle!r} never ran{hint}")
        for name, (site, dtype) in seen.items():
            if site.module == sibling:
                streams[idle + name.removeprefix(sibling)] = replace(site, module=idle), dtype
    return streams


def _role(name: str) -> str:
    """What a module's or weight's name has in common with the same one in the other experts."""
    return re.sub(r"(experts?[._])[0-9]+", r"\1*", name)


class _FaultyReads(TorchFunctionMode):
    """Notes each weight that was not loaded, once the model has computed with it or a sibling."""

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        faulty = {_role(key): key for key in sorted(pretrained.faults)}
        weights = pretrained.model.state_dict(keep_vars=True).items()
        self._keys = {id(w): faulty[_role(key)] for key, w in weights if _role(key) in faulty}
        self.so_far: dict[str, None] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):  # not `.dtype`
            given = map(id, tree_leaves((args, kwargs)))
            self.so_far |= {self._keys[one]: None for one in given if one in self._keys}
        return result


def _unloaded(pretrained: Pretrained, keys: list[str]) -> InputError:
    key, more = keys[0], f", as would {len(keys) - 1} more" if len(keys) > 1 else ""
    renamed = next((f" (it has {k!r})" for k in pretrained.unexpected if k.endswith(key)), "")
    return InputError(
        f"the weight {key!r} {pretrained.faults[key]} in {pretrained.name!r}{renamed}, "
        f"so the watched layers would see a random one{more}"
    )
