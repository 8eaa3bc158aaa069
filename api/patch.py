"""`apply`: run a model with activations reconstructed from their subspaces."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from eigenstream.core.errors import InputError
from eigenstream.projection import Projection
from eigenstream.ranks import Ranks, truncated
from eigenstream.store.results import Result
from eigenstream.worker.capture.hooks import Hooks
from eigenstream.worker.capture.layers import ActivationSite
from eigenstream.worker.capture.modules import find, named_modules
from eigenstream.worker.capture.places import Place, Sighting, hook_places
from eigenstream.worker.capture.selection import Selection

Parts = dict[int | None, list[tuple[ActivationSite, Projection]]]  # by fused expert
_Where = tuple[str, str, int | str, bool]  # as in a `Place`


@contextmanager
def apply(
    model: nn.Module,
    result: Result,
    *,
    rank: Ranks = None,
    skip_first: int | None = None,
    skip_tokens: Sequence[int] | None = None,
    loss_only: bool | None = None,
) -> Iterator[None]:
    """Within the block, each of the result's layers passes on only what its subspace keeps.

    `rank` uses fewer components than were fitted: a number, a share of the variance, or one of
    those for each stream or glob. Tokens that the fit skipped stay as they are. The other arguments
    are those of `attach`, and take the place of what the result records.
    """
    if unplaced := [name for name in result if name not in result.layers]:
        name = unplaced[0]
        raise InputError(f"{name!r} was not learned from a model; use Projection(result[{name!r}])")
    asked: dict[str, Any] = {
        "skip_first": skip_first,
        "skip_tokens": skip_tokens,
        "loss_only": loss_only,
    }
    asked = {option: value for option, value in asked.items() if value is not None}
    modules = named_modules(model)
    parts: dict[tuple[Selection | None, _Where], Parts] = defaultdict(lambda: defaultdict(list))
    for name, subspace in truncated(result, rank, modules).items():
        site = ActivationSite.of(result.layers[name])
        rows = replace(site.rows or Selection(), training_only=False, **asked)
        where = find(site.module, modules), site.on, site.index, site.expert is not None
        layer = Projection(subspace, "reconstruct")
        parts[rows if rows.skips else None, where][site.expert].append((site, layer))
    places = defaultdict(list)
    for (chosen, where), own in parts.items():
        places[chosen].append(Place(*where, partial(_reconstruct, own)))
    hooks = Hooks()
    try:
        for chosen, alike in places.items():
            hook_places(hooks, model, modules, alike, chosen, changes=True)
        yield
    finally:
        hooks.remove()


def _reconstruct(parts: Parts, seen: Sighting) -> Tensor | None:
    if not (own := parts.get(seen.expert)):
        return None  # an idle expert has no subspace
    first, tensor = own[0][0], seen.tensor
    source, keep = first.channels_last(tensor), first.of_rows(seen.flags(first.axis))
    if keep is not None and keep.shape != source.shape[:-1]:  # a table, which all samples share
        keep = keep.any(0)
    changed = source.clone()
    for site, layer in own:
        if layer.basis.device != tensor.device:
            layer.to(tensor.device)
        rebuilt = layer(channels := source[..., site.start : site.stop])
        if keep is not None:
            rebuilt = rebuilt.where(keep[..., None], channels)
        changed[..., site.start : site.stop] = rebuilt
    return first.laid_out_as(tensor, changed)
