"""`apply`: run a model with activations reconstructed from their subspaces."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from eigenstream.core.errors import InputError
from eigenstream.projection import Projection
from eigenstream.store.results import Result
from eigenstream.worker.capture.hooks import Hooks
from eigenstream.worker.capture.layers import (
    ActivationSite,
    find,
    named_modules,
    tensor_in,
    with_tensor,
)
from eigenstream.worker.capture.masks import Masks


@contextmanager
def apply(
    model: nn.Module, result: Result, *, rank: int | None = None, skip_first: int = 0
) -> Iterator[None]:
    """Within the block, each of the result's layers passes on only what its subspace keeps.

    `rank` uses fewer components than were fitted. `skip_first` leaves each sequence's first tokens
    as they are, for a result that was learned without them.
    """
    modules = named_modules(model)
    groups: dict[tuple[str, str, int], list[tuple[ActivationSite, Projection]]] = defaultdict(list)
    for name in result:
        if name not in result.layers:
            raise InputError(
                f"{name!r} was not learned from a model; use Projection(result[{name!r}])"
            )
        site, subspace = ActivationSite.of(result.layers[name]), result.subspace(name)
        layer = Projection(subspace if rank is None else subspace.truncated(rank), "reconstruct")
        groups[find(site.module, modules), site.on, site.index].append((site, layer))
    hooks = Hooks()
    try:
        names = [module for module, _, _ in groups]
        masks = Masks(hooks, modules, names, skip_first) if skip_first else None
        for (module, on, _), parts in groups.items():
            hooks.add(modules[module], on, partial(_reconstruct, module, parts, masks))
        yield
    finally:
        hooks.remove()


def _reconstruct(
    module: str, parts: Sequence[tuple[ActivationSite, Projection]], masks: Masks | None, value: Any
) -> Any:
    first = parts[0][0]
    first.check(tensor := tensor_in(value, first.index, module))
    changed = tensor.clone()
    source, target = tensor.movedim(first.axis, -1), changed.movedim(first.axis, -1)
    keep = masks.keep(module, source) if masks else None
    for site, layer in parts:
        if layer.basis.device != tensor.device:
            layer.to(tensor.device)
        rebuilt = layer(own := source[..., site.start : site.stop])
        if keep is not None:
            rebuilt = rebuilt.where(keep.view(*own.shape[:-1], 1), own)
        target[..., site.start : site.stop] = rebuilt
    return with_tensor(value, tensor, changed)
