"""Fitting a subspace to row files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from eigenstream.core.subspace.covariance import Covariance
from eigenstream.core.subspace.in_memory import piece_rows
from eigenstream.core.subspace.settings import FEW_ROWS, SubspaceSettings
from eigenstream.proto.streams import StreamSpec
from eigenstream.store.dataset import Dataset
from eigenstream.store.results import ROWS_STREAM, Result
from eigenstream.worker.client.stream import SubspaceFeed
from eigenstream.worker.tasks.shards import Shard

PLAIN_BATCH = 1024


@dataclass(frozen=True)
class SubspaceTask:
    dataset: Dataset
    settings: SubspaceSettings

    def prepare(
        self, device: torch.device, shards: int, sites: int
    ) -> tuple[list[StreamSpec], bool]:
        if sites == 1:
            settings = self.settings.for_rows(
                self.dataset.count, shards, shuffled=self.dataset.seekable
            )
        else:  # every site must come to the same method, whatever rows it has
            settings = self.settings.for_rows(FEW_ROWS + 1, shuffled=False)
        # Under a half-life there is no fixed set of rows to measure the variances on.
        measured = settings.rule == "plain" or not (settings.exact or settings.half_life)
        return [StreamSpec(ROWS_STREAM, settings)], measured

    def new_feed(self, spec: StreamSpec) -> SubspaceFeed:
        return SubspaceFeed(spec, shuffled=self._shuffled(spec.subspace_settings))

    def collect(self, shard: Shard) -> None:
        feed = self._feed(shard)
        plain = feed.settings.rule == "plain"
        size = PLAIN_BATCH if plain else piece_rows(feed.settings)
        position, shuffled = shard.uplink.progress.position, self._shuffled(feed.settings)
        for piece in self.dataset.pieces(
            size, shard.index, shard.count, position, shuffled=shuffled
        ):
            with self.dataset.naming_rows(piece):
                feed.absorb(piece.rows.to(shard.device), strict=True)
            shard.place(piece.position)
            if plain:
                shard.step(feed)

    def refine(self, shard: Shard, draft: bytes, draft_id: str) -> Iterator[None]:
        if shard.uplink.progress.refined == draft_id:
            return
        feed, subspace = self._feed(shard), Result.from_bytes(draft).subspace(ROWS_STREAM)
        codes = Covariance(feed.settings.rank, rank=feed.settings.rank)
        # Any split of the rows will do here, so each shard reads a consecutive part.
        for piece in self.dataset.pieces(piece_rows(feed.settings), shard.index, shard.count):
            codes.absorb(subspace.codes_to_measure(piece.rows.to(shard.device)))
            yield
        feed.offer_codes(codes.summary())
        shard.refined(draft_id)

    def _shuffled(self, settings: SubspaceSettings) -> bool:
        """An exact summary has no use for a shuffle, and a half-life needs the rows' own order."""
        in_order = settings.rule == "summary" and (settings.exact or settings.half_life)
        return self.dataset.seekable and not in_order

    @staticmethod
    def _feed(shard: Shard) -> SubspaceFeed:
        feed = shard.uplink.feeds[ROWS_STREAM]
        assert isinstance(feed, SubspaceFeed)
        return feed
