"""Which of a layer's positions are rows, given its route, or a refusal if that is unknown."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.worker.capture.positions.call import Call
from eigenstream.worker.capture.positions.labels import Grid, Unlabelled, Untraceable
from eigenstream.worker.capture.positions.masks import Mask, UnfitMask
from eigenstream.worker.capture.positions.routes import Layout, Plain, Route
from eigenstream.worker.capture.positions.sequences import Flags, all_of

Shape = tuple[int, ...]
# A table that is looked up by place, and so is the same for every sample.
_TABLE = re.compile(
    r"^(?!.*(vision|visual|image|patch))(.*\.)?(?!rel)\w*"
    r"(wpe|pos_emb|position|rotary|rope|token_type)\w*(\.\d+)?$"
)


def rows_in(call: Call, name: str, route: Route, shape: Shape) -> Flags:
    """Flags that broadcast with the positions. Those of a table span the batch too."""
    if 0 in shape:
        return None
    if not call.may_drop:
        call.counted_whole[shape] = name
        return None
    if route is Unlabelled.FREE or (route is Unlabelled.CONSTANT and _are_queries(call, shape)):
        return _of_no_sequence(call, name, shape)
    if layouts := layouts_of(call, name, route, shape):
        try:
            return _of_sequences(call, name, layouts, shape)
        except Untraceable:
            if call.tracer is None and call.plan:
                call.plan.distrust()
    return _of_unknown(call, shape)


def nested_rows(call: Call, lengths: Sequence[int]) -> Flags:
    """For a nested tensor, which holds each sample's real positions and no others."""
    if not (call.selection.skips or call.own_mask):
        return None
    found = [each for each in call.nearest() if each.grid.batch == len(lengths)]
    shape = len(lengths), found[0].grid.length if len(found) == 1 else max(lengths)
    route = (Plain(found[0].grid.number, ("b", "t")),) if len(found) == 1 else Unlabelled.FREE
    if (flags := rows_in(call, "", route, shape)) is None:
        return None
    return torch.cat(
        [row[:length] for row, length in zip(flags.expand(shape), lengths, strict=True)]
    )


def _are_queries(call: Call, shape: Shape) -> bool:
    """Whether these are learned rows for each sample, in a model that was given no sequence."""
    batches = {each.grid.batch for each in call.sequences}
    return call.in_pretrained and not call.nearest() and len(shape) > 1 and shape[0] in batches


def layouts_of(call: Call, name: str, route: Route, shape: Shape) -> tuple[Layout, ...]:
    """The route's own. For a kernel's output and for a table, the shape is proof enough."""
    if not isinstance(route, Unlabelled):
        return route
    if route is Unlabelled.UNSEEN and (found := call.by_shape(shape)):
        axes = ("b", "t") if len(found.given.shape) == 2 else ("bt",)
        if len(found.given.shape) <= 2:
            return (Plain(found.grid.number, axes + ("",) * (len(shape) - len(axes))),)
    if route <= Unlabelled.UNSEEN and _TABLE.search(name) and (nearest := call.nearest()):
        grid = next((each for each in nearest if each.role == "target"), nearest[0]).grid
        if (
            shape in (grid[1:], (1, grid.length), (grid.length,))
            and (name, grid) not in call.placed
        ):
            return (_Table(grid.number, ("b", "t")),)
    return ()


class _Table(Plain):
    def take(self, flags: Tensor, shape: Sequence[int], gap: bool | None = None) -> Tensor:
        return flags

    def places(self, grid: Grid, shape: Sequence[int]) -> Tensor:
        return grid.positions


def _of_sequences(call: Call, name: str, layouts: tuple[Layout, ...], shape: Shape) -> Flags:
    found, sequences = [], [call.sequences[layout.number] for layout in layouts]
    for layout, sequence in zip(layouts, sequences, strict=True):
        if not isinstance(layout, _Table):
            call.placed.add((name, sequence.grid))
        column = layout.column if isinstance(layout, Plain) and layout.pooled else None
        if column is not None and call.columns.setdefault((name, sequence.grid), column) != column:
            raise InputError("it runs once for each position; watch the steps' stacked outputs")
        if layout.windowed:
            if not sequence.padded_only_after() or (call.selection.skips and sequence.is_text):
                raise Untraceable
            found.append(_after_first(call, shape) if len(shape) == 2 else None)
        flags = sequence.offered if layout.pooled or layout.windowed else sequence.kept
        found.append(None if flags is None else layout.take(flags, shape))
    if not any(sequence.masked or sequence.takes_own_mask for sequence in sequences):
        call.counted_whole[shape] = name
    if call.own_mask is None:
        return all_of(found)
    if takers := [sequence for sequence in sequences if sequence.takes_own_mask]:
        call.own_mask_roles |= {sequence.role for sequence in takers}
        if {"source", "target"} <= call.own_mask_roles:
            raise InputError(
                "the mask has the shape of both the source and the target; say which it is for "
                "with tap.masked(mask, 'source') or 'target'"
            )
        return all_of(found)
    roles = {sequence.role for sequence in sequences}
    if any(each.takes_own_mask and each.role not in roles for each in call.sequences):
        return all_of(found)
    if call.own_mask.role and roles <= {"source", "target"} - {call.own_mask.role}:
        return all_of(found)  # as when `generate` runs the encoder
    in_order = all(isinstance(x, Plain) and x.axes[:1] in (("b",), ("bt",), ("",)) for x in layouts)
    if not in_order and len(call.own_mask.mask.shape) == 1 and len(shape) == 1:
        raise Untraceable
    return all_of([*found, _laid_on(call.own_mask.mask, shape)])


def _of_no_sequence(call: Call, name: str, shape: Shape) -> Flags:
    """An image's patches, say, or anything in a model that was given no tokens and no mask."""
    selection, own, found = call.selection, call.own_mask, []
    if not any(each.is_text for each in call.sequences):
        if (selection.skip_tokens or selection.loss_only) and not call.in_pretrained:
            raise InputError(
                "skip_tokens and loss_only need token ids, and the model was given none"
            )
        if selection.skip_first and len(shape) != 2:
            raise InputError(
                f"its positions are {shape}, so it has no first tokens to skip; watch it on its "
                "own, without skip_first"
            )
    if len(shape) == 2 and shape[1] > 1 and not any(each.is_text for each in call.nearest()):
        found.append(_after_first(call, shape))
    if own and not any(each.takes_own_mask for each in call.sequences):
        found.append(_laid_on(own.mask, shape))
    elif not own:
        call.counted_whole[shape] = name
    return all_of(found)


def _of_unknown(call: Call, shape: Shape) -> Flags:
    """Every position is a row if nothing is left out anywhere. This may wait for the device."""
    if call.obscure:
        raise InputError(call.obscure)
    for sequence in call.sequences:
        given = sequence.given
        if (mask := given.mask) and not (given.inputs or given.doubt) and given.role != "media":
            if mask.shape == shape and not call.selection.skips:
                masks = [mask, call.own_mask.mask] if call.own_mask else [mask]
                return all_of(_laid_on(each, shape) for each in masks)
            raise UnfitMask(mask.shape, f"its positions are {shape}")
    own = call.own_mask if call.own_mask and call.own_mask.mask.shape == shape else None
    flags = [each.real if own else each.kept for each in call.sequences]
    unplaced = call.own_mask and not own and not any(x.takes_own_mask for x in call.sequences)
    if unplaced and call.own_mask:
        raise UnfitMask(call.own_mask.mask.shape, f"its positions are {shape}")
    if call.selection.skip_first or not all(each is None or each.all() for each in flags):
        raise InputError(
            next((each.given.doubt for each in call.sequences if each.given.doubt), None)
            or f"its positions, {shape}, could not be matched with the model's input, so those to "
            "leave out are unknown; mark its rows with tap.masked(...), and pass mask=None"
        )
    return _laid_on(own.mask, shape) if own else None


def _after_first(call: Call, shape: Shape) -> Flags:
    first = call.selection.skip_first
    return (torch.arange(shape[1], device="cpu") >= first)[None] if first else None


def _laid_on(mask: Mask, shape: Shape) -> Tensor:
    """A mask over a layer's own positions, or over their first axes."""
    flags = mask.real(math.prod(mask.shape[1:]), 0).reshape(mask.shape)
    if mask.shape == shape[: flags.ndim]:
        return flags[(..., *[None] * (len(shape) - flags.ndim))]
    if shape == (flags.numel(),):
        return flags.flatten()
    if shape == mask.shape[:1]:  # one row for each sample, as after pooling
        return flags.flatten(1).any(1)
    raise UnfitMask(mask.shape, f"its positions are {shape}")
