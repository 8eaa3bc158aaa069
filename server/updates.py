"""The server's computing: steps of the live models, and solves of results."""

import logging
import math
import operator
import threading
import time
from collections.abc import Callable, Collection
from functools import partial
from weakref import WeakKeyDictionary

from eigenstream.core.errors import EigenstreamError, OneClassError
from eigenstream.core.method import StreamState
from eigenstream.proto import service_pb2 as pb
from eigenstream.server.fit_job import FitJob
from eigenstream.server.job import Job
from eigenstream.server.last_answer import LastAnswer
from eigenstream.server.live_job import LiveJob
from eigenstream.server.pacing import Allowance
from eigenstream.server.stream import Stream

log = logging.getLogger("eigenstream.server")
Start = Callable[[Callable[[], None]], object]  # runs a task, at once or on another thread
# Of one core, over all streams. Of 5%, that leaves a fifth for looking for work, and for torch's
# threads, which spin on for a while after a step.
_METRICS_SHARE = 0.04


class Updates:
    """Runs methods on jobs. It holds the hub's `lock` only to read a state or to store a model.

    What a job's workers wait for is one task at a time, so that no job waits for another. Steps for
    the metrics alone are one more task for the whole server, which nothing waits for.
    """

    def __init__(self, lock: threading.Lock, clock: Callable[[], float]) -> None:
        self._lock, self._now = lock, clock
        self._served: set[Job] = set()  # those with a task
        self._turns: WeakKeyDictionary[Job, threading.Lock] = WeakKeyDictionary()  # to solve
        self._metrics: Allowance[Job] = Allowance(_METRICS_SHARE)
        self._metrics_wait = 0  # for so many solves and steps of their own to end

    def run_due(self, jobs: Collection[Job], start: Start = operator.call) -> float:
        """Start the work that is due. Returns the seconds until more is, if none ends sooner."""
        with self._lock:
            now = self._now()
            for job in jobs:
                if isinstance(job, LiveJob):
                    job.evict(now)
            due = [job for job in jobs if self._due_at(job, now) <= now]
            self._served.update(due)
        for job in due:
            start(partial(self._serve, job))
        with self._lock:
            now = self._now()
            due = [job for job in jobs if self._due_for_metrics_at(job, now) <= now]
            chosen = self._metrics.next_among(due) if due else None
            self._metrics_wait += bool(chosen)
        if chosen:
            start(partial(self._serve_metrics, chosen))
        with self._lock:
            now = self._now()
            times = [self._due_at(job, now) for job in jobs]
            times += [self._due_for_metrics_at(job, now) for job in jobs]
        return max(min(times, default=math.inf) - now, 0)

    def solve(self, job: Job) -> bytes:
        with self._lock:
            turn = self._turns.setdefault(job, threading.Lock())
            self._metrics_wait += 1
        try:
            with job.computing(), turn:  # the next one then finds its answers ready
                return self._solve(job)
        finally:
            with self._lock:
                self._metrics_wait -= 1

    def step(self, job: Job, stream: Stream, *, settling: bool) -> str:
        """Step a model that is behind or, if `settling`, has yet to settle. Returns any error.

        Callers that arrive together share one step. A step for the metrics counts if it has every
        contribution, and is otherwise overtaken.
        """
        with job.computing(), stream.lock:
            with self._lock:
                if stream.aside and stream.behind:
                    stream.overtake()
                aside = stream.aside
            if aside:
                aside.wait()
            with self._lock:
                if job.over or not (stream.owed if settling else stream.behind):
                    return ""
                state, owed, stream.owed = job.state(stream), stream.owed, 0
            return self._step(job, stream, state, owed)

    def _due_at(self, job: Job, now: float) -> float:
        if job.over or job in self._served:
            return math.inf
        if isinstance(job, FitJob) and job.ready():
            return now
        return min((stream.due_at(now) for stream in job.streams.values()), default=math.inf)

    def _serve(self, job: Job) -> None:
        try:
            with self._lock:
                ready = job if isinstance(job, FitJob) and job.ready() else None
                drops = ready.drops if ready else 0
            if ready:
                with job.computing():
                    self._advance(ready, drops)
            for stream in job.streams.values():
                if stream.due_at(now := self._now()) <= now:
                    self.step(job, stream, settling=True)
        finally:
            with self._lock:
                self._served.remove(job)

    def _due_for_metrics_at(self, job: Job, now: float) -> float:
        if job.over or self._metrics_wait:
            return math.inf
        times = (stream.due_for_metrics_at(now) for stream in job.streams.values())
        return max(min(times, default=math.inf), self._metrics.free_at)

    def _serve_metrics(self, job: Job) -> None:
        began = time.process_time()  # of every thread, since torch's do much of the work
        try:
            with job.computing():
                self._step_aside(job)
        finally:
            with self._lock:
                self._metrics.charge(job, time.process_time() - began, self._now())
                self._metrics_wait -= 1

    def _step_aside(self, job: Job) -> None:
        """Step the stream that has waited longest."""
        with self._lock:
            now = self._now()
            stream = min(job.streams.values(), key=lambda each: each.due_for_metrics_at(now))
            if job.over or stream.due_for_metrics_at(now) > now:
                return
            state, owed, stream.owed = job.state(stream), stream.owed, 0
            aside = stream.aside = threading.Event()
        try:
            self._step(job, stream, state, owed, aside)
        finally:
            aside.set()

    def _solve(self, job: Job) -> bytes:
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

    def _advance(self, job: FitJob, drops: int) -> None:
        """End a phase, unless a site has been dropped since it was ready."""
        try:
            result = self._solve_for_phase(job)
            with self._lock:
                summarise = job.summariser(result)
            summary = summarise()
        except Exception as error:  # one job's failure must not stop the others
            log.error("job %r failed: %r", job.name, error)
            with self._lock:
                if job.drops == drops:
                    job.fail(str(error) if isinstance(error, EigenstreamError) else repr(error))
            return
        with self._lock:
            if job.drops != drops:
                return
            job.advance(result, summary)
            for stream in job.streams.values():
                stream.answer = LastAnswer()
        log.info("job %r is %s", job.name, "done" if job.over else "in its second pass")

    def _step(
        self,
        job: Job,
        stream: Stream,
        state: StreamState,
        owed: int,
        aside: threading.Event | None = None,
    ) -> str:
        method, error, began = state.method, "", time.perf_counter()
        try:
            live = state.step()
            figures, settled = method.figures(live), live is None or method.settled(live)
        except Exception as failure:  # one stream's failure must not stop the others
            live, figures, settled, error = state.live, stream.figures, True, repr(failure)
        if error and error != stream.health.error:
            log.error("stream %r of job %r failed to update: %s", state.name, job.name, error)
        with self._lock:
            if stream.aside is not aside:  # it was overtaken
                return error
            stream.aside, again = None, error and error == stream.health.error
            if again and isinstance(job, FitJob) and job.phase == pb.PHASE_REFINE:
                job.fail(error)  # its workers would wait for this step for ever
            if not job.over:
                stream.live, stream.figures = live, figures
                stream.owed = max(stream.owed, 0 if settled else owed - 1)
            stream.record_update(self._now(), time.perf_counter() - began, error)
        return error
