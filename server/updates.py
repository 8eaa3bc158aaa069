"""The server's computing: steps of the live models, and solves of results."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable

from eigenstream.core.errors import EigenstreamError, OneClassError
from eigenstream.proto import service_pb2 as pb
from eigenstream.server.fit_job import FitJob
from eigenstream.server.job import Job
from eigenstream.server.live_job import LiveJob
from eigenstream.server.stream import Stream

log = logging.getLogger("eigenstream.server")


class Updates:
    """Runs methods on jobs. It holds the hub's `lock` only to read a state or to store a model."""

    def __init__(self, lock: threading.Lock, clock: Callable[[], float]) -> None:
        self._lock, self._now = lock, clock

    def run_due(self, jobs: Iterable[Job]) -> float:
        """Do the work that is due. Returns the seconds until more will be."""
        soonest = math.inf
        for job in jobs:
            with self._lock:
                if isinstance(job, LiveJob):
                    job.evict(self._now())
                ready = job if isinstance(job, FitJob) and job.ready() else None
            if ready:
                self._advance(ready)
            for stream in job.streams.values():
                now = self._now()
                if not job.over and stream.due_at(now) <= now:
                    self.step(job, stream, settling=True)
                soonest = min(soonest, math.inf if job.over else stream.due_at(now))
        return max(soonest - self._now(), 0)

    def solve(self, job: Job) -> bytes:
        with self._lock:  # first, since a shard that finishes during a step is not in its model
            lacking = job.lacking()
        for name, stream in job.streams.items():
            if stream.spec.method.iterative and (why := self.step(job, stream, settling=False)):
                raise EigenstreamError(f"stream {name!r} failed to update: {why}")
        with self._lock:
            solve = job.solver(lacking)
        return solve()

    def _solve_for_phase(self, job: FitJob) -> bytes:
        try:
            return self.solve(job)
        except OneClassError:  # but a summary may yet be merged with one of other classes
            with self._lock:
                if not job.keeps_summary:
                    raise
            return b""

    def _advance(self, job: FitJob) -> None:
        try:
            result = self._solve_for_phase(job)
            with self._lock:
                summarise = job.summariser(result)
            summary = summarise()
        except Exception as error:  # one job's failure must not stop the others
            log.error("job %r failed: %r", job.name, error)
            with self._lock:
                job.fail(str(error) if isinstance(error, EigenstreamError) else repr(error))
            return
        with self._lock:
            job.advance(result, summary)
        log.info("job %r is %s", job.name, "done" if job.over else "in its second pass")

    def step(self, job: Job, stream: Stream, *, settling: bool) -> str:
        """Step a model that is behind or, if `settling`, has yet to settle. Returns any error.

        Callers that arrive together share one step.
        """
        with stream.lock:
            with self._lock:
                if job.over or not (stream.owed if settling else stream.behind):
                    return ""
                state, owed, stream.owed = job.state(stream), stream.owed, 0
            method, error, began = state.method, "", time.perf_counter()
            try:
                live = state.step()
                figures, settled = method.figures(live), live is None or method.settled(live)
            except Exception as failure:  # one stream's failure must not stop the others
                live, figures, settled, error = state.live, stream.figures, True, repr(failure)
            if error and error != stream.health.error:
                log.error("stream %r of job %r failed to update: %s", state.name, job.name, error)
            with self._lock:
                again = error and error == stream.health.error
                if again and isinstance(job, FitJob) and job.phase == pb.PHASE_REFINE:
                    job.fail(error)  # its workers would wait for this step for ever
                if not job.over:
                    stream.live, stream.figures = live, figures
                    stream.owed = max(stream.owed, 0 if settled else owed - 1)
                stream.record_update(self._now(), time.perf_counter() - began, error)
        return error
