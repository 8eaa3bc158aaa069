"""The flags of recent forwards, for activation checkpointing, which runs their layers again."""

from collections import defaultdict, deque
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from eigenstream.core.errors import InputError

_KEPT = 256  # runs of one layer before a backward


def autograd_clock() -> int:
    """The number that the next node of this thread's graph will get."""
    return int(torch._C._autograd._get_sequence_nr())


class _Run(NamedTuple):
    began: int  # the clock at the start of its model's call
    at: int
    shape: torch.Size | None
    flags: Tensor | None


class History:
    """Several forwards may come before one backward. The node that is running says which it is."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, deque[_Run]] = defaultdict(partial(deque, maxlen=_KEPT))

    def note(self, key: Hashable, tensor: Tensor, flags: Tensor | None, began: int | None) -> None:
        """`began` is None outside a model's call, and negative in one with no gradients."""
        if began is None or began >= 0:
            shape = None if tensor.is_nested else tensor.shape
            self._runs[key].append(_Run(began or 0, autograd_clock(), shape, flags))

    def recall(self, key: Hashable, tensor: Tensor) -> Tensor | None:
        node = torch._C._current_autograd_node()._sequence_nr()
        runs = [run for run in self._runs[key] if run.shape == tensor.shape and run.began <= node]
        if not runs:
            raise InputError(f"a layer ran over {_KEPT} times before this checkpointed backward")
        return max(runs, key=lambda run: (run.began, -abs(run.at - node))).flags
