"""Fitting a subspace to row files."""

import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from eigenstream.core.accumulator import Batch
from eigenstream.core.errors import InputError
from eigenstream.core.subspace.in_memory import is_rough, piece_rows
from eigenstream.core.subspace.methods import subspace_method
from eigenstream.core.subspace.settings import (
    MAX_EXACT_WIDTH,
    ROWS_FOR_3K,
    SubspaceOptions,
    SubspaceSettings,
)
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import StreamSpec
from eigenstream.store.dataset import Dataset
from eigenstream.store.results import ROWS_STREAM, Result
from eigenstream.worker.tasks.shards import Shard, Split
from eigenstream.worker.tasks.splitting import can_keep, worth_pushing

PLAIN_BATCH = 1024  # rows for each gradient, which the user's step size is chosen for
_FLAT = "the spectrum is flat, so a sketch may miss the best components; %s"
_EXACT, _HIGHER = "--method exact finds them", "a higher --rank finds more of them"
log = logging.getLogger("eigenstream")


@dataclass(frozen=True)
class SubspaceTask:
    """Summarises a shard's rows and, where that is not exact, measures the draft on them."""

    dataset: Dataset
    options: SubspaceOptions
    sticky = False

    def describe(self, opening: pb.OpenRequest) -> None:
        """A site's first launch settles the order, since a shard's position counts along it."""
        opening.in_order, opening.rows = self.dataset.far, self.dataset.count

    def affords(self, split: Split) -> bool:
        dataset, method, config = self.dataset, split.specs[0].method, split.config
        rows, sites = dataset.count / split.shards, config.sites + config.summary
        if config.guarded and dataset.skips:  # a shard might be left with one row
            return False
        if not worth_pushing(rows, dataset.width, method.nbytes, split.device):
            return False
        own, finer = (self._resolved(shards, sites) for shards in (split.workers, split.shards))
        accurate = own.height == finer.height and rows >= ROWS_FOR_3K * own.rank
        sketchable = accurate and can_keep(method.nbytes, split.shards, split.workers)
        return (own.exact or sketchable) and dataset.splits(split.shards, split.workers)

    def prepare(
        self, device: torch.device, shards: int, sites: int
    ) -> tuple[list[StreamSpec], bool]:
        dataset, settings = self.dataset, self._resolved(shards, sites)
        # Among several folders, such as partitions by day, those give the order that matters.
        if settings.half_life and len({path.parent for path in dataset.paths}) == 1:
            dataset.check_order("drop --half-life")
        # Under a half-life there is no fixed set of rows to measure the variances on.
        measured = settings.rule == "plain" or not (settings.exact or settings.half_life)
        return [StreamSpec(ROWS_STREAM, subspace_method(settings))], measured

    def collect(self, shard: Shard) -> None:
        stream, position = shard.stream, shard.uplink.progress.position
        settings = stream.spec.method.settings
        plain = settings.rule == "plain"
        size = PLAIN_BATCH if plain else piece_rows(settings)
        # An exact summary has no use for a shuffle, and a half-life needs the rows' own order.
        useful = plain or not (settings.exact or settings.half_life)
        shuffled = useful and self.dataset.shufflable and not shard.in_order
        if plain:  # so that the first gradient is taken where other shards have left the basis
            stream.pulls = True
            shard.uplink.flush()
        pieces = self.dataset.pieces(size, shard.index, shard.count, position, shuffled=shuffled)
        for piece in shard.paced(pieces, "collect", seekable=self.dataset.seekable):
            if not len(rows := piece.present()):
                continue
            position = piece.position
            with self.dataset.naming_rows(piece, present=True):
                stream.add(Batch(rows.to(shard.device), shuffled=shuffled))
            stream.publish()
            shard.place(position)
            if plain:
                shard.step()
        if not position and shard.count == 1:
            raise InputError(f"every row is missing, from the first in {self.dataset.paths[0]}")

    def refine(self, shard: Shard, draft: bytes, draft_id: str) -> Iterator[None]:
        method = subspace_method(shard.stream.spec.method.settings)
        # Any split of the rows will do here, so each shard reads a consecutive part.
        pieces = self.dataset.pieces(piece_rows(method.settings), shard.index, shard.count)
        paced = shard.paced(pieces, "reread", seekable=self.dataset.seekable)
        rows = (piece.present().to(shard.device) for piece in paced)
        codes = method.measure(found := Result.from_bytes(draft).subspace(ROWS_STREAM), rows)
        own, settings = shard.stream.accumulator, method.settings
        if not shard.index and settings.method == "auto" and is_rough(own.glance(), found):
            log.warning(_FLAT, _EXACT if settings.width <= MAX_EXACT_WIDTH else _HIGHER)
        shard.stream.publish_parts(measurement=codes)
        shard.finish(draft_id)
        return iter(())

    def _resolved(self, shards: int, sites: int) -> SubspaceSettings:
        dataset, alone = self.dataset, sites == 1
        # Several sites must all come to the same method, whatever rows each has.
        count, shuffled = (dataset.count, dataset.seekable) if alone else (sys.maxsize, False)
        return self.options.resolve(dataset.width, dataset.dtype, count, shards, shuffled=shuffled)
