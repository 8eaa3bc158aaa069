"""How much memory a server lets its jobs keep, and what is left for them to work in."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from eigenstream.core.errors import BusyError, NoRoomError
from eigenstream.server.charge import COPIES, Charge
from eigenstream.server.job import Job
from eigenstream.server.working_space import TRIFLE, WorkingSpace

# A container's own limit, under cgroups 2 and 1.
CGROUP_LIMITS = [
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
]
_USUAL_SHARE = 1 / 3  # of a job's working space, which is a bound for the worst rows


def usable_ram() -> int:
    limits = [path.read_text().strip() for path in CGROUP_LIMITS if path.exists()]
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(int(limit) for limit in limits if limit != "max")])


class Budget:
    """Admits what leaves room for the largest thing that any job does, so that each can finish.

    On a GPU the limit is on the card's memory, and messages must also fit in half of the RAM.
    """

    def __init__(
        self,
        device: torch.device,
        limit: int | None,
        jobs: Callable[[], Sequence[Job]],
        clock: Callable[[], float],
    ) -> None:
        ram, on_cpu = usable_ram() // 2, device.type == "cpu"
        # Other programs may hold much of a card. The half that is left is for a fit's own workers,
        # which start later and keep about as much as they push.
        self.limit = limit or (ram if on_cpu else torch.cuda.mem_get_info(device)[0] // 2)
        self.ram = self.limit if on_cpu else ram
        self._memory, self._jobs, self._now = "memory" if on_cpu else "GPU memory", jobs, clock
        self.slack = 0  # bytes that the process takes for no job in particular
        self.space = WorkingSpace(lambda: min(self.limit - self.slack - _kept(jobs()), self.ram))
        # A fit's own server has no other job to protect, and nobody can raise its limit. So it
        # refuses only what is unlikely to fit in twice that limit, together with its workers.
        self.own_server = False

    @property
    def used(self) -> int:
        """What jobs keep, and what they work in or may need to."""
        jobs = self._jobs()
        return _kept(jobs) + max(self.space.used, _room(jobs))

    def admit(self, job: Job, growth: int, charge: Charge) -> None:
        """Let a job keep `growth` more bytes, under a new charge. It needs the hub's lock."""
        if growth > 0 or charge.room > job.room:
            self._admit(job, growth, charge.room, charge.reserved)

    def _admit(self, job: Job | None, growth: int, room: int, slots: int = 0) -> None:
        """A shortage is passing if it would end with the other fits that are now running."""
        jobs = self._jobs()

        def lack(among: Sequence[Job]) -> float:
            kept, working = _kept(among) + growth, max(room, _room(among))
            if self.own_server:  # whose workers hold as much as its slots do
                return kept + slots + _USUAL_SHARE * working - 2 * self.limit
            return self.slack + kept + working - self.limit

        if lack(jobs) <= 0 or (growth <= 0 and room <= _room(jobs)):
            return
        staying = [each for each in jobs if each is job or not each.running_to_end(self._now())]
        who = f"job {job.name!r}" if job else "this message"
        if lack(staying) <= 0:
            raise BusyError(f"{who} must wait for the server's {self._memory}, until a fit ends")
        alone = self.slack + _kept(each for each in jobs if each is job) + growth + room
        if alone > self.limit:
            remedy = "use fewer workers or --shards, a smaller job, or a server with more --memory"
        else:
            remedy = "other jobs hold too much of it, so delete one or raise the server's --memory"
        raise NoRoomError(
            f"{who} needs {_megabytes(alone)} of the server's {self._memory}, and its budget is "
            f"{_megabytes(self.limit)}; {remedy}"
        )

    def admit_message(self, length: int) -> int:
        """The room to receive and decode so many bytes in. It needs the hub's lock."""
        if (room := COPIES * length) <= TRIFLE:
            return room
        self._admit(None, 0, room)
        if room > max(self.ram, largest := _room(self._jobs())):
            raise NoRoomError(f"this message needs {_megabytes(room)}, over half of the RAM")
        return max(room, min(room + length, largest))  # a triangle decodes to twice its length

    @property
    def longest_push(self) -> int:
        return max((job.charge.push for job in self._jobs() if not job.over), default=0)


def _kept(jobs: Iterable[Job]) -> int:
    return sum(job.nbytes() for job in jobs)


def _room(jobs: Iterable[Job]) -> int:
    return max((job.room for job in jobs), default=0)


def _megabytes(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.0f} MB"
