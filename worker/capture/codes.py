"""A stream's features: its channels, or their codes in a subspace."""

from collections.abc import Mapping

import torch
from torch import Tensor

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.core.linalg.blocks import centred_codes
from eigenstream.core.linalg.precision import working_type
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.transfers import to_device

Subspaces = Mapping[str, Subspace | None]  # by stream; None keeps its channels as they are


class Coder:
    """Keeps each subspace where the rows are, so that no hook has to copy it there."""

    def __init__(self, subspaces: Subspaces | None) -> None:
        self._subspaces = subspaces
        self._placed: dict[tuple[str, torch.device, torch.dtype], list[Tensor]] = {}

    def features(self, name: str, rows: Tensor) -> Tensor:
        """They share no memory with the rows, which the model may yet change in place."""
        if (subspace := self._subspace(name)) is None:
            return rows.clone(memory_format=torch.contiguous_format)
        if subspace.width != (width := rows.shape[1]):
            raise InputError(f"{name!r} has width {width}, and its subspace {subspace.width}")
        key = name, rows.device, (dtype := working_type(rows.dtype))
        if key not in self._placed:
            parts = subspace.mean, subspace.components
            self._placed[key] = [to_device(part.to(dtype), rows.device) for part in parts]
        return centred_codes(rows, *self._placed[key])

    def _subspace(self, name: str) -> Subspace | None:
        if self._subspaces is None:
            return None
        if name not in self._subspaces:
            raise InputError(
                f"subspace= has {listed(list(self._subspaces)) or 'nothing'}, and none for "
                f"{name!r}; map that to None to probe all its channels"
            )
        return self._subspaces[name]
