"""A worker's side of its lease: it says that it is alive and how fast, and hears its shards."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from eigenstream.core.errors import (
    EigenstreamError,
    InputError,
    NotFoundError,
    SupersededError,
    UnavailableError,
)
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL, Link
from eigenstream.proto.streams import shard_name
from eigenstream.worker.client.retry import retrying
from eigenstream.worker.client.uplink import HEARTBEAT

_RENEWALS = 10  # in a lease, at least
_RECENT_STEPS = 8  # that a pace is the mean of, or as many as fill a fifth of the lease
_LONG_REST = 25  # of those fifths, after which the earlier steps say nothing


class Pace:
    """How long this worker's recent steps took, for each kind of step."""

    def __init__(self, span: float) -> None:
        self._span, self._kind, self._since = span, "", math.inf
        self._sums: dict[str, tuple[float, float]] = {}  # seconds and steps, as they have faded
        self._ended_at = math.inf  # the last step

    def begin(self, kind: str) -> None:
        self._kind, self._since = kind, time.monotonic()

    def step(self) -> None:
        """One has ended, and the next begins."""
        took, (seconds, steps) = self._running(), self._sums.get(self._kind, (0, 0))
        kept = max(1 - 1 / _RECENT_STEPS, math.exp(-took / self._span))
        kept *= self._since - self._ended_at < _LONG_REST * self._span
        self._sums = self._sums | {self._kind: (kept * seconds + took, kept * steps + 1)}
        self.begin(self._kind)
        self._ended_at = self._since

    def rest(self) -> None:
        self._since = math.inf

    def write(self, request: pb.LeaseRequest) -> None:
        request.step, request.running_seconds = self._kind, self._running()
        request.paces.update({kind: s / n for kind, (s, n) in self._sums.items() if s})

    def _running(self) -> float:
        return max(time.monotonic() - self._since, 0)


class Lease:
    """A thread renews it, so a step may take longer than the lease does."""

    moves = True  # whether a shard that another process claims is that one's to finish

    def __init__(
        self, link: Link, opening: pb.OpenRequest, worker: str, seconds: float, patience: float
    ) -> None:
        """`opening` is for a server that has lost the job."""
        self.terms = pb.LeaseReply()  # as last heard
        self.pace = Pace(seconds / 5)
        self.next, self.sticky = 0, False  # as in a `LeaseRequest`
        self._link, self._opening, self._worker = link, opening, worker
        self._seconds, self._patience = seconds, patience
        self._turn, self._renewed_at = threading.Lock(), math.inf

    def renew(self) -> pb.LeaseReply:
        return retrying(self._renew, self._patience)

    def check(self, shard: int) -> None:
        """Raise if the shard is no longer this worker's to read."""
        if self.moves and shard not in self.terms.held:
            name = shard_name(self._opening.site, shard)
            raise SupersededError(f"another process has taken over {name!r}")

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Keep it up meanwhile. A worker that fails gives it up, so that nobody waits for that."""
        stop, interval = threading.Event(), min(self._seconds / _RENEWALS, HEARTBEAT)

        def keep() -> None:
            while not stop.wait(interval):
                with suppress(EigenstreamError):  # the worker's own next call will meet it too
                    self._renew()

        thread = threading.Thread(target=keep, name="eigenstream-lease", daemon=True)
        thread.start()
        try:
            try:
                yield
            finally:
                stop.set()
                thread.join()
        except BaseException as error:
            if not isinstance(error, UnavailableError):
                give_up(self._link, self._opening.job, self._opening.site, self._worker)
            raise

    def _renew(self) -> pb.LeaseReply:
        with self._turn:
            terms = self._ask_or_reopen()
            # One that cannot keep so short a lease would lose every shard before it pushed any.
            late = time.monotonic() - self._renewed_at > self._seconds
            self._seconds *= 2 if late and set(self.terms.due) - set(terms.held) else 1
            self.terms, self._renewed_at = terms, time.monotonic()
            return terms

    def _ask_or_reopen(self) -> pb.LeaseReply:
        for _ in range(2):
            with suppress(NotFoundError):
                return self._ask()
            self._link.open(self._opening)
        raise UnavailableError(f"the server keeps losing job {self._opening.job!r}")

    def _ask(self) -> pb.LeaseReply:
        request = pb.LeaseRequest(
            protocol=PROTOCOL,
            job=self._opening.job,
            site=self._opening.site,
            worker=self._worker,
            seconds=self._seconds,
            held=self.terms.held,
            workers=self.terms.workers,
            next=self.next,
            sticky=self.sticky,
        )
        self.pace.write(request)
        return self._link.lease(request)


class FixedShare(Lease):
    """With a server that has no leases, each rank keeps to its own shards."""

    moves = False
    own = range(0)

    def _ask(self) -> pb.LeaseReply:
        (job,) = self._link.status(pb.StatusRequest(protocol=PROTOCOL, job=self._opening.job)).jobs
        if job.phase in (pb.PHASE_DONE, pb.PHASE_FAILED):
            return pb.LeaseReply(phase=job.phase, trouble=job.trouble)
        finished = {worker.name for worker in job.workers if worker.finished}
        return pb.LeaseReply(
            held=self.own,
            due=[n for n in self.own if shard_name(self._opening.site, n) not in finished],
            shards=self._opening.shards,
            phase=job.phase,
            trouble=job.trouble,
        )


def give_up(link: Link, job: str, site: str, *workers: str) -> bool:
    """Free these workers' shards now. Returns False if the server has no leases, so none will move.

    If the server does not hear, they wait out the lease.
    """
    try:
        for worker in workers:
            link.lease(pb.LeaseRequest(protocol=PROTOCOL, job=job, site=site, worker=worker))
    except EigenstreamError as error:
        return not isinstance(error, InputError)
    return True
