"""Fitting a head to row files and their targets."""

import copy
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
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
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.heads import write_labels
from eigenstream.proto.streams import StreamSpec
from eigenstream.store.dataset import Dataset, Piece
from eigenstream.store.results import ROWS_STREAM
from eigenstream.store.targets.spool import needing_room
from eigenstream.store.targets.survey import RowTargets
from eigenstream.worker.client.scoring import publish_scores
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.tasks.shards import Shard, Split
from eigenstream.worker.tasks.splitting import can_keep, head_bytes, worth_pushing

_KEPT_BYTES = 1 << 29  # of a worker's features, which then stay on its device between the rounds
# Each shard takes two calls a round. Their time is small beside that of so many rows on a CPU's
# core or, with a server that may be far away, of so many products of a feature and a weight.
_ROUND_ROWS, _ROUND_PRODUCTS = 4096, 1 << 28
_RARE = 3  # rows of a class in a shard, which give none of them away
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
    _kept: dict[int, int] = field(default_factory=dict)  # the bytes that stay, for each shard

    @property
    def sticky(self) -> bool:
        """Scoring needs only the sampled rows, which another worker would have to find again."""
        return self.settings.loss == "squared"

    def describe(self, opening: pb.OpenRequest) -> None:
        opening.rows = self.dataset.count
        write_labels(opening.classes, self.targets.labels)

    def affords(self, split: Split) -> bool:
        dataset, settings, classes = self.dataset, self.settings, len(self.targets.labels)
        rows, nbytes = dataset.count / split.shards, head_bytes(settings, classes)
        if settings.loss == "cross-entropy":
            far = _ROUND_PRODUCTS / settings.width / (classes + settings.outputs)
            least = max(_ROUND_ROWS, 0 if split.config.own_server else far)
            if rows < least * (1 if split.device.type == "cpu" else 64):
                return False
        return (
            settings.memory != "selected"  # whose samples, and so whose head, depend on the split
            and worth_pushing(rows, dataset.width, nbytes, split.device)
            and (not self._reads_again or can_keep(nbytes, split.shards, split.workers))
            and dataset.splits(split.shards, split.workers)
            and not (split.config.guarded and self._exposes(split.shards))
        )

    def prepare(
        self, device: torch.device, shards: int, sites: int
    ) -> tuple[list[StreamSpec], bool]:
        return [StreamSpec(ROWS_STREAM, HeadMethod(self.settings))], self._reads_again

    def collect(self, shard: Shard) -> None:
        position = shard.uplink.progress.position
        for piece in self._paced(shard, "collect", position):
            with self.dataset.naming_rows(piece), self.targets.beside(piece) as batch:
                if len(batch.rows):
                    shard.stream.add(self._features(batch, shard))
            shard.stream.publish()
            shard.place(piece.position)

    def refine(self, shard: Shard, draft: bytes, draft_id: str) -> Iterator[None]:
        """Under cross-entropy, measure each trial that the server sets, until its verdict."""
        stream = shard.stream
        with resampling(shard) as samplers:
            for sampler in samplers.values():
                for batch in self._batches(self._paced(shard, "reread"), shard):
                    sampler.add(batch)
        if self.settings.loss == "squared" or not stream.accumulator.glance().weight:
            score_heads(shard, draft_id)
            return
        publish_scores([stream], shard.exchange)
        findings = stream.pending.parts.get("measurement") or Findings()
        findings = replace(findings, passes=min(self.passes or MOST_PASSES, 1 << 30), verdict=None)
        stream.publish_parts(measurement=findings)
        with self._examiner(shard) as examiner:
            stream.pulls, pause, waited = True, 0.0, 0.0
            while True:
                shard.lease.pace.begin("round")
                shard.exchange()
                if new := stream.live and next_findings(findings, stream.live, examiner):
                    findings, pause = new, 0.0
                    stream.publish_parts(measurement=findings)
                    if findings.verdict:
                        shard.finish(draft_id)
                        return
                    shard.lease.pace.step()
                    shard.exchange()  # before this worker's other shards take their turn
                else:
                    time.sleep(pause := min(1.3 * pause + 0.0003, _LONGEST_PAUSE))
                    if (waited := waited + pause) > _DOUBT:
                        stream.live, waited = None, 0.0
                yield

    @property
    def _reads_again(self) -> bool:
        return self.settings.loss == "cross-entropy" or self.settings.private

    def _exposes(self, shards: int) -> bool:
        """Whether some shard would have, or might have, so few rows of a kind as to show them."""
        spans = (self.dataset.span(shard, shards) for shard in range(shards))
        counts = (self.targets.rarest(span, flags=self.settings.multilabel) for span in spans)
        return self.skips or min(counts) < _RARE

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
        nbytes = (stop - start) * self.settings.width * dataset.dtype.itemsize
        if nbytes + sum(self._kept.values()) <= _KEPT_BYTES:
            read = blocks(self._paced(shard, "reread"))
            kept = [replace(batch, rows=batch.rows.clone()) for batch in read]
            self._kept[shard.index] = nbytes
            try:
                yield Examiner(lambda: kept)
            finally:
                self._kept.pop(shard.index, None)
        elif dataset.seekable:
            yield Examiner(lambda: blocks(own()))
        else:
            with closing(_Copy(self._paced(shard, "reread"))) as copied:
                yield Examiner(lambda: blocks(iter(copied)))

    def _paced(self, shard: Shard, kind: str, position: int = 0) -> Iterator[Piece]:
        pieces = self.dataset.pieces(self._piece_rows(), shard.index, shard.count, position)
        return shard.paced(pieces, kind, seekable=self.dataset.seekable)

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


@contextmanager
def resampling(shard: Shard) -> Iterator[dict[str, WorkerStream]]:
    """Streams to give the shard's rows again, or none if it has the rows that it sampled.

    A shard that was resumed lacks them, since a named server is not sent any.
    """
    streams = shard.uplink.streams
    memories = {name: cast(HeadAccumulator, each.accumulator) for name, each in streams.items()}
    if not any(memory.lacks_sampled_rows for memory in memories.values()):
        yield {}
        return
    samplers = {name: WorkerStream(each.spec) for name, each in streams.items()}
    for name, sampler in samplers.items():
        sampler.accumulator = memories[name].sampler()
    yield samplers
    for name, memory in memories.items():
        if memory.count:
            memory.regain_sample(cast(HeadAccumulator, samplers[name].accumulator))
            streams[name].publish_parts(statistics=copy.copy(memory))


def score_heads(shard: Shard, draft_id: str) -> None:
    """A second phase that reads nothing: score the pooled heads on the rows that were withheld."""
    publish_scores(shard.uplink.streams.values(), shard.exchange)
    shard.finish(draft_id)
