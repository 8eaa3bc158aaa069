"""Finding the sequences in a call's arguments."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from eigenstream.worker.capture.positions.generation import Generation
from eigenstream.worker.capture.positions.given import Given, OwnMask
from eigenstream.worker.capture.positions.hints import padding_hints
from eigenstream.worker.capture.positions.masks import AttentionMatrix, Cached, Mask, PaddingMask
from eigenstream.worker.capture.positions.names import (
    MAIN,
    MEDIA,
    NOT_TOKENS,
    PADDING,
    SOURCE,
    TARGET,
    TEXT,
    Side,
    mask_names,
)
from eigenstream.worker.capture.positions.scopes import Scope, is_pretrained
from eigenstream.worker.capture.selection import USUAL_MASK


class Arguments:
    """One call of a module that may be told of padding."""

    def __init__(self, scope: Scope, named: dict[str, Any], mask_name: str | None) -> None:
        self._module, self._mask_name = scope.module, mask_name
        self._config = getattr(scope.module, "config", None)
        self.named = {name: value for name, value in named.items() if value is not None}
        if (outputs := self.named.get("encoder_outputs")) is not None:
            self.named["encoder_outputs"] = outputs if isinstance(outputs, Tensor) else outputs[0]
        self.tensors = {n: x for n, x in self.named.items() if isinstance(x, Tensor)}
        self.tensors = {n: x for n, x in self.tensors.items() if not x.is_nested and x.ndim}
        self.translates = "decoder_input_ids" in {*scope.parameters, *named} or (
            "labels" in named and getattr(self._config, "is_encoder_decoder", False)
        )
        self.obscure = ""  # why some padding cannot be read, if it cannot
        self.unpaired: list[Tensor] = []  # the inputs whose mask does not fit them

    def sequences(self, own: OwnMask | None, generation: Generation | None) -> list[Given]:
        found = [self._sequence(MAIN, own), self._sequence(TARGET), self._sequence(SOURCE)]
        main, target, _ = found
        if self.translates and not target and (labels := self._tokens("labels")) is not None:
            found[1] = target = Given("target", tuple(labels.shape), [], text=True, labels=labels)
        if main and (self.translates or target):
            main.role = "source"
        if newest := target or (None if self.translates else main):
            if generation:
                self._follow(newest, generation)
            elif self._mask_name and not newest.mask and len(newest.shape) == 2:
                newest.hints += padding_hints(newest, self._config)
        if is_pretrained(self._module):
            found += [self._sequence(side) for side in MEDIA if self._mask_in(side)]
        elif self._mask_name and not any(each and each.mask for each in found):
            for name in filter(PADDING.search, self.tensors):
                self._give_up(f"{name} may mark rows or padding; if rows, pass mask={name!r}")
        return [given for given in found if given]

    def _sequence(self, side: Side, own: OwnMask | None = None) -> Given | None:
        mask, has_cache = self._mask(side), side is not SOURCE and self._has_cache(side)
        names = [name for name in side.inputs if name in self.tensors]
        if side is MAIN and not is_pretrained(self._module):
            others = {*TARGET.inputs, *SOURCE.inputs, "labels", "position_ids"}
            names += [n for n in self.tensors if n not in {*others, *names} and "mask" not in n]
        elif side is MAIN and mask and not names:
            names = [name for name in [str(self._module.main_input_name)] if name in self.tensors]
        guide = mask or (own.mask if own and not is_pretrained(self._module) else None)
        for name in names[: 1 if is_pretrained(self._module) else None]:
            mask = mask and self._resampled(mask, name)
            if guide and (placed := self._place(name, mask or guide, has_cache, strictly=not mask)):
                return self._describe(side, name, *placed, mask, has_cache)
        if mask:  # it may yet fit a layer, as a mask over an image's patches does
            self.unpaired += [self.tensors[name] for name in names]
            return Given(side.role, mask.shape, [], mask)
        if names and self._is_sequence(name := names[0]):
            shape = tuple(self.tensors[name].shape[:2])
            return self._describe(side, name, shape, (0, 1), None, has_cache)
        return None

    def _is_sequence(self, name: str) -> bool:
        """Whether an input with no mask is known to begin with the batch and then time."""
        tensor = self.tensors[name]
        if name.endswith(("inputs_embeds", "hidden_states", "encoder_outputs")):
            return tensor.ndim == 3
        return self._tokens(name) is not None and not self._time_first()

    def _place(
        self, name: str, mask: Mask, has_cache: bool, *, strictly: bool
    ) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """The shape of the positions that a mask covers in an input, and their axes there."""
        shape, count = self.tensors[name].shape, len(mask.shape)
        count = 2 if isinstance(mask, AttentionMatrix) else count
        leading, trailing = tuple(range(count)), (0, *range(len(shape) - count + 1, len(shape)))
        choices = [leading, trailing]
        if isinstance(mask, PaddingMask) and count == 2:
            choices = [(1, 0), leading] if self._time_first() else [leading, (1, 0)]
        elif strictly and count == 1 and (len(shape) > 2 or self._tokens(name) is not None):
            return None  # a flag for each sample, which says nothing of its positions
        for axes in choices if len(shape) >= count else ():
            if mask.fits(sizes := tuple(shape[axis] for axis in axes), has_cache):
                return sizes, axes
        flattened = len(mask.shape) == 2 and shape[:-1] == (math.prod(mask.shape),)
        return (mask.shape, (0,)) if flattened else None

    def _describe(
        self,
        side: Side,
        name: str,
        shape: tuple[int, ...],
        axes: tuple[int, ...],
        mask: Mask | None,
        has_cache: bool,
    ) -> Given:
        chief = self.tensors[name]
        given = Given(side.role, shape, [(chief, axes)], mask, has_cache=has_cache)
        given.cached = self._cached() if has_cache else 0
        given.text = bool(TEXT.search(name)) or self._tokens(name) is not None
        if self._tokens(name) is not None and len(axes) == 2:
            given.ids = chief.permute(axes)
        if side.prefix is None:
            return given
        for other, tensor in self._beside(side):
            if other != name and tensor.shape[: len(shape)] == shape and axes[0] == 0:
                given.inputs.append((tensor, tuple(range(len(shape)))))
                given.labels = tensor if other == "labels" and tensor.ndim == 2 else given.labels
        places = self.tensors.get(f"{side.prefix}position_ids")
        if places is not None and places.ndim == 2 and places.shape[1:] == shape[1:]:
            given.position_ids = places
        given.documents = self._documents(shape) if side is MAIN else None
        return given

    def _beside(self, side: Side) -> Iterator[tuple[str, Tensor]]:
        """The other arguments that may follow a sequence."""
        for name, tensor in self.tensors.items():
            of_target = name.startswith("decoder_") or (name == "labels" and self.translates)
            if of_target if side is TARGET else not (of_target or NOT_TOKENS.search(name)):
                yield name, tensor

    def _documents(self, shape: tuple[int, ...]) -> Tensor | None:
        if (numbers := self.tensors.get("seq_idx")) is not None and numbers.shape == shape:
            return numbers
        if (ends := self.tensors.get("cu_seq_lens_q")) is not None and shape[:-1] == (1,):
            places = torch.arange(shape[1], device=ends.device, dtype=ends.dtype)
            return torch.bucketize(places, ends, right=True)[None]
        return None

    def _follow(self, given: Given, generation: Generation) -> None:
        if (ended := generation.ended) is None:
            return
        # One sample alone is never padded, and the verdict on a draft of it may not be the last.
        if self._mask_name and len(ended) == given.shape[0] > 1:
            given.hints.append(lambda: ~ended[:, None])
        # A recurrent model is told nothing of earlier tokens, or of which were real.
        if given.shape[1:] == (1,) and (not given.mask or given.mask.shape == given.shape):
            given.cached, prompts = generation.length - 1, generation.mask_for(given.shape[0])
            if prompts is not None and not generation.translates and len(prompts) == len(ended):
                given.cached = given.cached - (prompts == 0).sum(1, keepdim=True)

    def _mask_in(self, side: Side) -> str | None:
        if self._mask_name is None:
            return None
        known = self._mask_name in mask_names(USUAL_MASK) or side.prefix is None
        names = side.masks if known else (f"{side.prefix}{self._mask_name}", *side.masks)
        return next((name for name in names if name in self.named), None)

    def _mask(self, side: Side) -> Mask | None:
        if (name := self._mask_in(side)) is None:
            return None
        values = self.named[name]
        if isinstance(values, Mapping):  # one for each kind of layer; the first has the most keys
            kinds = sorted(values, key=lambda kind: kind != "full_attention")
            if (values := next((values[k] for k in kinds if values[k] is not None), None)) is None:
                return None
        if not isinstance(values, Tensor) or not values.ndim:
            self._give_up(f"its mask is not a tensor, but a {type(values).__name__}")
        elif side is MAIN and "key_value_states" in self.named:
            self._give_up("its mask is for another sequence, which only the whole model shows")
        elif name.endswith("key_padding_mask"):
            return PaddingMask(values)
        elif side is SOURCE and values.ndim == 4:  # the queries are another sequence's
            return AttentionMatrix(values[:, :, :1])
        elif side.role != "media" and values.ndim >= 4 - is_pretrained(self._module):
            return AttentionMatrix(values if values.ndim == 4 else values[:, None] != 0)
        else:
            return Mask(values)
        return None

    def _resampled(self, mask: Mask, name: str) -> Mask:
        """A speech model's decoder gets the mask of the audio with the encoder's fewer frames."""
        owners = self._module, getattr(self._module, "encoder", None)
        shortened = (getattr(each, "_get_feat_extract_output_lengths", None) for each in owners)
        if name != "encoder_outputs" or not (shorten := next(filter(None, shortened), None)):
            return mask
        frames = self.tensors[name].shape[1]
        if len(mask.shape) != 2 or int(shorten(torch.tensor(mask.shape[1]))) != frames:
            return mask
        lengths = shorten(mask.values.sum(1, keepdim=True))
        return Mask(torch.arange(frames, device=lengths.device) < lengths)

    def _give_up(self, cause: str) -> None:
        self.obscure, self.unpaired = cause, [*self.tensors.values()]

    def _tokens(self, name: str) -> Tensor | None:
        tensor = self.tensors.get(name)
        whole = tensor is not None and tensor.dtype in (torch.int64, torch.int32)
        return tensor if tensor is not None and whole and tensor.ndim == 2 else None

    def _time_first(self) -> bool:
        if is_pretrained(self._module):
            return False
        attentions = (m for m in self._module.modules() if isinstance(m, nn.MultiheadAttention))
        return not next((attention.batch_first for attention in attentions), True)

    def _has_cache(self, side: Side) -> bool:
        decodes = side is TARGET or (side is MAIN and not self.translates)
        return decodes and any(hasattr(value, "get_seq_length") for value in self.named.values())

    def _cached(self) -> Cached:
        cache = next(value for value in self.named.values() if hasattr(value, "get_seq_length"))
        length = cache.get_seq_length()
        return length.clone() if isinstance(length, Tensor) else int(length)  # the model adds to it
