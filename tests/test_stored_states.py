"""States that an earlier version saved still load, and go on to the float64 answer.

Commit 6f6ac8d made these files in `fixtures/format-1`, from the rows below.

- `tap.pt`: `Tap.state_dict()` for each of `TAPS`, after `ROWS[:SEEN]` in batches of `BATCH`.
- `projection.pt`: the states of two whitening layers, one frozen at `PCA(3).fit(NARROW)` and one
  live after 20 syncs on `NARROW`, and the frozen one's `Code` of the first 8 rows.
- `fit-state` and `fit-head-state`: `.out.state` of the commands below, with `--workers 2` and the
  rows unaltered, stopped by SIGTERM when each shard had pushed `PUSHED` rows.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import eigenstream as es
from tests import truth
from tests.processes import call, status_of

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
SEEN, BATCH, PUSHED, HALF_LIFE = 2048, 512, 768, 1024
MODIFIED = 1_700_000_000  # a job knows its files by name, size and this time
LAYERS = ["wide", "narrow", es.Layer("fused", parts=(None, "k", "v"), head_width=8)]
TAPS = {
    "auto": {"layers": LAYERS},  # a sketch for "wide", and covariances for the others
    "fading": {"layers": "fused", "method": "sketch", "half_life": HALF_LIFE},
    "served": {"layers": "narrow"},  # with a server, as the worker "north-7"
}


def integer_rows(count, width):
    """The same on every machine: NumPy has frozen this generator, and integers do not round."""
    chance = np.random.RandomState(0)
    codes = chance.randint(-20, 21, (count, 6)) * np.array([16, 11, 7, 2, 1, 1])
    rows = codes @ chance.randint(-3, 4, (6, width)) + chance.randint(-30, 51, (count, width))
    return torch.from_numpy(rows / 256).float()


ROWS = integer_rows(4096, 160)
NARROW, FUSED = ROWS[:, :20], ROWS[:, 20:68]
LABELS = ((ROWS[:, 100] > 0).long() + (ROWS[:, 101] > 1)).numpy()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow, self.fused = nn.Identity(), nn.Identity(), nn.Identity()

    def forward(self, rows):
        return self.wide(rows), self.narrow(rows[:, :20]), self.fused(rows[:, 20:68])


def stored(name):
    assert es.Code  # torch knows this class as safe only once it is imported
    return torch.load(FIXTURES / name, weights_only=True)


def resumed(name, rows=ROWS[SEEN:], **options):
    with es.attach(model := Model(), rank=3, **TAPS[name], **options) as tap:
        tap.load_state_dict(stored("tap.pt")[name])
        for batch in rows.split(BATCH):
            model(batch)
    return tap.result()


def assert_is_pca(found, rows, tolerance):
    variances, directions = truth.pca(rows, 3)
    assert found.count == len(rows)
    assert truth.distance(found.components, directions) < tolerance
    np.testing.assert_allclose(found.explained_variance, variances, rtol=tolerance)


def test_a_tap_with_the_methods_that_auto_chose():
    result = resumed("auto")
    heads = ["fused.k.0", "fused.k.1", "fused.v.0", "fused.v.1"]
    assert sorted(result) == [*heads, "narrow", "wide"]
    assert [name for name in result if result[name].lower_bounds] == ["wide"]
    assert_is_pca(result["wide"], ROWS, 1e-3)
    assert_is_pca(result["narrow"], NARROW, 1e-5)
    for name, rows in zip(heads, FUSED[:, 16:].split(8, 1), strict=True):
        assert_is_pca(result[name], rows, 1e-5)


def test_a_tap_with_a_sketch_under_a_half_life():
    later = 2 * ROWS[SEEN:]
    found, rows = resumed("fading", later)["fused"], torch.cat([ROWS[:SEEN], later])[:, 20:68]
    weights = np.repeat(0.5 ** (np.arange(len(rows), 0, -BATCH) / HALF_LIFE), BATCH)
    values, vectors = np.linalg.eigh(np.cov(truth.wide(rows).T, aweights=weights, bias=True))
    assert found.count == len(rows)
    assert truth.distance(found.components, vectors.T[-3:]) < 1e-3
    np.testing.assert_allclose(found.explained_variance, values[::-1][:3], rtol=2e-3)


def test_a_tap_takes_its_old_place_on_a_server(served):
    hub, address = served
    resumed("served", ROWS[SEEN : SEEN + BATCH], server=address, job="job")  # a run that is lost
    assert_is_pca(resumed("served", server=address, job="job")["narrow"], NARROW, 1e-5)
    assert [worker.name for worker in status_of(hub).jobs[0].workers] == ["north-7"]


def assert_whitens(layer, rows, tolerance):
    codes = layer.eval()(rows)
    assert truth.distance(layer.basis, truth.pca(rows, 3)[1]) < tolerance
    np.testing.assert_allclose(truth.covariance(codes), np.eye(3), atol=tolerance)
    np.testing.assert_allclose(truth.wide(codes).mean(0), 0, atol=tolerance)


def test_a_frozen_projection():
    layer = es.Projection(es.PCA(3).fit(ROWS[:, -20:]).subspace_, "whiten")
    layer.load_state_dict(stored("projection.pt")["frozen"])
    assert_whitens(layer, NARROW, 1e-5)


def test_a_live_projection():
    layer = es.Projection.live(20, 3, "whiten")
    layer.load_state_dict(stored("projection.pt")["live"])
    assert_whitens(layer, NARROW, 1e-3)
    for version in range(21, 41):
        layer.train()(ROWS[:, -20:])
        assert layer.sync() == version
    assert_whitens(layer, ROWS[:, -20:], 1e-3)


def test_a_code():
    basis, rows = truth.pca(NARROW, 3)[1], truth.wide(NARROW)
    expected = (rows[:8] - rows.mean(0)) @ basis.T @ basis + rows.mean(0)
    rebuilt = es.Projection.decode(stored("projection.pt")["code"])
    np.testing.assert_allclose(rebuilt, expected, atol=1e-4)


def write(path, values):
    np.save(path, values)
    os.utime(path, (MODIFIED, MODIFIED))
    return path


def finished(folder, command, *arguments):
    shutil.copytree(FIXTURES / f"{command}-state", folder / ".out.state")
    call(command, *arguments, "--out", folder / "out").succeeded()
    assert not (folder / ".out.state").exists()
    return es.load(folder / "out")["data"]


def test_an_interrupted_fit(tmp_path):
    """The file's rows have all moved a little, so the mean shows how many were still to count."""
    shift = 1 / 64
    found = finished(tmp_path, "fit", write(tmp_path / "rows.npy", ROWS + shift), "--rank", 3)
    assert_is_pca(found, ROWS, 1e-3)
    unread = (truth.wide(found.mean) - truth.wide(ROWS).mean(0)) / shift * len(ROWS)
    assert unread == pytest.approx(len(ROWS) - 2 * PUSHED, abs=1)


def test_an_interrupted_fit_of_a_head(tmp_path):
    """The rows that were counted are NaN in the file, so a fresh start would be refused."""
    features = NARROW.clone(memory_format=torch.contiguous_format)
    features.view(2, -1, 20)[:, :PUSHED] = torch.nan
    rows, labels = write(tmp_path / "rows.npy", features), write(tmp_path / "labels.npy", LABELS)
    head = finished(tmp_path, "fit-head", rows, "--targets", labels, "--ridge", 1)
    weight, bias = truth.ridge(NARROW, np.eye(3)[LABELS], 1)
    assert head.count == len(NARROW)
    np.testing.assert_allclose(head.weight, weight, atol=1e-9)
    np.testing.assert_allclose(head.bias, bias, atol=1e-9)
