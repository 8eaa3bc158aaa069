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
        self._last: tuple[WorkerStream, object] | None = None  # with its history before that batch

    def sink(
        self, streams: Sequence[WorkerStream]
    ) -> Callable[[Tensor, Tensor | None, bool], None]:
        """What takes n×streams×d rows, their mask, and whether the last sink took the same."""
        if len(streams) > 1:
            saved = [stream.pending.since({}) for stream in streams]
            if len(set(map(_form, saved))) == 1:
                return partial(self._feed, _Heads(streams, saved))

        def one_by_one(rows: Tensor, mask: Tensor | None, again: bool) -> None:
            for place, stream in enumerate(streams):
                self._feed(stream, rows[:, place], mask, again and len(streams) == 1)

        return one_by_one

    def settle(self) -> None:
        with self._lock:
            while self._unsettled:
                self._unsettled.pop(0).settle()

    def _feed(
        self, target: "WorkerStream | _Heads", rows: Tensor, mask: Tensor | None, again: bool
    ) -> None:
        with self._lock:
            self._unsettled = [other for other in self._unsettled if other is not target]
            while len(self._unsettled) >= LAG:
                self._unsettled.pop(0).settle()
            last, self._last = self._last, None
            if isinstance(target, _Heads):
                target.capture(rows, mask)
            else:
                history = target.history
                if again and last and last[1] is history and _alike(last[0], target):
                    target.mirror(last[0])  # as queries, keys and values do with their input
                else:
                    target.capture(rows, mask)
                self._last = target, history
            self._unsettled.append(target)


class _Heads:
    """Streams of one shape that share an accumulator, so that each step serves them all."""

    def __init__(self, streams: Sequence[WorkerStream], saved: list[Contribution | None]) -> None:
        self._streams, self._all = streams, WorkerStream(streams[0].spec)
        self._all.trail = streams[0].trail
        if parts := [vars(part.statistics) for part in saved if part]:
            fields = [name for name, value in parts[0].items() if isinstance(value, Tensor)]
            stacked = {name: torch.stack([part[name] for part in parts]) for name in fields}
            self._all.restore(Contribution(Summary(**parts[0] | stacked)), streams[0].trail)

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


def _alike(first: WorkerStream, second: WorkerStream) -> bool:
    """Whether the same rows leave them the same. Other workers' rows age each in its own time."""
    method = first.spec.method
    return method == second.spec.method and not (method.settings.half_life and second.others)


def _form(saved: Contribution | None) -> object:
    """What restored streams must have in common to share an accumulator."""
    return saved and mapped(saved.statistics, lambda values: (values.shape, values.dtype))
