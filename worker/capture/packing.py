"""Padding that shows only when a forward packs its sequences, as for an LSTM."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.worker.capture.positions.call import Call
from eigenstream.worker.capture.positions.locations import Location
from eigenstream.worker.capture.positions.rows import Shape


@dataclass(frozen=True)
class Unmasked:
    """A layer with several rows for each sample, which no mask has told of any padding."""

    shape: Shape  # of its own positions
    grid: Shape | None  # of its targets, if they are for each position

    @classmethod
    def of(
        cls, call: Call, location: Location, shape: Shape, per_position: bool
    ) -> Unmasked | None:
        """None for any other layer."""
        sequences = call.sequences if call.twin else location.lineage
        told = call.selection.mask is None or call.own_mask or any(x.masked for x in sequences)
        if told or math.prod(shape) <= location.shape[0]:
            return None
        return cls(shape, location.shape if per_position else None)

    def check(self, call: Call, entries: Tensor) -> None:
        """After the forward, given the entries among the targets that its rows took."""
        packings = call.packings()
        padded = any(each.lengths[-1] < each.steps for each in packings)
        if padded and not any(self._within(each.lengths, entries) for each in packings):
            raise InputError(
                "the model packs sequences by their lengths, and this layer would count their "
                "padding; give the mask with probes.masked(...), or pass mask=None if it has none"
            )

    def _within(self, lengths: list[int], entries: Tensor) -> bool:
        """Whether it holds just the packed steps, or else its targets skip all the others."""
        unpadded = len(self.shape) == 1 or lengths[0] == lengths[-1]
        if unpadded and math.prod(self.shape) == sum(lengths):
            return True
        if self.grid is None or len(self.grid) != 2:
            return False
        used = torch.zeros(self.grid, dtype=torch.bool, device="cpu")
        used.view(-1)[entries] = True
        steps = torch.arange(1, max(self.grid) + 1, device="cpu")
        for flags in (used, used.T):  # the input may begin with time
            ends = sorted((flags * steps[: flags.shape[1]]).amax(1).tolist(), reverse=True)
            if len(ends) == len(lengths) and all(map(int.__le__, ends, lengths)):
                return True
        return False
