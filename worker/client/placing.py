"""Finding out which of a live job's servers holds each of a worker's streams."""

import copy
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from eigenstream.core.errors import EigenstreamError, UnavailableError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.worker.client.servers import Servers, side_by_side
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.client.uplink import HEARTBEAT

log = logging.getLogger("eigenstream")

QUIET_SECONDS = 3.0  # with no new stream, after which the first forward is taken to be over
_POLL_SECONDS = 0.02
# Each live `Projection` is a worker of its own, and a model's are best placed together.
_placers: "weakref.WeakSet[Placer]" = weakref.WeakSet()
_placers_lock = threading.Lock()


class Placer:
    """Holds new streams back until all of a forward's are known, and then has them placed.

    It writes the answer into each server's opening, and then gives `deliver` each stream with its
    server's index. One server that answers is enough.
    """

    def __init__(
        self,
        servers: Servers,
        openings: Sequence[pb.OpenRequest],
        deliver: Callable[[WorkerStream, int], None],
    ) -> None:
        self.error: Exception | None = None  # what ended the background thread
        self._servers, self._openings, self._deliver = servers, openings, deliver
        self._job = openings[0].job
        self._table: dict[str, pb.Placement] = {}  # rebound, like the next, for other threads
        self._added: tuple[WorkerStream, ...] = ()
        self._added_at, self._warned = 0.0, False
        self._told = [0] * len(servers.links)  # how much of the table each server has
        self._turn, self._stop, self._news = threading.Lock(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="eigenstream-placer", daemon=True)
        with _placers_lock:
            _placers.add(self)

    def add(self, stream: WorkerStream) -> None:
        self._added, self._added_at = (*self._added, stream), time.monotonic()
        self._news.set()
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._news.set()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def place(self) -> None:
        """Deliver every stream that is waiting."""
        with self._turn:
            if self.error is not None:
                raise self.error
            if not (waiting := self._waiting()):
                return
            specs = {s.spec.name: s.spec for s in [*self._waiting_in_process(), *waiting]}
            offer = [pb.Placement(stream=n, nbytes=s.method.nbytes) for n, s in specs.items()]
            answer = {each.stream: each for each in self._offer(offer)}
            self._table = self._table | {s.spec.name: answer[s.spec.name] for s in waiting}
            for place, opening in enumerate(self._openings):
                opening.spread.CopyFrom(self._spread(place, self._table.values()))
            for stream in waiting:
                self._deliver(stream, answer[stream.spec.name].server)

    def tell(self) -> bool:
        """Settle the table on every server, even those with none of this worker's streams.

        Returns whether all could be reached.
        """

        def tell_one(place: int) -> None:
            opening = copy.copy(self._openings[place])
            if self._told[place] < len(opening.spread.placements):
                opening.ClearField("model")  # that is for the uplink to offer, and to offer again
                self._servers.links[place].open(opening)
                self._told[place] = len(opening.spread.placements)

        told = side_by_side([partial(tell_one, place) for place in range(len(self._told))])
        errors = [each for each in told if isinstance(each, EigenstreamError)]
        if refusals := [each for each in errors if not isinstance(each, UnavailableError)]:
            raise refusals[0]
        return not errors

    def _spread(self, place: int, placements: Iterable[pb.Placement]) -> pb.Spread:
        return pb.Spread(servers=self._servers.addresses, place=place, placements=placements)

    def _offer(self, placements: Sequence[pb.Placement]) -> Sequence[pb.Placement]:
        """Each server in turn keeps what it is told, or corrects it.

        They are not called side by side, since that order is what makes all workers agree.
        """
        missed = []
        for place, link in enumerate(self._servers.links):
            spread = self._spread(place, placements)
            request = pb.PlaceRequest(protocol=PROTOCOL, job=self._job, spread=spread)
            try:
                placements = link.place(request).placements
            except UnavailableError as error:
                missed.append(error)
        if len(missed) == len(self._servers.links):
            raise UnavailableError("; ".join(map(str, missed)))
        return placements

    def _waiting(self) -> list[WorkerStream]:
        return [stream for stream in self._added if stream.spec.name not in self._table]

    def _waiting_in_process(self) -> list[WorkerStream]:
        with _placers_lock:
            others = [other for other in _placers if other._key == self._key]
        going = (other for other in others if not (other._stop.is_set() or other.error))
        return [s for other in sorted(going, key=lambda o: o._added_at) for s in other._waiting()]

    @property
    def _key(self) -> tuple[str, ...]:
        return self._job, *self._servers.addresses

    def _ripe(self, waiting: Sequence[WorkerStream]) -> bool:
        """Whether the forward that opened these has ended, as it has if most were fed again."""
        again = sum(max(stream.pending.stamps.values(), default=0) > 1 for stream in waiting)
        return 2 * again > len(waiting) or time.monotonic() - self._added_at > QUIET_SECONDS

    def _run(self) -> None:
        try:
            while True:
                self._news.clear()
                if self._stop.is_set():
                    return
                if (waiting := self._waiting()) and not self._ripe(waiting):
                    self._stop.wait(_POLL_SECONDS)
                else:
                    self._news.wait(None if self._settle() else HEARTBEAT)
        except Exception as error:
            if not self._stop.is_set():
                self.error = error
                log.warning("no longer pushing to job %r: %s", self._job, error)

    def _settle(self) -> bool:
        """Returns whether every server now has the whole table."""
        try:
            self.place()
        except UnavailableError as error:
            if not self._warned and not self._stop.is_set():
                log.warning("%s; carrying on, and trying again in the background", error)
            self._warned = True
            return False
        return self.tell()
