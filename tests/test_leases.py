"""How a server hands out a fit's shards, on a clock that the tests move."""

import math
from itertools import pairwise

import pytest
import torch

from eigenstream.core.errors import ConflictError, InputError, NotFoundError, SupersededError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.hub import Hub
from tests import truth
from tests.messages import claiming, exported, opening, pushing, summary_rule

LEASE, TICK = 10.0, 0.25
ROWS = truth.decaying_rows(12, 12)


class Site:
    """A hub with one fit, and the calls that its workers would make."""

    def __init__(self, shards, checkpoints=None, **fields):
        self.now, self.shards, self.heard = 1000.0, shards, {}
        self.opening = opening(sites=1, site="s", shards=shards, **fields)
        self.restart(checkpoints)

    def restart(self, checkpoints=None):
        self.hub = Hub(checkpoints, clock=lambda: self.now)
        self.hub.open(self.opening)

    def lease(self, worker, **fields):
        last = self.heard.get(worker, pb.LeaseReply())
        said = {"seconds": LEASE, "held": last.held, "workers": last.workers} | fields
        request = pb.LeaseRequest(protocol=PROTOCOL, job="job", site="s", worker=worker, **said)
        self.heard[worker] = self.hub.lease(request)
        return list(self.heard[worker].due)

    def passing(self, seconds, **workers):
        """These workers call all the while, each with its time for a step."""
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            for worker, pace in workers.items():
                self.lease(worker, step="step", paces={"step": pace} if pace else {})
        return [list(self.heard[worker].due) for worker in workers]

    def finish(self, shard):
        epoch = self.hub.claim(claiming(name := f"s/{shard}")).epoch
        rows = ROWS.tensor_split(self.shards)[shard]
        self.hub.push(pushing(rows, name, epoch, progress=pb.Progress(collected=True)))

    def in_second_pass(self, *workers):
        for shard in range(self.shards):
            self.finish(*self.lease(workers[shard % len(workers)], next=shard))
        self.hub.update()
        return self


def test_each_worker_reads_one_shard_at_a_time_from_where_it_stopped():
    site = Site(6)
    assert [site.lease("a"), site.lease("b", next=3), site.lease("a")] == [[0], [3], [0]]
    site.finish(3)
    assert site.lease("b", next=4) == [4]
    site.passing(3 * LEASE, a=1, b=1)
    assert not site.heard["a"].trouble  # though three shards have never been claimed


def test_a_silent_workers_shard_moves_after_the_lease_and_its_pushes_are_fenced():
    site = Site(1)
    site.lease("stopped")
    old = site.hub.claim(claiming("s/0")).epoch
    site.hub.push(pushing(ROWS[:5], "s/0", old, progress=pb.Progress(position=7)))
    assert site.passing(LEASE, idle=1) == [[]]
    assert site.passing(2 * TICK, idle=1) == [[0]]
    assert site.hub.claim(claiming("s/0")).progress.position == 7
    with pytest.raises(SupersededError):
        site.hub.push(pushing(ROWS[:9], "s/0", old, 2))
    assert site.lease("stopped") == []


def test_a_worker_that_gives_up_frees_its_shard_at_once():
    site = Site(1)
    assert [site.lease("a"), site.lease("b")] == [[0], []]
    site.lease("a", seconds=0)
    assert site.lease("b") == [0]


@pytest.mark.parametrize(("pace", "moves"), [(2.5, False), (10, True)])
def test_only_a_much_slower_worker_loses_its_shard(pace, moves):
    site = Site(1)
    assert site.passing(LEASE / 5, slow=pace, fast=1) == [[0], []]
    assert site.passing(10 * LEASE, slow=pace, fast=1) == ([[], [0]] if moves else [[0], []])


def test_a_long_batch_is_not_a_dead_worker_but_a_hung_read_is_a_slow_one():
    site = Site(1)

    def running(seconds):
        for tick in range(int(seconds)):
            site.now += 1
            site.lease("busy", step="step", running_seconds=tick)
            site.lease("idle", step="step", paces={"step": 30})
        return list(site.heard["idle"].due)

    assert running(9 * LEASE) == []
    assert running(40 * LEASE) == [0]


def test_a_shard_that_slows_whoever_has_it_moves_ever_more_rarely():
    site, holders = Site(1), []
    site.lease("a")
    for _ in range(1000):
        paces = {name: 10 if site.heard.get(name, pb.LeaseReply()).due else 1 for name in "ab"}
        holders.append(site.passing(1, **paces)[0])
    moves = sum(this != that for this, that in pairwise(holders))
    assert 2 <= moves <= math.log2(1000)


def test_two_slow_workers_leave_each_other_alone():
    site = Site(2)
    first = site.passing(1, a=10, b=11)
    site.finish(*first[0])
    assert site.passing(20 * LEASE, a=10, b=11) == [[], first[1]]


@pytest.mark.parametrize("disk", [True, False])
def test_a_restart_sets_off_no_stampede(tmp_path, disk):
    site = Site(2, checkpoints := Checkpoints(tmp_path))
    assert site.passing(1, a=1, b=1, idle=1) == [[0], [1], []]
    site.hub.save()
    site.now += 100
    site.restart(checkpoints if disk else None)
    checkpoints.close()
    assert site.passing(LEASE / 2, idle=1) == [[]]
    assert site.passing(LEASE / 4, idle=1, b=1) == [[], [1]]
    assert site.passing(LEASE / 2, idle=1, b=1) == [[0], [1]]  # `a` never came back


def test_a_server_that_was_paused_blames_no_worker():
    site = Site(1)
    site.passing(1, holder=1, idle=1)
    site.now += 100
    assert site.passing(1, idle=1, holder=1) == [[], [0]]


def test_rounds_are_shared_out_evenly_among_the_workers_that_keep_up():
    site = Site(12, second_pass=True).in_second_pass(*"abcd")
    assert site.passing(1, a=1, b=1, c=1.5, d=1) == [[n, n + 4, n + 8] for n in range(4)]
    assert [*map(len, site.passing(LEASE, a=1, b=1, c=1.5, d=10))] == [4, 4, 4, 0]
    assert [*map(len, site.passing(2 * LEASE, a=1, b=1, d=10))] == [6, 6, 0]
    shares = site.passing(4 * LEASE, a=1, b=1, d=10, joiner=0)
    assert [*map(len, shares)] == [4, 4, 0, 4]
    assert sorted(shard for share in shares for shard in share) == list(range(12))


@pytest.mark.parametrize(("pace", "shares"), [(1, [3, 3]), (11, [6, 0])])
def test_a_worker_that_was_slow_in_rounds_is_tried_again_ever_more_rarely(pace, shares):
    site = Site(6, second_pass=True).in_second_pass(*"ab")
    assert [*map(len, site.passing(9 * LEASE, a=1, b=10))] == [6, 0]
    assert [*map(len, site.passing(2 * LEASE, a=1, b=10))] == [3, 3]  # on no new step
    assert [*map(len, site.passing(2 * LEASE, a=1, b=pace))] == shares
    assert [*map(len, site.passing(30 * LEASE, a=1, b=pace))] == shares


def test_scoring_stays_with_the_worker_that_has_the_sampled_rows():
    site = Site(3, second_pass=True).in_second_pass("a")
    for _ in range(20):
        site.now += 1
        assert [site.lease(name, sticky=True) for name in "ab"] == [[0, 1, 2], []]


def test_a_shard_stays_within_its_site():
    hub = Hub()
    for site, shards in (("a", 1), ("b", 5)):
        hub.open(opening(sites=2, site=site, shards=shards))
    asked = (
        pb.LeaseRequest(protocol=PROTOCOL, job="job", site="a", worker=name, seconds=1)
        for name in "xy"
    )
    assert [(list(reply.due), reply.shards) for reply in map(hub.lease, asked)] == [
        ([0], 1),
        ([], 1),
    ]


@pytest.mark.parametrize("start", [0, 15, 50, 95, 115])
@pytest.mark.parametrize("fault", ["stopped", "slowed"])
def test_one_straggler_of_four_costs_at_most_half_again_and_the_lease(fault, start):
    def seconds():
        site, read = Site(12), [0.0] * 12
        for tick in range(4000):
            site.now += TICK
            for name in "abcd":
                hit = name == "a" and tick * TICK >= start
                if hit and fault == "stopped":
                    continue
                pace = 10 if hit else 1
                for shard in site.lease(name, step="step", paces={"step": pace}):
                    read[shard] += TICK / pace
                    if read[shard] >= 40:
                        site.finish(shard)
            if min(read) >= 40:
                return (tick + 1) * TICK
        return math.inf

    assert seconds() <= 1.5 * 120 + LEASE


def test_spare_shards_are_given_only_where_memory_is_ample():
    wide = summary_rule(1000, 2, method="exact")  # 8 MB a shard

    def given(megabytes):
        request = opening(method=wide, sites=1, site="s", shards=4, most_shards=12)
        return Hub(memory=megabytes * 10**6).open(request).shards

    assert [given(300), given(30_000)] == [4, 12]


def test_a_push_from_another_split_is_refused():
    site = Site(3)
    with pytest.raises(SupersededError, match="with other shards"):
        site.hub.push(pushing(ROWS, "s/0", shards=2))


def test_a_dropped_site_leaves_nothing_in_the_draft():
    hub, parts = Hub(), {"a": ROWS[:5], "b": 9 * ROWS[5:], "c": ROWS[5:]}

    def feed(site):
        hub.open(opening(sites=2, site=site, shards=1, second_pass=True))
        hub.push(pushing(parts[site], f"{site}/0", progress=pb.Progress(collected=True)))
        hub.update()

    feed("a")
    feed("b")
    hub._jobs["job"].drop("b", 0)
    with pytest.raises(SupersededError):  # so that its worker forgets the old draft
        hub.push(pushing(parts["a"], "a/0", sequence=2))
    feed("c")
    found = exported(hub, partial=True)["data"]
    assert found.count == len(ROWS)
    torch.testing.assert_close(found.mean.double(), ROWS.double().mean(0))


def test_sites_that_spell_a_class_two_ways_are_refused():
    hub = Hub()
    hub.open(opening(sites=3, site="a", shards=1, classes=pb.Labels(texts=["cat", "dog"])))
    hub.open(opening(sites=3, site="b", shards=1, classes=pb.Labels(texts=["cat", "eel"])))
    with pytest.raises(ConflictError, match="'cat' and 'Cat'"):
        hub.open(opening(sites=3, site="c", shards=1, classes=pb.Labels(texts=["Cat", "dog"])))
    with pytest.raises(ConflictError, match="has numbers for classes, and the other has text"):
        hub.open(opening(sites=3, site="c", shards=1, classes=pb.Labels(numbers=[0, 1])))


def test_a_refusal_names_just_what_differs_in_a_layer():
    hub, first, second = Hub(), opening(), opening()
    for request, rows in ((first, "{}"), (second, '{"skip_first": 2}')):
        request.streams[0].layer = f'{{"module": "h.0", "rows": {rows}}}'
    hub.open(first)
    with pytest.raises(ConflictError, match=r"a layer with skip_first unset for 'data', not 2;"):
        hub.open(second)


@pytest.mark.parametrize(
    "fields",
    [
        {"seconds": math.nan},
        {"seconds": -1},
        {"running_seconds": math.inf},
        {"paces": {"step": 0}},
        {"paces": {str(kind): 1 for kind in range(9)}},
        {"held": [0] * 5000},
        {"step": "x" * 201},
    ],
)
def test_a_bad_request_is_refused_and_holds_nothing(fields):
    site = Site(1)
    with pytest.raises(InputError):
        site.lease("bad", **fields)
    with pytest.raises(NotFoundError):
        site.hub.lease(pb.LeaseRequest(protocol=PROTOCOL, job="job", site="other", worker="w"))
    assert site.lease("good", held=[99]) == [0]
