"""Which positions of an activation are rows: not padding, and not a sequence's first tokens."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from threading import Thread, current_thread, main_thread
from typing import Any

import torch
from torch import Tensor, nn

from eigenstream.core.errors import InputError
from eigenstream.core.transfers import Reading, to_device
from eigenstream.worker.capture.hooks import Hooks, eagerly


@dataclass(frozen=True)
class Call:
    """What the enclosing model was called with."""

    mask: Any = None
    tokens: tuple[int, ...] | None = None  # the shape of its token ids
    cached: int = 0  # earlier positions, which its key-value cache holds
    negative: Reading | None = None  # whether the mask has values below zero, as additive ones do

    @classmethod
    def of(
        cls,
        parameters: Sequence[str],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        name: str | None,
    ) -> Call:
        """From the names of the model's parameters, its arguments, and the name of its mask."""
        given = dict(zip(parameters, args, strict=False)) | dict(kwargs)
        if len(args) == 1 and isinstance(args[0], Mapping):  # model(batch)
            given |= args[0]
        # An encoder-decoder's own layers, such as its output layer, follow the decoder.
        name = f"decoder_{name}" if f"decoder_{name}" in parameters else name
        ids = given.get("input_ids")
        tokens = tuple(ids.shape) if isinstance(ids, Tensor) else None
        caches = (value for value in given.values() if hasattr(value, "get_seq_length"))
        cached = next((int(cache.get_seq_length()) for cache in caches), 0)
        return replace(cls.masked_by(given.get(name or "")), tokens=tokens, cached=cached)

    @classmethod
    def masked_by(cls, mask: Any) -> Call:
        """The mask's check starts now, so that no hook has to wait for the layers before it."""
        real = isinstance(mask, Tensor) and mask.is_floating_point()
        return cls(mask, negative=Reading((mask < 0).any()) if real else None)


class Masks:
    """Follows the calls of the models around some modules, to tell which positions count."""

    def __init__(
        self,
        hooks: Hooks,
        modules: Mapping[str, nn.Module],
        names: Sequence[str],
        skip_first: int,
        mask_name: str | None = "attention_mask",
    ) -> None:
        self._hooks, self._skip_first, self._mask_name = hooks, skip_first, mask_name
        self._owners = {name: modules[_owner_of(name, modules)] for name in names}
        # By thread, since several may run one model. The main thread's serve any that has none.
        self._calls: dict[tuple[Thread, nn.Module], Call] = {}
        self._own: dict[Thread, Call] = {}
        for owner in set(self._owners.values()):
            parameters = list(inspect.signature(owner.forward).parameters)
            hooks.add(owner, "input", eagerly(partial(self._enter, owner, parameters)))

    def forget_after_each_call(self) -> None:
        """So that a module run on its own gets no earlier mask. Call it after adding hooks."""
        for owner in set(self._owners.values()):
            self._hooks.add(owner, "output", eagerly(partial(self._leave, owner)))

    @contextmanager
    def replaced(self, mask: Tensor) -> Iterator[None]:
        """Use this mask instead of the model's."""
        before, self._own[thread] = self._own.get(thread := current_thread()), Call.masked_by(mask)
        try:
            yield
        finally:
            del self._own[thread]
            self._own |= {} if before is None else {thread: before}

    def keep(self, name: str, tensor: Tensor) -> Tensor | None:
        """A flat mask over the positions of a tensor with its channels last, or None for all."""
        thread, main, owner = current_thread(), main_thread(), self._owners[name]
        call = self._calls.get((thread, owner)) or self._calls.get((main, owner), Call())
        if (own := self._own.get(thread, self._own.get(main))) is not None:
            call = replace(call, mask=own.mask, negative=own.negative)
        elif call.mask is None and not self._skip_first:
            return None
        keep = _rows_to_keep(name, tensor.shape[:-1], call, self._skip_first)
        return to_device(keep, tensor.device)

    def _enter(self, owner: nn.Module, parameters: Sequence[str], given: Any) -> None:
        args, kwargs = given
        self._calls[current_thread(), owner] = Call.of(parameters, args, kwargs, self._mask_name)

    def _leave(self, owner: nn.Module, _: Any) -> None:
        self._calls.pop((current_thread(), owner), None)


def _owner_of(name: str, modules: Mapping[str, nn.Module]) -> str:
    """The model whose mask fits this module: the nearest Hugging Face model around it, or the root.

    An encoder and its decoder each get their own mask that way.
    """
    while name and not hasattr(modules[name], "main_input_name"):
        name = name.rpartition(".")[0]
    return name


def _rows_to_keep(name: str, shape: torch.Size, call: Call, skip_first: int) -> Tensor:
    mask = call.mask
    if mask is None:
        batch = tuple(shape) if len(shape) == 2 else call.tokens
        if batch is None or len(batch) != 2:
            raise InputError(
                f"{name!r} has positions {tuple(shape)}, so it has no first tokens to skip"
            )
        mask = torch.ones(batch[0], call.cached + batch[1], dtype=torch.bool)
    if not isinstance(mask, Tensor) or (call.negative and call.negative.get()):
        raise InputError(
            f"the mask for {name!r} is not a tensor of ones for rows and zeros for padding"
        )
    keep = mask != 0
    if keep.ndim == 2:
        if shape == keep.shape[:1]:  # one row for each sequence, as after pooling
            return keep.any(1)
        if skip_first:
            keep &= keep.cumsum(1) > skip_first
        if call.cached and shape != keep.shape:
            keep = keep[:, call.cached :]
        if shape == (keep.numel(),):
            return keep.flatten()
    if keep.shape == shape[: keep.ndim] and keep.ndim in (1, len(shape)):
        return keep.view(*keep.shape, *[1] * (len(shape) - keep.ndim)).expand(shape).flatten()
    raise InputError(
        f"a mask of shape {tuple(mask.shape)} does not fit {name!r}, whose positions are "
        f"{tuple(shape)}; pass one that does with tap.masked(...)"
    )
