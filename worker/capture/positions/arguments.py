"""One call's arguments: its tensors, its masks and its cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from eigenstream.worker.capture.positions.labels import Unlabelled
from eigenstream.worker.capture.positions.masks import AttentionMatrix, Cached, Mask, PaddingMask
from eigenstream.worker.capture.positions.names import (
    MAIN,
    SOURCE,
    TARGET,
    Side,
    mask_names,
)
from eigenstream.worker.capture.positions.scopes import Scope, is_pretrained
from eigenstream.worker.capture.selection import USUAL_MASK


class Arguments:
    """Of a module that may be told of padding."""

    def __init__(self, scope: Scope, named: dict[str, Any], mask_name: str | None) -> None:
        self.scope, self.module, self.mask_name = scope, scope.module, mask_name
        self.config = getattr(scope.module, "config", None)
        self.named = {name: value for name, value in named.items() if value is not None}
        if (outputs := self.named.get("encoder_outputs")) is not None:
            self.named["encoder_outputs"] = outputs if isinstance(outputs, Tensor) else outputs[0]
        self.tensors = {n: x for n, x in self.named.items() if isinstance(x, Tensor)}
        self.tensors = {n: x for n, x in self.tensors.items() if not x.is_nested and x.ndim}
        self.translates = "decoder_input_ids" in {*scope.parameters, *named} or (
            "labels" in named and getattr(self.config, "is_encoder_decoder", False)
        )
        self.full: set[str] = set()  # masks that were found to leave nothing out
        self.obscure = ""  # why some padding cannot be read, if it cannot
        self.unplaced: list[tuple[Tensor, Unlabelled]] = []  # inputs that may hold some anywhere

    def mask_in(self, side: Side) -> str | None:
        if self.mask_name is None:
            return None
        known = self.mask_name in mask_names(USUAL_MASK) or side.prefix is None
        names = side.masks if known else (f"{side.prefix}{self.mask_name}", *side.masks)
        return next((name for name in names if name in self.named), None)

    def mask(self, side: Side) -> Mask | None:
        if (name := self.mask_in(side)) is None:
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
        elif values.ndim == 4 and not (values.is_floating_point() or self.is_transformers_layer()):
            self._give_up("its 4-D mask does not fit it: True may mean seen or hidden; use 2-D")
        elif name.endswith("key_padding_mask") and (name != self.mask_name or self._attention()):
            return PaddingMask(values)
        elif side is SOURCE and values.ndim == 4:  # the queries are another sequence's
            return AttentionMatrix(values[:, :, :1])
        elif side.role != "media" and values.ndim >= 4 - is_pretrained(self.module):
            return AttentionMatrix(values if values.ndim == 4 else values[:, None] != 0)
        else:
            return Mask(values)
        return None

    def resampled(self, mask: Mask, name: str) -> Mask:
        """A speech model's decoder gets the mask of the audio with the encoder's fewer frames."""
        owners = self.module, getattr(self.module, "encoder", None)
        shortened = (getattr(each, "_get_feat_extract_output_lengths", None) for each in owners)
        if name != "encoder_outputs" or not (shorten := next(filter(None, shortened), None)):
            return mask
        frames = self.tensors[name].shape[1]
        if len(mask.shape) != 2 or int(shorten(torch.tensor(mask.shape[1]))) != frames:
            return mask
        lengths = shorten(mask.values.sum(1, keepdim=True))
        return Mask(torch.arange(frames, device=lengths.device) < lengths)

    def _give_up(self, cause: str) -> None:
        self.obscure = cause
        self.unplaced += [(tensor, Unlabelled.LOST) for tensor in self.tensors.values()]

    def is_full(self, mask: str) -> bool:
        self.full |= {mask} if self.tensors[mask].all() else set()
        return mask in self.full

    def tokens(self, name: str) -> Tensor | None:
        tensor = self.tensors.get(name)
        whole = tensor is not None and tensor.dtype in (torch.int64, torch.int32)
        return tensor if tensor is not None and whole and tensor.ndim == 2 else None

    def time_first(self) -> bool:
        if is_pretrained(self.module):
            return False
        return (attention := self._attention()) is not None and not attention.batch_first

    def _attention(self) -> nn.MultiheadAttention | None:
        return next(
            (m for m in self.module.modules() if isinstance(m, nn.MultiheadAttention)), None
        )

    def is_transformers_layer(self) -> bool:
        """Or a model that is made of them."""
        return any(type(m).__module__.startswith("transformers") for m in self.module.modules())

    def has_cache(self, side: Side) -> bool:
        decodes = side is TARGET or (side is MAIN and not self.translates)
        return decodes and any(hasattr(value, "get_seq_length") for value in self.named.values())

    def cached(self) -> tuple[Cached, int | None]:
        """How many positions the cache holds, and the same if the host knows it."""
        cache = next(value for value in self.named.values() if hasattr(value, "get_seq_length"))
        if isinstance(length := cache.get_seq_length(), Tensor):
            # Transformers 4 counts only keys that are not zero, but gives the positions too.
            length = self.tensors.get("cache_position", length[None])[0]
            return length.clone(), None  # the model adds to it
        # A static cache's mask may go on past the new positions, though it holds none yet.
        static = getattr(cache, "is_compileable", False)
        return torch.tensor(length, device="cpu") if static else int(length), int(length)
