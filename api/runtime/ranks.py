"""Collective calls among the ranks of a process group. None runs in a hook or in the background."""

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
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
        store = next(dist.rendezvous("env://", timeout=timeout))[0]
        turn = (store.add("eigenstream/arrivals", 1) - 1) // world
        store = dist.PrefixStore(f"eigenstream/{turn}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
        stack.callback(dist.destroy_process_group)
        return None


ALONE = RankGroup(pooled=False, timeout=180.0)


def _attempt(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except EigenstreamError as error:
        return error


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, EigenstreamError):
        raise outcome
    return outcome
