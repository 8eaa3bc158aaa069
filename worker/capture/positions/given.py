"""What a call's arguments say of one sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from eigenstream.worker.capture.positions.masks import AttentionMatrix, Cached, Mask

IGNORED_LABEL = -100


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
    text: bool = False
    ids: Tensor | None = None
    labels: Tensor | None = None
    position_ids: Tensor | None = None
    documents: Tensor | None = None  # each position's, in a packed row
    hints: list[Callable[[], Tensor]] = field(default_factory=list)  # other signs of what is real

    @property
    def separates_documents(self) -> bool:
        return isinstance(self.mask, AttentionMatrix) and self.position_ids is None

    def fits(self, mask: Mask) -> bool:
        return mask.fits(self.shape, self.has_cache)
