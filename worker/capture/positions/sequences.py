"""One sequence of a model's call: which of its positions are real, and which of those are rows."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.heads.targets import IGNORED_LABEL
from eigenstream.core.transfers import to_device
from eigenstream.worker.capture.positions.given import Given, OwnMask
from eigenstream.worker.capture.positions.labels import Grid, common_device
from eigenstream.worker.capture.positions.masks import Mask
from eigenstream.worker.capture.positions.routes import Layout
from eigenstream.worker.capture.selection import Selection

Flags = Tensor | None  # None stands for all true
Parents = tuple[tuple["Sequence", Layout], ...]


def all_of(flags: Iterable[Flags]) -> Flags:
    found = [each for each in flags if each is not None]
    device = common_device(found)
    return reduce(operator.and_, (to_device(each, device) for each in found)) if found else None


@dataclass(eq=False)
class Sequence:
    """Its flags are batch×length, and are worked out once, when a layer first needs them.

    A model within a model describes its input again, and may know more or less of it. So a
    sequence also inherits from its `parents`, which the outer models described.
    """

    grid: Grid
    given: Given
    selection: Selection
    own_mask: OwnMask | None
    parents: Parents = ()

    @property
    def role(self) -> str:
        return self.given.role or next((parent.role for parent, _ in self.parents), "")

    @cached_property
    def masked(self) -> bool:
        """Whether it may hold padding."""
        shown = self.given.mask is not None or bool(self.given.hints)
        return shown or any(parent.masked for parent, _ in self.parents)

    @cached_property
    def takes_own_mask(self) -> bool:
        return bool(self._own) or any(parent.takes_own_mask for parent, _ in self.parents)

    @cached_property
    def real(self) -> Flags:
        given = self.given
        shown = given.mask.real(self.grid.length, given.cached) if given.mask else None
        inherited = self._inherited(lambda parent: parent.real)
        return self._whole(all_of([shown, *(hint() for hint in given.hints), inherited]))

    @cached_property
    def offered(self) -> Flags:
        """The real positions that the user's own mask lets through."""
        if self._own:
            return all_of([self.real, self._own.real(self.grid.length, 0)])
        if not self.takes_own_mask:
            return self.real
        return self._whole(all_of([self.real, self._inherited(lambda parent: parent.offered)]))

    @cached_property
    def kept(self) -> Flags:
        """The positions that are rows."""
        return self._whole(all_of([self.offered, self._later, self._by_token, self._by_loss]))

    def padded_only_after(self) -> bool:
        """Whether no real position follows padding, along any axis. It waits for the device."""
        if self.real is None:
            return True
        flags = self.real.reshape(self.given.shape).to(torch.int8)
        return not any((flags.diff(dim=axis) > 0).any() for axis in range(1, flags.ndim))

    @cached_property
    def packed(self) -> Tensor | None:
        """Whether some row holds several documents. None if nothing could show that."""
        given = self.given
        if len(given.shape) != 2 or (self._starts is None and not given.separates_documents):
            return None
        firsts = all_of([self._places() == 0, self.real])
        return None if firsts is None else (firsts.sum(1) > 1).any()

    @cached_property
    def is_text(self) -> bool:
        return self.given.text or any(parent.is_text for parent, _ in self.parents)

    @cached_property
    def _own(self) -> Mask | None:
        own = self.own_mask
        applies = own and own.role in (None, self.role) and not self.given.doubt
        return self.given.part_of(own.mask) if own and applies else None

    @cached_property
    def _by_token(self) -> Flags:
        if not (self.selection.skip_tokens and self.is_text):
            return None
        if (ids := self.given.ids) is not None:
            skipped = to_device(torch.tensor(self.selection.skip_tokens, device="cpu"), ids.device)
            return (ids[..., None] != skipped).all(-1)  # `isin` may wait for the device
        if not self.parents:
            raise InputError("skip_tokens needs token ids, and this forward has only embeddings")
        return self._inherited(lambda parent: parent._by_token)

    @cached_property
    def _by_loss(self) -> Flags:
        if not (self.selection.loss_only and self.is_text) or self.role == "source":
            return None
        if self.given.labels is not None:
            return self.given.labels != IGNORED_LABEL
        if not self.parents:
            raise InputError(
                "loss_only needs a label for each token; pass labels, or loss_only=False"
            )
        return self._inherited(lambda parent: parent._by_loss)

    @cached_property
    def _later(self) -> Flags:
        """Past a document's first tokens, here and before an outer model added a soft prompt."""
        first = self.selection.skip_first
        return all_of([self._places() >= first, self._later_unprompted]) if first else None

    @cached_property
    def _later_unprompted(self) -> Flags:
        def outer(parent: Sequence) -> Flags:
            own, given = self.given.mask, parent.given
            prompted = (
                own and given.mask and given.mask.shape != own.shape and given.shape[1:] > (1,)
            )
            return parent._later if prompted and parent.is_text else parent._later_unprompted

        return self._inherited(outer)

    def _earlier(self) -> Tensor | int:
        """The cached positions that the user's mask lets through."""
        given, own = self.given, self.own_mask
        covered = own and given.offset and own.mask.shape[1:] >= (given.offset + self.grid.length,)
        return (
            (own.mask.values[:, : given.offset] != 0).sum(1, True)
            if own and covered
            else given.cached
        )

    def _places(self) -> Tensor:
        """How many real positions come before each in its document."""
        given, length = self.given, self.grid.length
        if len(given.shape) != 2:
            raise InputError(f"its positions are {given.shape}, so it has no first tokens to skip")
        if given.mask:
            counts = given.mask.counts(length, given.cached)
        elif self.real is not None:
            counts = self.real.cumsum(1) + given.cached
        elif self._starts is None and self.offered is not None:  # it stands for a padding mask
            counts = self.offered.cumsum(1) + self._earlier()
        else:
            device = given.cached.device if isinstance(given.cached, Tensor) else "cpu"
            counts = torch.arange(1, length + 1, device=device)[None] + given.cached
        if (starts := self._starts) is None or given.separates_documents:
            return counts - 1
        device = common_device([counts, starts])
        counts, starts = to_device(counts, device), to_device(starts, device)
        return counts - 1 - torch.where(starts, counts - 1, 0).cummax(1).values

    @cached_property
    def _starts(self) -> Flags:
        """Where a packed row begins another document."""
        given, starts = self.given, []
        if given.restarts:
            starts.append(given.restarts())
        numbers = given.documents
        if numbers is None and given.mask:
            numbers = given.mask.documents(self.grid.length, given.cached)
        if numbers is not None:
            starts.append(numbers.diff(dim=1) > 0)
        if (continues := all_of(~each for each in starts)) is None:
            return None
        found = torch.nn.functional.pad(~continues, (1, 0))
        return all_of([found, self.real])

    def _inherited(self, flags_of: Callable[[Sequence], Flags]) -> Flags:
        """What an outer model adds to its input, such as a soft prompt, is real."""
        shape, found = self.given.shape, []
        for parent, layout in self.parents:
            if (flags := flags_of(parent)) is not None:
                found.append(layout.take(flags, shape, True).expand(shape).reshape(self.grid[1:]))
        return all_of(found)

    def _whole(self, flags: Flags) -> Flags:
        return None if flags is None else flags.expand(self.grid[1:])
