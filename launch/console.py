"""What reaches the terminal: one line for a failure, and users' text only ever as text."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from eigenstream.core.errors import EigenstreamError

_EXTRAS = {
    "pyarrow": "parquet",
    "duckdb": "csv",
    "h5py": "hdf5",
    "zarr": "zarr",
    "deltalake": "delta",
    "fsspec": "s3",
    "s3fs": "s3",
    "faiss": "faiss",
    "matplotlib": "plot",
    "transformers": "models",
    "huggingface_hub": "models",
}


def printable(text: object) -> str:
    """The text on one line, with escape sequences and other control characters spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: float) -> str:
    from rich.filesize import decimal

    return decimal(int(nbytes))


class _PlainFormatter(logging.Formatter):
    """Keeps each event on one line, so that no name can pass for another event."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        """A traceback keeps its lines, indented under the event."""
        return "\n  ".join(map(printable, super().format(record).split("\n")))


def show_logs(*, timed: bool) -> None:
    """Warnings alone for a command; every event, with its time, for a server."""
    log, handler = logging.getLogger("eigenstream"), logging.StreamHandler()
    style = "%(asctime)s %(levelname)s %(message)s" if timed else "warning: %(message)s"
    handler.setFormatter(_PlainFormatter(style))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO if timed else logging.WARNING)


def cause_of(error: BaseException) -> str | None:
    """The line that explains a failure that users can mend, or None for a bug."""
    if isinstance(error, EigenstreamError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    name = (error.name or "").split(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if name in _EXTRAS:
        return f"this needs {name}: install eigenstream with its [{_EXTRAS[name]}] extra"
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "out of memory; try fewer workers, a lower rank or --method sketch"
    return None


@contextmanager
def report_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (cause := cause_of(error)) is None:
            raise
        say(f"error: {cause}")
        sys.exit(1)
