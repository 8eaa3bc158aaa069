"""Holding background work to a share of the processor, and of the disk."""

import math
import threading
from collections.abc import Iterable
from weakref import WeakKeyDictionary

_DISK_REST = 4  # times as long as the writing took, so that it has a fifth of the disk's time
_DISK_RATE = 20e6  # bytes a second. That is 1.7 TB a day, or about what an SSD is rated for.
_LONGEST_DISK_REST = 180.0  # for that rate's sake. Checkpoints that are five minutes old alert.


class Allowance[Claimant]:
    """A share of the time, which several claimants take in turns. One piece runs at a time.

    Each piece is followed by a rest in proportion to its cost. The next goes to whoever has had the
    least, as in start-time fair queueing (Goyal, Vin and Cheng, 1996), so one with cheap pieces
    gets more of them. Nobody saves up by staying away.
    """

    def __init__(self, share: float) -> None:
        self.free_at = -math.inf
        self._share, self._level = share, 0.0
        self._had: WeakKeyDictionary[Claimant, float] = WeakKeyDictionary()

    def next_among(self, claimants: Iterable[Claimant]) -> Claimant:
        return min(claimants, key=lambda claimant: self._had.get(claimant, 0.0))

    def charge(self, claimant: Claimant, seconds: float, now: float) -> None:
        """For a piece that has just ended."""
        self._level = max(self._level, self._had.get(claimant, 0.0))
        self._had[claimant] = self._level + seconds
        self.free_at = now + seconds / self._share


class DiskRests[Writer]:
    """When each job may next be saved. A large one rests long, and holds up no small one."""

    def __init__(self) -> None:
        self._until: WeakKeyDictionary[Writer, float] = WeakKeyDictionary()

    def resting(self, writer: Writer, now: float) -> bool:
        return now < self._until.get(writer, -math.inf)

    def charge(self, writer: Writer, nbytes: int, seconds: float, now: float) -> None:
        """For a save that has just ended. Those that rest at once share the disk's allowance."""
        sharing = 1 + sum(self.resting(other, now) for other in self._until)
        wear = min(sharing * nbytes / _DISK_RATE, _LONGEST_DISK_REST)
        self._until[writer] = now + max(sharing * _DISK_REST * seconds, wear)


class FairLock:
    """A lock that its holder cannot take again ahead of a thread that was waiting for it."""

    def __init__(self) -> None:
        self._gate, self._lock = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._gate:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
