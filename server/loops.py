"""The threads behind a hub: updates, and checkpoints."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

from eigenstream.core.errors import UnavailableError
from eigenstream.server.hub import Hub

CHECKPOINT_SECONDS = 5.0
_TASKS = 32  # jobs that can compute at once. A thread is only made when all the others are busy.
log = logging.getLogger("eigenstream.server")


@contextmanager
def running(hub: Hub, checkpoint_seconds: float = CHECKPOINT_SECONDS) -> Iterator[Hub]:
    stopping = threading.Event()

    def ended(task: Future[None]) -> None:
        if error := task.exception():
            log.error("an update failed", exc_info=error)
        else:
            hub.changed.set()

    def update() -> None:
        with ThreadPoolExecutor(_TASKS, "eigenstream-task") as pool:

            def start(task: Callable[[], None]) -> None:
                pool.submit(task).add_done_callback(ended)

            while not stopping.is_set():
                hub.changed.clear()
                hub.changed.wait(min(hub.update(start), 0.5))

    def checkpoint() -> None:
        while not stopping.wait(checkpoint_seconds):
            with suppress(UnavailableError):  # logged, shown in the status, and tried again
                hub.save(paced=True)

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
