"""Finding the sequences in a call's arguments, and pairing each with its mask."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from eigenstream.worker.capture.positions.arguments import Arguments
from eigenstream.worker.capture.positions.generation import Generation
from eigenstream.worker.capture.positions.given import Given, OwnMask
from eigenstream.worker.capture.positions.hints import padding_hints
from eigenstream.worker.capture.positions.labels import Unlabelled
from eigenstream.worker.capture.positions.masks import AttentionMatrix, Mask, PaddingMask
from eigenstream.worker.capture.positions.names import (
    MAIN,
    MEDIA,
    NOT_PADDING,
    NOT_TOKENS,
    PER_TOKEN,
    SOURCE,
    TARGET,
    TEXT,
    Side,
    mask_names,
)
from eigenstream.worker.capture.positions.scopes import is_pretrained
from eigenstream.worker.capture.selection import USUAL_MASK

Axes = tuple[int, ...]
Place = tuple[str, tuple[int, ...], Axes]  # an input's name, its positions' shape, and their axes


class Finder:
    """It notes in the arguments the inputs that it cannot place."""

    def __init__(self, arguments: Arguments) -> None:
        self._args, self._tensors = arguments, arguments.tensors
        self._pretrained = is_pretrained(arguments.module)

    def sequences(self, own: OwnMask | None, generation: Generation | None) -> list[Given]:
        found = [self._sequence(MAIN, own), self._sequence(TARGET), self._sequence(SOURCE)]
        main, target, _ = found
        if (
            self._args.translates
            and not target
            and (labels := self._args.tokens("labels")) is not None
        ):
            found[1] = target = Given("target", tuple(labels.shape), [], text=True, labels=labels)
            self._args.unplaced.append((labels, Unlabelled.LOST))  # the model shifts them
        if main and (self._args.translates or target):
            main.role = "source"
        if newest := target or (None if self._args.translates else main):
            if generation:
                self._follow(newest, generation)
            elif self._args.mask_name and not newest.mask and len(newest.shape) == 2:
                newest.hints += padding_hints(newest, self._args.config)
        if self._pretrained:
            found += map(self._media, [*MEDIA, *self._named_sides()])
        if self._args.mask_name and (not own or self._pretrained):
            found = self._beside_unknown_masks([given for given in found if given])
        return [given for given in found if given and not self._args.obscure]

    def _named_sides(self) -> Iterator[Side]:
        """As LUKE has `entity_ids` with an `entity_attention_mask`."""
        known = {name for side in (MAIN, TARGET, SOURCE, *MEDIA) for name in side.masks}
        for mask in self._tensors:
            if (stem := mask.removesuffix(USUAL_MASK)) != mask and mask not in known:
                inputs = tuple(name for name in self._tensors if name.startswith(stem))
                yield Side("media", tuple(name for name in inputs if name != mask), (mask,))

    def _media(self, side: Side) -> Given | None:
        """Media are seldom padded, and then hard to follow, so it is worth a wait to find out."""
        names = [name for name in side.inputs if name in self._tensors]
        if (
            not names
            or (mask := self._args.mask_in(side)) not in self._tensors
            or self._args.is_full(mask)
        ):
            return None
        if (given := self._sequence(side)) and given.inputs:
            axes = given.inputs[0][1]
            others = (self._tensors[name] for name in names[1:])
            given.inputs += [(x, axes) for x in others if x.shape[: len(axes)] == given.shape]
            given.text, given.ids = False, None
        return given

    def _beside_unknown_masks(self, found: list[Given]) -> list[Given | None]:
        """An input that fits a mask of unknown meaning is no longer free of padding."""
        known, masked = mask_names(self._args.mask_name), [given for given in found if given.mask]
        placed = {
            id(tensor)
            for given in (found if self._pretrained else masked)
            for tensor, _ in given.inputs
        }
        for name, mask in self._tensors.items():
            if "mask" not in name or name in known or mask.ndim < 2 or NOT_PADDING.search(name):
                continue
            if any(given.mask and given.mask.values is mask for given in masked):
                continue
            fitting = [
                tensor
                for other, tensor in self._tensors.items()
                if "mask" not in other and id(tensor) not in placed
                if sorted(tensor.shape[: mask.ndim]) == sorted(mask.shape)
            ]
            if fitting and not (self._pretrained and self._args.is_full(name)):
                lost = set(map(id, fitting))
                found = [x for x in found if not (x.inputs and id(x.inputs[0][0]) in lost)]
                doubt = f"{name} may mark padding; pass mask={name!r} if its zeros do, or mask=None"
                found.append(self._doubted("", mask.shape, fitting, doubt))
                found[-1].hints.append(lambda mask=mask: (mask == mask.flatten()[0]).flatten(1))  # type: ignore[misc]
        return [*found]

    def _doubted(self, role: str, shape: Any, inputs: list[Tensor], doubt: str) -> Given:
        self._args.unplaced += [(tensor, Unlabelled.LOST) for tensor in inputs]
        return Given(role, tuple(shape), [], doubt=doubt)

    def _sequence(self, side: Side, own: OwnMask | None = None) -> Given | None:
        mask, has_cache = self._args.mask(side), side is not SOURCE and self._args.has_cache(side)
        names = [name for name in side.inputs if name in self._tensors]
        if side is MAIN and not self._pretrained:
            others = {*TARGET.inputs, *SOURCE.inputs, "labels", "position_ids"}
            names += [n for n in self._tensors if n not in {*others, *names} and "mask" not in n]
        elif side is MAIN and mask and not names:
            names = [
                name for name in [str(self._args.module.main_input_name)] if name in self._tensors
            ]
        guide = mask or (own.mask if own and not self._pretrained else None)
        if mask and names:
            guide = mask = self._args.resampled(mask, names[0])
        places = [
            (name, *place)
            for name in names[: 1 if self._pretrained else None]
            for place in (self._places(name, guide, has_cache, not mask) if guide else ())
        ]
        if isinstance(mask, PaddingMask) and len(places := self._likeliest(places, side)) > 1:
            doubt = "its key_padding_mask fits several inputs or axes; use tap.masked and mask=None"
            inputs = [self._tensors[name] for name, *_ in places]
            return replace(self._doubted(side.role, mask.shape, inputs, doubt), mask=mask)
        if places:
            return self._describe(side, *places[0], mask, has_cache)
        if mask:  # it may yet fit a layer, as a mask over an image's patches does
            self._args.unplaced += [(self._tensors[name], Unlabelled.UNSEEN) for name in names]
            return Given(side.role, mask.shape, [], mask)
        if names and self._is_sequence(name := names[0]):
            shape = tuple(self._tensors[name].shape[:2])
            return self._describe(side, name, shape, (0, 1), None, has_cache)
        return None

    def _is_sequence(self, name: str) -> bool:
        """Whether an input with no mask is known to begin with the batch and then time."""
        tensor = self._tensors[name]
        if name.endswith(("inputs_embeds", "hidden_states", "encoder_outputs")):
            return tensor.ndim == 3
        return self._args.tokens(name) is not None and not self._args.time_first()

    def _places(
        self, name: str, mask: Mask, has_cache: bool, own: bool
    ) -> Iterator[tuple[tuple[int, ...], Axes]]:
        """The ways that a mask fits an input: the shape of its positions there, and their axes."""
        shape = self._tensors[name].shape
        count = 2 if isinstance(mask, AttentionMatrix) else len(mask.shape)
        if own and count == 1 and (len(shape) > 2 or self._args.tokens(name) is not None):
            return  # a flag for each sample, which says nothing of its positions
        time_first = isinstance(mask, PaddingMask) and count == 2
        other = (1, 0) if time_first else (0, *range(len(shape) - count + 1, len(shape)))
        for axes in dict.fromkeys([tuple(range(count)), other]) if len(shape) >= count else ():
            if mask.fits(sizes := tuple(shape[axis] for axis in axes), has_cache):
                yield sizes, axes
        if len(mask.shape) == 2 and shape[:-1] == (math.prod(mask.shape),):
            yield mask.shape, (0,)

    def _likeliest(self, places: list[Place], side: Side) -> list[Place]:
        """torch's masks may be for the keys alone, and its inputs may begin with time."""
        places = [place for place in places if place[0] in side.inputs][:2] or places
        places = list({(id(self._tensors[p[0]]), p[2]): p for p in reversed(places)}.values())[::-1]
        if not places or places[0][1] == (1, 1):
            return places[:1]
        seen = self._args.scope.time_first
        if len({axes for *_, axes in places}) == 1:
            seen[:] = [places[0][2] == (1, 0)]
        elif type(self._args.module).__module__.startswith("torch."):
            seen[:] = [self._args.time_first()]
        return [place for place in places if [place[2] == (1, 0)] == seen] or places

    def _describe(
        self,
        side: Side,
        name: str,
        shape: tuple[int, ...],
        axes: tuple[int, ...],
        mask: Mask | None,
        has_cache: bool,
    ) -> Given:
        chief = self._tensors[name]
        given = Given(side.role, shape, [(chief, axes)], mask, has_cache=has_cache)
        given.cached, given.offset = self._args.cached() if has_cache else (0, 0)
        given.text = bool(TEXT.search(name)) or self._args.tokens(name) is not None
        if self._args.tokens(name) is not None and len(axes) == 2:
            given.ids = chief.permute(axes)
        if side.prefix is None:
            return given
        for other, tensor in self._beside(side):
            if other != name and tensor.shape[: len(shape)] == shape and axes[0] == 0:
                if self._pretrained or PER_TOKEN.search(other):
                    given.inputs.append((tensor, tuple(range(len(shape)))))
                elif mask:
                    self._args.unplaced.append((tensor, Unlabelled.LOST))
                given.labels = tensor if other == "labels" and tensor.ndim == 2 else given.labels
        places = self._tensors.get(f"{side.prefix}position_ids")
        places = places[0] if places is not None and places.shape[:-2] == (4,) else places  # M-RoPE
        if places is not None and places.ndim == 2 and places.shape[1:] == shape[1:]:
            # In Transformers a zero after a zero is a document of one token.
            repeats = self._pretrained or self._args.is_transformers_layer()
            given.restarts = lambda: places.diff(dim=1) < (places[:, 1:] == 0) * repeats
        given.documents = self._documents(shape) if side is MAIN else None
        return given

    def _beside(self, side: Side) -> Iterator[tuple[str, Tensor]]:
        """The other arguments that may follow a sequence."""
        for name, tensor in self._tensors.items():
            of_target = name.startswith("decoder_") or (name == "labels" and self._args.translates)
            if of_target if side is TARGET else not (of_target or NOT_TOKENS.search(name)):
                yield name, tensor

    def _documents(self, shape: tuple[int, ...]) -> Tensor | None:
        if (numbers := self._tensors.get("seq_idx")) is not None and numbers.shape == shape:
            return numbers
        if (ends := self._tensors.get("cu_seq_lens_q")) is not None and shape[:-1] == (1,):
            places = torch.arange(shape[1], device=ends.device, dtype=ends.dtype)
            return torch.bucketize(places, ends, right=True)[None]
        return None

    def _follow(self, given: Given, generation: Generation) -> None:
        given.generating = True
        decodes = given.role == "target" or not generation.translates
        if generation.ended is None or len(given.shape) != 2 or not decodes:
            return
        (batch, length), prompts = given.shape, generation.mask_for(given.shape[0])
        if self._args.mask_name and (over := generation.over(batch)) is not None:
            given.hints.append(lambda: ~over[:, None])
        if length > 1:  # drafts, or the whole text again
            return
        given.offset = generation.length - 1
        # A recurrent model is told nothing of earlier tokens, or of which were real.
        if not given.mask or given.mask.shape == given.shape:
            given.cached = given.offset
            if prompts is not None and not generation.translates and len(prompts) == batch:
                given.cached = given.offset - (prompts == 0).sum(1, keepdim=True)
