"""Which of a site's workers is to read each of its shards.

A lease only steers workers. A worker still claims a shard's slot before it reads, and that epoch
fences off the last holder, so no mistake here can count a row twice. Nothing here is stored.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from eigenstream.core.checks import at_most
from eigenstream.core.errors import InputError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import MAX_SLOTS, check_name
from eigenstream.server.slot import Slot

# Workers within this factor of the fastest count as equal, since a move loses unpushed work.
_SLOW = 3
_SUSTAINED = 1 / 4  # of its lease, for which a worker must be that slow
_ONE_STEP = 4  # times the usual step, which a single one may take and be thought no slower
_LONGEST_STEP = 10  # leases. Any worker is taken to be this fast, though it has yet to show it.
_RETRIAL = 10  # leases, after which a slow worker that is idle gets another chance
_GAIN = 1.2  # the factor by which a move must bring a shard's end forward
_REVIEWS = 40  # in a lease, since each looks at every shard and worker
_MOST_KINDS = 8  # of steps


@dataclass
class _Worker:
    seen_at: float
    request: pb.LeaseRequest  # its latest
    held: list[int] = field(default_factory=list)  # in the order that it will read them
    slow_since: float = math.inf
    slowness: float = 1.0  # its time for a step over the fastest worker's, if it counts as slow
    retrials: int = 0
    forgiven: float = 0.0  # the pace that it had at the last of those, which no longer counts


class Leases:
    """Hands out one site's shards, and moves them off silent and slow workers.

    In the first pass a worker takes a shard whenever it has none to read. In the second all are
    dealt out at once, since rounds need them all, and each starts with the worker that read it.
    """

    def __init__(self, slots: Sequence[Slot], now: float) -> None:
        self.moved = 0
        self._slots, self._workers = slots, dict[str, _Worker]()
        self._owners: dict[int, _Worker] = {}
        self._free: list[int] = []  # unfinished and unowned, as of the last review
        self._moves, self._pinned_until = Counter[int](), dict[int, float]()
        self._began_at = self._heard_at = now
        self._awaited = 0  # the workers that were there before a restart
        self._review_at, self._phase = -math.inf, pb.PHASE_UNSPECIFIED

    def renew(
        self,
        request: pb.LeaseRequest,
        phase: pb.Phase,
        finished: Callable[[Slot], bool],
        now: float,
    ) -> pb.LeaseReply:
        """Hear from a worker, and tell it its shards."""
        _check(request)
        worker = self._hear(request, now)
        if not request.seconds:
            self._dismiss(request.worker, finished)
            return pb.LeaseReply(shards=len(self._slots))
        if not self._awaiting(now, request.seconds):
            if now >= self._review_at or phase != self._phase:
                self._review_at, self._phase = now + request.seconds / _REVIEWS, phase
                self._review(finished, now)
            if self._free and not self._due(worker, finished):
                self._free = [n for n in self._free if not finished(self._slots[n])]
                self._grant_next(worker)
        due = self._due(worker, finished)
        for shard in (*due, *self._free):  # a shard that waits its turn is not silent
            self._slots[shard].seen_at = now
        counts = {"shards": len(self._slots), "workers": len(self._workers)}
        return pb.LeaseReply(held=worker.held, due=due, **counts)  # type: ignore[arg-type]

    def _hear(self, request: pb.LeaseRequest, now: float) -> _Worker:
        if worker := self._workers.get(request.worker):
            if now - self._heard_at > request.seconds / 2:  # the silence may be the server's own
                for each in self._workers.values():
                    each.seen_at = now
        else:
            at_most("the number of a site's workers", len(self._workers) + 1, MAX_SLOTS)
            worker = self._workers[request.worker] = _Worker(now, request)
            self._awaited, self._review_at = max(self._awaited, request.workers), -math.inf
            for shard in request.held:  # from before a restart, or before its lease ran out
                if shard < len(self._slots) and shard not in self._owners:
                    self._give(shard, worker)
        worker.seen_at, worker.request, self._heard_at = now, request, now
        return worker

    def _awaiting(self, now: float, seconds: float) -> bool:
        """After a restart, nothing is handed out until all are back, or a lease has passed."""
        if len(self._workers) >= self._awaited or now > self._began_at + seconds:
            self._awaited = 0
        return bool(self._awaited)

    def _review(self, finished: Callable[[Slot], bool], now: float) -> None:
        for name, worker in list(self._workers.items()):
            if now - worker.seen_at > worker.request.seconds:
                self._dismiss(name, finished)
        self._judge_paces(finished, now)
        due = (shard for shard, slot in enumerate(self._slots) if not finished(slot))
        self._free = [shard for shard in due if shard not in self._owners]
        if self._phase == pb.PHASE_REFINE or not self._free:
            self._balance(finished, now)

    def _dismiss(self, name: str, finished: Callable[[Slot], bool]) -> None:
        worker = self._workers.pop(name)
        self.moved += len(self._due(worker, finished))
        for shard in worker.held:
            del self._owners[shard]
        self._review_at = -math.inf

    def _judge_paces(self, finished: Callable[[Slot], bool], now: float) -> None:
        """Only steps of one kind compare. A verdict stands until there is a step to go by."""
        fastest: dict[str, float] = {}
        for worker in self._workers.values():
            for kind, pace in worker.request.paces.items():
                fastest[kind] = min(fastest.get(kind, math.inf), pace)
        for worker in self._workers.values():
            said = worker.request
            best = min(fastest.get(said.step, math.inf), _LONGEST_STEP * said.seconds)
            pace = said.paces.get(said.step, 0)
            wait = _RETRIAL * said.seconds * 4**worker.retrials  # as each may slow every round
            if now - worker.slow_since >= wait and not self._due(worker, finished):
                worker.retrials, worker.forgiven = worker.retrials + 1, pace
                worker.slow_since, worker.slowness = math.inf, 1.0
            ratio = max(pace * (pace != worker.forgiven), said.running_seconds / _ONE_STEP) / best
            if ratio >= _SLOW:
                worker.slow_since = min(worker.slow_since, now)
                if now - worker.slow_since >= _SUSTAINED * said.seconds:
                    worker.slowness = ratio
            elif said.step in said.paces:
                worker.slow_since, worker.slowness = math.inf, 1.0

    def _balance(self, finished: Callable[[Slot], bool], now: float) -> None:
        """Give each free shard, and then the last to be finished, to whoever ends it soonest."""
        workers, second = list(self._workers.values()), self._phase == pb.PHASE_REFINE
        due = {id(worker): self._due(worker, finished) for worker in workers}

        def end(worker: _Worker, more: int = 0) -> float:
            return (len(due[id(worker)]) + more) * worker.slowness

        def can_give(worker: _Worker) -> bool:
            own = due[id(worker)]
            stays = second and worker.request.sticky
            return bool(own) and not stays and now >= self._pinned_until.get(own[-1], now)

        while takers := [worker for worker in workers if second or not due[id(worker)]]:
            taker = min(takers, key=lambda worker: end(worker, 1))
            if self._free:
                shard = self._free[0]
            else:
                giver = max(filter(can_give, workers), key=end, default=taker)
                if _GAIN * end(taker, 1) >= end(giver):
                    return
                giver.held.remove(shard := due[id(giver)].pop())
                # A shard that is slow wherever it goes stays twice as long each time, and so ends.
                stay = _SUSTAINED * taker.request.seconds * 2 ** self._moves[shard]
                self._pinned_until[shard] = now + stay
                self._moves[shard] += 1
                self.moved += 1
            due[id(taker)].append(shard)
            self._give(shard, taker)

    def _grant_next(self, worker: _Worker) -> None:
        """A reader goes on most cheaply with the rows after its last."""
        if self._free:
            later = (shard for shard in self._free if shard >= worker.request.next)
            self._give(next(later, self._free[-1]), worker)

    def _give(self, shard: int, worker: _Worker) -> None:
        self._owners[shard] = worker
        worker.held.append(shard)
        if shard in self._free:
            self._free.remove(shard)

    def _due(self, worker: _Worker, finished: Callable[[Slot], bool]) -> list[int]:
        return [shard for shard in worker.held if not finished(self._slots[shard])]


def _check(request: pb.LeaseRequest) -> None:
    check_name("worker", request.worker)
    at_most("the number of a worker's shards", len(request.held), MAX_SLOTS)
    at_most("the number of kinds of steps", len(request.paces), _MOST_KINDS)
    for kind in (request.step, *request.paces):
        at_most("the length of a step's name", len(kind), 200)
    times = request.seconds, request.running_seconds, *request.paces.values()
    if not all(0 <= each < math.inf for each in times) or 0 in request.paces.values():
        raise InputError("a lease's seconds must be finite and not negative, and a pace above zero")
