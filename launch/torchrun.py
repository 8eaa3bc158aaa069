"""Ranks under torchrun: rank 0 hands the others the server's address through torchrun's store."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta

import torch.distributed as dist

from eigenstream.core.errors import InputError, UnavailableError
from eigenstream.proto.access import Access
from eigenstream.worker.tasks.shards import JobConfig

_PAUSE = 0.02  # seconds between looks at the store


@dataclass(frozen=True)
class Invitation:
    """What rank 0 tells the others."""

    address: str
    config: JobConfig
    shape: str  # of rank 0's input, which every rank must see too
    contents: str
    access: Access | None  # an embedded server's; for another, each rank has its own

    def dumps(self) -> str:
        return json.dumps(asdict(self), default=bytes.decode)

    @classmethod
    def loads(cls, text: bytes) -> Invitation:
        found = json.loads(text)
        if access := found["access"]:
            access = Access(**access | {"ca": access["ca"] and access["ca"].encode()})
        return cls(**found | {"config": JobConfig(**found["config"]), "access": access})


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


class Rendezvous:
    """One rank's meeting with the others, in torchrun's store.

    The store outlives a restart, so each process is known by a nonce that it alone has made.
    """

    def __init__(self, patience: float, fit: str) -> None:
        """`fit` tells this command from others that the same ranks run."""
        self._patience = max(patience, 60.0)
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.one_node = os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]
        host = os.environ["MASTER_ADDR"]
        self.first_host = f"[{host}]" if ":" in host else host
        with self._reporting("the other ranks"):
            timeout = timedelta(seconds=self._patience)
            store, self.rank, self.world = next(dist.rendezvous("env://", timeout=timeout))
            self._store = dist.PrefixStore("eigenstream", store)
            self._done = f"done/{hashlib.sha256(fit.encode(errors='replace')).hexdigest()}"
            if not self.rank:
                self._store.delete_key(self._done)
        self._nonce, self._objection = secrets.token_hex(16), ""

    @contextmanager
    def inviting(self, invitation: Invitation, seconds: float) -> Iterator[None]:
        """On rank 0: answer greetings meanwhile, and then tell every rank that the job is done.

        It first waits so many `seconds` for them all, as one may be about to refuse its input.
        """
        stop = threading.Event()
        thread = threading.Thread(target=self._invite, args=(invitation, stop), daemon=True)
        thread.start()
        try:
            thread.join(seconds)
            self._check_accepted()
            yield
        finally:
            stop.set()
            thread.join()
        self._check_accepted()
        with self._reporting("the other ranks"):
            self._store.set(self._done, "")

    def await_invitation(self, objection: Callable[[Invitation], str]) -> Invitation | None:
        """None if the others have done the job without this rank. An objection ends rank 0 too."""
        deadline, key = time.monotonic() + self._patience, f"invitation/{self._nonce}"
        with self._reporting("rank 0"):
            self._store.set(f"hello/{self.rank}", self._nonce)
            while not (answer := self._store.compare_set(key, "", "")):  # a `get` with no wait
                if self._store.check([self._done]):
                    return None
                if time.monotonic() > deadline:
                    raise UnavailableError("heard nothing from rank 0 through torchrun's store")
                time.sleep(_PAUSE)
            words = objection(invitation := Invitation.loads(answer[32:]))
            self._store.set(f"thanks/{answer[:32].decode()}/{self.rank}", json.dumps(words))
        if words:
            raise InputError(words)
        return invitation

    def is_done(self) -> bool:
        """Whether rank 0 has seen the job end. Its server may then be gone."""
        try:
            return bool(self._store.check([self._done]))
        except dist.DistError:
            return False

    def _check_accepted(self) -> None:
        if self._objection:
            raise InputError(self._objection)

    def _invite(self, invitation: Invitation, stop: threading.Event) -> None:
        """A rank that hears nothing says so itself."""
        waiting, answered, store = set(range(1, self.world)), set[str](), self._store
        with suppress(dist.DistError):
            while waiting and not stop.wait(_PAUSE):
                for rank in [rank for rank in waiting if store.check([f"hello/{rank}"])]:
                    if (nonce := store.get(f"hello/{rank}").decode()) not in answered:
                        answered.add(nonce)
                        store.set(f"invitation/{nonce}", f"{self._nonce}{invitation.dumps()}")
                    if store.check([thanks := f"thanks/{self._nonce}/{rank}"]):
                        self._objection = self._objection or json.loads(store.get(thanks))
                        waiting.remove(rank)
            for nonce in answered:
                store.delete_key(f"invitation/{nonce}")

    @contextmanager
    def _reporting(self, whom: str) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise UnavailableError(f"heard nothing from {whom} through torchrun's store") from error
