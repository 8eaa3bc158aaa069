"""Fitting a head to each of a Hugging Face model's layers, over a labelled corpus."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.core.heads.method import HeadMethod
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import IGNORED_LABEL
from eigenstream.core.subspace.result import Subspace
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.heads import write_labels
from eigenstream.proto.streams import StreamSpec
from eigenstream.store.corpus_labels import CorpusLabels
from eigenstream.worker.capture.examples import ExampleWatcher
from eigenstream.worker.capture.targets import ForwardTargets
from eigenstream.worker.client.head_feeds import HeadFeeds
from eigenstream.worker.client.slot import Streams
from eigenstream.worker.tasks.batches import Sample
from eigenstream.worker.tasks.head import resampling, score_heads
from eigenstream.worker.tasks.model import CorpusTask
from eigenstream.worker.tasks.shards import Shard, Split
from eigenstream.worker.tasks.splitting import head_bytes

log = logging.getLogger("eigenstream")


@dataclass
class ProbeTask(CorpusTask):
    """Runs a shard's share of the text through the model once, with its labels."""

    labels: CorpusLabels
    settings: HeadSettings  # but for each stream's own width and source
    pool: str | None
    subspaces: Mapping[str, Subspace] | None

    def describe(self, opening: pb.OpenRequest) -> None:
        write_labels(opening.classes, tuple(self.labels.classes))

    def affords(self, split: Split) -> bool:
        """For a named server, a finer split might leave a class with one row, or give it away."""
        classes, settings = len(self.labels.classes), self.settings
        nbytes = sum(head_bytes(spec.method.settings, classes) for spec in split.specs)
        return (
            not settings.private and settings.memory != "selected" and self._affords(split, nbytes)
        )

    def prepare(
        self, device: torch.device, shards: int, sites: int
    ) -> tuple[list[StreamSpec], bool]:
        specs = []
        for name, (site, _) in self._load(device).items():
            method = HeadMethod(self._settings_for(name, site.stop - site.start))
            specs.append(StreamSpec(name, method, replace(site, pool=self.pool).describe()))
        if self.text_options.max_tokens and sites == 1:
            self._check_budget()
        return specs, self.settings.private

    def collect(self, shard: Shard) -> None:
        self._feed(shard.uplink.streams, self._unread(shard))
        if shard.index == 0:  # every shard has tokenised the whole corpus
            self._report_losses()

    def refine(self, shard: Shard, draft: bytes, draft_id: str) -> Iterator[None]:
        """Only a shard that was resumed needs a second forward."""
        with resampling(shard) as samplers:
            if samplers:
                self._feed(samplers, self._paced(shard, "reread"))
        score_heads(shard, draft_id)
        return iter(())

    def _feed(self, streams: Streams, batches: Iterable[Sequence[Sample]]) -> None:
        feeds, model = HeadFeeds(lambda each: streams[each.name]), self._pretrained
        watcher = ExampleWatcher(
            model.body, self.layers, feeds.feed, self._selection, self.pool, self.subspaces
        )
        with closing(watcher):
            for batch in batches:
                with watcher.targets(self._targets(batch)):
                    model.run(batch)

    def _settings_for(self, name: str, width: int) -> HeadSettings:
        if self.subspaces is None:
            return replace(self.settings, width=width)
        if (subspace := self.subspaces.get(name)) is None:
            raise InputError(f"--basis has {listed(list(self.subspaces))}, but not {name!r}")
        if subspace.width != width:
            raise InputError(f"{name!r} has width {width}, but its --basis has {subspace.width}")
        return replace(self.settings, width=len(subspace.components), source=subspace.fingerprint)

    def _targets(self, batch: Sequence[Sample]) -> ForwardTargets:
        length, weighted = max(len(sample.ids) for sample in batch), self._weighted
        rows = [self._labels_of(sample, length) for sample in batch]
        targets = [[self.labels.target(label) for label in row] for row in rows]
        weights = [s.document.weight for s in batch if s.document] if weighted else None
        given = targets if self.labels.by_word else [row[0] for row in targets]
        return ForwardTargets.of(given, self.labels.task, weights)

    @property
    def _weighted(self) -> bool:
        labelling = self.text_options.labelling
        return labelling is not None and labelling.weight_field is not None

    def _labels_of(self, sample: Sample, length: int = 0) -> list[Any]:
        """The document's one label, or else each token's, padded to that length."""
        assert sample.document is not None
        if not self.labels.by_word:
            return [sample.document.label]
        words = [*sample.words, *[-1] * (length - len(sample.words))]
        return [sample.document.label[word] if word >= 0 else IGNORED_LABEL for word in words]

    def _check_budget(self) -> None:
        """Corpora are often sorted by class, so that their beginning has only one."""
        seen = {repr(self.labels.target(IGNORED_LABEL))}
        for sample in self._batches.samples():
            seen.update(repr(self.labels.target(label)) for label in self._labels_of(sample))
            if len(seen) > 2:
                return
        raise InputError("the text within --max-tokens has a single label; shuffle the records")

    def _report_losses(self) -> None:
        if count := self._batches.truncated:
            length = self._pretrained.length(self.text_options.seq_len)
            log.warning("truncated %s of the documents to %d tokens", f"{count:,}", length)
        if count := self._batches.tokenless:
            log.warning(
                "left out %s of the documents, which have no token that counts", f"{count:,}"
            )
        if count := self._batches.lost_words:
            log.warning("left out %s of the words, which begin no token", f"{count:,}")
