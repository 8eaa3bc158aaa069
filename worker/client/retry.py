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

    Only endless patience waits for room on a full disk. A busy server gets at least ten minutes,
    which do not count against the patience for one that is away.
    """
    stop, pause = stop or threading.Event(), _FIRST_BACKOFF
    busy, since, warned = None, 0.0, patience == math.inf  # an uplink gives its own warning
    while True:
        try:
            return call()
        except UnavailableError as error:
            if isinstance(error, DiskFullError) and patience < math.inf:
                raise
            if busy != isinstance(error, BusyError):
                busy, since = isinstance(error, BusyError), time.monotonic()
            waited = time.monotonic() - since
            if busy and waited > _LONGEST_BACKOFF and not warned:
                log.warning("%s; waiting", error)
                warned = True
            jitter = random.SystemRandom().uniform(0.5, 1)  # leaves the global generator alone
            if waited >= max(patience, _BUSY_PATIENCE if busy else 0) or stop.wait(pause * jitter):
                raise
            pause = min(2 * pause, _LONGEST_BACKOFF)
