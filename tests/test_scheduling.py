"""What a server computes and saves when: answers, steps for the metrics, and checkpoints."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.proto import service_pb2 as pb
from eigenstream.server import checkpoints, pacing, records, updates
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.hub import Hub
from eigenstream.server.loops import running
from tests import truth
from tests.messages import exported, opening, pushing
from tests.processes import status_of, until
from tests.test_pooling import rule, shards, sketches

ROWS = truth.decaying_rows(12, 12)
DONE, WANTS = pb.Progress(collected=True), [pb.Want(stream="data")]


class Clock:
    """Stands for the `time` module too. All the time that passes in a step is CPU."""

    now = 1000.0

    def __call__(self):
        return self.now

    time = monotonic = perf_counter = process_time = __call__


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(updates, "time", fake := Clock())
    monkeypatch.setattr(checkpoints, "time", fake)
    return fake


@pytest.fixture
def hold(monkeypatch):
    """Makes a function's next call wait until it is released."""
    held = SimpleNamespace(entered=threading.Event(), release=threading.Event())

    def patch(owner, name):
        function, calls = getattr(owner, name), itertools.count()

        def waiting(*arguments):
            if not next(calls):
                held.entered.set()
                assert held.release.wait(60)
            return function(*arguments)

        monkeypatch.setattr(owner, name, waiting)
        return held

    yield patch
    held.release.set()


def versions(hub, job="job"):
    return [stream.version for stream in status_of(hub, job).jobs[0].streams]


def test_only_streams_that_have_changed_are_solved_again(monkeypatch):
    solve, starts = SummaryRule.solve_from, []
    monkeypatch.setattr(SummaryRule, "solve_from", lambda *a: starts.append(a[3]) or solve(*a))
    hub, parts = Hub(), sketches(shards())
    hub.open(opening(method=rule(), streams=["data", "other"]))
    hub.push(pushing(parts[0], "lone", stream="other"))
    for number, part in enumerate(parts[:-1]):
        hub.push(pushing(part, f"w{number}"))
    exported(hub)
    assert exported(hub)["data"].count == 4400
    assert starts == [None, None]
    hub.push(pushing(parts[-1], "late"))
    assert exported(hub)["data"].count == 4800
    assert [len(start) for start in starts[2:]] == [24]


def test_a_fits_result_does_not_depend_on_exports_along_the_way():
    parts, results = sketches(shards()), set()
    for exporting in (False, True):
        (hub := Hub()).open(opening(method=rule(), sites=1, site="s", shards=len(parts)))
        for number, part in enumerate(parts):
            hub.push(pushing(part, f"s/{number}", progress=DONE))
            if exporting:
                assert exported(hub, partial=True)["data"].count == 400 * (number + 1)
        hub.update()
        results.add(exported(hub)["data"].fingerprint)
    assert len(results) == 1


def test_the_metrics_take_a_twentieth_of_a_core_in_all_and_share_it_fairly(clock, monkeypatch):
    """A job of many costly streams, one of a cheap stream, and one that comes late."""
    seconds, spent, step = {3: 0.4, 4: 0.1, 5: 0.1}, Counter(), SummaryRule.step

    def costly(method, contributions, live):
        clock.now += (cost := seconds[rows := contributions["w"].count])
        spent[rows] += cost
        return step(method, contributions, live)

    def work(duration):
        spent.clear()
        for _ in range(duration):
            for job, (rows, names) in jobs.items():
                pushes = [pushing(ROWS[:rows], job=job, stream=name) for name in names]
                pushes[0].caches.extend(push.caches[0] for push in pushes[1:])
                pushes[0].sequence = next(sequence)
                hub.push(pushes[0])
            until_then = clock.now + 1
            while (wait := hub.update()) < until_then - clock.now:
                clock.now += wait
            clock.now = max(clock.now, until_then)
        return sum(spent.values()) / duration

    monkeypatch.setattr(SummaryRule, "step", costly)
    hub, sequence = Hub(clock=clock), itertools.count(1)
    jobs = {"many": (3, list("abcdef")), "one": (4, ["a"])}
    for job, (_, names) in [*jobs.items(), ("late", (5, ["a"]))]:
        hub.open(opening(job, streams=names))
    assert 0.03 < work(200) <= 0.05
    assert spent[3] == pytest.approx(spent[4], abs=0.41)
    assert min(steps := versions(hub, "many")) >= max(steps) - 1
    jobs["late"] = 5, ["a"]
    assert 0.03 < work(100) <= 0.05
    assert max(spent.values()) - min(spent.values()) < 0.51


def test_a_step_for_the_metrics_delays_no_export_pull_or_phase(clock, hold):
    hub, held = Hub(clock=clock), hold(SummaryRule, "step")
    hub.open(opening(sites=1, site="s", shards=1))
    hub.push(pushing(ROWS[:5], "s/0"))
    clock.now += 1
    with running(hub):
        assert held.entered.wait(60)
        assert exported(hub, partial=True)["data"].count == 5
        reply = hub.push(pushing(ROWS, "s/0", sequence=2, wants=WANTS, wait=True))
        assert [model.version for model in reply.models] == [1]
        hub.push(pushing(ROWS, "s/0", sequence=3, progress=DONE))
        until(lambda: status_of(hub).jobs[0].phase == pb.PHASE_DONE)
        held.release.set()


def test_a_step_that_was_overtaken_is_dropped(clock, hold):
    hub, held = Hub(clock=clock), hold(SummaryRule, "step")
    hub.open(opening())
    hub.push(pushing(ROWS[:5]))
    clock.now += 1
    with ThreadPoolExecutor(1) as pool:
        pool.submit(hub.update)
        assert held.entered.wait(60)
        hub.push(pushing(ROWS, sequence=2, wants=WANTS, wait=True))
        held.release.set()
    (model,) = hub.push(pushing(ROWS, sequence=2, wants=WANTS)).models
    np.testing.assert_allclose(hub._jobs["job"].streams["data"].live.mean, ROWS.mean(0), 1e-5)
    assert model.version == 1


@pytest.mark.parametrize("fit", [False, True])
def test_one_jobs_solve_holds_up_no_pulled_model_and_pauses_the_metrics(clock, hold, fit):
    hub, held = Hub(clock=clock), hold(SummaryRule, "draft" if fit else "solve_from")
    hub.open(opening(sites=1, site="s", shards=1) if fit else opening())
    hub.push(pushing(ROWS, "s/0", progress=DONE, wants=WANTS))
    for job in ("pulled", "unseen"):
        hub.open(opening(job))
    with running(hub), ThreadPoolExecutor(1) as pool:
        export = None if fit else pool.submit(exported, hub)
        assert held.entered.wait(60)
        hub.push(pushing(ROWS, job="unseen"))
        clock.now += 1
        for sequence in (1, 2):
            hub.push(pushing(ROWS, sequence=sequence, job="pulled", wants=WANTS))
            until(lambda: versions(hub, "pulled")[0] >= sequence)  # noqa: B023
        assert versions(hub, "unseen") == [0]
        held.release.set()
        until(lambda: versions(hub, "unseen")[0])
        assert fit or export.result()["data"].count == 12


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """Checkpoints, and the files that they write."""
    write, written = records.write, []
    monkeypatch.setattr(records, "write", lambda p, m: write(p, m) or written.append(m))
    with closing(Checkpoints(tmp_path)) as folder:
        yield folder, written


def test_a_large_job_is_saved_at_a_bearable_rate_and_holds_up_no_small_one(
    clock, disk, monkeypatch
):
    (folder, written), hub = disk, Hub(disk[0], clock=clock)
    large = sketches(shards()[:1])[0]
    monkeypatch.setattr(pacing, "_DISK_RATE", rate := pushing(large).ByteSize() / 40)
    hub.open(opening("large", rule()))
    hub.open(opening("small"))
    for sequence in range(1, 25):
        hub.push(pushing(large, "large", sequence=sequence, job="large"))
        hub.push(pushing(ROWS, "small", sequence=sequence, job="small"))
        hub.save(paced=True)
        clock.now += 5
    saves = Counter(getattr(message, "slot", "") for message in written)
    assert saves["small"] >= 24
    assert 3 <= saves["large"] <= 2 + 120 * rate / pushing(large).ByteSize()
    assert 5 < clock.now - folder.saved_at <= 50
    hub.save()  # as on the way out
    assert (written[-1].slot, written[-1].sequence, folder.saved_at) == ("large", 24, clock.now)


def test_steps_for_the_metrics_write_nothing(clock, disk):
    (_, written), hub = disk, Hub(disk[0], clock=clock)
    hub.open(opening())
    hub.push(pushing(ROWS))
    for wants in ([], WANTS):
        hub.save(paced=True)
        written.clear()
        clock.now += 1
        hub.push(pushing(ROWS, wants=wants))
        hub.update()
        hub.save(paced=True)
        assert len(written) == len(wants)
    assert versions(hub) == [2]


def test_a_durable_push_waits_for_one_file_of_a_checkpoint(disk, hold):
    (folder, written), hub = disk, Hub(disk[0])
    for job in ("job", "urgent"):
        hub.open(opening(job))
    for sequence in (1, 2):
        hub.save()
        for worker in range(20):
            hub.push(pushing(ROWS, f"w{worker}", sequence=sequence))
    written.clear()
    held = hold(records, "write")
    with ThreadPoolExecutor(2) as pool:
        pool.submit(hub.save)
        assert held.entered.wait(60)
        pool.submit(hub.push, pushing(ROWS, "durable", job="urgent", durable=True))
        until(folder._writing._gate.locked)
        held.release.set()
    assert [getattr(message, "slot", "") for message in written].index("durable") <= 2
