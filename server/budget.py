"""How much memory a server lets its jobs, and the messages that are still arriving, take."""

import os

import torch

from eigenstream.core.errors import LimitError


class Budget:
    """Jobs lie on the server's device, and messages in the host's RAM. The hub's lock guards it.

    On the CPU they share one limit. On a GPU each has its own, and a given `limit` bounds both.
    """

    def __init__(self, device: torch.device, limit: int | None = None) -> None:
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        self._shared = device.type == "cpu"
        # Other programs may hold much of a card. The half that is left is for a fit's own workers,
        # which start later and keep about as much as they push.
        self.limit = limit or (host if self._shared else torch.cuda.mem_get_info(device)[0] // 2)
        self._message_limit, self._messages = min(limit or host, host), 0

    def used(self, jobs: int) -> int:
        """The bytes that count against `limit`, given those of the jobs."""
        return jobs + self._messages if self._shared else jobs

    def admit(self, growth: int, jobs: int) -> None:
        _check(growth, self.limit - self.used(jobs), "memory" if self._shared else "GPU memory")

    def reserve(self, nbytes: int, jobs: int) -> None:
        """Count a message. A negative size frees it."""
        if self._shared:
            self.admit(nbytes, jobs)
        else:
            _check(nbytes, self._message_limit - self._messages, "RAM")
        self._messages += nbytes


def _check(growth: int, free: int, memory: str) -> None:
    if growth > max(free, 0):
        raise LimitError(
            f"this needs {growth / 1e6:,.0f} MB of the server's {memory}, and only "
            f"{max(free, 0) / 1e6:,.0f} MB of its budget is free"
        )
