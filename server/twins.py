"""Live workers that have had the same rows, as when a script is run again.

No worker is refused for it, since one that only begins like another soon shows that it differs.
While two agree, the one with fewer rows is left out of the stream.
"""

import math
from collections.abc import Iterable, Iterator, Mapping

from eigenstream.core.merging import Part
from eigenstream.server.slot import Slot
from eigenstream.server.stream import Stream
from eigenstream.store.provenance import Moments

_CLOSE = 1e-2  # of the standard error, for mean squares to be worth a closer look
_WITNESSES = 4  # streams whose moments are compared


class Twins:
    """Compares a slot with the others at each push, but never again with one that has differed."""

    def __init__(self) -> None:
        self._twins: dict[str, set[str]] = {}  # of those that have any
        self._alike: dict[str, set[str]] = {}  # those whose trails have not differed so far

    def __iter__(self) -> Iterator[str]:
        """The workers that have a twin."""
        return iter(self._twins)

    def forget(self, name: str) -> None:
        """For a slot that has gone, or whose worker has gone back to an older state."""
        self._pair(name, set())
        for other in self._alike.pop(name, ()):
            self._alike[other].discard(name)

    def update(self, slot: Slot, slots: Mapping[str, Slot], streams: Mapping[str, Stream]) -> None:
        if slot.trails and slot.name not in self._alike:
            self._alike[slot.name] = set(self._alike)
            for other in self._alike[slot.name]:
                self._alike[other].add(slot.name)
        # Without a trail, nothing shows that rows are not the same on every honest worker.
        others = map(slots.__getitem__, slots if slot.trails else self._alike)
        twins = set(_with_equal_totals(slot, others, streams))
        for other in list(self._alike.get(slot.name, ())):
            if verdict := _repeats(slot, slots[other]):
                twins.add(other)
            elif verdict is False:
                self._alike[slot.name].discard(other)
                self._alike[other].discard(slot.name)
        self._pair(slot.name, twins)

    def of(self, name: str) -> str:
        """One of a worker's twins, if it has any."""
        return min(self._twins.get(name, ()), default="")

    def covering(self, slot: Slot, stream: Stream, slots: Mapping[str, Slot]) -> str:
        """The twin that stands for this slot's rows of a stream, if one does.

        In a stream that forgets, only a later run does, since its rows have faded less.
        """
        name, forgets = stream.spec.name, forgetful(stream)

        def standing(each: Slot) -> tuple[int, bool, int, str]:
            return each.count(name), each.progress.collected and not forgets, each.epoch, each.name

        own = standing(slot)
        for twin in map(slots.__getitem__, self._kin(slot.name)):
            if standing(twin) > own and not (forgets and twin.epoch < slot.epoch):
                return twin.name
        return ""

    def _kin(self, name: str) -> Iterator[str]:
        """A worker's twins, and those of any that has all its rows in another order."""
        yield from (twins := self._twins.get(name, set()))
        for reordered in twins - self._alike.get(name, set()):
            yield from self._twins[reordered]

    def _pair(self, name: str, twins: set[str]) -> None:
        changed = twins ^ self._twins.get(name, set())
        found = {other: self._twins.get(other, set()) ^ {name} for other in changed}
        self._twins = {
            key: own for key, own in (self._twins | found | {name: twins}).items() if own
        }


def forgetful(stream: Stream) -> bool:
    settings = stream.spec.method.settings
    return settings.half_life is not None or settings.max_age is not None


def _repeats(own: Slot, other: Slot) -> bool | None:
    """One stream that differs tells two workers apart. None if no stream can tell yet."""
    verdict = None
    for name, digest in own.trails.items():
        if name in other.trails:
            if (found := digest.repeats(other.trails[name])) is False:
                return False
            verdict = verdict or found
    return verdict


def _with_equal_totals(
    slot: Slot, others: Iterable[Slot], streams: Mapping[str, Stream]
) -> Iterator[str]:
    """The workers with the same rows in another order."""
    if not (first := slot.witness):
        return
    share, size = _CLOSE / math.sqrt(slot.count(first)), slot.mean_squares.get(first, 0.0)
    for other in others:
        close = math.isclose(other.mean_squares.get(first, -1), size, rel_tol=share)
        if other is not slot and close and _same_totals(slot, other, streams):
            yield other.name


def _same_totals(own: Slot, other: Slot, streams: Mapping[str, Stream]) -> bool:
    shared = [name for name in own.mean_squares if name in other.mean_squares]
    if any(own.count(name) != other.count(name) for name in shared):
        return False
    for name in own.trails.keys() & other.trails.keys():
        first, second = own.trails[name], other.trails[name]
        # If a stream's rows are in one order, the trails have the last word.
        if first.repeats(second, targets=False) or not first.may_reorder(second):
            return False
    trailed = [name for name in shared if name in own.trails or name in other.trails]
    # Behind a batch norm, every honest worker has the same means and variances.
    witnesses = [name for name in trailed if name not in own.pinned | other.pinned][:_WITNESSES]
    pairs = ([_moments(slot, streams[name]) for slot in (own, other)] for name in witnesses)
    verdicts = [ours.matches(theirs) for ours, theirs in pairs if ours and theirs]
    return bool(verdicts) and all(verdicts)


def _moments(slot: Slot, stream: Stream) -> Moments | None:
    statistics = slot.contributions[stream.spec.name].statistics
    summary = Part(stream.spec.method.settings, statistics).pooled
    return Moments.of(summary, summary.width)
