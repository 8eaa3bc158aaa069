"""A live job counts each row once, and says what it lacks."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

import eigenstream as es
from eigenstream.core.errors import ConflictError, InputError, SupersededError, UnavailableError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.hub import Hub
from tests import truth
from tests.live_jobs import (
    LABELS,
    ROWS,
    assert_holds,
    probed,
    run,
    saved,
    stored_server,
    workers_of,
)
from tests.messages import claiming, exported, opening, pushing
from tests.models import Masked, assert_is_pca
from tests.processes import call, free_port, hosted, status_of

# Reruns


@pytest.mark.parametrize(
    ("rows", "batch"),
    [
        (ROWS, 500),
        (ROWS, 77),
        (ROWS * (1 + 1e-6 * torch.randn(ROWS.shape)), 8000),
        (ROWS[torch.randperm(8000)], 500),
    ],
    ids=["the same", "other batches", "other last bits", "shuffled"],
)
def test_a_script_that_is_run_again_counts_once_and_is_told(served, caplog, rows, batch):
    hub, address = served
    run(address, ROWS, worker="first")
    assert not caplog.records
    again = run(address, rows, batch, worker="second")
    assert "'second' and 'first' have given job 'job' the same rows" in caplog.text
    assert_is_pca(again.result()["layer"], ROWS)
    assert_holds(hub, ROWS)
    assert [(w.twin, w.weight) for w in workers_of(hub).values()] == [("second", 0), ("", 1)]
    run(address, ROWS[:3000] + 1)  # a new worker can still join
    assert_holds(hub, torch.cat([ROWS, ROWS[:3000] + 1]))


def test_a_rerun_after_a_crash_and_a_restart_makes_the_job_whole(tmp_path):
    with stored_server(tmp_path) as (hub, address):
        run(address, ROWS[:4100], 100, crash=True, worker="w")
        assert_holds(hub, ROWS[:4100], "any further rows of the unfinished worker 'w'")
        hub.save()
    with stored_server(tmp_path) as (hub, address):
        run(address, ROWS[:1000], 333, crash=True, worker="w")
        assert_holds(hub, ROWS[:4100], "any further rows of the unfinished worker 'w'")
        run(address, ROWS, 333, worker="w")
        assert_holds(hub, ROWS)
        hub.save()
    with stored_server(tmp_path) as (hub, _):
        assert_holds(hub, ROWS)


def test_a_shuffled_rerun_stays_out_when_a_longer_one_follows(served):
    for rows in ROWS[:1000], ROWS[:1000].flip(0), ROWS[:2000]:
        run(served[1], rows)
    assert_holds(served[0], ROWS[:2000])


def test_a_rerun_that_cannot_be_recognised_is_told_of_the_run_that_crashed(caplog):
    now = [1e9]
    with hosted(clock=lambda: now[0]) as (_, address):
        run(address, ROWS[:1000], crash=True, worker="crashed")
        now[0] += 60
        run(address, ROWS[:2000].flip(0))
    assert "the earlier worker 'crashed' still count" in caplog.text


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_rerun_that_deals_the_rows_out_anew_is_refused(served, caplog, workers):
    for name, rows in zip("abcd", ROWS[:4000].split(1000), strict=True):
        run(served[1], rows, worker=name)
    assert not caplog.records
    for rows in ROWS[2000:4000][torch.randperm(2000)].chunk(workers):
        tap = run(served[1], rows)
    words = "has the rows of 'c', 'd' again from later workers"
    assert words in caplog.text
    with pytest.raises(ConflictError, match=words):
        tap.result()
    for name in "cd":
        served[0].delete_site(pb.DeleteRequest(protocol=PROTOCOL, job="job", site=name))
    assert_holds(served[0], ROWS[:4000])


def test_a_rerun_of_several_workers_counts_once(served, caplog):
    for rows in 2 * ROWS[:2000].split(1000):
        run(served[1], rows)
    assert_holds(served[0], ROWS[:2000])
    assert "twice" not in caplog.text


def test_two_copies_at_once_count_once_whichever_leads(served):
    models = Masked(), Masked()
    taps = [es.attach(model, "layer", 2, server=served[1], job="job") for model in models]
    for turn, start, stop in [(0, 0, 900), (1, 0, 3000), (0, 900, 8000), (1, 3000, 8000)]:
        models[turn](ROWS[start:stop])
        assert_is_pca(taps[turn].result()["layer"], ROWS[:stop] if start < 3000 else ROWS)


def test_a_rerun_with_more_layers_and_with_heads(served):
    model = nn.Sequential(nn.Identity(), nn.Tanh())
    heads = es.Layer("1", head_width=12)
    run(served[1], ROWS[:5000], model=model, layers=heads)
    result = run(served[1], ROWS, model=model, layers=["0", heads]).result()
    assert_is_pca(result["0"], ROWS)
    assert_is_pca(result["1.1"], ROWS[:, 12:].tanh())


def test_a_rerun_under_a_half_life_takes_the_place_of_the_first(served):
    first = run(served[1], ROWS, half_life=2000).result()["layer"]
    second = run(served[1], ROWS, half_life=2000).result()["layer"]
    assert second.count == status_of(served[0]).jobs[0].streams[0].rows == 8000
    np.testing.assert_allclose(second.explained_variance, first.explained_variance, rtol=1e-5)


def test_probes_count_a_rerun_once_but_not_other_labels_of_the_same_rows(served):
    for _ in range(2):
        head = probed(served[1], ROWS, LABELS, ridge=1.0).result()["layer"]
    assert head.count == 8000
    np.testing.assert_allclose(head.weight, truth.ridge(ROWS, np.eye(3)[LABELS], 1)[0], atol=1e-6)
    assert probed(served[1], ROWS, LABELS.flip(0), ridge=1.0).result()["layer"].count == 16000


def test_small_targets_and_weights_tell_workers_apart(served):
    values, weights = 1e-6 * ROWS[:1000, :2], torch.rand(1000) + 0.5
    runs = [(values[:, 0], None), (values[:, 1], None), *[(values[:, 1], weights)] * 2]
    for targets, own in runs:
        options = {"task": "regress", "server": served[1], "job": "job"}
        with (
            es.probe(model := Masked(), "layer", **options) as probes,
            probes.targets(targets, own),
        ):
            model(ROWS[:1000])
    assert probes.result()["layer"].count == 3000


def test_a_live_projection_and_a_correction_count_a_rerun_once(served):
    hub, address = served
    for _ in range(2):
        layer = es.Projection.live(24, 2, server=address, job="basis")
        with es.MemoryCorrection(head := nn.Linear(24, 3), server=address, job="head") as fix:
            for rows, labels in zip(ROWS[:2000].split(500), LABELS.split(500), strict=False):
                layer(rows), head(rows), fix.step(labels)
        layer.close()
    assert [exported(hub, job)["data"].count for job in ("basis", "head")] == [2000, 2000]


def prompts(own):
    """Sequences of 100 rows, of which all but the last two are the same."""
    rows = ROWS[:100].repeat(len(own) // 2, 1, 1)
    rows[:, 98:] = own.view(-1, 2, 24)
    return rows.flatten(0, 1)


def massive_first_tokens(rows):
    return rows.index_fill(0, torch.arange(0, len(rows), 50), 1e3)


HONEST = {
    "a warm-up": [torch.cat([ROWS[:2000], own]) for own in (ROWS[2000:2200], ROWS[3000:])],
    "a prompt": [prompts(ROWS[100:140]), prompts(ROWS[200:260])],
    "a massive first token": [massive_first_tokens(own) for own in ROWS.split(4000)],
    "positions": [ROWS[:100].repeat(20, 1), ROWS[:100].repeat(30, 1)],
    "one sequence of positions": [ROWS[:500].repeat(4, 1)] * 2,
    "constants": [torch.ones(1000, 24)] * 2,
    "epochs": [own.repeat(3, 1) for own in ROWS[:2000].split(1000)],
    "another scale": [ROWS, 2 * ROWS],
    "a large mean": list((ROWS + 1000).split(4000)),
    "standardised shards": [(own - own.mean(0)) / own.std(0) for own in ROWS.split(4000)],
    "a batch norm": [(own - own.mean(0)) / own.std(0) + 1 for own in ROWS.split(4000)],
}


@pytest.mark.parametrize("shared", HONEST)
def test_honest_workers_all_count(served, caplog, shared):
    for rows in HONEST[shared]:
        found = run(served[1], rows).result()["layer"]
    every = torch.cat(HONEST[shared])
    assert found.count == len(every)
    np.testing.assert_allclose(found.mean, truth.wide(every).mean(0), rtol=1e-5, atol=1e-5)
    assert not caplog.records
    assert not any(worker.outlier for worker in workers_of(served[0]).values())


def test_long_runs_behind_a_batch_norm_all_count_even_after_a_restart(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(24))
    nn.init.ones_(model[0].bias)
    with stored_server(tmp_path) as (hub, address):
        for _ in range(2):
            with es.attach(model, "0", 2, server=address, job="job") as tap:
                for _ in range(2):
                    model(torch.randn(15_000, 24))
                    tap.result()
        assert exported(hub)["0"].count == 60_000
    with stored_server(tmp_path) as (hub, _):
        assert exported(hub)["0"].count == 60_000


def test_a_worker_that_began_like_another_counts_whole_once_it_differs(served):
    run(served[1], ROWS[:4000])
    with es.attach(model := Masked(), "layer", 2, server=served[1], job="job") as tap:
        model(ROWS[:500])
        assert tap.result()["layer"].count == 4000
        model(ROWS[4000:])
    assert_holds(served[0], torch.cat([ROWS, ROWS[:500]]))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Identity(), nn.Identity()

    def forward(self, rows):
        return self.left(rows[:, :24]), self.right(rows[:, 24:])


def run_towers(address, left, right, **options):
    rows = torch.cat([left, right], 1)
    return run(address, rows, model=Towers(), layers=["left", "right"], **options).result()


def test_two_servers_judge_a_rerun_alike(tmp_path):
    (a, b, c, *_), positions = ROWS.split(1000), ROWS[-100:].repeat(10, 1)
    with stored_server(tmp_path / "1") as (_, one), stored_server(tmp_path / "2") as (_, two):
        for right in b, c:
            run_towers(f"{one},{two}", a, right, job="one tower is shared")
        for left in a, b, a:
            run_towers(f"{one},{two}", left, positions, job="positions")
    with stored_server(tmp_path / "1") as (_, one), stored_server(tmp_path / "2") as (_, two):
        for job in "one tower is shared", "positions":
            out = tmp_path / "out"
            call("export", "--server", f"{one},{two}", "--job", job, "--out", out).succeeded()
            assert [each.count for each in es.load(out).values()] == [2000, 2000]


def test_a_result_names_the_workers_that_one_of_its_servers_has_lost():
    a, b, c, d, *_ = ROWS.split(1000)
    with hosted() as (_, one):
        with hosted() as (_, two):
            assert not run_towers(f"{one},{two}", a, b, worker="early").lacking
        with hosted(address=two):
            lacking = run_towers(f"{one},{two}", c, d).lacking
            assert lacking == f"the rows of worker 'early' that {two} has lost"
            result = run_towers(f"{one},{two}", a, b)
    assert (result.lacking, [each.count for each in result.values()]) == ("", [2000, 2000])


# Names and states


def test_a_name_that_is_used_again_keeps_its_earlier_rows(served, caplog):
    hub, address = served
    run(address, ROWS[:5000], worker="w")
    second = run(address, ROWS[5000:6000], worker="w")
    run(address, ROWS[6000:], state=saved(second))
    assert_holds(hub, ROWS)
    assert "the earlier worker 'w' still count" in caplog.text
    assert [(name[:2], w.rows) for name, w in workers_of(hub).items()] == [
        ("w", 5000),
        ("w~", 3000),
    ]
    with pytest.raises(ConflictError, match="'w', whose rows would be lost"):
        hub.claim(claiming("w"))  # as an older worker would


@pytest.mark.parametrize("older", [False, True])
def test_a_state_that_was_saved_with_no_server_is_resumed_twice(served, caplog, older):
    state = saved(run(None, ROWS[:6000]))
    if older:
        state = {key: state[key] for key in ("rank", "worker", "streams")} | {"format": 4}
    run(served[1], ROWS[6000:], state=state)
    assert not caplog.records
    run(served[1], ROWS[6000:], state=state)
    assert "2,000 more rows than the loaded state has" in caplog.text
    assert_holds(served[0], ROWS)


def test_an_older_state_takes_no_rows_away_in_silence(tmp_path, caplog):
    lacking = "rows that worker 'w' had pushed before going back to an older state"
    with stored_server(tmp_path) as (hub, address):
        older = saved(run(address, ROWS[:2000], worker="w"))
        run(address, ROWS[2000:], state=older)
        assert run(address, ROWS[2000:3000], state=older).result().lacking == lacking
        assert "6,000 more rows than the loaded state has" in caplog.text
    with stored_server(tmp_path) as (hub, address):
        assert_holds(hub, ROWS[:3000], lacking)
        run(address, ROWS[2000:], state=older)
        run(address, ROWS[:7000])  # the state has carried its trail on
        assert_holds(hub, ROWS)


def test_a_state_does_not_start_a_second_worker_over_the_first(served):
    hub, address = served
    state = saved(run(address, ROWS[:1000], worker="first"))
    run(address, ROWS[1000:2000], state=state, worker="first")
    with pytest.raises(ConflictError, match=r"1,000 more rows.*pass worker='first'"):
        run(address, ROWS[2000:3000], state=state, worker="second").result()
    empty = saved(es.attach(Masked(), "layer", 2, server=address, job="job"))
    for rows in ROWS[2000:4000].split(1000):
        run(address, rows, state=empty)
    assert_holds(hub, ROWS[:4000])


def test_of_two_that_resume_one_state_at_once_the_first_is_told(served):
    state = saved(run(None, ROWS[:6000]))
    first = run(served[1], ROWS[6000:7000], state=state, crash=True)
    run(served[1], ROWS[6000:], state=state)
    with pytest.raises(SupersededError, match="taken over"):
        first.result()
    assert_holds(served[0], ROWS)


def test_a_claim_that_arrives_after_its_retry_shuts_nobody_out():
    (hub := Hub(clock=lambda: 1e9)).open(opening())
    retry, late, successor = (hub.claim(claiming("w")).epoch for _ in range(3))
    hub.push(pushing(ROWS[:5, :12], "w", retry))
    hub.push(pushing(ROWS[:7, :12], "w", successor))
    with pytest.raises(SupersededError):
        hub.push(pushing(ROWS[:9, :12], "w", retry, 2))
    assert (retry < late < successor, exported(hub)["data"].count) == (True, 7)


# Workers that never finish


def test_a_result_names_a_worker_that_left_while_the_server_was_down(tmp_path, caplog):
    address, lacking = f"127.0.0.1:{free_port()}", "any further rows of the unfinished worker 'w'"
    with es.attach(model := Masked(), "layer", 2, server=address, job="job", worker="w") as tap:
        with stored_server(tmp_path / "state", address):
            model(ROWS[4000:5000])
            assert tap.result().lacking == ""  # it has just pushed all that it has
        model(ROWS[5000:])
    with stored_server(tmp_path / "state", address):
        assert run(address, ROWS[:4000]).result().lacking == lacking
        assert f"the result lacks {lacking}" in caplog.text
        out = tmp_path / "out"
        exporting = call("export", "--server", address, "--job", "job", "--out", out).succeeded()
    assert exporting.err.count(lacking) == 1
    assert es.load(out).lacking == lacking
    assert lacking in " ".join(call("show", out).succeeded().out.split())


def test_closing_finds_a_server_that_has_just_come_back():
    address = f"127.0.0.1:{free_port()}"
    tap = es.attach(model := Masked(), "layer", 2, server=address, job="job", timeout=0.5)
    model(ROWS)
    with pytest.raises(UnavailableError):
        tap.result()
    with hosted(address=address) as (hub, _):
        tap.close()
        assert_holds(hub, ROWS)


def test_export_needs_no_torch_even_to_replace_a_result(served, tmp_path):
    run(None, ROWS[:100]).result().save(out := tmp_path / "out.safetensors")
    run(served[1], ROWS)
    script = "import sys; sys.modules['torch'] = None; import eigenstream.launch.cli as c; c.main()"
    flags = "--server", served[1], "--job", "job", "--out", out
    subprocess.run([sys.executable, "-c", script, "export", *flags], check=True)
    assert_is_pca(es.load(out)["layer"], ROWS)


def test_a_crash_before_any_checkpoint_does_not_hide_a_worker(tmp_path):
    now = [1e9]
    for crashed in (False, True):
        with closing(Checkpoints(tmp_path)) as state:
            hub = Hub(state, clock=lambda: now[0])
            if not crashed:
                hub.open(opening())
                hub.claim(claiming("lost"))
    hub.push(pushing(ROWS[:5, :12], "other", progress=pb.Progress(collected=True)))
    now[0] += 1e4
    hub.update()
    assert exported(hub).lacking == "any further rows of the unfinished worker 'lost'"


def test_a_correction_that_raises_has_not_finished(served):
    head, options = nn.Linear(24, 3), {"server": served[1], "job": "job"}
    with pytest.raises(KeyError), es.MemoryCorrection(head, **options) as fix:  # noqa: PT012
        head(ROWS), fix.step(LABELS), fix.flush()
        raise KeyError
    assert "unfinished worker" in exported(served[0]).lacking


# Values that swamp the rest, and rows that statistics would give away


@pytest.mark.parametrize(("method", "alone"), [("exact", True), ("sketch", True), ("auto", False)])
def test_a_worker_with_a_huge_row_is_named_and_can_be_deleted(served, method, alone):
    hub, address = served
    spoilt = ROWS[4000:].clone()
    spoilt[1234 if alone else slice(None, None, 100)] *= 1e30
    if not alone:
        run(address, ROWS[:4000], worker="good", method=method)
    run(address, spoilt, worker="bad", method=method)
    assert {name: w.outlier for name, w in workers_of(hub).items() if w.outlier} == {"bad": "layer"}
    if alone:
        run(address, ROWS[:4000], worker="good", method=method)
    hub.delete_site(pb.DeleteRequest(protocol=PROTOCOL, job="job", site="bad"))
    assert_holds(hub, ROWS[:4000])


def test_a_correction_learns_from_a_long_tail_of_classes(served):
    with es.MemoryCorrection(head := nn.Linear(24, 50), server=served[1], job="job") as fix:
        head(ROWS[:1000]), fix.step(torch.cat([LABELS[:960], torch.arange(10, 50)]))
        assert fix.result()["data"].count == 1000


def test_a_class_of_one_row_is_held_back(served):
    hub, address = served
    labels = LABELS[:1000].clone()
    labels[[10, 700]] = 9
    with es.probe(model := Masked(), "layer", server=address, job="job") as probes:
        with probes.targets(labels[:500]):
            model(ROWS[:500])
        with pytest.raises(InputError, match=r"only one row of class 9.*reveal_rare_rows=True"):
            probes.result()
        assert status_of(hub).jobs[0].streams[0].rows == 0
        with probes.targets(labels[500:]):
            model(ROWS[500:1000])
        assert probes.result()["layer"].count == 1000
    probed(address, ROWS[1000:1500], labels[:500], worker="rare")
    assert exported(hub).lacking == "any further rows of the unfinished worker 'rare'"
    allowed = probed(address, ROWS[2000:2500], labels[:500], reveal_rare_rows=True)
    assert allowed.result()["layer"].count == 1500


def test_a_correction_hears_from_a_server_that_came_back_empty():
    """The new server's first models have the same versions as the old one's had."""
    address, head, targets = f"127.0.0.1:{free_port()}", nn.Linear(24, 3), ROWS[:, :3].sin()
    with es.MemoryCorrection(head, ridge=1.0, server=address, job="job") as correction:
        for part in slice(0, 256), slice(256, 512):
            head(ROWS[part])
            correction.step(targets[part])
            with hosted(address=address):
                correction.flush()
            weight, _ = truth.ridge(ROWS[: part.stop], targets[: part.stop], 1.0)
            np.testing.assert_allclose(head.weight.detach(), weight, atol=1e-5)


def test_two_layers_of_one_process_in_one_stream_are_told(served, caplog):
    def live(**options):
        layer = es.Projection.live(24, 2, server=served[1], job="job", **options)
        layer(ROWS)
        return layer

    layers = [live(), live(stream="second")]
    assert "pooled" not in caplog.text
    layers.append(live())
    assert "feed stream 'data' of job 'job', so their rows are pooled" in caplog.text
