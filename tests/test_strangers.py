"""Calls that hold a server's threads, on a server that the test starts, beside an honest client."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest import mock

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from eigenstream.core.errors import BusyError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access
from eigenstream.proto.link import LENGTH, SERVICE
from eigenstream.server import calls
from eigenstream.server.updates import Updates
from eigenstream.worker.client.remote import Remote
from tests import truth
from tests.messages import exported, opening, pushing, summary_rule
from tests.processes import hosted, status_of, until

ROWS = truth.decaying_rows(12, 12)
HEALTH = "/grpc.health.v1.Health"
METHODS = pb.DESCRIPTOR.services_by_name["ParameterServer"].methods
PATHS = [f"/{SERVICE}/{method.name}" for method in METHODS]


@contextmanager
def silent_calls(address, paths, metadata=()):
    """Calls that never send a message."""
    over = threading.Event()

    def nothing():
        over.wait()
        yield from ()

    with grpc.insecure_channel(address) as channel:
        try:
            yield [channel.stream_stream(path)(nothing(), metadata=metadata) for path in paths]
        finally:
            over.set()


def assert_served(address, token=""):
    with closing(Remote(address, Access(token))) as link:
        link.open(opening())
        link.push(pushing(ROWS))
        assert exported(link)["data"].count == len(ROWS)


def test_calls_with_no_token_are_refused_before_they_send_a_message():
    with (
        hosted(Access("secret"), health=True) as (_, address),
        silent_calls(address, [*PATHS, f"{HEALTH}/Watch"] * 5) as strangers,
    ):
        assert len(strangers) >= 40
        assert {call.code() for call in strangers} == {grpc.StatusCode.UNAUTHENTICATED}
        assert_served(address, "secret")


def test_a_health_check_waits_for_no_message_and_a_watch_hears_of_the_stop():
    with hosted(Access("secret"), health=True) as (_, address):
        with silent_calls(address, [f"{HEALTH}/Check"]) as (check,):
            answer = health_pb2.HealthCheckResponse.FromString(next(check))
        channel, token = grpc.insecure_channel(address), [("authorization", "Bearer secret")]
        stub = health_pb2_grpc.HealthStub(channel)
        watch = stub.Watch(health_pb2.HealthCheckRequest(), metadata=token)
        assert answer.status == next(watch).status == answer.SERVING
    with channel:
        assert [news.status for news in watch] == [answer.NOT_SERVING]


@pytest.mark.parametrize("token", ["", "secret"])
def test_only_so_many_calls_may_be_silent_and_others_are_served_meanwhile(monkeypatch, token):
    monkeypatch.setattr(calls, "MOST_SILENT", 40)
    monkeypatch.setattr(calls, "SILENCE_SECONDS", 3600)
    metadata = [("authorization", f"Bearer {token}")]
    with (
        hosted(Access(token)) as (_, address),
        silent_calls(address, PATHS * 10, metadata) as strangers,
    ):
        until(lambda: sum(not call.done() for call in strangers) == 40)
        assert_served(address, token)
        assert sum(not call.done() for call in strangers) >= 35


def test_a_silent_call_is_ended_in_time(monkeypatch):
    monkeypatch.setattr(calls, "SILENCE_SECONDS", 0.2)
    with hosted() as (_, address), silent_calls(address, PATHS) as strangers:
        assert {call.code() for call in strangers} == {grpc.StatusCode.CANCELLED}


def test_silent_pushes_of_no_stated_length_cannot_keep_the_budget_from_a_worker():
    rows, method = truth.decaying_rows(256, 1024), summary_rule(1024, 2, method="exact")
    with hosted(memory=15 * 10**7) as (hub, address), closing(Remote(address)) as link:
        link.open(opening(method=method))
        with silent_calls(address, [f"/{SERVICE}/Push"] * 40) as strangers:
            until(lambda: hub.budget.space.used)
            assert link.push(pushing(rows)).outcome == pb.PushReply.OUTCOME_ACCEPTED
            assert not any(call.done() for call in strangers)
        until(lambda: not hub.budget.space.used)


@pytest.mark.parametrize(
    ("length", "words"), [("-1", "number of bytes"), ("9" * 30, "number"), ("9" * 12, "budget")]
)
def test_a_stated_length_is_checked_before_the_message_is_read(served, length, words):
    with silent_calls(served[1], [f"/{SERVICE}/Push"], [(LENGTH, length)]) as (call,):
        assert words in call.details()


@pytest.mark.parametrize(("kind", "step"), [("exports", "solve"), ("pushes", "step")])
def test_others_are_served_while_many_calls_wait(monkeypatch, kind, step):
    """Those past the limit are told to try again."""
    monkeypatch.setitem(calls.SEATS, kind, 40)
    released, real = threading.Event(), getattr(Updates, step)

    def held_up(*arguments, **options):
        released.wait()
        return real(*arguments, **options)

    def call(slot):
        waiting = pushing(ROWS, slot, wait=True, wants=[pb.Want(stream="data")])
        return exported(link) if kind == "exports" else link.push(waiting)

    with (
        mock.patch.object(Updates, step, held_up),
        hosted() as (_, address),
        closing(Remote(address)) as link,
        ThreadPoolExecutor(42) as clients,
    ):
        try:
            link.open(opening())
            link.push(pushing(ROWS))
            waiting = [clients.submit(call, str(number)) for number in range(42)]
            until(lambda: sum(each.done() for each in waiting) == 2)
            assert link.push(pushing(ROWS, "other")).outcome == pb.PushReply.OUTCOME_ACCEPTED
            assert status_of(link).jobs[0].name == "job"
        finally:
            released.set()
        errors = [type(each.exception()) for each in waiting if each.exception()]
    assert errors == [BusyError] * 2
