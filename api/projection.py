"""`Projection`: a subspace as a layer, frozen or following the training."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from eigenstream.basis_sync import BasisSync
from eigenstream.core.errors import InputError
from eigenstream.core.linalg.decompose import descending_eigh
from eigenstream.core.linalg.precision import isolated, working_type
from eigenstream.core.subspace.methods import subspace_method
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.core.subspace.tracking import LiveBasis
from eigenstream.core.transfers import to_device
from eigenstream.proto.streams import StreamSpec
from eigenstream.runtime.local import GroupCoordinator
from eigenstream.runtime.ranks import RankGroup
from eigenstream.runtime.server import ServerCoordinator
from eigenstream.worker.capture.hooks import eagerly
from eigenstream.worker.client.uplink import BRISK

# A layer in training moves quickly, so by default the basis forgets quickly and steps fully.
HALF_LIFE = 16  # rows for each component
GAIN = 1.0
_MODES = ("encode", "reconstruct", "whiten")


@dataclass(frozen=True)
class Code:
    """Codes with the basis that made them. Those of one version share its tensors."""

    values: Tensor
    version: int
    basis: Tensor
    mean: Tensor


torch.serialization.add_safe_globals([Code])


class Projection(nn.Module):
    """Encodes, reconstructs or whitens the last axis. The basis is a buffer: no optimiser sees it.

    `Projection(subspace)` is frozen. `Projection.live(width, rank)` learns its subspace.
    """

    basis: Tensor
    mean: Tensor
    whitening: Tensor
    version: Tensor
    _sync: BasisSync | None = None  # a frozen layer has none
    # The version that `sync` last gave, and its buffer, which it would take a wait to read.
    _synced: tuple[int, Tensor | None] = 0, None

    def __init__(self, subspace: Subspace, mode: str = "encode") -> None:
        super().__init__()
        if mode not in _MODES:
            raise InputError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
        self.mode = mode
        self._stored: Code | None = None
        self.register_buffer("basis", subspace.components.clone())
        self.register_buffer("mean", subspace.mean.clone())
        self.register_buffer("whitening", subspace.whitening().diag().to(self.basis))
        self.register_buffer("version", torch.zeros((), dtype=torch.long))

    @classmethod
    def live(
        cls,
        width: int,
        rank: int,
        mode: str = "encode",
        *,
        center: bool = True,
        half_life: float | None = None,
        max_age: float | None = None,
        method: str = "auto",
        rule: str = "summary",
        step: float | None = None,
        server: str | None = None,
        job: str | None = None,
        stream: str = "data",
        pool_ranks: bool = True,
        timeout: float = 180.0,
    ) -> Projection:
        """A layer that feeds its inputs to a stream in training mode, and moves at each `sync()`.

        `half_life` is in rows of the whole stream, and is 16·rank by default. The other
        arguments are as for `attach`.
        """
        half_life = HALF_LIFE * rank if half_life is None else half_life
        step = GAIN if step is None and rule == "summary" else step
        options = SubspaceOptions(rank, None, method, center, rule, step, half_life, max_age)
        start = LiveBasis.start(settings := options.resolve(width))
        layer = cls(Subspace(start.basis, start.mean, start.gram.diagonal(), 0.0, 0), mode)
        ranks = RankGroup(pool_ranks, timeout)
        coordinator = (
            ServerCoordinator(ranks, server, job, BRISK) if server else GroupCoordinator(ranks)
        )
        layer._sync = BasisSync(StreamSpec(stream, subspace_method(settings)), coordinator)
        return layer

    def forward(self, rows: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` marks the positions that a live layer learns from. All of them are projected."""
        codes = self._codes(rows)
        if self._sync is not None and self.training:
            eagerly(self._sync.feed_with)(rows, mask, codes)
        if self.mode == "reconstruct":
            return _rows_of(codes, self.basis, self.mean).to(rows.dtype)
        if self.mode == "whiten":
            with _no_autocast(rows):
                codes = codes @ self.whitening.to(codes.dtype)
        return codes.to(rows.dtype) if rows.is_floating_point() else codes

    def encode(self, rows: Tensor) -> Code:
        """Codes to store. `decode` reads them rightly however far the layer has moved since."""
        if self._stored is None or self._stored.basis.device != self.basis.device:
            basis, mean = self.basis.clone(), self.mean.clone()
            self._stored = Code(mean[:0], int(self.version), basis, mean)
        return replace(self._stored, values=self._codes(rows))

    @staticmethod
    def decode(code: Code) -> Tensor:
        return _rows_of(code.values, code.basis, code.mean)

    def sync(self) -> int:
        """Take the newest basis, and return its version. Call it after the optimiser's step.

        With several ranks it is a collective call, and all get the same version. It never waits
        for the server. Between a forward and its backward, it leaves the basis as it is.
        """
        known, buffer = self._synced
        version = known if buffer is self.version else int(self.version)
        if self._sync and (live := self._sync.newer(self.basis)):
            self.basis, self.mean = _copy(live.basis, self.basis), _copy(live.mean, self.mean)
            if self.mode == "whiten":
                self.whitening = _copy(_inverse_root(live.gram), self.whitening)
            version += 1
            self.version = _copy(torch.tensor(version, device="cpu"), self.version)
            self._synced, self._stored = (version, self.version), None
        return version

    def close(self) -> None:
        """Freeze the layer, and leave its server if it has one."""
        if self._sync:
            self._sync.coordinator.close()
        self._sync = None

    def extra_repr(self) -> str:
        rank, width = self.basis.shape
        return f"{width}, {rank}, mode={self.mode!r}, live={self._sync is not None}"

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._stored, self._synced = None, (0, None)

    def _codes(self, rows: Tensor) -> Tensor:
        if rows.shape[-1] != self.basis.shape[1]:
            raise InputError(f"the rows have width {rows.shape[-1]}, not {self.basis.shape[1]}")
        dtype = working_type(rows.dtype)
        with _no_autocast(rows):
            return nn.functional.linear(rows.to(dtype) - self.mean.to(dtype), self.basis.to(dtype))


@isolated()
def _copy(values: Tensor, like: Tensor) -> Tensor:
    """A new tensor, not a copy into the old: a graph or a Code may still hold that."""
    return to_device(values.to(like.dtype, copy=True), like.device)


def _no_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Half-precision products would blur the codes beside a large mean."""
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _rows_of(codes: Tensor, basis: Tensor, mean: Tensor) -> Tensor:
    dtype = working_type(codes.dtype)
    with _no_autocast(codes):
        return nn.functional.linear(codes.to(dtype), basis.to(dtype).T, mean.to(dtype))


@isolated()
def _inverse_root(gram: Tensor) -> Tensor:
    """The symmetric whitening, which turns the codes least. Directions with no variance give 0."""
    values, vectors = descending_eigh(gram)
    return vectors.T * torch.where(values > 1e-10 * values[0], values.rsqrt(), 0) @ vectors
