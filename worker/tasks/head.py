"""Fitting a head to row files and their targets."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.cross_entropy import batch_rows, gradient_rounds, rounds_for
from eigenstream.core.heads.method import HeadMethod
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import Targets
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.transfers import to_device
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import StreamSpec
from eigenstream.store.arrays import RawFile
from eigenstream.store.dataset import Dataset
from eigenstream.store.results import ROWS_STREAM
from eigenstream.worker.tasks.shards import Shard


@dataclass(frozen=True)
class HeadTask:
    """Remembers a shard's rows and, under cross-entropy, reads them again for gradients."""

    dataset: Dataset
    targets: Targets
    settings: HeadSettings
    subspace: Subspace | None = None
    passes: int | None = None
    weights: Tensor | None = None

    def prepare(
        self, device: torch.device, shards: int, sites: int
    ) -> tuple[list[StreamSpec], bool]:
        spec = StreamSpec(ROWS_STREAM, HeadMethod(self.settings))
        return [spec], self.settings.loss == "cross-entropy"

    def collect(self, shard: Shard) -> None:
        position = shard.uplink.progress.position
        for piece in self.dataset.pieces(self._piece_rows(), shard.index, shard.count, position):
            targets = self.targets[slice(*piece.runs[0])]
            with self.dataset.naming_rows(piece):
                shard.stream.add(Batch(self._features(piece.rows, shard), targets))
            shard.stream.publish()
            shard.place(piece.position)

    def refine(self, shard: Shard, draft: bytes, draft_id: str) -> Iterator[None]:
        """Push gradients for some rounds and, unless `passes` is set, on until all shards have."""
        stream, width = shard.stream, self.settings.width
        if not (count := stream.accumulator.count):
            shard.finish(draft_id)
            return
        while stream.live is None:
            shard.step()
            yield
        rounds = rounds_for(stream.live.head.count, width, self.passes)
        with self._seekable(shard) as (rows, first):

            def read() -> Iterator[tuple[Tensor, Any]]:
                size = max(self._piece_rows(), 8 * batch_rows(width))
                for piece in rows.pieces(size, shuffled=True):
                    yield self._features(piece.rows, shard), self.targets[piece.index() + first]

            gradients = gradient_rounds(read, count, lambda: stream.live.iterate, shard.index)
            for done in itertools.count():
                if done == rounds:
                    shard.finish(draft_id)
                    if self.passes is not None:
                        return
                # With a shard away, its model holds the head still, so there is nothing to gain.
                while done >= rounds and shard.news.trouble and shard.news.phase == pb.PHASE_REFINE:
                    time.sleep(0.1)
                    yield
                stream.publish_parts(gradient=next(gradients))
                shard.step()
                yield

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
            copy = RawFile(Path(file.name), stop - start, dataset.width, dataset.dtype, 0)
            yield Dataset([copy]), start

    def _features(self, rows: Tensor, shard: Shard) -> Tensor:
        rows = to_device(rows, shard.device)
        return self.subspace.transform(rows) if self.subspace else rows

    def _piece_rows(self) -> int:
        """About 32 MB."""
        return max(4096, min((1 << 23) // self.dataset.width, 16384))
