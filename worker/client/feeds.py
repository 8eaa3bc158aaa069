"""The way from a model's hooks to its streams: a layer's heads together, and settled late."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from eigenstream.core.devices import CPU, mapped, moved
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.summary import Summary
from eigenstream.worker.client.stream import WorkerStream

# The hooks that run before a batch is settled. The device has their layers' work to do meanwhile,
# and holds a copy of this many activations.
LAG = 2


class Feeds:
    """Takes the rows for all of one model's streams."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unsettled: list[WorkerStream | _Heads] = []  # oldest first, so that runs repeat

    def sink(self, streams: Sequence[WorkerStream]) -> Callable[[Tensor, Tensor | None], None]:
        """What takes n×streams×d rows, and the mask of those that count."""
        if len(streams) > 1:
            saved = [stream.pending.since({}) for stream in streams]
            if len(set(map(_form, saved))) == 1:
                return partial(self._feed, _Heads(streams, saved))

        def one_by_one(rows: Tensor, mask: Tensor | None) -> None:
            for place, stream in enumerate(streams):
                self._feed(stream, rows[:, place], mask)

        return one_by_one

    def settle(self) -> None:
        with self._lock:
            while self._unsettled:
                self._unsettled.pop(0).settle()

    def _feed(self, target: "WorkerStream | _Heads", rows: Tensor, mask: Tensor | None) -> None:
        with self._lock:
            self._unsettled = [other for other in self._unsettled if other is not target]
            while len(self._unsettled) >= LAG:
                self._unsettled.pop(0).settle()
            target.capture(rows, mask)
            self._unsettled.append(target)


class _Heads:
    """Streams of one shape that share an accumulator, so that each step serves them all."""

    def __init__(self, streams: Sequence[WorkerStream], saved: list[Contribution | None]) -> None:
        self._streams, self._all = streams, WorkerStream(streams[0].spec)
        if parts := [vars(part.statistics) for part in saved if part]:
            fields = [name for name, value in parts[0].items() if isinstance(value, Tensor)]
            stacked = {name: torch.stack([part[name] for part in parts]) for name in fields}
            self._all.restore(Contribution(Summary(**parts[0] | stacked)))

    def capture(self, rows: Tensor, mask: Tensor | None) -> None:
        self._all.others = max(stream.others for stream in self._streams)
        self._all.capture(rows, mask)
        self._share(new=True)

    def settle(self) -> None:
        if self._all.accumulator.unsettled:
            self._all.settle()
            self._share(new=False)

    def _share(self, *, new: bool) -> None:
        whole = self._all.pending
        shared = whole.parts["statistics"]
        count, snapshot = lambda: shared.count, lambda: moved(shared.snapshot(), CPU)
        views = cache(count), cache(snapshot), cache(shared.glance)
        for place, stream in enumerate(self._streams):
            stamps = {"statistics": stream.pending.stamps.get("statistics", 0) + new}
            parts = {"statistics": _Head(place, *views)}
            stream.pending = replace(whole, parts=parts, stamps=stamps)
            stream.dropped = self._all.dropped
            stream.seconds = self._all.seconds / len(self._streams)


@dataclass(frozen=True)
class _Head:
    """One stream's part of a shared accumulator, as it was published."""

    place: int
    _count: Callable[[], int]
    _snapshot: Callable[[], Summary]
    _glance: Callable[[], Summary]

    @property
    def count(self) -> int:
        return self._count()

    def snapshot(self) -> Summary:
        return self._own(self._snapshot())

    def glance(self) -> Summary:
        return self._own(self._glance())

    def _own(self, whole: Summary) -> Summary:
        streams = whole.mean.ndim > 1  # an empty summary has no such axis
        return mapped(whole, lambda values: values[self.place].clone()) if streams else whole


def _form(saved: Contribution | None) -> object:
    """What restored streams must have in common to share an accumulator."""
    return saved and mapped(saved.statistics, lambda values: (values.shape, values.dtype))
