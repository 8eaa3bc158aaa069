"""Fitting subspaces to a Hugging Face model's layers, over a corpus."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.proto.streams import StreamSpec
from eigenstream.worker.capture.layers import Layer
from eigenstream.worker.capture.selection import Selection
from eigenstream.worker.capture.watcher import RowSink, Sites, Watcher
from eigenstream.worker.client.feeds import Feeds
from eigenstream.worker.tasks.batches import Batches, TextOptions
from eigenstream.worker.tasks.pretrained import Pretrained
from eigenstream.worker.tasks.shards import Shard
from eigenstream.worker.tasks.trial import trial_run


@dataclass
class ModelTask:
    """Runs a shard's share of the text through the model, with hooks on the layers."""

    name: str
    paths: Sequence[Path]
    layers: Sequence[Layer]
    text_options: TextOptions
    options: SubspaceOptions

    def prepare(
        self, device: torch.device, shards: int, sites: int
    ) -> tuple[list[StreamSpec], bool]:
        """Load the model, and run it on a few tokens to learn its layers' widths."""
        text = self.text_options
        self._pretrained = model = Pretrained(self.name, text, device)
        self._selection = Selection(text.skip_first, model.token_ids(text.skip_tokens))
        self._batches = Batches(self.paths, model.tokenizer, text, model.length(text.seq_len))
        if (first := next(self._batches.samples(), None)) is None:
            raise InputError(f"{self.paths[0]} holds no text")
        specs = []
        for name, (site, dtype) in trial_run(model, self.layers, self._selection, first).items():
            settings = self.options.resolve(site.stop - site.start, dtype)
            specs.append(StreamSpec(name, SummaryRule(settings), site.describe()))
        return specs, False

    def collect(self, shard: Shard) -> None:
        done, feeds = shard.uplink.progress.position, Feeds()

        def sink(sites: Sites, *_: object) -> RowSink:
            return feeds.sink([shard.uplink.streams[name] for name in sites])

        batches = islice(self._batches, shard.index + done * shard.count, None, shard.count)
        with closing(Watcher(self._pretrained.body, self.layers, sink, self._selection)):
            for position, batch in enumerate(batches, done + 1):
                self._pretrained.run(batch)
                shard.place(position)
        feeds.settle()

    def refine(self, shard: Shard, draft: bytes, draft_id: str) -> Iterator[None]:
        """There is no second pass: it would double the forward passes."""
        return iter(())
