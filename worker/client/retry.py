"""Calling a server again until it answers."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable

from eigenstream.core.errors import BusyError, UnavailableError
from eigenstream.proto.link import DiskFullError

log = logging.getLogger("eigenstream")

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 2.0
_BUSY_PATIENCE = 600.0  # seconds, at least, for a server that answers but is short of memory


def retrying[T](call: Callable[[], T], patience: float, stop: threading.Event | None = None) -> T:
    """Call until the server is available, with capped backoff, for at most `patience` seconds.

    Only endless patience waits for room on a full disk. A busy server gets ten minutes.
    """
    stop, pause = stop or threading.Event(), _FIRST_BACKOFF
    since, busy, told = math.inf, False, patience == math.inf
    while True:
        try:
            return call()
        except UnavailableError as error:
            if isinstance(error, DiskFullError) and patience < math.inf:
                raise
            if (now := time.monotonic()) < since or (busy and not isinstance(error, BusyError)):
                since = now
            busy = isinstance(error, BusyError)
            if busy and not told and (told := now - since > _LONGEST_BACKOFF):
                log.warning("%s; waiting", error)
            deadline = since + max(patience, busy * _BUSY_PATIENCE)
            jitter = random.SystemRandom().uniform(0.5, 1)  # leaves the global generator alone
            if now >= deadline or stop.wait(pause * jitter):
                raise
            pause = min(2 * pause, _LONGEST_BACKOFF)
