"""A worker's uplink, against a real hub behind a link that fails as each test scripts it."""

import math
from collections import defaultdict

import numpy as np
import pytest

from eigenstream.core.accumulator import Batch
from eigenstream.core.errors import (
    AccessError,
    BusyError,
    NoRoomError,
    SupersededError,
    UnavailableError,
)
from eigenstream.core.subspace.methods import subspace_method
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.proto.streams import StreamSpec
from eigenstream.server.hub import Hub
from eigenstream.worker.client.slot import SlotClient
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.client.uplink import Pace, Uplink
from tests import truth
from tests.messages import claiming, exported, pushing
from tests.processes import status_of, until

ROWS = truth.decaying_rows(90, 12)
FIT = {"sites": 1, "site": "s", "shards": 2}


class Scripted:
    """Each call takes the next step of its script, if there is one, and is logged."""

    def __init__(self):
        self.hub, self.scripts, self.calls = Hub(), defaultdict(list), defaultdict(list)

    def __getattr__(self, name):
        def call(request):
            self.calls[name].append(request)
            step = self.scripts[name].pop(0) if self.scripts[name] else None
            if isinstance(step, Exception):
                raise step
            if step == "lose the disk":
                self.hub = Hub()
            reply = getattr(self.hub, name)(request)
            if step == "drop the reply":
                raise UnavailableError("the reply was lost")
            return reply

        return call


@pytest.fixture
def link():
    return Scripted()


@pytest.fixture
def connect(link):
    made = []

    def make(*names, slot="w", patience=math.inf, job=(), **options):
        opening = pb.OpenRequest(protocol=PROTOCOL, job="job", **dict(job))
        made.append(uplink := Uplink(SlotClient(link, opening, slot), Pace(0.01, 1), patience))
        for name in names or ["data"]:
            method = subspace_method(SubspaceOptions(2, **options).resolve(12))
            uplink.add(WorkerStream(StreamSpec(name, method)))
        return uplink

    yield make
    for uplink in made:
        uplink.close()
        uplink.join()


def feed(uplink, rows, name="data"):
    uplink.streams[name].add(Batch(rows))
    uplink.streams[name].publish()


def assert_holds(link, rows, name="data"):
    found = exported(link.hub, partial=True)[name]
    assert found.count == len(rows)
    np.testing.assert_allclose(found.explained_variance, truth.pca(rows, 2)[0], rtol=1e-6)


def test_a_push_carries_only_the_streams_that_changed(link, connect):
    uplink = connect("a", "b")
    for name in "ab":
        feed(uplink, ROWS[:30], name)
    uplink.flush()
    feed(uplink, ROWS[30:], "b")
    uplink.flush()
    uplink.flush()
    sent = [
        ([c.stream for c in push.caches], push.base, push.sequence) for push in link.calls["push"]
    ]
    assert sent == [(["a", "b"], 0, 1), (["b"], 1, 2), ([], 2, 2)]
    assert (len(link.calls["open"]), len(link.calls["claim"])) == (1, 1)
    assert_holds(link, ROWS[:30], "a")
    assert_holds(link, ROWS, "b")


@pytest.mark.parametrize("call", ["open", "claim", "push"])
@pytest.mark.parametrize("fault", [UnavailableError("down"), "drop the reply", "lose the disk"])
def test_a_passing_fault_in_any_call_is_retried_and_counts_nothing_twice(
    link, connect, call, fault
):
    uplink, link.scripts[call] = connect(), [fault]
    for rows in ROWS.split(30):
        feed(uplink, rows)
        uplink.flush()
    assert not link.scripts[call]
    assert_holds(link, ROWS)
    assert status_of(link.hub).jobs[0].streams[0].rows == len(ROWS)


def test_an_outage_costs_one_warning_and_is_reported_as_a_reconnect(link, connect, caplog):
    uplink, link.scripts["push"] = connect(), [UnavailableError("down")] * 3
    feed(uplink, ROWS)
    uplink.start()
    until(lambda: any(push.report.reconnects == 1 for push in link.calls["push"]))
    assert [record.message[:17] for record in caplog.records] == ["down; carrying on"]
    assert_holds(link, ROWS)


def test_a_fit_gives_up_when_its_patience_ends(link, connect):
    uplink = connect(slot="s/0", job=FIT, patience=0.1)
    link.scripts["open"] = [UnavailableError("down")] * 99
    uplink.start()
    until(lambda: uplink.error)
    with pytest.raises(UnavailableError, match="down"):
        uplink.mark(pb.Progress(position=1))
    assert 1 < len(link.calls["open"]) < 9  # it backs off


def test_a_busy_server_costs_a_fit_no_patience_and_hears_from_it_meanwhile(link, connect):
    uplink = connect(slot="s/0", job=FIT, patience=0)
    link.scripts["push"] = [BusyError("short"), None] * 3
    feed(uplink, ROWS)
    uplink.flush()
    assert [bool(push.caches) for push in link.calls["push"]] == [True, False] * 3 + [True]
    assert_holds(link, ROWS)


def test_a_lasting_lack_of_memory_ends_a_fit_at_once(link, connect):
    uplink = connect(slot="s/0", job=FIT, patience=60)
    link.scripts["push"] = [NoRoomError("full")]
    uplink.start()
    uplink.join()
    with pytest.raises(NoRoomError):
        uplink.flush()


@pytest.mark.parametrize("refusal", [AccessError("token"), SupersededError("taken over")])
def test_a_refusal_is_not_retried_and_reaches_the_caller(link, connect, refusal, caplog):
    uplink, link.scripts["push"] = connect(), [refusal]
    uplink.start()
    uplink.join()
    with pytest.raises(type(refusal)):
        uplink.flush()
    assert len(link.calls["push"]) == 1
    assert f"no longer pushing to job 'job': {refusal}" in caplog.text


def test_a_server_that_lost_everything_gets_unchanged_streams_and_the_end_again(link, connect):
    uplink = connect("a", "b", slot="s/0", job=FIT)
    for name in "ab":
        feed(uplink, ROWS, name)
    uplink.mark(end := pb.Progress(position=9, collected=True))
    uplink.flush()
    uplink.flush()
    link.scripts["push"] = ["lose the disk"]
    uplink.flush()
    assert [push.durable for push in link.calls["push"]] == [True, False, False, True]
    assert link.hub.claim(claiming("s/0")).progress == end
    assert_holds(link, ROWS, "a")


def test_an_empty_shard_finishes_again_on_a_server_that_lost_it(link, connect):
    uplink = connect(slot="s/0", job=FIT)
    uplink.mark(pb.Progress(collected=True))
    uplink.flush()
    link.scripts["push"] = ["lose the disk"]
    uplink.flush()
    assert status_of(link.hub).jobs[0].workers[0].finished


def test_rows_past_the_last_mark_stay_behind(link, connect):
    uplink = connect(slot="s/0", job=FIT)
    feed(uplink, ROWS[:30])
    uplink.mark(pb.Progress(position=30))
    feed(uplink, ROWS[30:])
    uplink.flush()
    assert link.hub.claim(claiming("s/0")).progress.position == 30
    assert_holds(link, ROWS[:30])


def test_a_worker_fades_by_the_rows_of_others_since_it_joined(link, connect):
    early, uplink = connect(slot="early", half_life=30), connect(half_life=30)
    feed(early, ROWS)
    early.flush()
    uplink.streams["data"].capture(ROWS[:30], None)
    uplink.flush()
    link.hub.push(pushing(ROWS[:10], "late"))
    uplink.flush()
    uplink.streams["data"].capture(ROWS[:30], None)
    uplink.flush()
    pushed = link.calls["push"][-1].caches[0]
    assert pushed.summary.weight == pytest.approx(30 * 0.5 ** ((10 + 30) / 30) + 30)
    assert pushed.clock == 90 + 30 + 10 + 30


def test_a_push_that_waits_pulls_the_step_that_it_caused(connect):
    """Nothing runs this hub's update loop."""
    uplink = connect(rule="plain", step=0.1)
    (stream := uplink.streams["data"]).pulls = True
    for version in (1, 2, 3):
        feed(uplink, ROWS)
        uplink.flush()
        assert (stream.live.version if stream.live else 0) == version - 1
        for _ in range(2):  # the second has nothing new to step on
            uplink.flush(wait=True)
            assert stream.live.version == version
