"""`apply`: run a model with activations reconstructed from their subspaces."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from eigenstream.core.errors import InputError
from eigenstream.projection import Projection
from eigenstream.ranks import Ranks, truncated
from eigenstream.store.results import Result
from eigenstream.worker.capture.experts import Turn
from eigenstream.worker.capture.hooks import Hooks
from eigenstream.worker.capture.layers import ActivationSite, as_dense, find, named_modules
from eigenstream.worker.capture.places import Place, RowFlags, hook_places
from eigenstream.worker.capture.selection import Selection

Parts = Mapping[int | None, Sequence[tuple[ActivationSite, Projection]]]  # by fused expert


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
    asked = {"skip_first": skip_first, "skip_tokens": skip_tokens, "loss_only": loss_only}
    asked = {option: value for option, value in asked.items() if value is not None}
    modules, parts = named_modules(model), defaultdict(lambda: defaultdict(list))
    for name, subspace in truncated(result, rank, modules).items():
        site = ActivationSite.of(result.layers[name])
        rows = replace(site.rows or Selection(), training_only=False, **asked)
        where = find(site.module, modules), site.on, site.index, site.expert is not None
        layer = Projection(subspace, "reconstruct")
        parts[rows if rows.skips else None, where][site.expert].append((site, layer))
    places = defaultdict(list)
    for (rows, where), own in parts.items():
        places[rows].append(Place(*where, partial(_reconstruct, own)))
    hooks = Hooks()
    try:
        for rows, alike in places.items():
            hook_places(hooks, model, modules, alike, rows, changes=True)
        yield
    finally:
        hooks.remove()


def _reconstruct(parts: Parts, tensor: Tensor, flags: RowFlags, turn: Turn | None) -> Tensor | None:
    if not (own := parts.get(turn.expert if turn else None)):
        return None  # an idle expert has no subspace
    (first := own[0][0]).check(tensor)
    keep, changed = flags(first.axis), (dense := as_dense(tensor)).clone()
    source, target = dense.movedim(first.axis, -1), changed.movedim(first.axis, -1)
    if keep is not None and keep.shape != source.shape[:-1]:  # a table, which all samples share
        keep = keep.any(0)
    for site, layer in own:
        if layer.basis.device != tensor.device:
            layer.to(tensor.device)
        rebuilt = layer(channels := source[..., site.start : site.stop])
        if keep is not None:
            rebuilt = rebuilt.where(keep[..., None], channels)
        target[..., site.start : site.stop] = rebuilt
    if not tensor.is_nested:
        return changed
    samples = changed.split([len(sample) for sample in tensor.unbind()])
    return torch.nested.as_nested_tensor(list(samples), layout=tensor.layout)
