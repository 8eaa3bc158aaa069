"""One live job on several servers gives one server's result, and never passes a part for it."""

import gc
import itertools
import json
import random
import threading
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn

import eigenstream as es
from eigenstream.core.balance import balance
from eigenstream.core.errors import ConflictError, IncompleteError, InputError, UnavailableError
from eigenstream.launch.overview import Overview
from eigenstream.launch.status import picture
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.hub import Hub
from eigenstream.worker.client import placing
from eigenstream.worker.client.slot import SlotClient
from tests import truth
from tests.processes import call, free_port, hosted, status_of, until

pytestmark = pytest.mark.usefixtures("no_gradients")

WIDTHS = [12, 24, 64, 16, 48, 40, 20, 56]
NAMES = [str(place) for place in range(len(WIDTHS) - 1)]


def network():
    torch.manual_seed(0)
    return nn.Sequential(*itertools.starmap(nn.Linear, itertools.pairwise(WIDTHS)))


def rows(seed, count=200):
    return truth.decaying_rows(1000, WIDTHS[0])[200 * seed :][:count]


class Cluster:
    """Two servers in this process, which keep their addresses and state when they are stopped."""

    def __init__(self, folder):
        ports = set()
        while len(ports) < 2:
            ports.add(free_port())
        self.addresses = [f"127.0.0.1:{port}" for port in sorted(ports)]
        self.list, self.folder = ",".join(self.addresses), folder
        self.hubs, self._stacks = {}, [ExitStack(), ExitStack()]

    def start(self, *places):
        for place in places:
            stack, state = self._stacks[place], self.folder / f"state-{place}"
            checkpoints = stack.enter_context(closing(Checkpoints(state)))
            serving = hosted(address=self.addresses[place], checkpoints=checkpoints)
            stack.callback(lambda place=place: self.hubs[place].save())
            self.hubs[place] = stack.enter_context(serving)[0]

    def stop(self, *places):
        for place in places:
            self._stacks[place].close()

    def held(self, place):
        """Each stream's rows on that server."""
        jobs = status_of(self.hubs[place]).jobs
        return {stream.name: stream.rows for job in jobs for stream in job.streams}

    def attach(self, model, layers="*", **options):
        options = {"server": self.list, "job": "job", "rank": 3, "timeout": 20} | options
        return es.attach(model, layers, **options)

    def feed(self, seed, layers="*", **options):
        with self.attach(model := network(), layers, **options) as tap:
            model(rows(seed))
        return tap

    def call(self, command, *flags, servers=None):
        flags += ("--out", self.folder / "out") * (command == "export")
        return call(command, "--server", servers or self.list, "--job", "job", *flags)

    def export(self, *flags, **options):
        self.call("export", *flags, **options).succeeded()
        return es.load(self.folder / "out")


@pytest.fixture
def down(tmp_path):
    yield (made := Cluster(tmp_path))
    made.stop(0, 1)


@pytest.fixture
def cluster(down):
    down.start(0, 1)
    return down


def assert_right(result, seeds, names=NAMES):
    for name in names:
        outputs = network()[: int(name) + 1](torch.cat([rows(seed) for seed in seeds]))
        variances, components = truth.pca(outputs, 3)[:2]
        assert result[name].count == len(outputs)
        assert truth.distance(result[name].components, components) < 1e-4
        np.testing.assert_allclose(result[name].explained_variance, variances, rtol=1e-4)


def test_two_servers_hold_half_each_and_give_one_servers_result(cluster, served):
    for seed, spelt in enumerate([cluster.list, " {1} , {0}".format(*cluster.addresses)]):
        both, one = (cluster.feed(seed, server=server) for server in (spelt, served[1]))
    assert sorted([*cluster.held(0), *cluster.held(1)]) == NAMES
    sizes = {name: stream.spec.method.nbytes for name, stream in both._streams.items()}
    assert 0.45 < sum(map(sizes.get, cluster.held(0))) / sum(sizes.values()) < 0.55
    whole = one.result()
    for found in both.result(), cluster.export():
        assert list(found) == list(whole) == NAMES
        assert (found.layers, found.lacking, found.idle) == (whole.layers, "", ())
        assert_right(found, [0, 1])
        for name in NAMES:
            torch.testing.assert_close(found[name].components, whole[name].components)


@pytest.mark.parametrize("bins", [2, 3, 8])
def test_bytes_are_balanced(bins):
    chance = random.Random(0)
    for count in (8 * bins, 224, 8192):
        sizes = [chance.choice([1024, 4096, 4096, 14336]) for _ in range(count)]
        loads = [0] * bins
        for size, chosen in zip(sizes, balance(sizes, loads), strict=True):
            loads[chosen] += size
        assert max(loads) < 1.1 * sum(sizes) / bins


def test_few_streams_get_the_best_split():
    chance = random.Random(0)
    for sizes in [
        [3, 3, 2, 2, 2],
        *([chance.randrange(1, 99) for _ in range(9)] for _ in range(9)),
    ]:

        def gap(bins, sizes=sizes):
            return abs(sum(size * (2 * side - 1) for size, side in zip(sizes, bins, strict=True)))

        best = min(map(gap, itertools.product([0, 1], repeat=len(sizes))))
        assert gap(balance(sizes, [0, 0])) == best


def test_a_slow_first_forward_is_placed_whole(cluster):
    model = network()
    with cluster.attach(model) as tap:
        for layer in model:
            layer.register_forward_hook(lambda *_: time.sleep(0.1))
        model(rows(0, 100))
        assert not cluster.held(0) | cluster.held(1)
        model(rows(0)[100:])
        until(lambda: cluster.held(0) | cluster.held(1) == dict.fromkeys(NAMES, 200))
        assert_right(tap.result(), [0])


def test_a_lone_forward_is_pushed_in_the_background(cluster, monkeypatch):
    monkeypatch.setattr(placing, "QUIET_SECONDS", 0.1)
    with cluster.attach(model := network()):
        model(rows(0))
        until(lambda: cluster.held(0) | cluster.held(1) == dict.fromkeys(NAMES, 200))


def test_workers_with_other_layers_agree_on_each_streams_server(cluster):
    subsets = [NAMES[:3], NAMES[2:], NAMES[1::2], NAMES[::2], NAMES[::-1]]
    models = [network() for _ in subsets]
    taps = list(map(cluster.attach, models, subsets))
    for seed, model in enumerate(models):
        model(rows(seed))
    leaving = [threading.Thread(target=tap.close) for tap in taps]
    for thread in leaving:
        thread.start()
    for thread in leaving:
        thread.join()
    assert sorted([*cluster.held(0), *cluster.held(1)]) == NAMES
    found = cluster.export()
    for name in NAMES:
        assert_right(found, [seed for seed, own in enumerate(subsets) if name in own], [name])


def test_a_resumed_worker_finds_its_streams(cluster):
    cluster.feed(0, NAMES[::2])
    state = cluster.feed(1).state_dict()
    with cluster.attach(model := network()) as tap:
        tap.load_state_dict(state)
        model(rows(2))
    assert_right(tap.result(), [0, 1, 2], NAMES[::2])
    assert_right(tap.result(), [1, 2], NAMES[1::2])


@pytest.mark.parametrize("dead", [0, 1])
def test_a_server_that_is_down_from_the_start_stalls_only_its_streams(down, dead):
    down.start(alive := 1 - dead)
    with down.attach(model := network(), timeout=0.1) as tap:
        for half in rows(0).chunk(2):
            model(half)
        own = until(lambda: set(down.held(alive).values()) == {200} and down.held(alive))
        stalled = [name for name in NAMES if name not in own]
        with pytest.raises(UnavailableError, match=f"'{stalled[0]}'.*{down.addresses[dead]}"):
            tap.result()
        down.call("export").refused(f"would lack the streams on {down.addresses[dead]}")
        part = down.export("--partial")
        assert list(part) == list(own)
        assert all(repr(name) in part.lacking for name in stalled)
        down.start(dead)
        down.feed(1, NAMES[2:])  # which asks the server that knows nothing, too
        until(lambda: down.held(dead).get(stalled[-1]) == 400)
    assert (list(down.held(alive)), sorted(down.held(dead))) == (list(own), stalled)
    assert_right(down.export(), [0, 1], NAMES[2:])
    assert_right(down.export(), [0], NAMES[:2])


def test_projections_share_the_servers_and_follow_the_one_that_is_left(cluster):
    widths = {"a": 32, "b": 32, "c": 64}
    layers = {
        name: es.Projection.live(
            width, 3, method="sketch", server=cluster.list, job="job", stream=name
        )
        for name, width in widths.items()
    }
    data = truth.decaying_rows(64, 64)

    def versions():
        for name, layer in layers.items():
            layer(data[:, : widths[name]])
        for layer in layers.values():
            layer.sync()
        return {name: int(layer.version) for name, layer in layers.items()}

    until(lambda: all(versions().values()))
    held = [sorted(cluster.held(place)) for place in (0, 1)]
    assert sorted(held) == [["a", "b"], ["c"]]
    cluster.stop(0)
    before = versions()
    until(lambda: all(versions()[name] > before[name] + 2 for name in held[1]))
    for layer in layers.values():
        layer.close()


@pytest.mark.filterwarnings("error")
def test_a_worker_that_is_collected_on_its_own_thread_hangs_up(cluster, monkeypatch):
    before, last = set(threading.enumerate()), [cluster.attach(model := network())]
    model(rows(0))
    last[0].result()
    last[0]._watcher.close()
    own = [t for t in set(threading.enumerate()) - before if t.name.endswith(("uplink", "placer"))]
    assert len(own) == 3
    monkeypatch.setattr(SlotClient, "_hear", lambda *_: last and (last.clear(), gc.collect()))
    until(lambda: not any(thread.is_alive() for thread in own))


def test_probes_on_two_servers_are_those_of_one(cluster, served):
    found = []
    for server in cluster.list, served[1]:
        with es.probe(model := network(), "*", ridge=1.0, server=server, job="job") as probes:
            with probes.targets((rows(0)[:, 0] > rows(0)[:, 0].median()).long()):
                model(rows(0))
            found.append(probes.result())
    assert cluster.held(0)
    assert cluster.held(1)
    for name in NAMES:
        torch.testing.assert_close(found[0][name].affine(), found[1][name].affine())
        assert found[0][name].validation_score == found[1][name].validation_score > 0.5


def test_a_correction_needs_only_its_own_server(down):
    down.start(0)
    with torch.enable_grad():
        head = nn.Linear(WIDTHS[0], 2)
        with es.MemoryCorrection(head, server=down.list, job="job") as correction:
            head(rows(0))
            correction.step((rows(0)[:, 0] > 0).long())
            correction.flush(timeout=20)
    assert list(down.held(0).values()) == [200]


def test_another_list_is_refused_even_after_a_restart(cluster, served):
    cluster.feed(0, "0")  # so one server has no stream
    cluster.stop(0, 1)
    cluster.start(0, 1)
    first, second = cluster.addresses
    alias = first.replace("127.0.0.1", "localhost")
    for other in first, second, f"{cluster.list},{served[1]}", f"{alias},{second}":
        with pytest.raises(ConflictError, match=f"spread over the servers {cluster.list}; give"):
            cluster.feed(1, server=other).result()
    assert not status_of(served[0]).jobs
    assert_right(found := cluster.export(), [0], ["0"])
    assert (list(found), found.idle) == (["0"], ())


def test_a_list_cannot_join_a_job_on_one_server(cluster):
    cluster.feed(0, server=cluster.addresses[1])
    with pytest.raises(ConflictError, match="on one server alone"):
        cluster.feed(1).result()
    assert_right(cluster.export(), [0])  # but the commands take a list for any job


def test_one_server_under_two_names_is_refused_and_leaves_no_trace(cluster):
    twice = f"{cluster.addresses[0]},{cluster.addresses[0].replace('127.0.0.1', 'localhost')}"
    with pytest.raises(ConflictError, match="lead to the same server"):
        cluster.feed(0, server=twice).result()
    assert_right(cluster.feed(0).result(), [0])
    cluster.call("export", servers=twice).refused("lead to the same server")


@pytest.mark.parametrize(
    ("servers", "words"),
    [
        ("127.0.0.1:1,127.0.0.1:01", "names 127.0.0.1:1 twice"),
        ("127.0.0.1:1,", "'' is not HOST:PORT"),
        ("127.0.0.1:1 127.0.0.1:2", "is not HOST:PORT"),
        (["127.0.0.1:1"], "as one string"),
        (",".join(f"127.0.0.1:{port}" for port in range(1, 66)), "above the limit of 64"),
    ],
)
def test_a_malformed_list_is_refused_at_once(servers, words):
    with pytest.raises(InputError, match=words):
        es.attach(network(), "*", 3, server=servers, job="job")


def test_a_fit_takes_one_server(cluster, tmp_path):
    torch.save(rows(0), tmp_path / "rows.pt")
    flags = "--rank", 3, "--out", tmp_path / "out", "--server", cluster.list, "--job", "job"
    call("fit", tmp_path / "rows.pt", *flags).refused("only a live job can use several")


def test_workers_that_never_shared_a_server_cannot_split_a_stream_in_silence(down):
    down.start(0)
    down.feed(0, ["1", "3"])
    down.stop(0)
    down.start(1)
    down.feed(1, ["0", "3", "4"])
    down.start(0)
    down.call("export", "--partial").refused("are split between two servers")


def test_a_part_never_passes_for_the_whole(cluster):
    cluster.feed(0)
    first, second = cluster.addresses
    cluster.call("export", servers=first).refused(f"would lack the streams on {second}")
    assert not (cluster.folder / "out").exists()
    with pytest.raises(IncompleteError, match="export it from all of them"):  # an older client
        cluster.hubs[0].export(pb.ExportRequest(protocol=PROTOCOL, job="job"))
    assert second in cluster.export("--partial", servers=first).lacking
    assert_right(cluster.export(servers=cluster.list.replace("127.0.0.1", "localhost")), [0])
    said = cluster.call("delete", servers=second).succeeded()
    assert f"may still be on {first}" in said.err
    cluster.call("export").refused(f"would lack the streams on {second}.*lost the job")


def test_a_server_whose_layers_have_no_rows_costs_the_other_nothing(cluster):
    model = network()
    with cluster.attach(model, ["0", "1"]) as tap:
        model[0](rows(0))
        model[1](torch.full((4, WIDTHS[1]), torch.nan))
    assert (list(found := tap.result()), found.idle, found.lacking) == (["0"], ("1",), "")
    assert len(cluster.held(0)) == 1


def test_a_worker_that_a_server_missed_is_not_finished(cluster):
    cluster.feed(0)
    cluster.stop(1)
    tap = cluster.feed(1, worker="late")
    cluster.start(1)

    def unfinished():
        workers = json.loads(cluster.call("status", "--json").out)["jobs"][0]["workers"]
        return [worker["name"] for worker in workers if not worker["finished"]]

    assert unfinished() == ["late"]
    assert_right(tap.result(), [0, 1])
    assert not unfinished()


def test_status_joins_the_parts_and_names_a_server_that_is_down(cluster):
    cluster.feed(0, worker="[/w]")
    found = json.loads(cluster.call("status", "--json").succeeded().out)
    (job,) = found["jobs"]
    assert {s["name"]: s["rows"] for s in job["streams"]} == dict.fromkeys(NAMES, 200)
    assert [(w["name"], w["rows"], w["finished"]) for w in job["workers"]] == [("[/w]", 200, True)]
    own = [found["servers"][address] for address in cluster.addresses]
    assert found["memory_bytes"] == sum(server["memory_bytes"] for server in own)
    assert [server["jobs"]["job"] for server in own] == [list(cluster.held(p)) for p in (0, 1)]
    cluster.stop(1)
    first, second = cluster.addresses
    (said := cluster.call("status")).refused(f"no status from {second}")
    for words in f"{first}: memory", "[/w]", f"leaves out its streams on {second}":
        assert words in said.out
    found = json.loads(cluster.call("status", "--json").out)
    assert found["jobs"][0]["unseen_servers"] == [second]
    assert "unavailable" in found["servers"][second]["error"]


def test_delete_can_be_run_again_after_a_failure(cluster):
    cluster.feed(0)
    cluster.stop(1)
    cluster.call("delete").refused(f"only on {cluster.addresses[0]}, so run this again")
    cluster.start(1)
    assert cluster.call("delete").succeeded().err == "deleted job 'job'\n"
    assert not cluster.held(0) | cluster.held(1)
    cluster.call("delete").refused("has no job 'job'")


def test_a_workers_rows_are_deleted_from_every_server(cluster):
    cluster.feed(0)
    cluster.feed(1, worker="bad")
    cluster.feed(2, "0", worker="on one")
    for unknown in "", "other":
        cluster.call("delete", "--site", unknown).refused(f"has no worker '{unknown}'")
    cluster.stop(1)
    cluster.call("delete", "--site", "bad").refused("so run this again")
    cluster.start(1)
    for name in "bad", "on one":
        said = cluster.call("delete", "--site", name).succeeded()
        assert said.err == f"deleted {name!r} from job 'job'\n"
    assert_right(cluster.export(), [0])


def test_status_names_workers_to_act_on_in_plain_text():
    workers = [
        {"name": "[/a] b", "live": True, "outlier": "[red]\x1b"},
        {"name": "gone"},
        {"name": "again", "finished": True, "twin": "[/a] b"},
    ]
    reply = pb.StatusReply(jobs=[{"name": "job", "phase": pb.PHASE_LIVE, "workers": workers}])
    with (console := Console(width=200)).capture() as shown:
        console.print(picture(Overview.of({"a:1": reply})))
    assert (
        r"swamp the other rows of [red]\x1b; remove it with delete --site '[/a] b'" in shown.get()
    )
    assert "'gone' never finished" in shown.get()
    assert "finished, repeats [/a] b" in shown.get()


def test_no_part_is_deleted_while_another_is_fed(cluster):
    cluster.feed(0)
    with cluster.attach(model := network(), "0") as tap:
        model(rows(1))
        tap.result()
        cluster.call("delete").refused("still feeding")
    assert_right(cluster.export(), [0], NAMES[1:])


@pytest.mark.parametrize(
    "spread",
    [
        {"servers": ["a:1"]},
        {"servers": ["b:1", "a:1"]},
        {"servers": ["a:1", "b:1"], "place": 2},
        {"servers": ["a:1", "b:1"], "placements": [{"stream": "s", "server": 2}]},
        {"servers": ["a:1", "b:1"], "placements": [{"stream": "\x1b"}]},
    ],
)
def test_a_malformed_spread_changes_nothing(spread):
    hub = Hub()
    for ask, kind in (hub.place, pb.PlaceRequest), (hub.open, pb.OpenRequest):
        with pytest.raises(InputError):
            ask(kind(protocol=PROTOCOL, job="job", spread=spread))
    assert not status_of(hub).jobs
