"""A fit's progress on stderr: a bar on a terminal, and a line now and then in a log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from eigenstream.core.errors import EigenstreamError
from eigenstream.launch.console import printable, say
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL, Link

_QUIET_SECONDS = 1.5  # short work shows nothing
_LOG_SECONDS = 10.0

Reading = tuple[str, int]  # what is going on, and the rows done


def job_status(link: Link, job: str) -> pb.JobStatus:
    return link.status(pb.StatusRequest(protocol=PROTOCOL, job=job)).jobs[0]


def job_reading(link: Link, job: str) -> Reading:
    status = job_status(link, job)
    doing = "first pass" if status.phase == pb.PHASE_COLLECT else "second pass"
    rows = max(stream.rows for stream in status.streams)  # the first may be an idle expert
    return f"waiting for {status.trouble}" if status.trouble else doing, rows


@contextmanager
def showing_progress(read: Callable[[], Reading], total: int | None) -> Iterator[None]:
    stop = threading.Event()
    thread = threading.Thread(target=_show, args=(read, total, stop), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(1)


def _show(read: Callable[[], Reading], total: int | None, stop: threading.Event) -> None:
    if stop.wait(_QUIET_SECONDS):
        return
    from rich import progress as rich
    from rich.console import Console

    console, said_at = Console(stderr=True), time.monotonic()
    columns = (
        rich.SpinnerColumn(),
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TextColumn("{task.completed:,} rows"),
        rich.TimeElapsedColumn(),
    )
    hidden = not console.is_terminal
    with rich.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("starting", total=None)
        while not stop.wait(0.5):
            with suppress(EigenstreamError):  # the workers report a lost server
                doing, rows = read()
                # One past the end keeps the spinner and the timer going through a second pass.
                end = total and total + 1
                bar.update(task, description=printable(doing), completed=rows, total=end)
                if not console.is_terminal and time.monotonic() - said_at > _LOG_SECONDS:
                    said_at = time.monotonic()
                    say(f"{doing}: {rows:,} rows" + (f" of {total:,}" if total else ""))
