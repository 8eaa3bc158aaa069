"""Streams and events. Work runs at once, and vector clocks say what a card would have finished.

A clock maps each stream to a number of its steps. A stream's own clock holds the steps that come
before its next one, and the host's holds those that some thread has waited for.
"""

import threading
from collections import deque
from contextlib import contextmanager

from tests.standin import counts, devices

lock = threading.RLock()
_host_clock = {}
_all = []


class _Thread(threading.local):
    def __init__(self):
        self.streams = {}  # by device, where it is not the default
        self.graph = None  # the one that it is capturing


thread = _Thread()


class Stream:
    """`torch.cuda.Stream`."""

    def __init__(self, device=None, priority=0):
        self.device, self.priority = _resolved(device), priority
        self._clock = {self: 0}
        self._unfinished = deque()  # (step, what to call once the host knows that it is over)
        with lock:
            self.cuda_stream = len(_all)
            _all.append(self)

    def __repr__(self):
        return f"stream {self.cuda_stream} of {self.device}"

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with lock:
            _merge(self._clock, event.clock)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        count_wait("synchronize", self.device, aside=self is not default(self.device))
        self.finish()

    # The methods below are the stand-in's own.

    def step(self):
        """Queue a piece of work, and return its number."""
        with lock:
            self._clock[self] += 1
            return self._clock[self]

    def follows(self, stream, step):
        """Whether this stream's next work must come after a step of some stream."""
        return step <= max(self._clock.get(stream, 0), _host_clock.get(stream, 0))

    def when_finished(self, function):
        """Call a function once the host has waited for all that is queued now."""
        with lock:
            self._unfinished.append((self.step(), function))

    def finish(self):
        """Let the host know that all that is queued is over."""
        _tell_host(self._clock)


class Event:
    """`torch.cuda.Event`."""

    def __init__(self, enable_timing=False, blocking=False):
        self.clock, self.device, self._asked = {}, None, False

    def record(self, stream=None):
        stream = stream or current()
        if self.device not in (None, stream.device):
            raise RuntimeError(f"Event device {self.device} does not match that of {stream}")
        with lock:
            self.clock, self.device, self._asked = dict(stream._clock), stream.device, False

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def synchronize(self):
        count_wait("event", self.device)
        _tell_host(self.clock)

    def query(self):
        """Unfinished work is over at the second asking, so that a poll meets both answers."""
        if self._asked:
            _tell_host(self.clock)
        self._asked = True
        return all(step <= _host_clock.get(stream, 0) for stream, step in self.clock.items())


def default(device=None):
    """`torch.cuda.default_stream`."""
    return _all[_resolved(device).index]


def current(device=None):
    """`torch.cuda.current_stream`."""
    device = _resolved(device)
    return thread.streams.get(device) or _all[device.index]


def select(stream):
    """`torch.cuda.set_stream`, which selects the stream's device too."""
    devices.select(stream.device)
    thread.streams[stream.device] = stream


@contextmanager
def selected(stream):
    """`torch.cuda.stream`."""
    stream = stream or current()
    before = current(stream.device)
    with devices.Selected(stream.device):
        select(stream)
        try:
            yield
        finally:
            select(before)


def synchronize(device=None, cause="synchronize"):
    """`torch.cuda.synchronize`: a wait for all of a device's streams."""
    count_wait(cause, device := _resolved(device))
    for stream in list(_all):
        if stream.device == device:
            stream.finish()


def count_wait(cause, device, aside=False):
    """Count a wait, or refuse it during a capture."""
    if thread.graph is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")
    aside = aside or current(device) is not default(device)
    counts.note(f"{'aside' if aside else 'wait'}:{cause}")


def _resolved(device):
    return devices.resolve_cuda("cuda" if device is None else device)


def _merge(clock, other):
    for stream, step in other.items():
        clock[stream] = max(step, clock.get(stream, 0))


def _tell_host(clock):
    with lock:
        _merge(_host_clock, clock)
        for stream in clock:
            while stream._unfinished and stream._unfinished[0][0] <= _host_clock[stream]:
                stream._unfinished.popleft()[1]()


for _index in range(devices.COUNT):  # the default streams come first
    Stream(_index)
