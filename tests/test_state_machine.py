"""The hub against a simple model, through claims, pushes in any order, saves and crashes."""

import copy
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from eigenstream.core.errors import IncompleteError, SupersededError
from eigenstream.proto import service_pb2 as pb
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.hub import Hub
from tests import truth
from tests.messages import claiming, exported, opening, pushing

SHARDS, EACH = 2, 3
ROWS = truth.decaying_rows(SHARDS * EACH, 12).double().view(SHARDS, EACH, 12)
OPENING = opening(sites=1, site="s", shards=SHARDS)
shards = strategies.integers(0, SHARDS - 1)


@dataclass
class Held:
    epoch: int = 0
    sequence: int = 0
    rows: int = 0


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.now = Path(tempfile.mkdtemp()), 1.0
        self.disk = {"slots": [Held() for _ in range(SHARDS)], "done": False}
        self.workers, self.sent = [], []  # every process that ever claimed; every push ever made
        self.boot()

    def boot(self):
        self.checkpoints = Checkpoints(self.folder)
        self.hub = Hub(self.checkpoints, clock=lambda: self.now)
        self.hub.open(OPENING)
        self.slots, self.done = copy.deepcopy(self.disk["slots"]), self.disk["done"]

    def teardown(self):
        self.checkpoints.close()
        shutil.rmtree(self.folder)

    @rule(shard=shards)
    def claim(self, shard):
        self.now += 1
        reply = self.hub.claim(claiming(f"s/{shard}"))
        if not self.done:
            held = self.slots[shard]
            assert reply.epoch > held.epoch
            assert (
                reply.progress.position == sum(c.summary.count for c in reply.caches) == held.rows
            )
            held.epoch, held.sequence = reply.epoch, 0
            self.workers.append((shard, copy.copy(held)))

    @precondition(lambda self: self.workers)
    @rule(
        data=strategies.data(), more=strategies.integers(1, EACH), delivered=strategies.booleans()
    )
    def work(self, data, more, delivered):
        shard, own = data.draw(strategies.sampled_from(self.workers))
        own.sequence, own.rows = own.sequence + 1, min(own.rows + more, EACH)
        self.sent.append((shard, copy.copy(own)))
        if delivered:
            self.deliver(*self.sent[-1])

    @precondition(lambda self: self.sent)
    @rule(data=strategies.data())
    def deliver_late(self, data):
        self.deliver(*data.draw(strategies.sampled_from(self.sent)))

    def deliver(self, shard, push):
        final, held = push.rows == EACH, self.slots[shard]
        progress = pb.Progress(position=push.rows, collected=final)
        rows = ROWS[shard, : push.rows]
        request = pushing(
            rows, f"s/{shard}", push.epoch, push.sequence, progress=progress, durable=final
        )
        if not self.done and push.epoch < held.epoch:
            with pytest.raises(SupersededError):
                self.hub.push(request)
            return
        newer = not self.done and (push.epoch, push.sequence) > (held.epoch, held.sequence)
        assert (self.hub.push(request).outcome == pb.PushReply.OUTCOME_ACCEPTED) == newer
        if newer:
            self.slots[shard] = copy.copy(push)
        if final:
            self.disk["slots"][shard], self.disk["done"] = copy.copy(self.slots[shard]), self.done

    @rule()
    def update(self):
        self.hub.update()
        self.done |= all(held.rows == EACH for held in self.slots)

    @rule()
    def save(self):
        self.hub.save()
        self.disk = {"slots": copy.deepcopy(self.slots), "done": self.done}

    @rule(lose_disk=strategies.sampled_from([False, False, True]))
    def crash(self, lose_disk):
        self.checkpoints.close()
        if lose_disk:
            shutil.rmtree(self.folder)
            self.disk = {"slots": [Held() for _ in range(SHARDS)], "done": False}
        self.boot()

    @invariant()
    def holds_each_row_once(self):
        counts = [EACH if self.done else held.rows for held in self.slots]
        if not self.done:
            with pytest.raises(IncompleteError):
                exported(self.hub)
        if sum(counts):
            found = exported(self.hub, partial=not self.done)["data"]
            rows = np.vstack([ROWS[shard, :count] for shard, count in enumerate(counts)])
            assert found.count == len(rows)
            np.testing.assert_allclose(found.mean, rows.mean(0), atol=1e-6)


TestHub = Machine.TestCase
TestHub.settings = settings(
    max_examples=100, stateful_step_count=40, derandomize=True, deadline=None
)
