"""What a call's arguments say of one sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from eigenstream.worker.capture.positions.masks import AttentionMatrix, Cached, Mask


class OwnMask(NamedTuple):
    """What the user gave to `tap.masked`."""

    mask: Mask
    role: str | None


@dataclass
class Given:
    """A sequence, as one module's arguments describe it."""

    role: str
    shape: tuple[int, ...]  # of its positions, and usually batch×length
    # The tensors that hold it, the chief one first, each with the axes of its positions.
    inputs: list[tuple[Tensor, tuple[int, ...]]]
    mask: Mask | None = None
    cached: Cached = 0
    has_cache: bool = False
    offset: int | None = None  # how many positions came before, where the host knows
    generating: bool = False
    doubt: str = ""  # why no input can be said to follow its mask
    text: bool = False
    of_samples: bool = False  # it is an input's first axis, and says nothing of positions
    ids: Tensor | None = None
    labels: Tensor | None = None
    restarts: Callable[[], Tensor] | None = None  # whether each later position begins a document
    documents: Tensor | None = None  # each position's, in a packed row
    hints: list[Callable[[], Tensor]] = field(default_factory=list)  # other signs of what is real

    @property
    def separates_documents(self) -> bool:
        return isinstance(self.mask, AttentionMatrix) and self.restarts is None

    def part_of(self, mask: Mask) -> Mask | None:
        """What it takes of a user's mask, which may cover earlier and later positions too."""
        if mask.shape == self.shape and not (self.generating and self.offset):
            return mask
        continued = (self.has_cache or self.generating) and len(mask.shape) == len(self.shape) == 2
        if not continued or mask.shape[0] != self.shape[0]:
            return None
        first = int(self.cached) if self.offset is None else self.offset
        part = mask.values[:, first : first + self.shape[1]]
        return Mask(part) if part.shape == self.shape else None
