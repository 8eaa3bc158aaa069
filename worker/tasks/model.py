"""Running a Hugging Face model over a corpus, and fitting subspaces to its layers."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.settings import ROWS_FOR_3K, SubspaceOptions
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import StreamSpec
from eigenstream.store.locations import stamp
from eigenstream.worker.capture.layers import Layer
from eigenstream.worker.capture.selection import Selection
from eigenstream.worker.capture.watcher import RowSink, Sites, Watcher
from eigenstream.worker.client.feeds import Feeds
from eigenstream.worker.tasks.batches import Batches, Sample, TextOptions
from eigenstream.worker.tasks.pretrained import Pretrained
from eigenstream.worker.tasks.shards import Shard, Split
from eigenstream.worker.tasks.splitting import worth_pushing
from eigenstream.worker.tasks.trial import Streams, trial_run

_TOKEN_BYTES = 8  # of a corpus for each token, with room for JSON's keys and the other fields
_LEAST_TOKENS = 8192  # four batches
# Every shard tokenises the whole corpus. That is quick for so few tokens in all, and otherwise
# about a quarter of the forward's time with one shard for each so many of the model's weights.
_FEW_TOKENS, _CPU_WEIGHTS, _GPU_WEIGHTS = 1 << 22, 2e5, 2e8
log = logging.getLogger("eigenstream")


@dataclass
class CorpusTask:
    """What the tasks that run a model over text have in common."""

    name: str
    paths: Sequence[Path]
    layers: Sequence[Layer]
    text_options: TextOptions
    sticky = True

    def describe(self, opening: pb.OpenRequest) -> None:
        """Only the forward will tell how many rows there are."""

    def _affords(self, split: Split, nbytes: int, least_tokens: int = 0) -> bool:
        """`nbytes` is the size of a shard's statistics."""
        size = sum(stamp(path).size for path in self.paths)
        tokens = min(size / _TOKEN_BYTES, self.text_options.max_tokens or size)
        weights = sum(weight.numel() for weight in self._pretrained.body.parameters())
        bearable = weights / (_CPU_WEIGHTS if split.device.type == "cpu" else _GPU_WEIGHTS)
        width = sum(spec.method.settings.width for spec in split.specs)
        # Nobody knows how few of a shard's tokens an expert will get.
        routed = any("expert" in f"{spec.name}{spec.layer}" for spec in split.specs)
        return (
            not routed
            and tokens / split.shards >= max(least_tokens, _LEAST_TOKENS)
            and worth_pushing(tokens / split.shards, width, nbytes, split.device)
            and (split.shards <= bearable or tokens * split.shards <= _FEW_TOKENS)
        )

    def _load(self, device: torch.device) -> Streams:
        """Load the model, and run it on a few tokens to learn its layers' widths."""
        text = self.text_options
        self._pretrained = model = Pretrained(self.name, text, device)
        self._selection = Selection(text.skip_first, model.token_ids(text.skip_tokens))
        length, skipped = model.length(text.seq_len), self._selection.skip_tokens
        self._batches = Batches(self.paths, model.tokenizer, text, length, skipped)
        if (first := next(self._batches.samples(), None)) is None:
            within = " within --max-tokens" if text.max_tokens and text.labelling else ""
            raise InputError(f"{self.paths[0]} holds no text{within}")
        return trial_run(model, self.layers, self._selection, first)

    def _paced(self, shard: Shard, kind: str, position: int = 0) -> Iterator[list[Sample]]:
        batches = islice(self._batches, shard.index + position * shard.count, None, shard.count)
        return shard.paced(batches, kind, seekable=False)

    def _unread(self, shard: Shard) -> Iterator[list[Sample]]:
        """The shard's batches from its position on. Each counts as read when the next is taken."""
        done = shard.uplink.progress.position
        for position, batch in enumerate(self._paced(shard, "collect", done), done + 1):
            yield batch
            shard.place(position)
        if shard.index == 0 and (blanks := self._batches.blanks).count:  # every shard reads all
            skipped = "skipped %s of the records, which have no text; the first is %s"
            log.warning(skipped, f"{blanks.count:,}", blanks.first)


@dataclass
class ModelTask(CorpusTask):
    """Runs a shard's share of the text through the model, with hooks on the layers."""

    options: SubspaceOptions

    def affords(self, split: Split) -> bool:
        methods = [spec.method for spec in split.specs]
        ranks = [0 if method.settings.exact else method.settings.rank for method in methods]
        nbytes = sum(method.nbytes for method in methods)
        return self._affords(split, nbytes, ROWS_FOR_3K * max(ranks))

    def prepare(
        self, device: torch.device, shards: int, sites: int
    ) -> tuple[list[StreamSpec], bool]:
        specs = []
        for name, (site, dtype) in self._load(device).items():
            settings = self.options.resolve(site.stop - site.start, dtype)
            specs.append(StreamSpec(name, SummaryRule(settings), site.describe()))
        return specs, False

    def collect(self, shard: Shard) -> None:
        feeds = Feeds()

        def sink(sites: Sites, *_: object) -> RowSink:
            return feeds.sink([shard.uplink.streams[name] for name in sites])

        with closing(Watcher(self._pretrained.body, self.layers, sink, self._selection)):
            for batch in self._unread(shard):
                self._pretrained.run(batch)
        feeds.settle()

    def refine(self, shard: Shard, draft: bytes, draft_id: str) -> Iterator[None]:
        """There is no second pass: it would double the forward passes."""
        return iter(())
