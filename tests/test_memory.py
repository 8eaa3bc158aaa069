"""A server's memory budget: what it admits, what it refuses, and what it then really takes."""

import logging
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
import pytest
from torch import nn

import eigenstream as es
from benchmarks.budget import Metered, Workload, exercise, head, subspace, whole_slot
from eigenstream.core.errors import BusyError, NoRoomError
from eigenstream.core.method import Contribution
from eigenstream.launch.hosting import slack
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL, SERVICE
from eigenstream.server import budget, calls
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.hub import Hub
from eigenstream.server.working_space import Loan, WorkingSpace
from eigenstream.worker.client import uplink
from eigenstream.worker.client.remote import Remote
from tests import truth
from tests.messages import exported, opening, pushing, summary_rule
from tests.processes import call, hosted, status_of, until

MB = 10**6
ROWS = truth.decaying_rows(390, 512)
EXACT = summary_rule(512, 4, method="exact")  # 2 MB a worker
DONE = pb.Progress(collected=True)


def fit_of(shards, job="job", method=EXACT, **fields):
    return opening(job, method, sites=1, site="s", shards=shards, **fields)


def crowd(hub, job="crowd"):
    """Fill the budget with a live job's workers, who then leave."""
    hub.open(opening(job, EXACT))
    for number in range(1000):
        try:
            hub.push(pushing(ROWS[number : number + 2], str(number), job=job, progress=DONE))
        except (NoRoomError, BusyError):
            return number
    raise AssertionError("the budget has no end")


@pytest.fixture(scope="module")
def metered(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("it reads /proc")
    with (
        Metered(tmp_path_factory.mktemp("metered") / "state", 300 * MB) as server,
        closing(Remote(server.address)) as link,
    ):
        yield server, link


def test_4000_classes_stay_within_300_mb(metered):
    server, link = metered
    load = Workload(head(8), 40, classes=4000)  # a short message, which a step would widen
    link.open(opening("classes", load.method, ["0"]))
    push = pb.PushRequest(slot="w", epoch=1, sequence=1, wait=True)
    push.MergeFromString(whole_slot("classes", load))
    with pytest.raises(NoRoomError, match=r"needs [\d,]+ MB .* budget is 300 MB; .*--memory"):
        link.push(push)
    with pytest.raises(NoRoomError, match="budget is 300 MB"):  # as long as their covariance
        link.push(pb.PushRequest(caches=[pb.Cache(custom=bytes(8 * 4008**2))]))
    assert server.peak() < 50 * MB


@pytest.mark.parametrize(
    "load",
    [
        Workload(subspace(4096, 64, method="sketch"), 600, layers=4, fit=True),
        Workload(head(8), 1410, classes=1400),
    ],
    ids=["sketches", "classes"],
)
def test_a_full_server_stays_within_its_budget_and_uses_most_of_it(metered, load):
    server, link = metered
    server.peak()
    workers, counted = exercise(link, load.method.kind, load)
    assert workers > 1
    assert 0.82 < counted / (300 * MB - slack(300 * MB)) <= 1
    assert 150 * MB < server.peak() < 1.2 * 300 * MB


def fit_under_500_mb(folder, command, width, *flags):
    rows = np.random.default_rng(0).normal(size=(4000, width))
    np.save(folder / "rows.npy", rows.astype("f4"))
    with hosted(memory=500 * MB) as (hub, address):
        flags = *flags, "--server", address, "--out", folder / "out", "--reveal-rare-rows"
        return call(command, folder / "rows.npy", *flags), status_of(hub)


def test_a_wide_exact_fit_is_refused_before_its_first_push(tmp_path):
    outcome, status = fit_under_500_mb(tmp_path, "fit", 3072, "--rank", 8, "--method", "exact")
    outcome.refused(r"needs [\d,]+ MB .* budget is 500 MB; use")
    assert not status.jobs


def test_a_fit_of_many_classes_is_refused_at_the_start_or_else_finished(tmp_path):
    np.save(labels := tmp_path / "labels.npy", np.arange(4000))
    flags = "--targets", labels, "--task", "classify", "--loss", "squared"
    outcome, status = fit_under_500_mb(tmp_path, "fit-head", 2, *flags)
    outcome.refused(r"needs [\d,]+ MB .* budget is 500 MB; use")
    assert not status.jobs
    with hosted(memory=500 * MB) as (_, address), closing(Remote(address)) as link:
        workers, _ = exercise(link, "job", Workload(head(2), 3010, classes=3000, fit=True))
    assert workers == 1


def test_an_admitted_fit_finishes_however_many_others_arrive():
    with hosted(memory=60 * MB) as (hub, address), closing(Remote(address)) as link:
        link.open(fit_of(3))
        assert crowd(hub) > 1
        pushes = [pushing(part, f"s/{n}", progress=DONE) for n, part in enumerate(ROWS.split(130))]
        with ThreadPoolExecutor(3) as workers:
            list(workers.map(link.push, pushes))
        until(lambda: status_of(link, "job").jobs[0].phase == pb.PHASE_DONE)
        found = exported(link)["data"]
    np.testing.assert_allclose(found.explained_variance, truth.pca(ROWS, 4)[0], rtol=1e-6)


@pytest.mark.parametrize(
    "flags",
    [
        "fit rows.npy --rank 16 --method sketch",
        "fit rows.npy --rank 16 --rule plain --step 0.1",
        "fit rows.npy --rank 4 --method exact",
        "fit few.npy --rank 4 --method exact",
        "fit-head rows.npy --targets labels.npy --loss cross-entropy --passes 4",
    ],
)
def test_a_fit_needs_no_more_than_it_was_admitted_with(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", rows := truth.decaying_rows(1200, 256).numpy())
    np.save("few.npy", rows[:250])
    np.save("labels.npy", np.arange(len(rows)) % 3)
    with hosted() as (hub, address):
        receive, spare = hub.receive, []

        def once_full(request, handed, size):
            hub.budget.limit = 1
            spare.append(hub.budget.longest_push - size)
            return receive(request, handed, size)

        hub.receive = once_full
        call(*flags.split(), "--server", address, "--out", "out").succeeded()
    assert spare[0] > 0
    assert min(spare) >= 0


@pytest.mark.parametrize(
    ("method", "layers", "shards", "fields", "enough", "too_few"),
    [
        (subspace(8192, 8192, method="exact"), 1, 1, {}, 8, 4),
        (subspace(4096, 64, method="exact"), 1, 64, {}, 20, 16),
        (head(2048, private=False), 24, 1, {}, 12, 8),
        (
            head(2048, loss="cross-entropy"),
            1,
            1,
            {"rows": 5000, "classes": pb.Labels(numbers=range(1000))},
            8,
            4,
        ),
    ],
)
def test_what_a_fits_own_server_admits_on_a_machine_of_so_many_gigabytes(
    method, layers, shards, fields, enough, too_few
):
    names = list(map(str, range(layers)))
    request = opening("job", method, names, sites=1, site="s", shards=shards, **fields)
    hubs = [Hub(memory=gigabytes * 500 * MB) for gigabytes in (enough, too_few)]
    for hub in hubs:
        hub.budget.own_server = True
    assert [admits(hub, request) for hub in hubs] == [True, False]


def test_a_budget_too_small_to_keep_is_refused(tmp_path):
    flags = "--state", tmp_path, "--listen", "127.0.0.1:0", "--device", "cpu"
    call("serve", "--memory", 0.05, *flags).refused("in GB, and a server needs at least 0.1")


def test_a_full_live_job_takes_its_workers_pushes_and_exports():
    with hosted(memory=60 * MB) as (hub, address), closing(Remote(address)) as link:
        workers = crowd(hub, "job")
        with pytest.raises(NoRoomError, match="budget is 60 MB"):
            link.push(pushing(ROWS[100:102], "late"))
        link.push(pushing(ROWS, "0", sequence=2))
        assert exported(link)["data"].count == len(ROWS) + 2 * (workers - 1)
        assert status_of(link).memory_bytes <= 60 * MB


def test_a_shortage_is_passing_only_if_a_running_fit_will_end_it():
    now = [1e9]
    hub = Hub(memory=60 * MB, clock=lambda: now[0])
    hub.open(fit_of(12))
    with pytest.raises(BusyError, match="until a fit ends"):
        hub.open(fit_of(12, "next"))
    with pytest.raises(NoRoomError, match="60 MB; use fewer workers"):
        hub.open(fit_of(40, "next"))
    now[0] += 60  # its workers have gone silent
    with pytest.raises(NoRoomError, match="other jobs hold too much of it, so delete one"):
        hub.open(fit_of(12, "next"))
    assert [job.name for job in status_of(hub).jobs] == ["job"]


def test_a_fit_waits_for_another_to_end(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS.numpy())
    with hosted(memory=60 * MB) as (hub, address), ThreadPoolExecutor(1) as pool:
        shards = next(n for n in range(30, 0, -1) if admits(Hub(memory=60 * MB), fit_of(n)))
        hub.open(fit_of(shards))
        hub.budget.admit = spy = Spy(hub.budget.admit)
        flags = "--rank", 4, "--method", "exact", "--server", address, "--out", tmp_path / "out"
        fit = pool.submit(call, "fit", tmp_path / "rows.npy", *flags, "--patience", 0.01)
        until(lambda: spy.errors.count(BusyError) > 6 or fit.done())
        for shard in range(shards):
            hub.push(pushing(ROWS[shard : shard + 2], f"s/{shard}", progress=DONE))
        assert "390 rows" in fit.result().succeeded().err


def admits(hub, request):
    try:
        return bool(hub.open(request))
    except NoRoomError:
        return False


class Spy:
    def __init__(self, function):
        self._function, self.errors = function, []

    def __call__(self, *arguments):
        try:
            return self._function(*arguments)
        except Exception as error:
            self.errors.append(type(error))
            raise


def test_a_live_worker_outlasts_a_lack_of_memory(monkeypatch, caplog):
    monkeypatch.setattr(uplink, "_CROWDED_OUT", 0.05)
    model = nn.Sequential(nn.Identity())
    with hosted(memory=60 * MB) as (hub, address):
        crowd(hub)
        tap = es.attach(model, "0", 4, method="exact", server=address, job="job")
        for rows in ROWS.split(130):
            model(rows)
        with pytest.raises(NoRoomError, match="delete one or raise"):
            tap.result()
        until(lambda: "trying again in the background" in caplog.text)
        hub.delete(pb.DeleteRequest(protocol=PROTOCOL, job="crowd"))
        until(lambda: [s.rows for job in status_of(hub).jobs for s in job.streams] == [390])
        found = tap.result()["0"]
        tap.close()
    np.testing.assert_allclose(found.explained_variance, truth.pca(ROWS, 4)[0], rtol=1e-5)
    assert [record.levelno for record in caplog.records if record.name == "eigenstream"] == [
        logging.WARNING
    ]


def test_status_and_results_name_a_worker_that_there_is_no_room_for():
    hub = Hub(memory=60 * MB)
    crowd(hub, "job")
    epoch = hub.claim(pb.ClaimRequest(protocol=PROTOCOL, job="job", slot="late")).epoch
    with pytest.raises(NoRoomError):
        hub.push(pushing(ROWS[100:102], "late", epoch))
    assert status_of(hub).jobs[0].trouble.startswith("'late' cannot push: job 'job' needs")
    assert "'late'" in exported(hub).lacking


@pytest.mark.parametrize("stated", [True, False])
def test_a_push_waits_for_working_space_and_is_told_to_retry_in_the_end(monkeypatch, stated):
    """Older workers state no length, and retry only on UNAVAILABLE."""
    with (
        hosted(memory=60 * MB) as (hub, address),
        closing(Remote(address)) as link,
        grpc.insecure_channel(address) as channel,
        ThreadPoolExecutor(1) as pool,
    ):
        link.open(opening(method=EXACT))
        unstated = channel.unary_unary(f"/{SERVICE}/Push", pb.PushRequest.SerializeToString)
        push = link.push if stated else unstated
        (solve := Loan(hub.budget.space)).take(60 * MB)
        with monkeypatch.context() as patch:
            patch.setattr(calls, "_PATIENCE", 0.05)
            with pytest.raises(BusyError if stated else grpc.RpcError) as caught:
                push(pushing(ROWS))
        assert stated or caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert [status_of(link).pushes[outcome] for outcome in ("deferred", "refused")] == [1, 0]
        waiting = pool.submit(push, pushing(ROWS))
        time.sleep(0.2)
        assert not waiting.done()
        assert status_of(link).jobs[0].streams[0].rows == 0
        solve.repay()
        waiting.result()
        assert status_of(link).jobs[0].streams[0].rows == len(ROWS)
        until(lambda: not hub.budget.space.used)


def test_leases_pass_a_full_server_and_calls_that_are_cancelled_or_fail_repay_it():
    with (
        hosted(memory=60 * MB) as (hub, address),
        closing(Remote(address)) as link,
        grpc.insecure_channel(address) as channel,
    ):
        link.open(fit_of(1))
        space, export = hub.budget.space, channel.unary_unary(f"/{SERVICE}/Export")
        (solve := Loan(space)).take(60 * MB)
        raw = pb.ExportRequest(protocol=PROTOCOL, job="job", partial=True).SerializeToString()
        cancelled, failing = export.future(raw), export.future(raw)
        until(lambda: len(space._line) == 2)
        asked = pb.LeaseRequest(protocol=PROTOCOL, job="job", site="s", worker="w", seconds=1)
        assert link.lease(asked).due == [0]
        cancelled.cancel()
        until(lambda: len(space._line) == 1)
        solve.repay()
        assert "no rows yet" in failing.exception().details()
        until(lambda: not space.used)


def test_what_a_solve_keeps_alive_counts_until_it_is_freed():
    space, replaced, turns = WorkingSpace(lambda: 10 * MB), Contribution(), []

    def borrow():
        with space.borrowing(4 * MB):
            turns.append(space.used)

    with space.borrowing(4 * MB):
        space.linger(replaced, 4 * MB)
        (other := threading.Thread(target=borrow)).start()
        other.join(0.2)
        assert not turns
        del replaced
        other.join()
    assert (turns, space.used) == ([8 * MB], 0)


def test_a_job_restored_under_a_smaller_budget_still_takes_pushes_and_exports(tmp_path):
    with closing(Checkpoints(tmp_path)) as checkpoints:
        (hub := Hub(checkpoints)).open(opening(method=EXACT))
        hub.push(pushing(ROWS[:100]))
        hub.save()
    with (
        closing(Checkpoints(tmp_path)) as checkpoints,
        hosted(checkpoints=checkpoints, memory=MB) as (_, address),
        closing(Remote(address)) as link,
    ):
        link.push(pushing(ROWS, sequence=2))
        assert exported(link)["data"].count == len(ROWS)


@pytest.mark.parametrize(("limit", "expected"), [("400000000\n", 200 * MB), ("max\n", None)])
def test_the_default_budget_is_half_of_a_containers_limit(tmp_path, monkeypatch, limit, expected):
    monkeypatch.setattr(budget, "CGROUP_LIMITS", [path := tmp_path / "memory.max"])
    unlimited = Hub().budget.limit
    path.write_text(limit)
    assert Hub().budget.limit == (expected or unlimited)
