"""`Accumulator`: a worker's side of a method, which turns batches of rows into statistics."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.devices import load_solvers, moved
from eigenstream.core.linalg.precision import isolated, refuse_non_finite


@dataclass(frozen=True)
class Batch:
    """Rows to learn from. By default they are consecutive, oldest first, and must be finite."""

    rows: Tensor
    targets: Any = None  # one for each row, if the method takes any
    mask: Tensor | None = None  # true for the rows that count
    shuffled: bool = False  # a fair sample of all the rows, as every other batch will be
    at_once: bool = False  # all of one age, as from one forward of a model
    strict: bool = True  # whether a row that is not finite is refused, or only dropped
    finite: bool = False  # known to be so, which spares a wait for the device
    weights: Tensor | None = None  # from `checked_weights`; a row of weight zero is no row


class Accumulator[Statistics](ABC):
    """Keeps statistics of every row so far, in space that does not grow with the rows.

    Subclasses rebind their attributes and never change a tensor in place. So `copy.copy` gives a
    view that another thread can `snapshot`, and a refused batch is undone by rebinding.

    The statistics are a frozen dataclass with a `count` of rows and a `weight`, which is that count
    less what has faded.
    """

    count = 0
    dropped = 0  # rows left out because they were not finite
    gradient: Any = None  # of the latest rows at the live model, for methods that take one
    device: torch.device | None = None  # of the latest batch

    def add(self, batch: Batch, live: Any = None) -> None:
        """Take in a batch on its own device, or else raise and stay unchanged.

        `live` is the newest model that this worker has heard of.
        """
        before, dropped, device = vars(self).copy(), self.dropped, batch.rows.device
        try:
            with isolated():
                if device != self.device:
                    load_solvers(device)
                    self.__dict__ = {name: moved(part, device) for name, part in before.items()}
                    self.device, self.gradient = device, before.get("gradient")  # not a new one
                self._add(batch, live)
            if self.dropped > dropped and batch.strict:
                refuse_non_finite(batch.rows)
        except BaseException:
            self.__dict__ = before
            raise

    @abstractmethod
    def _add(self, batch: Batch, live: Any) -> None:
        """`add`, with this accumulator's tensors already on the batch's device."""

    @abstractmethod
    def fade(self, rows: int) -> None:
        """Grow older by the rows that other workers have given the stream."""

    @abstractmethod
    def snapshot(self) -> Statistics:
        """The statistics of every row so far. It changes nothing, and may take a while."""

    def glance(self) -> Statistics:
        """A `snapshot` for this process's own use. It may be larger, where that saves work."""
        return self.snapshot()

    @property
    def unsettled(self) -> bool:
        """Whether the last batch is only begun. `dropped` then lacks it, and `count` waits."""
        return False

    def settle(self) -> None:  # noqa: B027
        """Finish that batch, and free its copy. It waits for the work queued in `add`, no more."""

    @abstractmethod
    def restore(self, statistics: Statistics) -> None:
        """Begin from an earlier snapshot. Call it before any rows."""
