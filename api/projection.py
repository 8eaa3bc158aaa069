"""`Projection`: a subspace as a layer, frozen or following the training."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from eigenstream.core.errors import InputError
from eigenstream.core.linalg.decompose import descending_eigh
from eigenstream.core.linalg.precision import precise, working_type
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.tracking import LiveBasis
from eigenstream.follower import BasisSync
from eigenstream.peers import RankGroup
from eigenstream.proto.streams import StreamSpec
from eigenstream.session import Session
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

    def __init__(self, subspace: Subspace, mode: str = "encode") -> None:
        super().__init__()
        if mode not in _MODES:
            raise InputError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
        self.mode = mode
        self._follower: BasisSync | None = None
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
        settings = SubspaceSettings(
            width,
            rank,
            None,
            method,
            center,
            rule=rule,
            step=step,
            half_life=half_life,
            max_age=max_age,
        )
        start = LiveBasis.start(settings)
        layer = cls(Subspace(start.basis, start.mean, start.gram.diagonal(), 0.0, 0), mode)
        session = Session(server, job, BRISK) if server else None
        layer._follower = BasisSync(
            StreamSpec(stream, settings), session, RankGroup(pool_ranks, timeout)
        )
        return layer

    def forward(self, rows: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` marks the positions that a live layer learns from. All of them are projected."""
        codes = self._codes(rows)
        if self._follower is not None and self.training:
            eagerly(self._follower.feed_with)(rows, mask, codes)
        if self.mode == "reconstruct":
            return _rows_of(codes, self.basis, self.mean).to(rows.dtype)
        if self.mode == "whiten":
            with _no_autocast(rows):
                codes = codes @ self.whitening.to(codes.dtype)
        narrower = codes.dtype is not rows.dtype and rows.is_floating_point()
        return codes.to(rows.dtype) if narrower else codes

    def encode(self, rows: Tensor) -> Code:
        """Codes to store. `decode` reads them rightly however far the layer has moved since."""
        if self._stored is None or self._stored.basis.device != self.basis.device:
            self._stored = Code(
                rows[:0].clone(), int(self.version), self.basis.clone(), self.mean.clone()
            )
        return replace(self._stored, values=self._codes(rows))

    @staticmethod
    def decode(code: Code) -> Tensor:
        return _rows_of(code.values, code.basis, code.mean)

    def sync(self) -> int:
        """Take the newest basis, and return its version. Call it after the optimiser's step.

        With several ranks it is a collective call, and all get the same version. It never waits
        for the server. Between a forward and its backward, it leaves the basis as it is.
        """
        if self._follower and (live := self._follower.newer(self.basis)) is not None:
            # New tensors, not copies into the old: a graph or a Code may still hold those.
            self.basis, self.mean = (
                live.basis.to(self.basis, copy=True),
                live.mean.to(self.mean, copy=True),
            )
            if self.mode == "whiten":
                self.whitening = _inverse_root(live.gram).to(self.whitening)
            self.version, self._stored = self.version + 1, None
        return int(self.version)

    def close(self) -> None:
        """Freeze the layer, and leave its server if it has one."""
        if self._follower and self._follower.session:
            self._follower.session.close()
        self._follower = None

    def extra_repr(self) -> str:
        rank, width = self.basis.shape
        return f"{width}, {rank}, mode={self.mode!r}, live={self._follower is not None}"

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._stored = None

    def _codes(self, rows: Tensor) -> Tensor:
        # For a few rows, looking the buffers up as attributes and casting them doubles the time.
        buffers: dict[str, Any] = self._buffers
        basis, mean = buffers["basis"], buffers["mean"]
        if rows.shape[-1] != basis.shape[1]:
            raise InputError(f"the rows have width {rows.shape[-1]}, not {basis.shape[1]}")
        plain = rows.dtype is basis.dtype is mean.dtype is torch.float32
        if plain and not torch._C._is_any_autocast_enabled():
            return nn.functional.linear(rows - mean, basis)
        dtype = working_type(rows.dtype)
        with _no_autocast(rows):
            return nn.functional.linear(rows.to(dtype) - mean.to(dtype), basis.to(dtype))


def _no_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Half-precision products would blur the codes beside a large mean."""
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _rows_of(codes: Tensor, basis: Tensor, mean: Tensor) -> Tensor:
    dtype = working_type(codes.dtype)
    with _no_autocast(codes):
        return nn.functional.linear(codes.to(dtype), basis.to(dtype).T, mean.to(dtype))


@precise()
def _inverse_root(gram: Tensor) -> Tensor:
    """The symmetric whitening, which turns the codes least. Directions with no variance give 0."""
    values, vectors = descending_eigh(gram)
    return vectors.T * torch.where(values > 1e-10 * values[0], values.rsqrt(), 0) @ vectors
