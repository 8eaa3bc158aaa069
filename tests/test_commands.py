"""The command line, on real files."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import eigenstream as es
from tests import truth
from tests.processes import call, free_port, run, torchrun

# Sorted, so that no stretch of the file looks like the whole.
ROWS = torch.cat(
    [truth.decaying_rows(3001, 300, seed).roll(9 * seed, 1) for seed in range(4)]
).numpy()
FEATURES, LABELS = truth.blobs(4000, 24, classes=5)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in {"rows": ROWS, "features": FEATURES, "labels": LABELS}.items():
        np.save(f"{name}.npy", array)


def fit(*flags, rows="rows.npy", runner=call):
    outcome = runner("fit", rows, "--out", "out", *flags).succeeded()
    return es.load("out")["data"], outcome.err


def assert_good(subspace, rank=8):
    assert (subspace.count, len(subspace.components)) == (len(ROWS), rank)
    assert truth.excess(subspace.components, ROWS) < 5e-4
    along = truth.variances_along(subspace.components, ROWS)
    np.testing.assert_allclose(subspace.explained_variance, along, rtol=1e-5)


def test_fit_on_worker_processes(tmp_path):
    subspace, said = fit("--rank", 8, "--method", "sketch", "--workers", 3, runner=run)
    assert_good(subspace)
    assert said.splitlines()[-1].startswith("12,004 rows in ")  # a slow run logs its progress first
    assert "kB sent; rank 8 keeps" in said
    assert not list(tmp_path.glob(".*"))


def test_fit_under_torchrun():
    torchrun(2, "-m", "eigenstream", "fit", "rows.npy", "--rank", 8, "--out", "out").succeeded()
    assert_good(es.load("out")["data"])


@pytest.mark.parametrize("method", ["sketch", "exact", "auto"])
def test_fit_in_one_process(method):
    first, again = (fit("--rank", 8, "--method", method)[0] for _ in range(2))
    assert_good(first)
    assert first.fingerprint == again.fingerprint


def test_more_workers_than_rows():
    np.save("few.npy", ROWS[:20])
    subspace, _ = fit("--rank", 3, "--method", "sketch", "--workers", 4, rows="few.npy", runner=run)
    np.testing.assert_allclose(subspace.explained_variance, truth.pca(ROWS[:20], 3)[0], rtol=1e-5)


def test_fit_on_parquet():
    pq.write_table(pa.table({"v": list(ROWS)}), "rows.parquet")
    assert_good(fit("--rank", 8, "--method", "sketch", rows="rows.parquet")[0])


def test_a_share_of_variance_and_no_centring():
    values = truth.pca(ROWS, 300)[0]
    needed = int(np.searchsorted(values.cumsum() / values.sum(), 0.7)) + 1
    assert_good(fit("--rank", 0.7, "--max-rank", 40, "--method", "sketch")[0], needed)
    uncentred = fit("--rank", 8, "--no-center")[0]
    assert not uncentred.mean.any()
    np.testing.assert_allclose(
        uncentred.explained_variance, truth.pca(ROWS, 8, False)[0], rtol=1e-3
    )


def test_half_life_follows_the_last_rows():
    subspace, said = fit("--rank", 2, "--half-life", 400, "--max-age", 9000, "--method", "sketch")
    assert truth.excess(subspace.components, ROWS[-3001:]) < 0.01
    assert "at least" not in said


def test_the_plain_rule():
    np.save("long.npy", rows := truth.decaying_rows(60_000, 30).numpy())
    subspace, _ = fit("--rank", 2, "--rule", "plain", "--step", 0.5, rows="long.npy")
    assert truth.excess(subspace.components, rows) < 0.01
    along = truth.variances_along(subspace.components, rows)
    np.testing.assert_allclose(subspace.explained_variance, along, rtol=1e-5)


def test_a_server_runs_exports_and_deletes_a_job(served):
    where = "--server", served[1], "--job", "[b]\\../job"
    first, _ = fit("--rank", 8, *where)
    again, _ = fit("--rank", 8, *where)
    assert (again.count, again.fingerprint) == (len(ROWS), first.fingerprint)
    call("fit", "rows.npy", "--out", "out", "--rank", 9, *where).refused("already has rank 8")
    np.save("rows.npy", ROWS[1:])
    call("fit", "rows.npy", "--out", "out", "--rank", 8, *where).refused("other data at site")

    call("export", *where, "--out", "copy").succeeded()
    assert es.load("copy")["data"].fingerprint == first.fingerprint
    assert "[b]\\../job: done" in call("status", *where).succeeded().out
    assert (
        json.loads(call("status", *where, "--json").out)["jobs"][0]["streams"][0]["rows"] == 12004
    )
    call("delete", *where).succeeded()
    call("export", *where, "--out", "copy").refused("no job")


def test_export_gives_a_head_its_basis_and_the_names_of_its_labels(served):
    flags = {"red": FEATURES[:, 0] > 1, "big": FEATURES[:, 1] > 1}
    pq.write_table(pa.table(flags), "flags.parquet")
    for rank in (6, 5):
        call("fit", "features.npy", "--rank", rank, "--out", f"basis-{rank}").succeeded()
    where = "--server", served[1], "--job", "job"
    targets = "--targets", "flags.parquet", "--target-column", "red", "--target-column", "big"
    head = *targets, "--task", "multi-label", "--basis", "basis-6", "--out", "out"
    call("fit-head", "features.npy", *head, *where).succeeded()
    call("export", *where, "--out", "copy").refused("was fitted with --basis")
    call("export", *where, "--out", "copy", "--basis", "basis-5").refused("not fitted on the basis")
    call("export", *where, "--out", "copy", "--basis", "basis-6").succeeded()
    fitted, exported = (es.load(name)["data"] for name in ("out", "copy"))
    assert exported.labels == ("red", "big")
    assert exported.scores(rows := torch.from_numpy(FEATURES)).equal(fitted.scores(rows))


def test_transform_to_npy():
    subspace, _ = fit("--rank", 8)
    np.save("more.npy", ROWS[:5].astype(">f8"))
    flags = "--whiten", "--rank", 3, "--normalize", "--dtype", "float16"
    call("transform", "out", "rows.npy", "more.npy", "--out", "codes.npy", *flags).succeeded()
    codes = (np.vstack([ROWS, ROWS[:5]]) - truth.wide(subspace.mean)) @ truth.wide(
        subspace.components
    )[:3].T
    codes /= truth.wide(subspace.explained_variance)[:3] ** 0.5
    assert np.load("codes.npy").dtype == np.float16
    np.testing.assert_allclose(
        np.load("codes.npy"), codes / np.linalg.norm(codes, axis=1, keepdims=True), atol=1e-3
    )


def test_transform_keeps_parquet_columns():
    subspace, _ = fit("--rank", 8)
    for part in (0, 1):
        own = range(100 * part, 100 * part + 100)
        columns = {"id": own, "v": list(ROWS[own]), "title": [f"row {i}" for i in own]}
        pq.write_table(
            pa.table(dict(sorted(columns.items())) if part else columns), f"{part}.parquet"
        )
    call("transform", "out", "[01].parquet", "--out", "codes.parquet").succeeded()
    found = pq.read_table("codes.parquet").to_pydict()
    assert (list(found), found["id"], found["title"][150]) == (
        ["id", "v", "title"],
        list(range(200)),
        "row 150",
    )
    np.testing.assert_allclose(found["v"], subspace.transform(torch.tensor(ROWS[:200])), atol=1e-5)


def test_show(tmp_path):
    np.save("rows.npy", np.vstack([ROWS[:999], 1000 * ROWS[:1]]))
    fit("--rank", 8)
    shown = call("show", "out", "--plot", "spectrum.png").succeeded().out
    assert "1,000" in shown
    assert "One direction dominates" in shown
    assert (tmp_path / "spectrum.png").read_bytes().startswith(b"\x89PNG")


def test_fit_head_on_workers_matches_pooled_ridge():
    flags = "--targets", "labels.npy", "--ridge", 2, "--out", "head"
    run("fit-head", "features.npy", *flags, "--workers", 5).succeeded()
    weight, bias = truth.ridge(FEATURES, np.eye(5)[LABELS], 2)
    np.testing.assert_allclose(es.load("head")["data"].weight, weight, atol=1e-10)
    call("transform", "head", "features.npy", "--out", "labels-out.npy").succeeded()
    assert (np.load("labels-out.npy") == (FEATURES @ weight.T + bias).argmax(1)).all()
    assert "5: 0, 1, 2, 3, 4" in call("show", "head", "--plot", "head.svg").succeeded().out


def test_cross_entropy_under_torchrun_on_sorted_parquet_with_string_labels():
    names = np.array(list("edcba"))[LABELS]
    pq.write_table(pa.table({"v": list(FEATURES), "name": names}), "all.parquet")
    flags = "--targets", "all.parquet", "--target-column", "name", "--loss", "cross-entropy"
    torchrun(2, "-m", "eigenstream", "fit-head", "all.parquet", *flags, "--out", "head").succeeded()
    expected = es.MemoryClassifier("cross-entropy").fit(FEATURES, names).predict_proba(FEATURES)
    found = es.load("head")["data"].scores(torch.tensor(FEATURES)).softmax(1)
    assert np.abs(found.numpy() - expected).mean() < 0.005


def test_a_regression_head_on_a_subspace():
    subspace, _ = fit("--rank", 8)
    np.save("targets.npy", targets := truth.wide(subspace.transform(torch.tensor(ROWS)))[:, :2] + 1)
    call(
        "fit-head", "rows.npy", "--targets", "targets.npy", "--basis", "out", "--out", "head"
    ).succeeded()
    np.testing.assert_allclose(es.load("head")["data"].predict(ROWS), targets, atol=1e-4)


def cut(path, save):
    save(path)
    path.write_bytes(path.read_bytes()[:-9])


def with_nan(path):
    rows = ROWS.copy()
    rows[7777, 3] = np.nan
    np.save(path, rows)


BAD = {
    "missing.npy": (lambda path: None, "missing.npy: no such file"),
    "empty.npy": (lambda path: path.touch(), "empty.npy is empty"),
    "cut.npy": (lambda path: cut(path, lambda p: np.save(p, ROWS)), "cut.npy is truncated"),
    "cut.safetensors": (
        lambda path: cut(path, lambda p: safetensors.torch.save_file({"x": torch.ones(9, 300)}, p)),
        "cut.safetensors is truncated",
    ),
    "cut.parquet": (
        lambda path: cut(path, lambda p: pq.write_table(pa.table({"v": list(ROWS[:9])}), p)),
        "cut.parquet is truncated",
    ),
    "words.npy": (lambda path: np.save(path, [["a"]]), "not real numbers"),
    "complex.npy": (lambda path: np.save(path, [[1j]]), "not real numbers"),
    "pickle.npy": (lambda path: np.save(path, np.array([[{}]])), "not a .npy file of numbers"),
    "text.npy": (lambda path: path.write_text("1,2,3"), "not a .npy file of numbers"),
    "flat.npy": (lambda path: np.save(path, ROWS[0]), r"shape \(300,\)"),
    "rows.xls": (lambda path: path.write_text("1,2,3"), "rows.xls is not a .npy, "),
    "narrow.npy": (lambda path: np.save(path, ROWS[:, :9]), "width 9, but rows.npy has 300"),
    "nan.npy": (with_nan, "nan.npy: row 7777 holds NaN or infinity"),
    "\x1b[2J.npy": (lambda path: path.touch(), r"\\x1b\[2J.npy is empty"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gives_one_line_and_leaves_the_output(tmp_path, name):
    make, message = BAD[name]
    make(tmp_path / name)
    es.PCA(2).fit(ROWS).result().save("result")
    (tmp_path / "out.npy").write_text("earlier")
    call("fit", "rows.npy", name, "--rank", 4, "--out", "out.npy").refused(message)
    call("transform", "result", "rows.npy", name, "--out", "out.npy").refused(message)
    assert (tmp_path / "out.npy").read_text() == "earlier"
    assert not list(tmp_path.glob(".*"))


def test_a_worker_process_reports_a_bad_row(tmp_path):
    with_nan(tmp_path / "nan.npy")
    run("fit", "nan.npy", "--rank", 4, "--out", "out", "--workers", 2).refused("row 7777 holds NaN")
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rank", 301], "rank 301 is above the rows' width of 300"),
        (["--rank", 2.5], "whole number or a share"),
        (["--rank", 2, "--rule", "plain"], "needs a step"),
        (["--rank", 2, "--out", "nowhere/out"], "folder is missing"),
        (["--rank", 2, "--out", "rows.npy"], "both an input and the output"),
        (["--rank", 2, "--site", "a"], "needs --server, --job, --site and --expect"),
        (["--rank", 2, "--server", "localhost"], "is not HOST:PORT"),
    ],
)
def test_bad_flags(flags, message):
    call("fit", "rows.npy", "--out", "out", *flags).refused(message)


def test_an_unreachable_server():
    flags = "--server", f"127.0.0.1:{free_port()}", "--patience", 0.2
    call("fit", "rows.npy", "--rank", 2, "--out", "out", *flags).refused("unavailable.*refused")


def test_help_and_status_import_no_torch():
    modules = "eigenstream.launch.cli, eigenstream.launch.status"
    check = f"import sys, {modules}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_demo():
    assert float(run("demo", "--workers", 2).succeeded().out.split()[-1]) < 5e-4
