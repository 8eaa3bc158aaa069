"""A live `Projection`'s stream, and where its new bases come from."""

import logging
import weakref
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.tracking import LiveBasis
from eigenstream.core.transfers import to_device
from eigenstream.proto.streams import StreamSpec
from eigenstream.runtime.coordinator import Coordinator
from eigenstream.worker.capture.hooks import recomputing
from eigenstream.worker.client.stream import WorkerStream

log = logging.getLogger("eigenstream")
_FORGOTTEN_SYNC = 1000  # forwards


class _Awaited:
    """Stands for a backward that is still to come. It lives as long as its graph does."""


class BasisSync:
    """Feeds a layer's inputs to its stream, and holds new bases back until the backward is over."""

    def __init__(self, spec: StreamSpec, coordinator: Coordinator) -> None:
        self.coordinator, self._spec = coordinator, spec
        self._recomputations = self._unsynced = 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_awaited"}

    def feed_with(self, rows: Tensor, mask: Tensor | None, codes: Tensor) -> None:
        if recomputing():
            self._recomputations = max(self._recomputations - 1, 0)
            return
        if mask is not None and mask.shape != rows.shape[:-1]:
            raise InputError(
                f"a mask of shape {tuple(mask.shape)} does not fit rows of {tuple(rows.shape)}"
            )
        keep = None if mask is None else to_device((mask != 0).flatten(), rows.device)
        self._stream.capture(rows.detach().reshape(-1, rows.shape[-1]), keep)
        if codes.requires_grad:
            self._awaited.add(token := _Awaited())
            codes.register_hook(lambda _: self._awaited.discard(token))
        elif not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            self._recomputations += 1  # reentrant checkpointing's first run, which has no graph
        self._unsynced += 1
        if self._unsynced == _FORGOTTEN_SYNC:
            log.warning("a live Projection has run %d times without sync()", self._unsynced)

    def newer(self, basis: Tensor) -> LiveBasis | None:
        """The basis that every rank should take now, if there is one."""
        stream, busy = self._stream, bool(self._awaited or self._recomputations)
        stream.settle()

        def start() -> LiveBasis:
            """The layer's own basis, which may have come from a state_dict."""
            last = stream.live or LiveBasis.start(self._spec.method.settings)
            return replace(last, basis=basis.to(last.basis.dtype))

        live: LiveBasis | None = self.coordinator.latest(self._spec.name, hold=busy, start=start)
        self._unsynced = 0 if live else self._unsynced
        return live

    @cached_property
    def _awaited(self) -> weakref.WeakSet[_Awaited]:
        return weakref.WeakSet()

    @cached_property
    def _stream(self) -> WorkerStream:
        """Opened at first use, by when the process group is there to be counted."""
        stream = self.coordinator.open(self._spec)
        # The other ranks hear of the basis from rank 0, unless their gradients need it sooner.
        stream.pulls = self._spec.method.iterative or self.coordinator.ranks.place[0] == 0
        return stream
