"""Reading a mask, in each of the forms that models take one. Nothing here drains a device."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.transfers import Reading, to_device

Cached = int | Tensor  # the earlier positions that a cache holds; a static one counts on the device
_BLOCKED = -1e3  # an additive mask is far below this where attention is forbidden


class Mask:
    """Ones for a sequence's real positions, and zeros for its padding."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.shape = values, tuple(values.shape)
        # The check starts now, so that no hook has to wait for the layers before it.
        self._wrong = Reading(self._misread().any()) if values.is_floating_point() else None

    def fits(self, shape: tuple[int, ...], cached: bool) -> bool:
        """With a cache it may cover the earlier positions too."""
        if cached and len(shape) == len(self.shape) == 2:
            return self.shape[0] == shape[0] and self.shape[1] >= shape[1]
        return self.shape == shape

    def real(self, length: int, cached: Cached) -> Tensor:
        """batch×length."""
        self._check()
        return self._own(self._flags(), length, cached)

    def counts(self, length: int, cached: Cached) -> Tensor:
        """The real positions up to and including each one."""
        flags = self._flags()
        counts = self._own(flags.cumsum(1), length, cached)
        return counts + _like(cached, counts) if flags.shape[1] == length else counts

    def documents(self, length: int, cached: Cached) -> Tensor | None:
        """Some collators number the documents of a packed row in its mask."""
        numbered = self.values.ndim == 2 and self.values.dtype in (torch.int32, torch.int64)
        return self._own(self.values, length, cached) if numbered else None

    def _flags(self) -> Tensor:
        return self.values.reshape(self.shape[0], math.prod(self.shape[1:])) != 0

    def _misread(self) -> Tensor:
        return self.values < 0

    def _refusal(self) -> InputError:
        cause = "its mask is not ones for rows and zeros for padding; mask=None ignores it"
        return InputError(cause)

    def _check(self) -> None:
        if self._wrong and self._wrong.get():
            raise self._refusal()

    @staticmethod
    def _own(values: Tensor, length: int, cached: Cached) -> Tensor:
        spare = values.shape[1] - length
        if not spare or isinstance(cached, int):
            first = min(spare, cached) if spare and cached else spare
            return values[:, first : first + length]
        return values.index_select(1, _columns(values, length, cached))


class PaddingMask(Mask):
    """torch's own `key_padding_mask`: True, or −∞, for padding."""

    def documents(self, length: int, cached: Cached) -> None:
        return None

    def _flags(self) -> Tensor:
        return ~super()._flags()

    def _misread(self) -> Tensor:
        return (self.values != 0) & (self.values > _BLOCKED)

    def _refusal(self) -> InputError:
        return InputError("its key_padding_mask must be flags, or 0 for rows and −∞ for padding")


class AttentionMatrix(Mask):
    """batch×heads×queries×keys, as flags or additive. A position is real if it can see itself."""

    def fits(self, shape: tuple[int, ...], cached: bool) -> bool:
        batch, _, queries, keys = self.shape
        fitting = len(shape) == 2 and batch in (1, shape[0]) and queries in (1, shape[1])
        return fitting and (keys >= shape[1] if cached else keys == shape[1])

    def real(self, length: int, cached: Cached) -> Tensor:
        self._check()
        rows = self.values[:, 0].expand(-1, length, -1)
        own = _columns(rows, length, cached).expand(len(rows), -1)
        return self._allowed(rows.gather(2, own[..., None])[..., 0])

    def counts(self, length: int, cached: Cached) -> Tensor:
        """Only those of its own document, since it sees no others."""
        seen = self._allowed(self.values[:, 0])
        keys = torch.arange(seen.shape[2], device=seen.device)
        return (seen & (keys <= _columns(seen, length, cached)[:, None])).sum(2)

    def _allowed(self, values: Tensor) -> Tensor:
        return values > _BLOCKED if values.is_floating_point() else values != 0

    def _misread(self) -> Tensor:
        return self.values > 0

    def _refusal(self) -> InputError:
        return UnfitMask(self.shape, "in floating point it must add 0 or −∞ to the scores")


class UnfitMask(InputError):
    """A mask that cannot be laid on a layer's positions."""

    def __init__(self, shape: tuple[int, ...], cause: str) -> None:
        super().__init__(f"a mask of shape {shape} does not fit it: {cause}")


def _columns(values: Tensor, length: int, cached: Cached) -> Tensor:
    """Where the new positions lie along the last axis. A full sliding window ends with them."""
    spare, new = values.shape[-1] - length, torch.arange(length, device=values.device)
    if isinstance(cached, int):
        return new + min(cached, spare)
    return new + to_device(cached, values.device).clamp_max(spare)


def _like(cached: Cached, values: Tensor) -> Cached:
    return cached if isinstance(cached, int) else to_device(cached, values.device)
