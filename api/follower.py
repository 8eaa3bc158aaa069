"""A live `Projection`'s stream, and where its new bases come from."""

from __future__ import annotations

import logging
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.linalg.precision import precise
from eigenstream.core.subspace.gradient import Gradient
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.subspace.tracking import LiveBasis, Tracker
from eigenstream.peers import RankGroup
from eigenstream.proto.streams import StreamSpec
from eigenstream.session import Session
from eigenstream.worker.capture.hooks import recomputing
from eigenstream.worker.client.stream import SubspaceFeed

log = logging.getLogger("eigenstream")
_FORGOTTEN_SYNC = 1000  # forwards


@dataclass(frozen=True)
class _Share:
    """What one rank brings to a sync."""

    busy: bool  # between a forward and its backward
    summary: Summary | None = None
    gradient: Gradient | None = None


class _Awaited:
    """Stands for a backward that is still to come. It lives as long as its graph does."""


class BasisSync:
    def __init__(self, spec: StreamSpec, session: Session | None, peers: RankGroup) -> None:
        self.session, self._spec, self._peers = session, spec, peers
        self._feed: SubspaceFeed | None = None
        self._taken: LiveBasis | None = None
        self._awaited: weakref.WeakSet[_Awaited] = weakref.WeakSet()
        self._recomputations = self._unsynced = 0

    def __getstate__(self) -> dict[str, Any]:
        if self.session:
            raise TypeError("a live Projection with a server cannot be copied; save its state_dict")
        return vars(self) | {"_awaited": weakref.WeakSet()}

    def feed_with(self, rows: Tensor, mask: Tensor | None, codes: Tensor) -> None:
        if recomputing():
            self._recomputations = max(self._recomputations - 1, 0)
            return
        if mask is not None and mask.shape != rows.shape[:-1]:
            raise InputError(
                f"a mask of shape {tuple(mask.shape)} does not fit rows of {tuple(rows.shape)}"
            )
        keep = None if mask is None else (mask != 0).flatten().to(rows.device)
        self._opened().absorb(rows.detach().reshape(-1, rows.shape[-1]), keep)
        if codes.requires_grad:
            self._awaited.add(token := _Awaited())
            codes.register_hook(lambda _: self._awaited.discard(token))
        elif not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            self._recomputations += 1  # reentrant checkpointing's first run, which has no graph
        self._unsynced += 1
        if self._unsynced == _FORGOTTEN_SYNC:
            log.warning(
                "a live Projection has run %d times without sync(), so it has not moved",
                self._unsynced,
            )

    def newer(self, basis: Tensor) -> LiveBasis | None:
        """The basis that every rank should take now, if there is one."""
        live = self._peers.agree(self._share, lambda shares: self._decide(basis, shares))
        if live is not None:
            self._taken, self._unsynced = live, 0
            if self.session is None:
                self._opened().live = live
        return live

    def _share(self) -> _Share:
        feed, busy = self._opened(), bool(self._awaited or self._recomputations)
        if self.session or busy or not self._unsynced:
            return _Share(busy)
        summary = feed.condenser.summary().to(torch.device("cpu"))
        if isinstance(gradient := feed.offer.gradient, Gradient):
            return _Share(busy, summary, replace(gradient, matrix=gradient.matrix.cpu()))
        return _Share(busy, summary)

    @precise()
    def _decide(self, basis: Tensor, shares: list[_Share]) -> LiveBasis | None:
        if any(share.busy for share in shares):
            return None
        if self.session:
            live = self._opened().live
            return live if isinstance(live, LiveBasis) and live is not self._taken else None
        if not (
            parts := [share.summary for share in shares if share.summary and share.summary.count]
        ):
            return None
        # One step from the layer's own basis, which may have come from a state_dict.
        settings, basis = self._spec.subspace_settings, basis.cpu().float()
        version = self._taken.version if self._taken else 0
        tracker = Tracker(settings, LiveBasis(version, basis, basis[0], basis[:, :0]))
        if settings.rule == "summary":
            return tracker.follow_summaries(parts)
        gradients = [share.gradient for share in shares if share.gradient]
        return tracker.follow_gradients([(g.count, g.matrix) for g in gradients], parts)

    def _opened(self) -> SubspaceFeed:
        """Made at first use, by when the process group is there to be counted."""
        if self._feed is None:
            spec, settings = self._spec, self._spec.subspace_settings
            if self.session is None and settings.half_life:  # the ranks' clocks run side by side
                spec = replace(
                    spec,
                    settings=replace(settings, half_life=settings.half_life / self._peers.place[1]),
                )
            self._feed = SubspaceFeed(spec)
            self._feed.pulls |= self._peers.place[0] == 0  # the others hear it from rank 0
            if self.session:
                self.session.add(self._feed)
        return self._feed
