"""Fitting a head to row files and their targets."""

import copy
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch

from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.accumulators.base import HeadAccumulator
from eigenstream.core.heads.batches import parts_of
from eigenstream.core.heads.findings import Findings
from eigenstream.core.heads.method import HeadMethod
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.fit import MOST_PASSES
from eigenstream.core.heads.softmax.trials import Examiner, block_rows
from eigenstream.core.heads.targets import Classes
from eigenstream.core.heads.worker_side import next_findings
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.transfers import to_device
from eigenstream.proto.streams import StreamSpec
from eigenstream.store.dataset import Dataset, Piece
from eigenstream.store.results import ROWS_STREAM
from eigenstream.store.targets.spool import needing_room
from eigenstream.store.targets.survey import RowTargets
from eigenstream.worker.client.scoring import publish_scores
from eigenstream.worker.tasks.shards import Shard

_KEPT_BYTES = 1 << 29  # of a shard's features, which then stay on its device between the rounds
_LONGEST_PAUSE = 0.1  # seconds
_DOUBT = 5.0  # seconds before a trial is pulled anew, as a restarted server may reuse its version


@dataclass(frozen=True)
class HeadTask:
    """Remembers a shard's rows and, under cross-entropy, reads them again for each round."""

    dataset: Dataset
    targets: RowTargets
    settings: HeadSettings
    subspace: Subspace | None = None
    passes: int | None = None
    skips: bool = False  # whether a row may turn out to have no vector

    def prepare(
        self, device: torch.device, shards: int, sites: int
    ) -> tuple[list[StreamSpec], bool]:
        settings = self.settings
        again = settings.loss == "cross-entropy" or settings.private
        return [StreamSpec(ROWS_STREAM, HeadMethod(settings))], again

    def collect(self, shard: Shard) -> None:
        position = shard.uplink.progress.position
        for piece in self.dataset.pieces(self._piece_rows(), shard.index, shard.count, position):
            with self.dataset.naming_rows(piece), self.targets.beside(piece) as batch:
                if len(batch.rows):
                    shard.stream.add(self._features(batch, shard))
            shard.stream.publish()
            shard.place(piece.position)

    def refine(self, shard: Shard, draft: bytes, draft_id: str) -> Iterator[None]:
        """Under cross-entropy, measure each trial that the server sets, until the job is done."""
        stream = shard.stream
        pieces = self.dataset.pieces(self._piece_rows(), shard.index, shard.count)
        memory = cast(HeadAccumulator, stream.accumulator)
        if memory.resample(self._batches(pieces, shard)):
            stream.publish_parts(statistics=copy.copy(memory))
        if self.settings.loss == "squared" or not memory.glance().weight:
            yield from score_heads(shard, draft_id)
            return
        publish_scores([stream], shard.exchange)
        findings = stream.pending.parts.get("measurement") or Findings()
        findings = replace(findings, passes=min(self.passes or MOST_PASSES, 1 << 30), verdict=None)
        stream.publish_parts(measurement=findings)
        with self._examiner(shard) as examiner:
            stream.pulls, pause, waited = True, 0.0, 0.0
            while True:
                shard.exchange()
                if new := stream.live and next_findings(findings, stream.live, examiner):
                    findings, pause = new, 0.0
                    stream.publish_parts(measurement=findings)
                    if findings.verdict:
                        shard.finish(draft_id)
                    else:
                        shard.exchange()  # before this worker's other shards take their turn
                else:
                    time.sleep(pause := min(1.3 * pause + 0.0003, _LONGEST_PAUSE))
                    if (waited := waited + pause) > _DOUBT:
                        stream.live, waited = None, 0.0
                yield

    @contextmanager
    def _examiner(self, shard: Shard) -> Iterator[Examiner]:
        """Rows that are too many to keep, and slow to read, go to a temporary file first."""
        dataset, size = self.dataset, self._piece_rows()
        outputs = len(self.targets.labels) + self.settings.outputs
        start, stop = dataset.span(shard.index, shard.count)

        def blocks(pieces: Iterator[Piece]) -> Iterator[Batch]:
            for batch in self._batches(pieces, shard):
                yield from parts_of(batch, block_rows(batch.rows, outputs))

        own = partial(dataset.pieces, size, shard.index, shard.count)
        if (stop - start) * self.settings.width * dataset.dtype.itemsize <= _KEPT_BYTES:
            kept = [replace(batch, rows=batch.rows.clone()) for batch in blocks(own())]
            yield Examiner(lambda: kept)
        elif dataset.seekable:
            yield Examiner(lambda: blocks(own()))
        else:
            with closing(_Copy(own())) as copied:
                yield Examiner(lambda: blocks(iter(copied)))

    def _batches(self, pieces: Iterable[Piece], shard: Shard) -> Iterator[Batch]:
        for piece in pieces:
            with self.targets.beside(piece) as batch:
                if len(batch.rows):
                    yield self._features(batch, shard)

    def _features(self, batch: Batch, shard: Shard) -> Batch:
        rows, targets = to_device(batch.rows, shard.device), batch.targets
        if self.skips and isinstance(targets, Classes):  # a class may have lost all its rows
            present, index = targets.index.unique(return_inverse=True)
            targets = Classes(tuple(targets.labels[place] for place in present.tolist()), index)
        features = self.subspace.transform(rows) if self.subspace else rows
        return replace(batch, rows=features, targets=targets)

    def _piece_rows(self) -> int:
        """About 32 MB."""
        return max(4096, min((1 << 23) // self.dataset.width, 16384))


class _Copy:
    """Pieces that are slow to read again, in a file with no name, which no crash leaves behind."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._file = tempfile.TemporaryFile(prefix="eigenstream-")  # noqa: SIM115
        self._pieces, self._buffer = list[Piece](), torch.empty(0)
        for piece in pieces:
            with needing_room("a copy of the rows"):
                self._file.write(piece.rows.numpy().data)
                self._file.flush()
            if len(piece.rows) > len(self._buffer):
                self._buffer = torch.empty_like(piece.rows)
            self._pieces.append(replace(piece, rows=self._buffer[: len(piece.rows)]))

    def __iter__(self) -> Iterator[Piece]:
        self._file.seek(0)
        for piece in self._pieces:
            self._file.readinto(piece.rows.numpy().data)
            yield piece

    def close(self) -> None:
        self._file.close()


def score_heads(shard: Shard, draft_id: str) -> Iterator[None]:
    """A second phase that reads nothing: score the pooled heads on the rows that were withheld."""
    publish_scores(shard.uplink.streams.values(), shard.exchange)
    shard.finish(draft_id)
    yield
