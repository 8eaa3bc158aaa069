"""The two threads behind a hub: updates, and checkpoints."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from eigenstream.core.errors import UnavailableError
from eigenstream.server.hub import Hub

CHECKPOINT_SECONDS = 5.0


@contextmanager
def running(hub: Hub, checkpoint_seconds: float = CHECKPOINT_SECONDS) -> Iterator[Hub]:
    stopping = threading.Event()

    def update() -> None:
        while not stopping.is_set():
            hub.changed.clear()
            hub.changed.wait(min(hub.update(), 0.5))

    def checkpoint() -> None:
        pause = checkpoint_seconds
        while not stopping.wait(pause):
            began = time.monotonic()
            with suppress(UnavailableError):  # logged, shown in the status, and tried again
                hub.save()
            # At most a fifth of the time goes on writing.
            pause = max(checkpoint_seconds, 4 * (time.monotonic() - began))

    loops = {"eigenstream-update": update, "eigenstream-checkpoint": checkpoint}
    threads = [threading.Thread(target=run, name=name, daemon=True) for name, run in loops.items()]
    for thread in threads:
        thread.start()
    try:
        yield hub
    finally:
        stopping.set()
        while threads[0].is_alive():
            hub.changed.set()
            threads[0].join(0.05)
        threads[1].join()
