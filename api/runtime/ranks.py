"""Collective calls among the ranks of a process group. None runs in a hook or in the background."""

import os
import secrets
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

from eigenstream.core.errors import EigenstreamError, UnavailableError


class RankGroup:
    """The ranks that pool their rows. They talk on a gloo group of their own, with a timeout."""

    def __init__(self, pooled: bool, timeout: float) -> None:
        self._pooled, self.timeout = pooled, timeout
        # Weak, since a group that outlives `destroy_process_group` can abort the process at exit.
        self._group: weakref.ref[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_group": None}

    @property
    def place(self) -> tuple[int, int]:
        """This rank, and how many there are."""
        if self._pooled and dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        if self._pooled and "TORCHELASTIC_RUN_ID" in os.environ:
            return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return 0, 1

    def agree[Given, Made](
        self, give: Callable[[], Given], make: Callable[[list[Given]], Made]
    ) -> Made:
        """Rank 0 makes an answer from what every rank gives. All get it, or all get its error."""
        rank, world = self.place
        if world == 1:
            return make([give()])
        given, answer = [_attempt(give)] * world, [None]
        try:
            with ExitStack() as stack:
                group = self._joined(stack, rank, world)
                dist.gather_object(given[rank], None if rank else given, 0, group)
                if not rank:
                    answer = [_attempt(lambda: make([_unwrap(part) for part in given]))]
                dist.broadcast_object_list(answer, 0, group)
        except RuntimeError as error:
            raise UnavailableError(
                f"another rank did not join this collective call: {error}"
            ) from error
        made: Made = _unwrap(answer[0])
        return made

    def _joined(self, stack: ExitStack, rank: int, world: int) -> Any:
        timeout = timedelta(seconds=self.timeout)
        if dist.is_initialized():
            if (group := self._group and self._group()) is None:
                self._group = weakref.ref(group := dist.new_group(backend="gloo", timeout=timeout))
            return group
        # Under torchrun with no process group: make one for this call, under keys of its own.
        store = fresh_store(_torchruns_store(timeout), rank, world, timeout)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
        stack.callback(dist.destroy_process_group)
        return None


ALONE = RankGroup(pooled=False, timeout=180.0)


def fresh_store(store: "dist.Store", rank: int, world: int, timeout: timedelta) -> "dist.Store":
    """An empty part of the store, the same for all the ranks that call this now.

    torchrun's store keeps the keys of ranks that have died, and its nodes do not count restarts
    alike. So rank 0 makes up a new name, and sends it in answer to each rank's own new greeting.
    """
    store, own = dist.PrefixStore("eigenstream", store), secrets.token_hex(16)
    if rank:
        store.set(f"hello/{rank}", own)
        store.wait([f"answer/{own}"], timeout)
        name = store.get(f"answer/{own}").decode()
        store.set(f"thanks/{name}/{rank}", "")
        return dist.PrefixStore(name, store)
    deadline = time.monotonic() + timeout.total_seconds()
    for other in range(1, world):
        while not store.check([f"thanks/{own}/{other}"]):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"rank {other} did not come")
            if store.check([hello := f"hello/{other}"]):
                store.set(f"answer/{store.get(hello).decode()}", own)
            time.sleep(0.002)
    return dist.PrefixStore(own, store)


@cache
def _torchruns_store(timeout: timedelta) -> "dist.Store":
    """It is kept, since rank 0 may be its host, and the others may be quicker to the next call."""
    store: dist.Store = next(dist.rendezvous("env://", timeout=timeout))[0]
    return store


def _attempt(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except EigenstreamError as error:
        return error


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, EigenstreamError):
        raise outcome
    return outcome
