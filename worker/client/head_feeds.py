"""The way from a forward's examples to the streams of heads: all of them, or none."""

import copy
import threading
from collections.abc import Callable, Sequence

from eigenstream.core.accumulator import Batch
from eigenstream.core.errors import InputError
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
            trials: dict[str, WorkerStream] = {}
            for examples in forward:
                try:
                    self._try(trials, examples)
                except InputError as error:
                    raise type(error)(f"{examples.name!r}: {error}") from None
            for name, trial in trials.items():
                self._streams[name].seconds = trial.seconds
                self._streams[name].mirror(trial)

    def _try(self, trials: dict[str, WorkerStream], examples: Examples) -> None:
        """Accumulators only rebind, so a shallow copy can take the rows on trial."""
        if (name := examples.name) not in self._streams:
            self._streams[name] = self._stream_for(examples)
        if name not in trials:
            trials[name] = copy.copy(self._streams[name])
            trials[name].accumulator = copy.copy(trials[name].accumulator)
        trial, rows = trials[name], examples.rows
        if len(rows):
            with on_default_stream(rows.device):
                trial.add(Batch(rows, examples.targets, weights=examples.weights, finite=True))
        trial.accumulator.dropped += examples.dropped
