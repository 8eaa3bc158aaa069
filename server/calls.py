"""What one call may hold while it waits: a thread, some time, and a share of the memory budget."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import grpc

from eigenstream.core.errors import BusyError, InputError, UnavailableError
from eigenstream.proto.link import LENGTH, MAX_MESSAGE_BYTES
from eigenstream.server.hub import Hub
from eigenstream.server.working_space import TRIFLE, Loan

SILENCE_SECONDS = 10.0  # for a message to arrive in, besides what its length takes
MOST_SILENT = 128  # calls that have sent no message; one more ends the one that is due first
# How many calls of each kind may wait for the server at once. One more is told to try again.
SEATS = {"pushes": 256, "exports": 64, "watches": 16}
THREADS = MOST_SILENT + sum(SEATS.values()) + 48  # the rest are always free for quick calls
_SLOWEST_LINK = 2e5  # bytes a second
_PATIENCE = 25.0  # seconds in line for memory, which is less than any client allows a call
_GUESS_SECONDS = 0.5  # for which room is kept for a message of unknown length
_TICK = 0.05


class Calls:
    """The limits that a server's calls share."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.seats = {kind: threading.Semaphore(count) for kind, count in SEATS.items()}
        # Calls of these two kinds join the line for memory a few at a time, or they would fill it.
        self.exporting, self.guessing = threading.Semaphore(2), threading.Semaphore(1)
        self.silent, self.guesses = Deadlines(MOST_SILENT), Deadlines()

    @contextmanager
    def keeping_time(self) -> Iterator[None]:
        stopping = threading.Event()

        def tick() -> None:
            while not stopping.wait(2 * _TICK):
                self.silent.enforce()
                self.guesses.enforce()

        (thread := threading.Thread(target=tick, name="eigenstream-calls", daemon=True)).start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()


class Deadlines:
    """Calls back for whatever overstays its time or, beyond `most`, for what is due first."""

    def __init__(self, most: float = math.inf) -> None:
        self._most, self._lock = most, threading.Lock()
        self._due: dict[Callable[[], object], float] = {}

    @contextmanager
    def within(self, seconds: float, overdue: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            if len(self._due) >= self._most:
                self._expire(min(self._due, key=self._due.__getitem__))
            self._due[overdue] = time.monotonic() + seconds
        try:
            yield
        finally:
            with self._lock:
                self._due.pop(overdue, None)

    def enforce(self) -> None:
        with self._lock:
            for overdue in [each for each, due in self._due.items() if due < time.monotonic()]:
                self._expire(overdue)

    def _expire(self, overdue: Callable[[], object]) -> None:
        del self._due[overdue]
        overdue()


class Call(ExitStack):
    """One call, from before its message is read. On exit it gives up all but its `loan`."""

    def __init__(
        self, calls: Calls, messages: Iterator[bytes], context: grpc.ServicerContext
    ) -> None:
        super().__init__()
        self._calls, self._messages, self._context = calls, messages, context
        self._seated, self._patience = False, _Patience(context)
        self.loan = Loan(calls.hub.budget.space, self._patience.check)

    def take_seat(self, kind: str) -> None:
        """Call this before any wait that could be long."""
        if not self._seated:
            if not (seats := self._calls.seats[kind]).acquire(blocking=False):
                raise BusyError(f"the server has {SEATS[kind]} {kind} waiting")
            self._seated = True
            self.callback(seats.release)

    def wait_to_export(self) -> None:
        self.take_seat("exports")
        self._patience.ends_at = math.inf
        self.enter_context(self._turn(self._calls.exporting))

    def receive(self, *, push: bool = False) -> bytes:
        """The first message, which is read only once there is room for it and for any others."""
        stated = str(dict(self._context.invocation_metadata()).get(LENGTH, ""))
        if stated and not (stated.isdecimal() and len(stated) < 20):
            raise InputError(f"{LENGTH} must be a number of bytes")
        if stated or not push:
            self.make_room(length := int(stated or 0))
            raw = self.next_message(min(length, MAX_MESSAGE_BYTES))
        else:
            raw, length = self._receive_unannounced(), 0
        self.make_room(max(length, len(raw)))
        return raw

    def next_message(self, length: int) -> bytes:
        with self._in_time(length):
            return next(self._messages, b"")

    def make_room(self, length: int) -> None:
        if (room := self._calls.hub.admit_message(length)) > TRIFLE:
            self.take_seat("pushes")
        self.loan.take(room)
        self._patience.ends_at = time.monotonic() + _PATIENCE

    def _receive_unannounced(self) -> bytes:
        """An older worker's push, which may be as long as any job's. Or else a stranger's call."""
        hub = self._calls.hub
        with self._in_time(guess := min(hub.budget.longest_push, MAX_MESSAGE_BYTES)):
            with self._turn(self._calls.guessing):
                self.loan.take(hub.admit_message(guess))
            with self._calls.guesses.within(_GUESS_SECONDS, self.loan.repay):
                return next(self._messages, b"")

    def _in_time(self, length: int) -> AbstractContextManager[None]:
        seconds = SILENCE_SECONDS + length / _SLOWEST_LINK
        return self._calls.silent.within(seconds, self._context.cancel)

    @contextmanager
    def _turn(self, turns: threading.Semaphore) -> Iterator[None]:
        while not turns.acquire(timeout=_TICK):
            self._patience.check()
        try:
            yield
        finally:
            turns.release()


class _Patience:
    """Whether a call is to go on waiting."""

    def __init__(self, context: grpc.ServicerContext) -> None:
        self._context, self.ends_at = context, time.monotonic() + _PATIENCE

    def check(self) -> None:
        if not self._context.is_active():
            raise UnavailableError("the client went away")
        if time.monotonic() > self.ends_at:
            raise BusyError("the server's memory is taken by other calls")
