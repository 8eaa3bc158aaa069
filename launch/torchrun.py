"""Ranks under torchrun: rank 0 hands the others the server's address through torchrun's store."""

from __future__ import annotations

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta

import torch.distributed as dist

from eigenstream.core.errors import UnavailableError
from eigenstream.proto.access import Access
from eigenstream.worker.tasks.shards import JobConfig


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

    def __init__(self, patience: float) -> None:
        self._patience = max(patience, 60.0)
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.one_node = os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]
        host = os.environ["MASTER_ADDR"]
        self.first_host = f"[{host}]" if ":" in host else host
        with self._reporting("the other ranks"):
            timeout = timedelta(seconds=self._patience)
            store, self.rank, self.world = next(dist.rendezvous("env://", timeout=timeout))
        self._store = dist.PrefixStore("eigenstream", store)
        self._nonces = {self.rank: secrets.token_hex(16)}

    def invite(self, invitation: Invitation) -> None:
        """On rank 0: answer every other rank's greeting."""
        waiting, deadline = set(range(1, self.world)), time.monotonic() + self._patience
        answered, own = set[str](), self._nonces[0]
        while waiting:
            if time.monotonic() > deadline:
                raise UnavailableError(f"rank {min(waiting)} did not start")
            with self._reporting(f"rank {min(waiting)}"):
                for rank in sorted(waiting):
                    nonce = self._nonces[rank] = self._store.get(f"hello/{rank}").decode()
                    if nonce not in answered:
                        answered.add(nonce)
                        self._store.set(f"invitation/{nonce}", f"{own}{invitation.dumps()}")
                    if self._store.check([f"thanks/{own}/{rank}"]):
                        waiting.remove(rank)
            time.sleep(0.01)
        for nonce in answered:
            self._store.delete_key(f"invitation/{nonce}")

    def await_invitation(self) -> Invitation:
        nonce = self._nonces[self.rank]
        with self._reporting("rank 0"):
            self._store.set(f"hello/{self.rank}", nonce)
            answer = self._store.get(f"invitation/{nonce}")
            self._store.set(f"thanks/{answer[:32].decode()}/{self.rank}", "")
        return Invitation.loads(answer[32:])

    def part(self) -> None:
        """Rank 0 keeps its server up until every other rank has heard that the job is done."""
        with self._reporting("the other ranks"):
            if self.rank:
                self._store.set(f"goodbye/{self._nonces[self.rank]}", "")
            else:
                self._store.wait([f"goodbye/{self._nonces[rank]}" for rank in range(1, self.world)])

    @contextmanager
    def _reporting(self, whom: str) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise UnavailableError(f"heard nothing from {whom} through torchrun's store") from error
