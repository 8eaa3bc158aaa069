"""`apply`: run a model with activations reconstructed from their subspaces."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from eigenstream.core.errors import InputError
from eigenstream.projection import Projection
from eigenstream.store.results import Result
from eigenstream.worker.hooks import Hooks
from eigenstream.worker.layers import Place, find, named_modules, tensor_in, with_tensor


@contextmanager
def apply(
    model: nn.Module, result: Result, *, rank: int | None = None, skip_first: int = 0
) -> Iterator[None]:
    """Within the block, each of the result's layers passes on only what its subspace keeps.

    `rank` uses fewer components than were fitted. `skip_first` leaves that many leading positions
    of each call as they are, for a result that was learned without them.
    """
    modules, groups = (
        named_modules(model),
        dict[tuple[str, str, int], list[tuple[Place, Projection]]](),
    )
    for name in result:
        if name not in result.layers:
            raise InputError(
                f"{name!r} was not learned from a model; use Projection(result[{name!r}])"
            )
        place, subspace = Place(**result.layers[name]), result.subspace(name)
        layer = Projection(subspace if rank is None else subspace.truncated(rank), "reconstruct")
        groups.setdefault((find(place.module, modules), place.on, place.index), []).append(
            (place, layer)
        )
    hooks = Hooks()
    try:
        for (module, on, _), parts in groups.items():
            hooks.add(modules[module], on, partial(_reconstruct, parts, skip_first))
        hooks.commit()
        yield
    finally:
        hooks.remove()


def _reconstruct(parts: Sequence[tuple[Place, Projection]], skip_first: int, value: Any) -> Any:
    first = parts[0][0]
    tensor = tensor_in(value, first.index, first.module)
    first.check(tensor)
    if skip_first and tensor.ndim != 3:
        raise InputError(
            f"{first.module!r} is not (batch, tokens, channels), so it has no first tokens"
        )
    changed = tensor.clone()
    source, target = (each.movedim(first.axis, -1) for each in (tensor, changed))
    if skip_first:
        source, target = source[:, skip_first:], target[:, skip_first:]
    for place, layer in parts:
        if layer.basis.device != tensor.device:
            layer.to(tensor.device)
        target[..., place.start : place.stop] = layer(source[..., place.start : place.stop])
    return with_tensor(value, tensor, changed)
