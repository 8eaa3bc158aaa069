"""A far file's bytes, fetched in large ranges on several threads before they are asked for.

As in a kernel, the further a reader has gone in order, the further ahead of it the fetching runs.
So a header costs one small request, and a scan keeps the network busy.
"""

from __future__ import annotations

import io
import os
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

THREADS = 32  # requests in flight
WINDOW = 64 << 20  # the most bytes ahead of a reader
_KEPT = 2 * WINDOW  # bytes held, of all files together
_LEAST, _MOST = 64 << 10, 8 << 20  # in one request
_SCAN = 2 << 20  # bytes in order, from which a reader is taken to be scanning


@dataclass(frozen=True)
class FarFile:
    """One version of a file, and the way to get its bytes from one offset up to another."""

    key: Hashable
    size: int
    fetch: Callable[[int, int], bytes]


@dataclass(eq=False)
class _Span:
    """The bytes of one request."""

    key: Hashable
    start: int
    stop: int
    origin: int  # where the run of adjoining spans that leads up to it began
    data: Future[bytes]


class _Cache:
    """Spans of many files. Those used longest ago are dropped first."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self._pool = ThreadPoolExecutor(THREADS, "eigenstream-fetch")
        self._lock = threading.Lock()
        self._files: dict[Hashable, list[_Span]] = {}  # each in order, and with no overlap
        self._used = OrderedDict[_Span, None]()
        self._bytes = 0

    def request(self, file: FarFile, start: int, stop: int) -> None:
        with self._lock:
            self._cover(file, start, stop)
            self._trim()

    def view(self, file: FarFile, start: int, stop: int) -> memoryview:
        """Some of these bytes, from the first on."""
        with self._lock:
            span = self._cover(file, start, min(stop, start + WINDOW))
            if (behind := min(stop, span.stop) - span.origin) >= _SCAN:
                # In whole steps, or else each small read would add a small request.
                step = min(_MOST, 1 << behind.bit_length())
                self._cover(file, start, (start + min(4 * behind, WINDOW)) // step * step)
            self._trim()
        try:
            return memoryview(span.data.result())[start - span.start : stop - span.start]
        except Exception:
            self.forget(file)  # so that a later read tries again
            raise

    def forget(self, file: FarFile) -> None:
        with self._lock:
            for span in list(self._files.get(file.key, ())):
                self._drop(span)

    def _cover(self, file: FarFile, start: int, stop: int) -> _Span:
        """Request whatever of these bytes is not held. Returns the span with the first of them."""
        spans, at = self._files.setdefault(file.key, []), start
        earliest = max(min(start, file.size - _LEAST), 0)  # a footer is read backwards
        index = first = bisect_right(spans, start, key=lambda span: span.stop)
        while at == start or at < min(stop, file.size):
            if index == len(spans) or spans[index].start > at:
                before = spans[index - 1] if index else None
                low = max(earliest, before.stop) if before else earliest
                limit = spans[index].start if index < len(spans) else file.size
                high = min(max(stop, at + _LEAST), low + _MOST, limit)
                origin = before.origin if before and before.stop == low else low
                data = self._pool.submit(file.fetch, low, high)
                spans.insert(index, _Span(file.key, low, high, origin, data))
                self._used[spans[index]] = None
                self._bytes += max(high - low, _LEAST)
            self._used.move_to_end(spans[index])
            at, index = spans[index].stop, index + 1
        return spans[first]

    def _trim(self) -> None:
        while self._bytes > _KEPT:
            self._drop(next(iter(self._used)))

    def _drop(self, span: _Span) -> None:
        del self._used[span]
        self._bytes -= max(span.stop - span.start, _LEAST)
        self._files[span.key].remove(span)
        if not self._files[span.key]:
            del self._files[span.key]


_cache = _Cache()
os.register_at_fork(after_in_child=_cache.start)  # its threads do not come along


def request(file: FarFile, start: int, stop: int) -> None:
    """Begin to fetch these bytes."""
    if start < min(stop, file.size):
        _cache.request(file, start, stop)


class Reader(io.RawIOBase):
    """A far file as a binary file. What it has fetched outlives it, so it is cheap to open."""

    def __init__(self, file: FarFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (place := offset + (0, self._at, self._file.size)[whence]) < 0:
            raise OSError("cannot seek before the start of a file")
        self._at = place
        return place

    def read(self, size: int | None = -1) -> bytes:
        return b"".join(self._views(self._file.size if size is None or size < 0 else size))

    def readinto(self, buffer: Any) -> int:
        space, filled = memoryview(buffer).cast("B"), 0
        for view in self._views(len(space)):
            space[filled : filled + len(view)] = view
            filled += len(view)
        return filled

    def _views(self, size: int) -> Iterator[memoryview]:
        stop = min(self._at + size, self._file.size)
        while self._at < stop:
            view = _cache.view(self._file, self._at, stop)
            self._at += len(view)
            yield view
