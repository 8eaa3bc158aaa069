"""The memory that no job keeps, which calls, updates and checkpoints borrow in turn.

Nobody waits for more while holding some, so whoever holds any can finish and give it back.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TRIFLE = 1 << 18  # bytes that are not worth counting, so that small calls never wait
_POLL_SECONDS = 0.1  # room also appears unannounced, when a job ends


class WorkingSpace:
    """Lends out `size()` bytes, first come first served."""

    def __init__(self, size: Callable[[], float] = lambda: math.inf) -> None:
        self._size, self._changed = size, threading.Condition()
        self._line = deque[Loan]()
        self._lent = self._lingering = 0
        self._thread = threading.local()

    @property
    def used(self) -> int:
        return self._lent + self._lingering

    @contextmanager
    def lending_to(self, loan: Loan) -> Iterator[None]:
        """Within this, `keep` borrows in the name of a call, which repays once it has replied."""
        self._thread.loan = loan
        try:
            yield
        finally:
            self._thread.loan = None

    def keep(self, nbytes: int) -> None:
        """Wait for room for this thread's reply. A caller in this process sends none."""
        if loan := getattr(self._thread, "loan", None):
            loan.take(nbytes)

    @contextmanager
    def borrowing(self, nbytes: int) -> Iterator[None]:
        """Wait for room for a block of code, unless this thread has its turn already."""
        call = getattr(self._thread, "loan", None)
        if getattr(self._thread, "borrowing", False) or (call and call.nbytes):
            yield
            return
        (loan := Loan(self)).take(nbytes)
        self._thread.borrowing = True
        try:
            yield
        finally:
            self._thread.borrowing = False
            loan.repay()

    def linger(self, value: object, nbytes: int) -> None:
        """Count what a job has let go of, for as long as a solve or a checkpoint still reads it."""
        if self._lent:
            self._count_lingering(nbytes)
            weakref.finalize(value, self._count_lingering, -nbytes)

    def _count_lingering(self, nbytes: int) -> None:
        with self._changed:
            self._lingering += nbytes


class Loan:
    """Some of a working space. `check` is called while it waits for that, and may raise."""

    def __init__(self, space: WorkingSpace, check: Callable[[], object] = tuple) -> None:
        self._space, self._check, self.nbytes = space, check, 0

    def take(self, nbytes: int) -> None:
        """Have so many bytes. For more than it has, it gives those back and joins the line."""
        if nbytes <= max(self.nbytes, TRIFLE):
            self.repay(keeping=nbytes)
            return
        self.repay()
        with (space := self._space)._changed:
            space._line.append(self)
            try:
                # With nothing lent there is nothing to wait for. That happens only to a job that
                # was restored under a smaller budget, which must still be able to export.
                while space._line[0] is not self or (
                    space._lent and space.used + nbytes > space._size()
                ):
                    space._changed.wait(_POLL_SECONDS)
                    self._check()
                self.nbytes, space._lent = nbytes, space._lent + nbytes
            finally:
                space._line.remove(self)
                space._changed.notify_all()

    def repay(self, keeping: int = 0) -> None:
        """Any thread may call this."""
        with (space := self._space)._changed:
            if (freed := self.nbytes - (keeping if keeping > TRIFLE else 0)) > 0:
                self.nbytes, space._lent = self.nbytes - freed, space._lent - freed
                space._changed.notify_all()
