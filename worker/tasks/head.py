"""Fitting a head to row files and their targets."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from eigenstream.core.heads.cross_entropy import batch_rows, head_gradient, rounds_for
from eigenstream.core.heads.memory import Classes, Recorder, Targets
from eigenstream.core.heads.method import LiveHead
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import HeadSettings
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.caches import Cache
from eigenstream.proto.streams import StreamSpec
from eigenstream.store.arrays import RawFile
from eigenstream.store.dataset import Dataset
from eigenstream.store.results import ROWS_STREAM
from eigenstream.worker.client.stream import Feed
from eigenstream.worker.tasks.shards import Shard


class HeadFeed(Feed):
    def __init__(self, spec: StreamSpec, settings: HeadSettings) -> None:
        super().__init__(spec)
        self.recorder = Recorder(settings)

    def restore(self, cache: Cache) -> None:
        super().restore(cache)
        self.recorder = Recorder(self.recorder.settings, cache.memory)


@dataclass(frozen=True)
class HeadTask:
    dataset: Dataset
    targets: Targets
    settings: HeadSettings
    subspace: Subspace | None = None
    passes: int | None = None

    def prepare(
        self, device: torch.device, shards: int, sites: int
    ) -> tuple[list[StreamSpec], bool]:
        return [StreamSpec(ROWS_STREAM, self.settings)], self.settings.loss == "cross-entropy"

    def new_feed(self, spec: StreamSpec) -> HeadFeed:
        return HeadFeed(spec, self.settings)

    def collect(self, shard: Shard) -> None:
        feed, position = self._feed(shard), shard.uplink.progress.position
        for piece in self.dataset.pieces(self._piece_rows(), shard.index, shard.count, position):
            began, (start, stop) = time.perf_counter(), piece.runs[0]
            with self.dataset.naming_rows(piece):
                features = self._features(piece.rows, shard)
                feed.recorder = feed.recorder.extended(features, self.targets[start:stop])
            feed.offer_memory(feed.recorder)
            feed.seconds += time.perf_counter() - began
            shard.place(piece.position)

    def refine(self, shard: Shard, draft: bytes, draft_id: str) -> Iterator[None]:
        """Push gradients for some rounds and, unless `passes` is set, on until all have."""
        feed = self._feed(shard)
        feed.pulls = True
        if not (count := feed.recorder.count):
            shard.refined(draft_id)
            return
        while not isinstance(feed.live, LiveHead):
            shard.step(feed)
            yield
        total, width = feed.live.head.count, self.settings.width
        rounds = rounds_for(total, width, self.passes)
        for done, batch in enumerate(self._batches(shard, batch_rows(width, count / total))):
            if done >= rounds and shard.uplink.progress.refined != draft_id:
                shard.refined(draft_id)
            if done >= rounds and self.passes is not None:
                return
            # With a shard away, its model holds the head still, so there is nothing to gain.
            while shard.uplink.trouble and done >= rounds and shard.uplink.phase == pb.PHASE_REFINE:
                time.sleep(0.1)
                yield
            feed.offer_gradient(head_gradient(feed.live.iterate, *batch, count))
            shard.step(feed)
            yield

    def _batches(self, shard: Shard, size: int) -> Iterator[tuple[Tensor, Classes]]:
        """The shard's own rows, shuffled, for ever."""
        assert isinstance(self.targets, Classes)
        generator = torch.Generator().manual_seed(shard.index)
        with self._seekable(shard) as (rows, first):
            while True:
                for piece in rows.pieces(max(self._piece_rows(), 8 * size), shuffled=True):
                    features, index = self._features(piece.rows, shard), piece.index() + first
                    order = torch.randperm(len(index), generator=generator)
                    # A short last piece makes up no batch, unless it is all that there is.
                    if len(order) >= min(size, rows.count):
                        for batch in order.tensor_split(max(len(order) // size, 1)):
                            yield features[batch], self.targets[index[batch]]

    @contextmanager
    def _seekable(self, shard: Shard) -> Iterator[tuple[Dataset, int]]:
        """The shard's rows and its first row's index. Parquet rows go to a temporary file first."""
        dataset = self.dataset
        start, stop = dataset.span(shard.index, shard.count)
        if dataset.seekable:
            yield dataset.window(start, stop), start
            return
        with tempfile.NamedTemporaryFile(prefix="eigenstream-") as file:
            for piece in dataset.pieces(self._piece_rows(), shard.index, shard.count):
                file.write(piece.rows.numpy().data)
            file.flush()
            yield (
                Dataset([RawFile(Path(file.name), stop - start, dataset.width, dataset.dtype, 0)]),
                start,
            )

    def _features(self, rows: Tensor, shard: Shard) -> Tensor:
        rows = rows.to(shard.device)
        return self.subspace.transform(rows) if self.subspace else rows

    def _piece_rows(self) -> int:
        return max(4096, min((1 << 23) // self.dataset.width, 16384))

    @staticmethod
    def _feed(shard: Shard) -> HeadFeed:
        feed = shard.uplink.feeds[ROWS_STREAM]
        assert isinstance(feed, HeadFeed)
        return feed
