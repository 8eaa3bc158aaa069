"""Stored formats follow neither the fields of a class nor the rules of tuning.

The files in `fixtures/format-2` hold `ROWS[:1000]`, under "auto" and at rank 3. They have a sketch
of height 17 and a covariance, each at a width where no release's tuning would choose it. Those in
`format-3` hold a sketch of the first half of `NOISY`, at rank 3, whose lost rows matter. Those in
`format-4` hold 8 of its channels, less the first row of each hundred. Those in `format-5` hold
probes of its first 600 rows' first 4 channels, with balanced `CLASSES` and a ridge of 2. Those in
`format-6` hold summaries of the rows of `format-3` and `format-5`, and two jobs over the latter:
one that is done, and one that waits for its second site. Those in `format-8` hold the first
thousand rows of `narrowing()`, as pushed by a worker that did not finish and as in its state, and
the deletion of a job named "gone". The folders are numbered in turn.
"""

import json
import os
import shutil
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from sklearn.linear_model import RidgeClassifier
from torch import nn

import eigenstream as es
from eigenstream.core.errors import ConflictError
from eigenstream.core.subspace import settings
from eigenstream.launch import fitting
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.proto.streams import StreamSpec
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.hub import Hub
from eigenstream.store import results, summaries
from eigenstream.worker.tasks.batches import TextOptions
from tests import test_stored_states as format_1
from tests import truth
from tests.messages import exported, opening, summary_rule
from tests.models import Masked
from tests.processes import call, hosted
from tests.test_stored_states import ROWS, assert_is_pca

FIXTURES = Path(__file__).parent / "fixtures"
WIDTHS = {"sketch": 40, "covariance": 130}
NOISY = torch.from_numpy(np.random.RandomState(0).randint(-99, 100, (4000, 160)) / 64).float()
CLASSES = np.array(["a", "b", "c"])[(NOISY[:, :3] * torch.tensor([1, 1, 0.1])).argmax(1)]


def test_a_result_has_only_its_listed_fields_whatever_its_class_gains(tmp_path, monkeypatch):
    @dataclass(frozen=True, eq=False)
    class Grown(es.Subspace):
        new_field: int = 7

    layout = replace(results.LAYOUTS["subspace"], answer=Grown)
    monkeypatch.setitem(results.LAYOUTS, "subspace", layout)
    old = FIXTURES / "format-1" / "result.safetensors"
    assert es.load(old)["layer"].new_field == 7
    es.load(old).save(tmp_path / "again")

    def contents(path):
        with safetensors.safe_open(path, "pt") as file:
            return sorted(file.keys()), json.loads(file.metadata()["eigenstream"])

    assert contents(tmp_path / "again") == contents(old)


@pytest.mark.parametrize("height", [12, 60])
def test_format_1_opens_after_retuning(height, tmp_path, monkeypatch):
    """The taller height would make the stored sketches covariances, and the shorter cut them."""
    monkeypatch.setattr(settings, "sketch_height", lambda width, *_: min(width, height))
    format_1.test_a_tap_with_the_methods_that_auto_chose()
    format_1.test_an_interrupted_fit(tmp_path)


def test_a_checkpoint_of_format_2_keeps_what_was_resolved(tmp_path):
    state = shutil.copytree(FIXTURES / "format-2" / "state", tmp_path / "state")
    with closing(Checkpoints(state)) as checkpoints:
        hub = Hub(checkpoints)
        for job, resolved in {"sketch": (False, 17), "covariance": (True, 0)}.items():
            request = opening(job, summary_rule(WIDTHS[job], 3), sites=1, site="s", shards=2)
            adopted = StreamSpec.from_message(hub.open(request).streams[0]).method.settings
            assert (adopted.exact, adopted.height) == resolved
            assert_is_pca(
                exported(hub, job, partial=True)["data"], ROWS[:1000, : WIDTHS[job]], 1e-3
            )


def test_a_state_of_format_2_keeps_what_was_resolved():
    model = nn.ModuleDict({name: nn.Identity() for name in WIDTHS})
    state = torch.load(FIXTURES / "format-2" / "tap.pt", weights_only=True)
    with es.attach(model, "*", 3) as tap:
        tap.load_state_dict(state)
        for name, width in WIDTHS.items():
            model[name](ROWS[1000:, :width])
    for name, saved in tap.state_dict()["streams"].items():
        assert saved["settings"] == state["streams"][name]["settings"]
        assert tap.result()[name].lower_bounds == (name == "sketch")
        assert_is_pca(tap.result()[name], ROWS[:, : WIDTHS[name]], 1e-3)
    with pytest.raises(ValueError, match="format 7, which needs a newer"):
        es.attach(model, "*", 3).load_state_dict(state | {"format": 7})


def assert_has_true_variances(found, rows):
    assert (found.count, found.lower_bounds) == (len(rows), False)
    along = truth.variances_along(found.components, rows)
    np.testing.assert_allclose(found.explained_variance, along, rtol=0.06)


def test_a_checkpoint_of_format_3(tmp_path):
    state = shutil.copytree(FIXTURES / "format-3" / "state", tmp_path / "state")
    with closing(Checkpoints(state)) as checkpoints:
        assert_has_true_variances(exported(Hub(checkpoints))["layer"], NOISY[:2000])


def test_a_state_of_format_3():
    with es.attach(model := Masked(), "layer", 3) as tap:
        tap.load_state_dict(torch.load(FIXTURES / "format-3" / "tap.pt", weights_only=True))
        model(NOISY[2000:])
    assert_has_true_variances(tap.result()["layer"], NOISY)


def test_a_result_of_format_2_and_a_state_of_format_4():
    result, rows = es.load(FIXTURES / "format-4" / "result.safetensors"), NOISY.view(40, 100, -1)
    assert_is_pca(result["layer"], rows[:20, 1:, :8].flatten(0, 1), 1e-3)
    assert result.idle == ("experts.1",)
    with es.apply(model := Masked(), result):
        assert torch.equal(model(rows[..., :8])[:, 0], rows[:, 0, :8])
    state = torch.load(FIXTURES / "format-4" / "tap.pt", weights_only=True)
    with es.attach(model, "layer", 3, skip_first=1) as tap:
        tap.load_state_dict(state)
        model(rows[20:, :, :8])
    assert_is_pca(tap.result()["layer"], rows[:, 1:, :8].flatten(0, 1), 1e-3)
    with es.attach(model, "layer", 3) as tap:
        tap.load_state_dict(state)
        with pytest.raises(ValueError, match="other settings"):
            model(rows[20:, :, :8])


def assert_is_balanced_ridge(head, count):
    peer = RidgeClassifier(2, class_weight="balanced").fit(
        NOISY[:count, :4].double(), CLASSES[:count]
    )
    np.testing.assert_allclose(2 * head.weight, peer.coef_, atol=1e-10)
    score = peer.score(NOISY[:count, :4].double(), CLASSES[:count])
    assert head.validation_score == pytest.approx(score, abs=0.02)


def test_a_result_of_format_3_a_checkpoint_of_format_4_and_a_state_of_format_5(tmp_path):
    assert_is_balanced_ridge(es.load(FIXTURES / "format-5" / "result.safetensors")["layer"], 600)
    state = shutil.copytree(FIXTURES / "format-5" / "state", tmp_path / "state")
    with closing(Checkpoints(state)) as checkpoints:
        assert_is_balanced_ridge(exported(Hub(checkpoints))["layer"], 600)
    with es.probe(model := Masked(), "layer", ridge=2, class_weight="balanced") as probes:
        probes.load_state_dict(torch.load(FIXTURES / "format-5" / "probes.pt", weights_only=True))
        with probes.targets(CLASSES[600:900]):
            model(NOISY[600:900, :4])
    assert_is_balanced_ridge(probes.result()["layer"], 900)


def test_summaries_of_format_1(tmp_path, monkeypatch):
    def merged(name, rows, *command):
        np.save("rows.npy", rows)
        Path("more").unlink(missing_ok=True)
        call(*command, "rows.npy", "--out", "out", "--summary", "more").succeeded()
        return call("merge", FIXTURES / "format-6" / f"{name}.summary", "more", "--out", "out")

    monkeypatch.chdir(tmp_path)
    merged("sketch", NOISY[2000:], "fit", "--rank", 3, "--method", "sketch").succeeded()
    assert_has_true_variances(es.load("out")["data"], NOISY)
    merged("exact", NOISY[600:, :4].contiguous(), "fit", "--rank", 3).succeeded()
    assert_is_pca(es.load("out")["data"], NOISY[:, :4], 1e-3)
    merged("exact", NOISY[:600, :4].contiguous(), "fit", "--rank", 3).refused("same rows")
    merged("sketch", NOISY[:2000].flip(0), "fit", "--rank", 3).refused("same rows")
    np.save("labels.npy", CLASSES[600:900])
    flags = "--targets", "labels.npy", "--ridge", 2, "--class-weight", "balanced"
    merged("head", NOISY[600:900, :4], "fit-head", *flags).succeeded()
    peer = RidgeClassifier(2, class_weight="balanced").fit(NOISY[:900, :4].double(), CLASSES[:900])
    np.testing.assert_allclose(2 * es.load("out")["data"].weight, peer.coef_, atol=1e-10)
    monkeypatch.setattr(summaries, "FORMAT", 0)
    call("show", "more").refused("format 1, which needs a newer")


def write_table():
    lines = [",".join(map(str, row)) for row in NOISY[:50, :3].tolist()]
    Path("rows.csv").write_text("\n".join(["height,weight,age", *lines]))


def test_a_stored_summary_knows_its_table_and_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table()
    stored = FIXTURES / "format-6" / "table.summary"
    call("fit", "rows.csv", "--column", "*", "--rank", 2, "--summary", "again").succeeded()
    call("merge", stored, "again", "--out", "out").refused("same rows")
    call("merge", stored, "--out", "out").succeeded()
    assert es.load("out").columns == ("height", "weight", "age")


def test_a_checkpoint_of_format_5(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = shutil.copytree(FIXTURES / "format-6" / "state", tmp_path / "state")
    np.save("north.npy", NOISY[:600, :4].contiguous())
    np.save("south.npy", NOISY[600:, :4])
    with closing(Checkpoints(state)) as checkpoints, hosted(checkpoints=checkpoints) as (hub, at):
        kept = hub.export(pb.ExportRequest(protocol=PROTOCOL, job="done", summary=True)).summary
        found = summaries.FitSummary.from_bytes(kept).result()["data"]
        assert_is_pca(found, NOISY[:600, :4], 1e-3)
        flags = "--rank", 3, "--out", "out", "--summary", "summary", "--server", at
        flags += "--job", "sites", "--site", "south", "--expect", 2
        call("fit", "north.npy", *flags).refused("site 'north' has already given")
        call("fit", "south.npy", *flags).succeeded()
    call("merge", "summary", "--out", "out").succeeded()
    assert_is_pca(es.load("out")["data"], NOISY[:, :4], 1e-3)


def narrowing():
    model = nn.Sequential(nn.Linear(160, 8, bias=False))
    model[0].weight.data = NOISY[-8:] * torch.arange(1, 9)[:, None] / 8
    return model


def test_a_checkpoint_and_a_state_of_format_6(tmp_path):
    state = shutil.copytree(FIXTURES / "format-8" / "state", tmp_path / "state")

    def result_of(model, rows, saved=None):
        with es.attach(model, "0", 3, server=at, job="job") as tap:
            if saved:
                tap.load_state_dict(saved)
            model(rows)
        return tap.result()

    with closing(Checkpoints(state)) as checkpoints, hosted(checkpoints=checkpoints) as (hub, at):
        assert "unfinished worker 'north'" in exported(hub).lacking
        assert result_of(narrowing(), NOISY[:700])["0"].count == 1000
        with pytest.raises(ConflictError, match="other weights"):
            result_of(nn.Sequential(nn.Linear(160, 8, bias=False)), NOISY)
        with pytest.raises(ConflictError, match="was deleted"):
            hub.open(opening("gone", joined=1))
        saved = torch.load(FIXTURES / "format-8" / "tap.pt", weights_only=True)
        with pytest.raises(ValueError, match="state has rows from a model with other weights"):
            result_of(nn.Sequential(nn.Linear(160, 8, bias=False)), NOISY, saved)
        result = result_of(narrowing(), NOISY[1000:], saved)
    assert_is_pca(result["0"], narrowing()(NOISY).detach(), 1e-3)
    assert result.lacking == ""


def test_an_older_state_takes_the_new_taps_choice_of_rows():
    with es.attach(model := Masked(), "layer", 3, skip_first=1) as tap:
        tap.load_state_dict(torch.load(FIXTURES / "format-3" / "tap.pt", weights_only=True))
        model(NOISY[None, 1999:])
    assert_has_true_variances(tap.result()["layer"], NOISY)
    assert tap.result().layers["layer"]["rows"] == {"skip_first": 1}


def test_a_live_worker_that_was_tuned_otherwise_is_refused():
    (hub := Hub()).open(opening(method=(method := summary_rule(300, 3))))
    with pytest.raises(ConflictError, match="height 27 for 'data', not 30"):
        hub.open(opening(method=replace(method, settings=replace(method.settings, height=30))))


def test_a_fit_of_a_model_is_known_by_the_same_text_as_in_format_1(tmp_path):
    (text := tmp_path / "text.txt").write_text("some words")
    os.utime(text, (format_1.MODIFIED, format_1.MODIFIED))
    options, reading = settings.SubspaceOptions(8), TextOptions("float32", 512, None, 1, "text")
    plan = fitting.plan_model(
        None, "gpt2", [str(text)], ["h.*"], "output", reading, options, tmp_path / "out"
    )
    assert (plan.settings, plan.data.former_digest) == (
        "(Wish(rank=8.0, max_rank=256, method='auto', center=True, rule='summary', step=N"
        "one, half_life=None, max_age=None), ['h.*'], 'output')",
        "1c965edc39a0a3584d9c2babbc114e7f",
    )
