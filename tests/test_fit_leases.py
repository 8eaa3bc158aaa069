"""A fit's shards move off stopped, slow and dead workers, and every row still counts once."""

import copy
import os
import signal
import sys
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import eigenstream as es
from eigenstream.core.devices import CPU
from eigenstream.core.errors import ConflictError, InputError
from eigenstream.core.heads.softmax.trials import Examiner
from eigenstream.launch import cluster
from eigenstream.launch.plans import job_config
from eigenstream.proto import service_pb2 as pb
from eigenstream.server.hub import Hub
from eigenstream.server.loops import running
from eigenstream.store.dataset import Dataset
from eigenstream.worker.tasks import model as model_task
from eigenstream.worker.tasks.fit_worker import work
from eigenstream.worker.tasks.leases import Pace
from eigenstream.worker.tasks.opening import propose
from eigenstream.worker.tasks.pretrained import Pretrained
from eigenstream.worker.tasks.shards import Shard
from tests import paced, truth
from tests.messages import exported
from tests.models import WORDS, save_gpt2, tokens
from tests.processes import TORCHRUN, call, finish, free_port, start, until

PACED = [sys.executable, "-m", "tests.paced"]
LABELS = np.arange(12_288) % 3
ROWS = truth.decaying_rows(len(LABELS), 40).numpy() + np.eye(40, dtype=np.float32)[LABELS]
EXACT = "fit rows.npy --rank 3 --method exact"
SKETCH = "fit rows.npy --rank 3 --method sketch"
HEAD = "fit-head rows.npy --targets labels.npy --ridge 1"
SOFTMAX = f"{HEAD} --loss cross-entropy --passes 20"
MODEL = "--model model --text text.jsonl --layers h.0"
NAMED = "--server 127.0.0.1:1"  # which is never called: these workers are given a hub


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)
    np.save("labels.npy", LABELS)


def planned(flags):
    """The task and the job that a command would run."""
    with mock.patch.object(cluster, "run") as run:
        call(*flags.split(), "--out", "out").succeeded()
    plan, launch = run.call_args.args[:2]
    return plan.task, job_config(plan, launch)


def save_corpus():
    torch.manual_seed(0)
    save_gpt2("model")
    texts = (" ".join(WORDS[t] for t in tokens(30, seed=seed)) for seed in range(600))
    records = (f'{{"text": "{text}", "label": {n % 2}}}' for n, text in enumerate(texts))
    Path("text.jsonl").write_text("\n".join(records))


class Cable:
    """A worker's way to a hub, which can hold up its every call as a stop signal would."""

    def __init__(self, hubs):
        self._hubs, self.running = hubs, threading.Event()
        self.running.set()

    def __getattr__(self, name):
        def relay(*arguments):
            self.running.wait()
            return getattr(self._hubs[-1], name)(*arguments)

        return relay


class Crew:
    """Workers on threads, which read small pieces and push each."""

    def __init__(self, flags, count=3):
        self.plans = [planned(f"{flags} --lease 0.5") for _ in range(count)]
        self.hubs, self.steps, self.stack = [], Counter(), ExitStack()
        self.cables = [Cable(self.hubs) for _ in range(count)]
        self._own = threading.local()

    def lose_the_disk(self):
        self.hubs.append(self.stack.enter_context(running(Hub())))

    def run(self, kind=None, after=0, fault=None):
        """`fault` is given the cable of the worker that takes that step of that kind."""
        pieces, report, place, lock = Dataset.pieces, Examiner.report, Shard.place, threading.Lock()

        def step(taken):
            with lock:
                self.steps[taken] += 1
                hit = (taken, self.steps[taken]) == (kind, after)
            if hit:
                fault(self._own.cable)
            self._own.cable.running.wait()

        def small(dataset, _, *args, **kwargs):
            for piece in pieces(dataset, 512, *args, **kwargs):
                step("piece")
                yield piece

        def reporting(examiner, trial):
            step("round")
            return report(examiner, trial)

        def placing(shard, position):
            place(shard, position)
            shard.uplink.flush()
            step("place")

        def loading(*args):
            with lock:  # Transformers patches torch while it loads, so two threads would break it
                return Pretrained(*args)

        def worker(rank):
            self._own.cable = self.cables[rank]
            work(self.cables[rank], *self.plans[rank], rank, len(self.cables), CPU)

        with self.stack, ThreadPoolExecutor(len(self.cables)) as pool:
            self.lose_the_disk()
            self.stack.enter_context(mock.patch.object(Dataset, "pieces", small))
            self.stack.enter_context(mock.patch.object(Examiner, "report", reporting))
            self.stack.enter_context(mock.patch.object(Shard, "place", placing))
            self.stack.enter_context(mock.patch.object(model_task, "Pretrained", loading))
            workers = [pool.submit(worker, rank) for rank in range(len(self.cables))]
            try:
                until(lambda: any(each.done() for each in workers))
            finally:
                for cable in self.cables:
                    cable.running.set()
            for each in workers:  # the stopped one ends well too
                each.result()
        assert self.steps[kind] >= after
        (found,) = exported(self.hubs[-1], self.plans[0][1].job).values()
        return found


def stop(cable):
    cable.running.clear()


def assert_exact(found):
    assert found.count == len(ROWS)
    assert truth.distance(found.components, truth.pca(ROWS, 3)[1]) < 1e-6


def assert_measured(found, excess=5e-4):
    assert found.count == len(ROWS)
    assert truth.excess(found.components, ROWS) < excess
    along = truth.variances_along(found.components, ROWS)
    np.testing.assert_allclose(found.explained_variance, along, rtol=1e-5)


def assert_ridge(found):
    assert found.count == len(ROWS)
    weight, bias = truth.ridge(ROWS, np.eye(3)[LABELS], 1)
    np.testing.assert_allclose(found.affine(), np.c_[weight, bias], atol=1e-6, rtol=0)


def test_a_moved_shard_goes_on_from_its_last_push():
    crew = Crew(f"{EXACT} --shards 1")
    assert_exact(crew.run("place", 20, stop))
    assert 24 <= crew.steps["place"] < 24 + 10  # once woken, it reads on until it hears


@pytest.mark.parametrize("after", [5, 30], ids=["first pass", "second pass"])
def test_a_sketch_outlives_a_stopped_worker(after):
    assert_measured(Crew(f"{SKETCH} --shards 6").run("piece", after, stop))


def test_the_result_does_not_depend_on_who_read_what():
    alone, shared = (Crew(f"{SKETCH} --shards 6", count).run() for count in (1, 3))
    assert alone.fingerprint == shared.fingerprint


def test_the_plain_rule_outlives_a_stopped_worker():
    found = Crew("fit rows.npy --rank 2 --rule plain --step 0.5").run("place", 5, stop)
    assert_measured(found, excess=0.05)


def test_parts_fade_side_by_side_though_one_is_read_last(caplog):
    usual, found = (Crew(f"{EXACT} --half-life 2000").run(*f) for f in [(), ("place", 5, stop)])
    weights = np.tile(0.5 ** (3 * np.arange(len(ROWS) // 3)[::-1] / 2000), 3)
    assert found.count == len(ROWS)
    np.testing.assert_allclose(found.mean, usual.mean, atol=1e-6)
    assert "in 3 parts, which fade side by side" in caplog.text
    # Rows fade a short span at a time.
    np.testing.assert_allclose(found.mean, np.average(ROWS, 0, weights), atol=3e-4)


@pytest.mark.parametrize("server", ["", NAMED], ids=["own", "named"])
def test_a_head_and_its_score_outlive_a_stopped_worker(server):
    usual, found = (
        Crew(f"{HEAD} --shards 6 {server}").run(*fault) for fault in [(), ("place", 5, stop)]
    )
    assert_ridge(found)
    assert found.validation_score == pytest.approx(usual.validation_score, abs=1e-9)


@pytest.mark.parametrize("server", ["", NAMED], ids=["own", "named"])
def test_rounds_go_on_where_they_were_when_a_worker_stops(server):
    usual, crew = (Crew(f"{SOFTMAX} --shards 6 {server}") for _ in range(2))
    expected = usual.run()
    found = crew.run("round", usual.steps["round"] * 2 // 3, stop)
    np.testing.assert_allclose(found.affine(), expected.affine(), atol=1e-6, rtol=0)
    assert crew.steps["round"] <= usual.steps["round"] + 12


@pytest.mark.parametrize("command", ["fit --rank 3", "fit-head --ridge 1"])
def test_a_models_fit_outlives_a_stopped_worker(command):
    save_corpus()
    usual, found = (Crew(f"{command} {MODEL}", 2).run(*fault) for fault in [(), ("place", 2, stop)])
    assert found.count == usual.count == (600 if "head" in command else 18_000)
    np.testing.assert_allclose(found.mean, usual.mean, atol=1e-6)


@pytest.mark.parametrize("memory", ["condensed", "selected"])
@pytest.mark.parametrize("source", ["rows.npy --targets labels.npy", MODEL], ids=["file", "model"])
def test_a_shard_that_moved_is_scored_on_all_its_rows(source, memory):
    """A named server has no sampled rows to hand on."""
    if source == MODEL:
        save_corpus()
    flags = f"fit-head {source} --memory {memory} --shards 1 {NAMED}"
    usual, found = (Crew(flags, 2).run(*fault) for fault in [(), ("place", 6, stop)])
    assert found.ridge == pytest.approx(usual.ridge)
    assert found.validation_score == pytest.approx(usual.validation_score, abs=1e-9)


def test_shards_that_were_freed_are_read_again_for_a_server_that_lost_its_disk():
    crew = Crew(f"{EXACT} --shards 6 {NAMED}", 1)
    assert_exact(crew.run("place", 14, lambda _: crew.lose_the_disk()))
    assert crew.steps["place"] == 24 + 12  # the shard in hand was pushed again, and not read


def test_a_worker_holds_one_shard_at_a_time_where_there_is_no_second_pass():
    streams, place, most = weakref.WeakSet(), Shard.place, []

    def placing(shard, position):
        streams.add(shard.stream)
        most.append(len(streams))
        place(shard, position)

    with mock.patch.object(Shard, "place", placing):
        call(*f"{EXACT} --shards 4 --out out".split()).succeeded()
    assert most == [1] * 4


def test_each_rank_keeps_to_its_own_shards_on_a_server_with_no_leases():
    opened = Hub.open

    def open_as_before(hub, request):
        (request := copy.copy(request)).ClearField("most_shards")
        (reply := opened(hub, request)).ClearField("leases")
        return reply

    crew = Crew(f"{SKETCH} {NAMED}")
    with mock.patch.multiple(Hub, open=open_as_before, lease=mock.Mock(side_effect=InputError)):
        assert_measured(crew.run())
    assert crew.steps["place"] == 24


def test_workers_follow_a_newcomer_that_split_a_lost_job_otherwise():
    crew = Crew(f"{EXACT} --shards 6 {NAMED}", 2)

    def begin_again(_):
        (hub := crew.stack.enter_context(running(Hub()))).open(opening)
        crew.hubs.append(hub)

    opening, _ = propose(*planned(f"{EXACT} --shards 7 {NAMED}"), 1, CPU)
    assert_exact(crew.run("place", 7, begin_again))


def test_a_sites_other_worker_takes_over_while_a_second_site_reads_its_own_rows():
    np.save("a.npy", ROWS[:8000])
    np.save("b.npy", ROWS[8000:])
    crew, job = Crew(EXACT), f"--rank 3 --job job --expect 2 --shards 3 --lease 0.5 {NAMED}"
    crew.plans = [planned(f"fit {site}.npy --site {site} --method sketch {job}") for site in "aab"]
    assert_measured(crew.run("place", 4, lambda _: stop(crew.cables[0])))


@pytest.mark.parametrize(("seekable", "pace"), [(True, 101), (False, 1)])
def test_the_way_to_a_shards_start_in_a_stream_is_no_sign_of_slowness(seekable, pace):
    def pieces():
        clock.return_value += 100
        yield

    lease, said = mock.Mock(pace=Pace(span=1)), pb.LeaseRequest()
    with mock.patch("eigenstream.worker.tasks.leases.time") as module:
        (clock := module.monotonic).return_value = 0
        for _ in Shard(0, 1, None, lease, CPU).paced(pieces(), "collect", seekable=seekable):
            clock.return_value += 1
        lease.pace.write(said)
    assert dict(said.paces) == {"collect": pace}


def test_a_pace_is_forgotten_after_a_long_rest():
    pace, said = Pace(span=1), pb.LeaseRequest()
    with mock.patch("eigenstream.worker.tasks.leases.time") as module:
        (clock := module.monotonic).return_value = 0
        for seconds, rest in ((10, 0), (10, 100), (1, 0)):
            pace.begin("round")
            clock.return_value += seconds
            pace.step()
            pace.rest()
            clock.return_value += rest
    pace.write(said)
    assert dict(said.paces) == {"round": 1}


def rare_class():
    np.save("labels.npy", np.where(np.arange(len(ROWS)) % 1024, LABELS, 3))


def parquet(group):
    rows = np.zeros((1 << 16, 40), np.float16).ravel()
    table = pa.table({"v": pa.FixedSizeListArray.from_arrays(rows, 40)})
    return lambda: pq.write_table(table, "rows.parquet", row_group_size=group, compression="none")


@pytest.mark.parametrize(
    ("flags", "workers", "shards", "make"),
    [
        (EXACT, 1, 1, None),
        (EXACT, 4, 12, None),
        (EXACT, 8, 8, None),  # too few rows
        (f"{EXACT} {NAMED}", 1, 12, None),  # others may join
        (f"{EXACT} --half-life 500", 4, 4, None),
        ("fit rows.npy --rank 2 --rule plain --step 1", 4, 4, None),
        (SKETCH, 4, 12, None),
        ("fit rows.npy --rank 8 --method sketch", 4, 4, None),  # a short sketch is rough
        (EXACT, 4, 4, lambda: np.save("rows.npy", np.zeros((12_288, 200), np.float32))),
        (HEAD, 4, 12, rare_class),
        (f"{HEAD} {NAMED}", 4, 12, None),
        (f"{HEAD} {NAMED}", 4, 4, rare_class),
        ("fit-head rows.npy --targets labels.npy --memory selected", 4, 4, None),
        (SOFTMAX, 4, 4, None),
        ("fit rows.parquet --rank 3", 4, 12, parquet(1024)),
        ("fit rows.parquet --rank 3", 4, 4, parquet(1 << 16)),
    ],
)
def test_a_fit_is_split_finer_only_where_that_costs_little(flags, workers, shards, make):
    if make:
        make()
    assert propose(*planned(flags), workers, CPU)[0].most_shards == shards


def test_shards_that_would_age_apart_are_refused():
    flags = f"{EXACT} --half-life 500 --shards 2 --out out"
    call(*flags.split()).refused("one shard a worker; drop --shards")


@pytest.fixture
def begin(tmp_path, monkeypatch):
    """Starts paced commands, and kills what is left of them."""
    (tmp_path / "steps").touch()
    monkeypatch.setenv("STEPS", str(tmp_path / "steps"))
    monkeypatch.setenv("STEP_SECONDS", "0.1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent.parent), prepend=os.pathsep)
    started = []

    def starting(flags, *launcher):
        command = [*TORCHRUN, *map(str, launcher), "-m", "tests.paced"] if launcher else PACED
        started.append(start(*flags.split(), "--out", "out", command=command))
        return started[-1]

    yield starting
    for process in (process for process in started if process.poll() is None):
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.communicate()


def readers():
    return list(dict.fromkeys(pid for _, pid in paced.steps(Path("steps"))))


def test_a_command_ends_without_its_stopped_slowed_and_killed_workers(begin, tmp_path):
    process = begin(f"{SKETCH} --workers 4 --lease 1")
    stopped, slowed, killed = until(lambda: readers()[2:] and readers()[:3])
    os.kill(stopped, signal.SIGSTOP)
    paced.slow_down(Path("steps"), slowed)
    os.kill(killed, signal.SIGKILL)
    assert "was killed by SIGKILL; the others take over" in finish(process).succeeded().err
    assert_measured(es.load("out")["data"])
    assert not psutil.pid_exists(stopped)
    assert not list(tmp_path.glob(".*"))


def test_a_shard_that_kills_every_worker_ends_the_command(begin):
    process, killed = begin(f"{EXACT} --workers 2 --lease 1000 --shards 1"), set()
    while process.poll() is None:
        for pid in set(readers()) - killed:
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
        time.sleep(0.02)
    outcome = finish(process)
    assert (outcome.code, len(killed)) == (1, 2)
    assert "SIGKILL, and then every other; run the command again" in outcome.err


def test_a_command_joins_a_running_fit_and_both_end_well(begin, served):
    flags = f"{EXACT} --server {served[1]} --lease 1000"
    first = begin(flags)
    os.kill(until(readers)[0], signal.SIGSTOP)  # or it might end before the second has started
    second = begin(flags)
    until(lambda: readers()[1:])
    first.send_signal(signal.SIGCONT)
    for process in (first, second):
        finish(process).succeeded()
        assert_exact(es.load("out")["data"])
    assert len(paced.steps(Path("steps"))) == len(ROWS) // paced.PIECE


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (HEAD.replace("labels.npy", "others.npy"), "other data"),
        (f"{HEAD} --passes 5 --loss cross-entropy", "other data"),
        (f"{HEAD} --loss cross-entropy", "loss 'squared' for 'data', not 'cross-entropy'"),
        (f"{HEAD} --task regress", "another task"),
        (f"{HEAD} --class-weight 1=2", "other class weights"),
        (HEAD.removesuffix(" --ridge 1"), "ridge 1.0 for 'data', not unset"),
    ],
)
def test_a_command_with_other_data_or_flags_cannot_join(flags, words):
    np.save("others.npy", LABELS[::-1])
    first, second = (propose(*planned(f"{f} {NAMED} --job j"), 1, CPU)[0] for f in (HEAD, flags))
    (hub := Hub()).open(first)
    with pytest.raises(ConflictError, match=f"already has {words}"):
        hub.open(second)


def test_under_torchrun_rank_0_does_not_wait_for_a_stopped_rank(begin):
    ranks = "--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 2
    process = begin(f"{EXACT} --lease 1", *ranks)
    both = map(psutil.Process, until(lambda: readers()[1:] and readers()))
    first, second = sorted(both, key=lambda each: each.environ()["RANK"])
    second.suspend()
    until(lambda: not first.is_running() or first.status() == "zombie")
    assert_exact(es.load("out")["data"])
    second.resume()  # and finds the server gone
    finish(process, 60).succeeded()
