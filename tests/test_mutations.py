"""Mutated messages and result files: never a crash, and no change unless one is accepted."""

import random
import re
from collections import Counter
from pathlib import Path

import torch
from google.protobuf.message import DecodeError

from eigenstream.core.accumulator import Batch
from eigenstream.core.errors import EigenstreamError
from eigenstream.core.heads.method import HeadMethod
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import Classes
from eigenstream.core.method import Contribution
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import StreamSpec
from eigenstream.server.hub import Hub
from eigenstream.store.results import Result
from tests import truth
from tests.messages import claiming, opening, pushing
from tests.processes import status_of

ROWS = truth.decaying_rows(2, 12)
HEAD = HeadMethod(HeadSettings(3, loss="cross-entropy"))


def mutated(content, chance):
    spoilt = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 5])):
        # Half land near the start, where the structure is.
        at = chance.randrange(min(len(spoilt), chance.choice([64, len(spoilt)])) or 1)
        match chance.randrange(4):
            case 0 if spoilt:
                spoilt[at] ^= 1 << chance.randrange(8)
            case 1:
                spoilt[at : at + 1] = chance.randbytes(chance.randrange(4))
            case 2:
                spoilt[at : at + 8] = b"\xff" * 8
            case _:
                del spoilt[at : at + chance.choice([1, 9, len(spoilt)])]
    return bytes(spoilt)


def fresh_hub():
    hub = Hub(memory=10**8)
    hub.open(opening())
    hub.open(opening("head", HEAD))
    hub.push(pushing(ROWS))
    return hub


def state(hub):
    """A slot's parts are replaced, never changed, so the same parts mean an untouched state."""
    return [
        (name, job.phase, [(key, s.clock, s.shared) for key, s in job.streams.items()],
         [(s.name, s.epoch, s.sequence, id(s.contributions), id(s.progress))
          for s in job.slots.values()])
        for name, job in hub._jobs.items()
    ]  # fmt: skip


def updated(hub):
    """Update every stream that has rows, and say how each one fared."""
    for job in hub._jobs.values():
        for stream in job.streams.values():
            hub._updates.step(job, stream, settling=True)
    hub.update()
    for job in status_of(hub).jobs:
        for stream in (stream for stream in job.streams if stream.updates):
            # A flipped exponent is a valid number that may overflow. Nothing else is excused.
            assert re.match(r"$|ArithmeticError|_?LinAlgError", stream.error), stream.error
            yield (
                "overflowed"
                if stream.error
                else f"{job.name} {'moved' if stream.version else 'idle'}"
            )


def test_mutated_messages():
    chance, outcomes = random.Random(0), Counter()
    head_push = pushing(ROWS, job="head")
    del head_push.caches[:]
    (memory := HEAD.accumulator()).add(Batch(ROWS[:, :3], Classes(("a", "b"), torch.arange(2))))
    StreamSpec("data", HEAD).write_contribution(
        head_push.caches.add(), Contribution(memory.snapshot())
    )
    seeds = [
        ("push", pushing(ROWS, sequence=2, wants=[pb.Want(stream="data")])),
        ("push", head_push),
        ("open", opening("new", sites=1, site="s", shards=2)),
        ("open", opening("new", HEAD)),
        ("claim", claiming("w")),
    ]
    hub = fresh_hub()
    for _ in range(80_000):
        (method, seed), before = chance.choice(seeds), state(hub)
        try:
            getattr(hub, method)(type(seed).FromString(mutated(seed.SerializeToString(), chance)))
        except (DecodeError, EigenstreamError) as error:
            outcomes[type(error).__name__] += 1
            assert state(hub) == before
        else:  # still a valid message
            outcomes["accepted"] += 1
            if outcomes["accepted"] % 8 == 0:
                outcomes.update(updated(hub))
            hub = fresh_hub()
    assert min(outcomes[kind] for kind in ("accepted", "DecodeError", "InputError")) > 1000
    assert min(outcomes["job moved"], outcomes["head moved"]) > 100
    assert outcomes["overflowed"] < (outcomes["job moved"] + outcomes["head moved"]) / 20


def test_mutated_result_files():
    chance = random.Random(0)
    content = (Path(__file__).parent / "fixtures" / "format-1" / "result.safetensors").read_bytes()
    whole, refused = Result.from_bytes(content), 0
    for _ in range(20_000):
        try:
            found = Result.from_bytes(mutated(content, chance))
        except EigenstreamError as error:
            refused += "damaged" in str(error)
        else:  # such as a change to the header's padding
            assert found["layer"].fingerprint == whole["layer"].fingerprint
            assert torch.equal(found["head"].weight, whole["head"].weight)
    assert refused > 19_500
