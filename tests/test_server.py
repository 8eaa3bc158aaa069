"""The server over real sockets: the protocol, its limits and bad peers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from unittest import mock

import grpc
import numpy as np
import pytest
import torch

from eigenstream.core import errors
from eigenstream.core.accumulator import Batch
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.methods import PlainRule, SummaryRule
from eigenstream.core.subspace.summary import Summary
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import MAX_MESSAGE_BYTES, PROTOCOL, SERVICE
from eigenstream.proto.streams import MAX_SLOTS, StreamSpec
from eigenstream.server.hub import Hub
from eigenstream.worker.client.remote import Remote
from tests import truth
from tests.messages import METHOD, claiming, exported, opening, pushing, summary_rule
from tests.processes import hosted, status_of, until

ROWS = truth.decaying_rows(12, 12)
Outcome = pb.PushReply


@pytest.fixture
def link(served):
    with closing(Remote(served[1])) as remote:
        remote.open(opening())
        yield remote


def test_a_push_replaces_its_slot_and_a_repeat_is_harmless(link):
    epoch = link.claim(claiming("w")).epoch
    first, second = pushing(ROWS[:4], "w", epoch, 1), pushing(ROWS[:9], "w", epoch, 2)
    outcomes = [link.push(request).outcome for request in (first, second, second, first)]
    assert outcomes == [Outcome.OUTCOME_ACCEPTED] * 2 + [Outcome.OUTCOME_REPEATED] * 2
    link.push(pushing(ROWS[9:], "other"))
    found = exported(link)["data"]
    assert found.count == 12
    np.testing.assert_allclose(found.explained_variance, truth.pca(ROWS, 2)[0])


def test_a_superseded_process_cannot_overwrite_its_successor(link):
    old, new = (link.claim(claiming("w")).epoch for _ in range(2))
    link.push(pushing(ROWS[:5], "w", new))
    with pytest.raises(errors.SupersededError):
        link.push(pushing(ROWS, "w", old, sequence=99))
    assert exported(link)["data"].count == 5


def test_pushes_never_wait_for_an_update_and_share_the_next(link, monkeypatch):
    entered, release, sizes = threading.Event(), threading.Event(), []
    follow = SummaryRule.step

    def held_up(method, parts, live):
        sizes.append(len(parts))
        entered.set()
        assert release.wait(60)
        return follow(method, parts, live)

    monkeypatch.setattr(SummaryRule, "step", held_up)
    link.push(pushing(ROWS, "first", wants=[pb.Want(stream="data")]))
    assert entered.wait(60)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(link.push, [pushing(ROWS, f"w{i}") for i in range(20)]))
    release.set()
    until(lambda: len(sizes) > 1)
    assert sizes[:2] == [1, 21]


def test_the_live_basis_converges_and_is_pulled(link):
    request = pushing(ROWS, wants=[pb.Want(stream="data")])

    def error():
        models = link.push(request).models
        return (
            truth.excess(StreamSpec("data", METHOD).read_model(models[0]).basis, ROWS)
            if models
            else 1
        )

    until(lambda: error() < 1e-4)


def test_a_summary_longer_than_one_message_travels_both_ways(link):
    method = summary_rule(20_000, 257)
    rows = torch.randn(method.settings.height, 20_000, generator=torch.Generator().manual_seed(0))
    summary = Summary(
        1000, 1000.0, torch.zeros(20_000, dtype=torch.float64), torch.tensor(2e7), rows
    )
    link.open(opening("wide", method, sites=1, site="s", shards=1))
    request = pushing(summary, "s/0", job="wide")
    assert request.ByteSize() > MAX_MESSAGE_BYTES
    link.push(request)
    assert link.claim(claiming("s/0", "wide")).caches[0] == request.caches[0]


def test_an_idle_link_still_works(link):
    link.push(pushing(ROWS))
    time.sleep(10.5)  # five keepalive periods
    assert link.push(pushing(ROWS, sequence=2)).outcome == Outcome.OUTCOME_ACCEPTED


def spoil(path, value):
    def change(request):
        *parents, name = path.split(".")
        target = request.caches[0] if parents or name == "stream" else request
        for parent in parents:
            target = getattr(target, parent)
        if name == "shape":
            target.shape[:] = value
        else:
            setattr(target, name, value)

    return change


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        (spoil("protocol", 2), "INVALID_ARGUMENT", "protocol 2"),
        (spoil("summary.matrix.shape", [6, 24]), "INVALID_ARGUMENT", r"shape \(6, 24\)"),
        (spoil("summary.matrix.shape", [2**32 - 1, 12]), "INVALID_ARGUMENT", "shape"),
        (spoil("summary.matrix.type", 7), "INVALID_ARGUMENT", "neither float32"),
        (spoil("summary.matrix.data", b"short"), "INVALID_ARGUMENT", "5 bytes"),
        (spoil("summary.mean.data", np.full(12, np.nan).tobytes()), "INVALID_ARGUMENT", "NaN"),
        (spoil("summary.weight", float("nan")), "INVALID_ARGUMENT", "weight nan"),
        (spoil("summary.count", 2**63), "RESOURCE_EXHAUSTED", "count"),
        (spoil("slot", "a\nb"), "INVALID_ARGUMENT", "printable"),
        (spoil("stream", "other"), "NOT_FOUND", "no stream"),
        (spoil("job", "other"), "NOT_FOUND", "no job"),
        (lambda request: request.caches.append(request.caches[0]), "INVALID_ARGUMENT", "twice"),
    ],
)
def test_a_bad_push_gets_its_status_and_changes_nothing(served, link, change, status, message):
    link.push(pushing(ROWS[:7]))
    before, request = exported(link)["data"], pushing(ROWS, sequence=2)
    change(request)
    with (
        grpc.insecure_channel(served[1]) as channel,
        pytest.raises(grpc.RpcError, match=message) as caught,
    ):
        channel.unary_unary(f"/{SERVICE}/Push")(request.SerializeToString())
    assert caught.value.code().name == status
    assert (exported(link)["data"].count, exported(link)["data"].fingerprint) == (
        7,
        before.fingerprint,
    )


def test_pieces_are_refused_by_their_declared_length():
    with hosted(memory=10**8) as (hub, address), grpc.insecure_channel(address) as channel:
        for total, message in ((10**9, "budget"), (10**12, "above the limit"), (99, "came as 1")):
            pieces = iter([pb.Piece(total=total, data=b"x").SerializeToString()])
            with pytest.raises(grpc.RpcError, match=message):
                channel.stream_unary(f"/{SERVICE}/PushInPieces")(pieces)
        assert status_of(hub).memory_bytes == 0


def test_a_failed_job_says_why_and_is_tried_again_when_reopened():
    hub, request = Hub(), opening(sites=1, site="s", shards=1)
    hub.open(request)
    hub.push(pushing(ROWS, "s/0", progress=pb.Progress(collected=True)))
    with mock.patch("torch.linalg.eigh", side_effect=MemoryError):
        hub.update()
    with pytest.raises(errors.IncompleteError, match="failed: MemoryError"):
        exported(hub)
    hub.open(request)
    hub.update()
    assert exported(hub)["data"].count == 12


def test_one_streams_failure_does_not_stop_the_others(link):
    link.open(opening(streams=["data", "broken"]))
    huge = replace(Summary.of(ROWS), matrix=torch.full((3, 12), 1e300, dtype=torch.float64))
    link.push(pushing(huge, "a", stream="broken"))
    link.push(pushing(ROWS, "b"))
    until(lambda: status_of(link).jobs[0].streams[1].failed_updates)
    until(lambda: status_of(link).jobs[0].streams[0].version > 1)


@pytest.mark.parametrize(
    "request_",
    [
        opening(method=summary_rule(32_768, 1_024), sites=1, site="s", shards=2),
        opening(method=summary_rule(4096, 64), sites=1, site="s", shards=1024),
        opening(method=summary_rule(4096, 64), streams=[str(i) for i in range(500)]),
    ],
)
def test_real_use_is_within_the_limits_but_not_past_the_budget(request_):
    Hub(memory=12 * 10**9).open(request_)
    with pytest.raises(errors.LimitError, match="budget"):
        (small := Hub(memory=10**9)).open(request_)
    assert not status_of(small).jobs


@pytest.mark.parametrize("half_life", [None, 24])
def test_ever_new_workers_fade_or_are_refused(half_life):
    hub, refused = Hub(), 0
    hub.open(opening(method=summary_rule(12, 2, half_life=half_life)))
    request = pushing(ROWS)
    for number in range(1000 if half_life else MAX_SLOTS + 50):
        request.slot, request.caches[0].clock = f"w{number}", 12 * number
        try:
            hub.push(request)
        except errors.LimitError:
            refused += 1
        if half_life and number % 500 == 499:
            hub.update()
    workers = len(status_of(hub).jobs[0].workers)
    assert (refused, workers) == ((0, 256) if half_life else (50, MAX_SLOTS))


def test_a_silent_worker_fades_and_is_dropped_past_the_maximum_age():
    hub = Hub()
    hub.open(opening(method=summary_rule(12, 2, half_life=12, max_age=30)))
    hub.push(pushing(ROWS, "silent", clock=12))
    weights = []
    for sequence in (1, 2, 3):
        summary = replace(Summary.of(ROWS), count=12 * sequence)
        hub.push(pushing(summary, "busy", sequence=sequence, clock=12 + 12 * sequence))
        weights.append(status_of(hub).jobs[0].workers[1].weight)
    assert weights == pytest.approx([0.5 / 1.5, 0.25 / 1.25, 0])
    assert exported(hub)["data"].count == 36


def test_a_result_with_gaps_is_never_given_as_whole():
    now = [0.0]
    hub, done = Hub(clock=lambda: now[0]), pb.Progress(collected=True)
    hub.open(opening(sites=3, site="a", shards=2))
    hub.push(pushing(ROWS[:3], "a/0", progress=done))
    with pytest.raises(errors.IncompleteError, match="2 of 3 sites"):
        exported(hub)
    for site in "bc":
        hub.open(opening(sites=3, site=site, shards=1))
        hub.push(pushing(ROWS[3:6], f"{site}/0", progress=done))
    with pytest.raises(errors.ConflictError, match="3 sites"):
        hub.open(opening(sites=3, site="d", shards=1))
    with pytest.raises(errors.IncompleteError, match="shard 'a/1'"):
        exported(hub)
    with pytest.raises(errors.ConflictError, match="still feeding"):
        hub.delete(pb.DeleteRequest(protocol=PROTOCOL, job="job"))
    now[0] = 11
    assert status_of(hub).jobs[0].trouble == "shard 'a/1'"
    partial = exported(hub, partial=True)
    assert (partial["data"].count, partial.lacking) == (9, "shard 'a/1'")

    running = status_of(hub).memory_bytes
    hub.push(pushing(ROWS[9:], "a/1", progress=done))
    hub.update()
    assert exported(hub)["data"].count == 12
    assert status_of(hub).memory_bytes < running / 4


def gradient_push(rule, slot, clock=0, **fields):
    (accumulator := rule.accumulator()).add(Batch(ROWS))
    del (request := pushing(ROWS, slot, **fields)).caches[:]
    contribution = Contribution(accumulator.snapshot(), clock, accumulator.gradient)
    StreamSpec("data", rule).write_contribution(request.caches.add(), contribution)
    return request


def test_a_shard_that_finishes_during_an_export_is_named_as_lacking(monkeypatch):
    hub, done = Hub(), pb.Progress(collected=True)
    rule, step = PlainRule(replace(METHOD.settings, rule="plain", step=0.1)), PlainRule.step
    hub.open(opening(method=rule, sites=1, site="s", shards=2))
    hub.push(gradient_push(rule, "s/0", progress=done))

    def overtaken(*arguments):
        hub.push(gradient_push(rule, "s/1", progress=done))
        return step(*arguments)

    monkeypatch.setattr(PlainRule, "step", overtaken)
    assert exported(hub, partial=True).lacking == "shard 's/1'"


def test_the_plain_rule_has_an_answer_when_every_gradient_is_too_old():
    hub, rule = Hub(), PlainRule(replace(METHOD.settings, rule="plain", step=0.1, max_age=5))
    hub.open(opening(method=rule))
    hub.push(gradient_push(rule, "a", clock=12, wants=[pb.Want(stream="data")], wait=True))
    hub.push(gradient_push(rule, "b", clock=12))  # it had not heard of the other's rows
    assert exported(hub)["data"].count == 24


def test_exports_of_a_stream_take_turns(link, monkeypatch):
    solve, busy = SummaryRule.solve_from, threading.Lock()

    def alone(*arguments):
        assert busy.acquire(blocking=False)
        time.sleep(0.02)
        busy.release()
        return solve(*arguments)

    monkeypatch.setattr(SummaryRule, "solve_from", alone)
    link.push(pushing(ROWS))
    with ThreadPoolExecutor(4) as pool:
        assert [found["data"].count for found in pool.map(exported, [link] * 4)] == [12] * 4
