"""The way from a forward's examples to the streams of heads: all of them, or none."""

import copy
import threading
from collections.abc import Callable, Sequence

from eigenstream.core.accumulator import Batch
from eigenstream.core.errors import InputError
from eigenstream.core.heads.batches import part_of
from eigenstream.core.transfers import on_default_stream
from eigenstream.worker.capture.examples import Examples
from eigenstream.worker.client.stream import WorkerStream


class HeadFeeds:
    """Takes the examples for all of one model's heads. `stream_for` is asked once for each."""

    def __init__(self, stream_for: Callable[[Examples], WorkerStream]) -> None:
        self._stream_for, self._lock = stream_for, threading.Lock()
        self._streams: dict[str, WorkerStream] = {}

    def feed(self, forward: Sequence[Examples]) -> None:
        """Add and publish one forward's. If any stream refuses, every one stays as it was."""
        with self._lock:
            self._check(forward)
            for examples in forward:
                stream = self._streams[examples.name]
                stream.accumulator.dropped += examples.dropped
                with on_default_stream(examples.rows.device):
                    stream.add(_batch(examples))
                    stream.publish()

    def settle(self) -> None:
        """Sum the rows that are held, so that a result needs no second copy of each memory."""
        with self._lock:
            for stream in self._streams.values():
                stream.settle()

    def _check(self, forward: Sequence[Examples]) -> None:
        """A shallow copy of each memory takes the batch's kind and labels, with none of its rows.

        To undo the rows instead would mean holding every layer's memory twice.
        """
        trials = {}
        for examples in forward:
            try:
                if (name := examples.name) not in self._streams:
                    self._streams[name] = self._stream_for(examples)
                if name not in trials:
                    trials[name] = copy.copy(self._streams[name].accumulator)
                with on_default_stream(examples.rows.device):
                    trials[name].add(part_of(_batch(examples), slice(0)))
            except InputError as error:
                raise type(error)(f"{name!r}: {error}") from None


def _batch(examples: Examples) -> Batch:
    weights = examples.weights
    return Batch(examples.rows, examples.targets, at_once=True, finite=True, weights=weights)
