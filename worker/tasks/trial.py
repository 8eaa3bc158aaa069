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
from eigenstream.worker.capture.layers import ActivationSite, Layer
from eigenstream.worker.capture.modules import named_modules, select
from eigenstream.worker.capture.selection import Selection
from eigenstream.worker.capture.watcher import RowSink, Sites, Watcher
from eigenstream.worker.tasks.batches import Sample
from eigenstream.worker.tasks.pretrained import Pretrained, reporting

_TOKENS = 8
_NO_TARGET = ": a decoder needs --target-field, which only fit takes"

Streams = dict[str, tuple[ActivationSite, torch.dtype]]


def trial_run(
    pretrained: Pretrained, layers: Sequence[Layer], selection: Selection, sample: Sample
) -> Streams:
    """Each stream's site and type. An expert that these few tokens miss takes a sibling's."""
    modules = named_modules(pretrained.body)
    wanted = [name for layer in layers for name in select(layer.pattern, modules)]
    roles = set(map(_role, wanted))
    siblings = sorted({name for name in modules if _role(name) in roles}.difference(wanted))
    watched = [*layers, *(replace(layers[0], pattern=name) for name in siblings)]
    seen: Streams = {}
    reads, harmful = _FaultyReads(pretrained), list[str]()

    def note(sites: Sites, _: Layer, dtype: torch.dtype) -> RowSink:
        seen.update({name: (site, dtype) for name, site in sites.items()})
        harmful.extend(reads.so_far)
        return lambda *_: harmful.extend(reads.so_far)

    with (
        closing(Watcher(pretrained.body, watched, note, selection)),
        reporting(f"{pretrained.name!r} cannot run on text alone"),
        reads if pretrained.faults else nullcontext(),
    ):
        pretrained.run([Sample(sample.ids[:_TOKENS], sample.target[:_TOKENS])])
    if harmful:
        cause = f"{harmful[0]!r} {pretrained.faults[harmful[0]]}"
        raise InputError(f"the watched layers would run on random weights: {cause}")
    ran = {site.module for site, _ in seen.values()}
    speakers = {_role(name): name for name in sorted(ran)}
    streams = {name: found for name, found in seen.items() if found[0].module in wanted}
    for idle in (name for name in wanted if name not in ran):
        if (sibling := speakers.get(_role(idle))) is None:
            hint = _NO_TARGET if pretrained.lacks_target else " on text"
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
        # An adapter moves the weights that it wraps into a `base_layer`.
        roles = ((id(weight), _role(key.replace(".base_layer.", "."))) for key, weight in weights)
        self._keys = {weight: faulty[role] for weight, role in roles if role in faulty}
        self.so_far: list[str] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):  # not `.dtype`
            given = map(id, tree_leaves((args, kwargs)))
            self.so_far += [self._keys[one] for one in given if one in self._keys]
        return result
