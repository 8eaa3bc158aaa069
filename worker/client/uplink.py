"""The background thread that keeps one slot's pushes going."""

import logging
import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from eigenstream.core.errors import BusyError, EigenstreamError, NoRoomError, UnavailableError
from eigenstream.proto import service_pb2 as pb
from eigenstream.worker.client.retry import retrying
from eigenstream.worker.client.slot import Mark, SlotClient, Streams
from eigenstream.worker.client.stream import WorkerStream

log = logging.getLogger("eigenstream")

HEARTBEAT = 1.0  # seconds; the server calls a worker silent after ten
_CROWDED_OUT = 10.0  # seconds between a live worker's pushes while the server has no room for them


@dataclass(frozen=True)
class Pace:
    """After a push the thread rests `least` seconds, or `factor` times what the push took."""

    least: float
    factor: float


STEADY = Pace(1.0, 20)  # for a result at the end, where a push only bounds what a crash can lose
WATCHFUL = Pace(0.05, 20)  # as cheap, at 5% of a core, but for a result at any moment
BRISK = Pace(0.005, 3)  # for a model that is in use while it learns


class Uplink:
    """Paces and retries a `SlotClient`. Only `claim` and `flush` make their caller wait for it.

    A live worker has infinite `patience`, and gets a warning where a fit would get an error.
    """

    def __init__(self, client: SlotClient, pace: Pace, patience: float = math.inf) -> None:
        self.client = client
        self.streams: Streams = {}
        self.error: Exception | None = None  # what ended the background thread
        self._pace, self._patience = pace, patience
        self._mark: Mark | None = None
        self.lost = False  # whether its last call found no server
        self._warned = set[type]()
        self._turn, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="eigenstream-uplink", daemon=True)

    @property
    def progress(self) -> pb.Progress:
        return self._mark.progress if self._mark else pb.Progress()

    def add(self, stream: WorkerStream) -> None:
        self.streams = {**self.streams, stream.spec.name: stream}

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._stop.set()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def claim(self) -> pb.ClaimReply:
        return retrying(partial(self.client.claim, self.streams), self._patience)

    def mark(self, progress: pb.Progress) -> None:
        """Tie what the streams have published to a place in the data. From now on only marks go."""
        self.check()
        self._mark = self._marked(progress)

    def remark(self) -> None:
        """Tie what has been published since to the last mark's place, if there was one."""
        if self._mark:
            self.mark(self._mark.progress)

    def flush(self, patience: float | None = None, *, wait: bool = False) -> None:
        """Return once the server holds all that is published. With `wait`, its models do too."""
        self.check()
        patience = self._patience if patience is None else patience
        retrying(partial(self._exchange, wait=wait), patience)

    def _marked(self, progress: pb.Progress) -> Mark:
        return Mark({name: stream.pending for name, stream in self.streams.items()}, progress)

    def _run(self) -> None:
        push_at, pause = 0.0, min(self._pace.least, HEARTBEAT)
        try:
            while not self._stop.wait(pause):
                exchange = partial(self._exchange, heartbeat=time.monotonic() < push_at)
                try:
                    seconds = retrying(exchange, self._patience, self._stop)
                except NoRoomError:
                    if self._patience < math.inf:
                        raise
                    push_at, pause = time.monotonic() + _CROWDED_OUT, HEARTBEAT
                    continue
                if seconds:
                    pause = max(self._pace.least, self._pace.factor * seconds)
                    push_at = time.monotonic() + pause
                # With nothing to push, calls thin out to a heartbeat.
                pause = min(pause if seconds else 1.5 * pause, HEARTBEAT)
        except Exception as error:
            if not self._stop.is_set():
                self.error = error
                if self._patience == math.inf:
                    log.warning("no longer pushing to job %r: %s", self.client.job, error)

    def _exchange(self, *, heartbeat: bool = False, wait: bool = False) -> float:
        """Returns the seconds that it took, or 0 if there was nothing new."""
        with self._turn:
            began, mark = time.perf_counter(), self._mark or self._marked(pb.Progress())
            try:
                pushed = self.client.exchange(self.streams, mark, heartbeat=heartbeat, wait=wait)
            except (BusyError, NoRoomError) as error:
                self._warn(error)
                with suppress(EigenstreamError):  # so that it is not taken for a silent worker
                    self.client.exchange(self.streams, mark, heartbeat=True, wait=False)
                raise
            except UnavailableError as error:
                self._warn(error)
                self.lost = True
                raise
            self.client.report.reconnects += self.lost
            self.lost = False
            return time.perf_counter() - began if pushed else 0.0

    def _warn(self, error: EigenstreamError) -> None:
        """Once for each kind. A fit's error reaches its caller instead."""
        if self._patience == math.inf and not self._stop.is_set():
            if type(error) not in self._warned:
                log.warning("%s; carrying on, and trying again in the background", error)
            self._warned.add(type(error))
