"""Fitting subspaces to a Hugging Face model's layers, over text files."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.core.transfers import to_device
from eigenstream.proto.streams import StreamSpec
from eigenstream.store.text import documents
from eigenstream.worker.capture.layers import Layer
from eigenstream.worker.capture.selection import Selection
from eigenstream.worker.capture.watcher import RowSink, SinkFactory, Sites, Watcher
from eigenstream.worker.client.feeds import Feeds
from eigenstream.worker.tasks.shards import Shard

# Checkpoints count a shard's position in batches, so these two cannot change without a new format.
_BATCH_TOKENS = 2048
_SORTED_TOGETHER = 256  # sequences; batching those of like length saves padding


@dataclass(frozen=True)
class TextOptions:
    """How text becomes a model's input."""

    dtype: str
    seq_len: int
    max_tokens: int | None
    skip_first: int
    field: str


@dataclass
class ModelTask:
    """Runs a shard's share of the text through the model, with hooks on the layers."""

    name: str
    paths: Sequence[Path]
    layers: Sequence[Layer]
    text_options: TextOptions
    options: SubspaceOptions
    _model: Any = None
    _tokenizer: Any = None

    def prepare(
        self, device: torch.device, shards: int, sites: int
    ) -> tuple[list[StreamSpec], bool]:
        """Load the model, and run it on a few tokens to learn its layers' widths."""
        self._load(device)
        specs, watched = [], []

        def note(sites: Sites, _: Layer, dtype: torch.dtype) -> RowSink:
            for name, site in sites.items():
                settings = self.options.resolve(site.stop - site.start, dtype)
                specs.append(StreamSpec(name, SummaryRule(settings), site.describe()))
                watched.append(site)
            return lambda rows, keep: None

        if (first := next(self._sequences(), None)) is None:
            raise InputError(f"{self.paths[0]} holds no text")
        with self._watching(note) as watcher:
            self._forward([first[:8]], device)
            watcher.check_all_ran(watched)
        return specs, False

    def collect(self, shard: Shard) -> None:
        done = shard.uplink.progress.position
        batches = islice(self._batches(), shard.index + done * shard.count, None, shard.count)
        feeds, streams = Feeds(), shard.uplink.streams
        with self._watching(lambda sites, *_: feeds.sink([streams[name] for name in sites])):
            for position, batch in enumerate(batches, done + 1):
                self._forward(batch, shard.device)
                shard.place(position)
        feeds.settle()

    def refine(self, shard: Shard, draft: bytes, draft_id: str) -> Iterator[None]:
        """There is no second pass: it would double the forward passes."""
        return iter(())

    def _load(self, device: torch.device) -> None:
        from transformers import AutoModel, AutoTokenizer, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            dtype = getattr(torch, self.text_options.dtype)
            model = AutoModel.from_pretrained(self.name, dtype=dtype, trust_remote_code=False)
            self._tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"cannot load the model {self.name!r}: {cause}") from error
        positions = getattr(model.config, "max_position_embeddings", math.inf)
        limit = min(positions, self._tokenizer.model_max_length)
        if self.text_options.seq_len > limit:
            raise InputError(f"{self.name!r} takes at most {limit} tokens; lower --seq-len")
        self._model = model.to(device).eval()

    def _watching(self, sinks: SinkFactory) -> closing[Watcher]:
        selection = Selection(self.text_options.skip_first)
        return closing(Watcher(self._model, self.layers, sinks, selection))

    def _sequences(self) -> Iterator[list[int]]:
        """The same on every worker, so that the token budget does not depend on their number."""
        left, size = self.text_options.max_tokens or math.inf, self.text_options.seq_len
        field = self.text_options.field
        for text in (text for path in self.paths for text in documents(path, field)):
            encoded = self._tokenizer(text, return_special_tokens_mask=True, verbose=False)
            ids, special = encoded.input_ids, encoded.special_tokens_mask
            if 0 not in special:
                continue
            start, stop = special.index(0), len(ids) - special[::-1].index(0)
            room = max(size - start - (len(ids) - stop), 1)
            for first in range(start, stop, room):  # each sequence gets the model's own markers
                sequence = ids[:start] + ids[first : min(first + room, stop)] + ids[stop:]
                yield sequence[: int(min(left, len(sequence)))]
                if (left := left - len(sequence)) <= 0:
                    return

    def _batches(self) -> Iterator[list[list[int]]]:
        sequences = self._sequences()
        while window := sorted(islice(sequences, _SORTED_TOGETHER), key=len, reverse=True):
            while window:
                size = max(1, _BATCH_TOKENS // len(window[0]))
                yield window[:size]
                window = window[size:]

    @torch.inference_mode()
    def _forward(self, batch: list[list[int]], device: torch.device) -> None:
        def padded(rows: list[Tensor]) -> Tensor:
            return to_device(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), device)

        ids = [torch.tensor(sequence) for sequence in batch]
        mask = padded([torch.ones_like(row) for row in ids])
        # With text alone, only an encoder-decoder's encoder has anything to read.
        model = self._model.get_encoder() if self._model.config.is_encoder_decoder else self._model
        model(input_ids=padded(ids), attention_mask=mask)
