"""`--summary` and `merge`, against one float64 fit of all the rows."""

import shutil
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch
from sklearn.linear_model import RidgeClassifier

import eigenstream as es
from eigenstream.core.errors import InputError
from eigenstream.launch import summaries
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.store.summaries import load_summary
from eigenstream.worker.tasks.shards import Shard
from tests import truth
from tests.months import drifting, labelled, one_hot
from tests.processes import call, finish, hosted, start

MONTHS = drifting(24, 200)
COLUMNS = tuple(f"c_{letter}" for letter in "abcdefghijklmnopqrstuvwx")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summarise(name, rows, *flags, targets=None, weights=None):
    np.save(f"{name}.npy", rows)
    Path(f"{name}.sum").unlink(missing_ok=True)
    for flag, values in {"--targets": targets, "--sample-weight": weights}.items():
        if values is not None:
            np.save(path := f"{name}.{flag[2:]}.npy", values)
            flags = (*flags, flag, path)
    command = "fit" if targets is None else "fit-head"
    flags = flags if targets is not None or "--rank" in flags else (*flags, "--rank", 4)
    return call(command, f"{name}.npy", *flags, "--out", f"{name}.out", "--summary", f"{name}.sum")


def merged(*arguments):
    said = call("merge", *arguments, "--out", "merged").succeeded().err
    return es.load("merged")["data"], said


def month_by_month():
    """The result of a running total, and that file's size after each month."""
    shutil.copy("0.sum", "total")
    sizes = []
    for month in range(1, 12):
        found, _ = merged("total", f"{month}.sum", "--summary", "total")
        sizes.append(Path("total").stat().st_size)
    return found, sizes


@pytest.mark.parametrize(("width", "power", "sketched"), [(96, 1.0, False), (600, 0.5, True)])
def test_twelve_months_match_one_fit_of_the_year(width, power, sketched):
    year = np.vstack(months := drifting(width, power=power))
    for month, rows in enumerate(months):
        summarise(month, rows, "--rank", 8).succeeded()
        Path(f"{month}.npy").unlink()
    (at_once, said), (running, sizes) = merged("*.sum"), month_by_month()
    assert said.startswith(f"merged 12 summaries; {len(year):,} rows; rank 8 keeps")
    assert ("the variances are estimates" in said) == sketched
    assert sizes[-1] - sizes[0] < 2000
    for found in (at_once, running):
        print(f"excess residual {(excess := truth.excess(found.components, year)):.1e}")
        assert found.count == len(year)
        assert excess < (5e-4 if sketched else 1e-6)
        np.testing.assert_allclose(found.mean, truth.wide(year).mean(0), atol=1e-5)
        along = truth.variances_along(found.components, year)
        print(
            f"variances off by {np.abs(truth.wide(found.explained_variance) / along - 1).max():.1e}"
        )
        np.testing.assert_allclose(found.explained_variance, along, rtol=0.02 if sketched else 1e-5)


def test_twelve_months_of_weighted_classes_match_pooled_ridge():
    labels = [labelled(month, rows) for month, rows in enumerate(MONTHS)]
    weights = [np.random.default_rng(len(rows)).uniform(0.1, 3, len(rows)) for rows in MONTHS]
    for month, rows in enumerate(MONTHS):
        rows = rows.astype(np.float64 if month % 2 else np.float32)
        flags = "--ridge", 2
        summarise(month, rows, *flags, targets=labels[month], weights=weights[month]).succeeded()
    targets = one_hot(np.concatenate(labels))
    weight, bias = truth.ridge(np.vstack(MONTHS), targets, 2, np.concatenate(weights))
    for head in (merged(*Path().glob("*.sum"))[0], month_by_month()[0]):
        print(f"weights off by {np.abs(truth.wide(head.weight) - weight).max():.1e}")
        assert head.labels == tuple("abcde")
        np.testing.assert_allclose(head.weight, weight, rtol=0, atol=1e-9)
        np.testing.assert_allclose(head.bias, bias, rtol=0, atol=1e-9)


@pytest.mark.parametrize("named", [False, True])
def test_months_of_one_class_each_give_summaries_but_no_heads(named, served):
    for month in range(2):
        np.save("rows.npy", MONTHS[month])
        np.save("labels.npy", np.full(len(MONTHS[month]), month))
        fit = "fit-head", "rows.npy", "--targets", "labels.npy", "--summary", f"{month}.sum"
        fit += ("--server", served[1]) * named
        call(*fit, "--out", "out").refused("one class")
        assert "one class" in call(*fit).succeeded().err
    call("merge", "0.sum", "--out", "merged").refused("one class")
    labels = np.repeat([0, 1], [len(MONTHS[0]), len(MONTHS[1])])
    weight, _ = truth.ridge(np.vstack(MONTHS[:2]), one_hot(labels), 2)
    np.testing.assert_allclose(merged("*.sum", "--ridge", 2)[0].weight, weight, rtol=0, atol=1e-9)


def test_classes_are_balanced_over_all_the_months():
    labels = [labelled(month, rows) for month, rows in enumerate(MONTHS[:3])]
    for month, own in enumerate(labels):
        summarise(month, MONTHS[month], "--class-weight", "balanced", targets=own).succeeded()
    peer = RidgeClassifier(3, class_weight="balanced")
    peer.fit(truth.wide(np.vstack(MONTHS[:3])), np.concatenate(labels))
    np.testing.assert_allclose(2 * merged("*.sum", "--ridge", 3)[0].weight, peer.coef_, atol=1e-9)


def test_a_ridge_is_chosen_for_all_the_rows_and_the_basis_stays_in_front():
    generator = np.random.default_rng(0)
    direction = generator.standard_normal(24)
    values = [rows @ direction + generator.standard_normal(len(rows)) for rows in MONTHS[:2]]
    summarise("basis", MONTHS[2], "--rank", 12).succeeded()
    for month, own in enumerate(values):
        summarise(month, MONTHS[month], "--basis", "basis.out", targets=own).succeeded()
    head, said = merged("0.sum", "1.sum")
    codes = head.subspace.transform(torch.from_numpy(np.vstack(MONTHS[:2])))
    weight, _ = truth.ridge(codes, np.concatenate(values)[:, None], head.ridge)
    np.testing.assert_allclose(head.weight, weight, atol=1e-5)
    assert head.subspace.fingerprint == es.load("basis.out")["data"].fingerprint
    assert 0 < head.ridge < 30
    assert "no held-out R²" in said
    summarise("other", MONTHS[3], "--rank", 12).succeeded()
    summarise(2, MONTHS[2], "--basis", "other.out", targets=MONTHS[2] @ direction).succeeded()
    call("merge", "0.sum", "2.sum", "--out", "merged").refused("differ in the basis")


def test_months_of_other_methods_types_and_sizes_merge():
    months = drifting(200, 400)[:4]
    months = [months[0], months[1].astype(np.float64), months[2][:3], months[3].astype(np.float16)]
    for month, method in enumerate(["sketch", "auto", "exact", "sketch"]):
        summarise(month, months[month], "--method", method, "--no-center").succeeded()
    for names, rows in {"0123": months, "20": months[2::-2]}.items():
        found, said = merged(*(f"{name}.sum" for name in names))
        assert truth.excess(found.components, np.vstack(rows), center=False) < 5e-4
        assert "estimates" in said


def test_a_lower_rank_or_a_share_leaves_the_total_whole():
    for month, rank in enumerate([8, 6]):
        summarise(month, MONTHS[month], "--rank", rank).succeeded()
    call("merge", "*.sum", "--out", "merged").refused("differ in rank: 8 and 6; choose one")
    call("merge", "*.sum", "--out", "merged", "--rank", 7).refused("above the 6")
    found, _ = merged("*.sum", "--rank", 2, "--summary", "total")
    variances = truth.pca(np.vstack(MONTHS[:2]), 24)[0]
    np.testing.assert_allclose(found.explained_variance, variances[:2], rtol=1e-5)
    assert len(merged("total")[0].components) == 6
    needed = int((variances.cumsum() / variances.sum() < 0.45).sum()) + 1
    assert len(merged("total", "--rank", 0.45)[0].components) == needed
    call("merge", "total", "--out", "merged", "--rank", 0.99).refused("hold only .* not 99%")
    assert "A summary of 2 fits of 2 files" in (shown := call("show", "total").succeeded().out)
    assert "rank 6, exact" in shown


def test_a_share_is_never_missed_in_silence():
    variances = truth.pca(np.vstack(MONTHS[:2]), 24)[0]
    summarise(0, MONTHS[0], "--rank", 0.95).succeeded()
    summarise(1, MONTHS[1], "--rank", 0.95, "--max-rank", 4).succeeded()
    assert "rank 0.95 (at most 4)" in call("show", "1.sum").succeeded().out
    call("merge", "*.sum", "--summary", "total").refused(r"rank: 0.95 and 0.95 \(at most 4\)")
    call("merge", "*.sum", "--summary", "total", "--rank", 3).succeeded()
    assert "rank 4, exact" in call("show", "total").succeeded().out
    np.testing.assert_allclose(merged("total")[0].explained_variance, variances[:4], rtol=1e-5)


def test_the_exact_method_gives_any_rank_later():
    summarise(0, MONTHS[0], "--method", "exact").succeeded()
    found, _ = merged("0.sum", "--rank", 20)
    np.testing.assert_allclose(found.explained_variance, truth.pca(MONTHS[0], 20)[0], rtol=1e-6)


def table(name, rows, order, **more):
    pq.write_table(pa.table({COLUMNS[i]: rows[:, i] for i in order} | more), f"{name}.parquet")
    return f"{name}.parquet", "--column", "c*", "--summary", f"{name}.sum"


@pytest.mark.parametrize(("count", "method"), [(200, "exact"), (9, "exact"), (200, "sketch")])
def test_columns_are_merged_by_name(count, method):
    months, flags = [rows[:count] for rows in MONTHS[:2]], ("--rank", 3, "--method", method)
    call("fit", *table(0, months[0], range(24)), *flags).succeeded()
    call("fit", *table(1, months[1], np.roll(range(24), 5)), *flags).succeeded()
    found, _ = merged("0.sum", "1.sum")
    assert truth.excess(found.components, np.vstack(months)) < 1e-6
    assert es.load("merged").columns == COLUMNS
    call("fit", *table(2, MONTHS[2], range(23), cost=MONTHS[2][:, 23]), *flags).succeeded()
    summarise(3, MONTHS[3], *flags).succeeded()
    refusal = call("merge", "3.sum", "0.sum", "2.sum", "--out", "merged")
    refusal.refused("their columns: one has 'c_x', and the other 'cost'; rename")


@pytest.mark.parametrize("balanced", [False, True])
def test_a_heads_columns_are_merged_by_name(balanced):
    labels = [labelled(month, rows) for month, rows in enumerate(MONTHS[:2])]
    flags = "--target-column", "y", "--ridge", 3, *("--class-weight", "balanced") * balanced
    for month, order in enumerate([range(24), np.roll(range(24), 5)]):
        call("fit-head", *table(month, MONTHS[month], order, y=labels[month]), *flags).succeeded()
    peer = RidgeClassifier(3, class_weight="balanced" if balanced else None)
    peer.fit(truth.wide(np.vstack(MONTHS[:2])), np.concatenate(labels))
    np.testing.assert_allclose(2 * merged("*.sum")[0].weight, peer.coef_, atol=1e-9)


def test_targets_are_merged_by_name():
    def fit(month, *names):
        values = {"price": MONTHS[month][:, 0] ** 2, "age": np.sin(MONTHS[month][:, 1])}
        flags = (flag for name in names for flag in ("--target-column", name))
        call("fit-head", *table(month, MONTHS[month], range(24), **values), *flags).succeeded()
        return np.stack([*values.values()], 1)

    targets = np.vstack([fit(0, "price", "age"), fit(1, "age", "price")])
    weight, _ = truth.ridge(np.vstack(MONTHS[:2]), targets, 2)
    np.testing.assert_allclose(merged("*.sum", "--ridge", 2)[0].weight, weight, rtol=0, atol=1e-9)
    assert es.load("merged").targets == ("price", "age")
    fit(2, "price"), fit(3, "age")
    call("merge", "2.sum", "3.sum", "--out", "merged").refused(
        "their targets: one has 'price', and"
    )


def test_sites_must_name_their_columns_alike(served):
    where = "--rank", 3, "--server", served[1], "--job", "job", "--expect", 2, "--wait", 0, "--site"
    call("fit", *table(0, MONTHS[0], range(24)), *where, "north").refused("waited")
    refusal = call("fit", *table(1, MONTHS[1], range(23, -1, -1)), *where, "south")
    refusal.refused("'north' and 'south' differ in their columns: they are in another order")
    south = table(1, MONTHS[1], range(24))
    for _ in range(2):  # the second replaces a summary that holds the other site's file too
        call("fit", *south, *where, "south").succeeded()
    call("export", "--server", served[1], "--job", "job", "--out", "out").succeeded()
    assert es.load("out").columns == COLUMNS


def test_labels_are_merged_as_one_fit_would_read_them():
    rows = [month[:120] for month in MONTHS[:2]]
    labels = [np.tile([2, 10], 60), np.tile(["10", "2", "other"], 40)]
    for month in range(2):
        summarise(month, rows[month], "--task", "classify", targets=labels[month]).succeeded()
    weight, _ = truth.ridge(np.vstack(rows), one_hot(np.r_[labels[0].astype(str), labels[1]]), 2)
    for order in (("0.sum", "1.sum"), ("1.sum", "0.sum")):
        head, _ = merged(*order, "--ridge", 2)
        assert head.labels == ("10", "2", "other")
        np.testing.assert_allclose(head.weight, weight, rtol=0, atol=1e-9)
    summarise(0, rows[0], targets=np.tile(["Other", "spam"], 60)).succeeded()
    call("merge", "*.sum", "--out", "merged").refused("'Other' and 'other'; .* --force")
    assert len(merged("*.sum", "--force")[0].labels) == 5


def test_a_total_that_another_merge_has_changed_is_not_replaced():
    for month in range(3):
        summarise(month, MONTHS[month]).succeeded()
    shutil.copy("0.sum", "total")
    check = summaries.check_summary_place

    def overtaken(*arguments):
        check(*arguments)
        with mock.patch.object(summaries, "check_summary_place", check):
            call("merge", "total", "2.sum", "--summary", "total").succeeded()

    with mock.patch.object(summaries, "check_summary_place", overtaken):
        call("merge", "total", "1.sum", "--summary", "total").refused("changed by another command")
    assert merged("total", "1.sum")[0].count == sum(map(len, MONTHS[:3]))


def test_a_summary_that_is_asked_for_late_knows_its_files(served):
    np.save("0.npy", drifting(8)[0])
    fit = "fit", "0.npy", "--rank", 3, "--server", served[1], "--job", "job"
    with mock.patch.object(Shard, "finish", side_effect=InputError("cut")):
        call(*fit, "--out", "out").refused("cut")
    call(*fit, "--summary", "late").succeeded()
    call("fit", "0.npy", "--rank", 3, "--summary", "again").succeeded()
    call("merge", "late", "again", "--out", "merged").refused("same rows")


@pytest.mark.parametrize("flags", [(), ("--class-weight", "balanced")])
def test_a_month_with_corrected_labels_is_the_same_rows(flags):
    labels = labelled(0, MONTHS[0])
    summarise(0, MONTHS[0].astype(float), *flags, targets=labels).succeeded()
    summarise(1, MONTHS[0], *flags, targets=np.r_[["b"] * 20, labels[20:]]).succeeded()
    call("merge", "*.sum", "--out", "merged").refused("same rows.* --force")
    assert merged("*.sum", "--force")[0].count == 2 * len(labels)


def test_the_same_rows_are_never_merged_twice():
    for month in range(3):
        summarise(month, MONTHS[month]).succeeded()
    shutil.copy("0.sum", "copy.sum")
    summarise("refit", MONTHS[0], "--method", "sketch").succeeded()
    call("merge", "0.sum", "1.sum", "--summary", "total.sum").succeeded()
    flags = "--rank", 4, "--out", "out", "--summary"
    call("fit", "0.npy", "2.npy", *flags, "both.sum").succeeded()
    pq.write_table(pa.table({"v": list(MONTHS[0][::-1].astype(float))}), "converted.parquet")
    call("fit", "converted.parquet", *flags, "converted.sum").succeeded()
    call("merge", "0.sum", "0.sum", "--out", "merged").refused("given twice")
    for twin in ("copy", "refit", "total", "both", "converted"):
        refusal = call("merge", "0.sum", "2.sum", f"{twin}.sum", "--out", "merged")
        refusal.refused(f"0.sum and {twin}.sum hold some of the same rows")
    assert not Path("merged").exists()


def test_months_that_share_ordinary_rows_merge():
    """Both begin and end alike, have one size and one file of labels, and are nearly all zero."""
    months = [np.zeros((3000, 24), np.float32) for _ in range(2)]
    for month, rows in enumerate(months):
        rows[:100], rows[-100:], rows[700:720] = (
            MONTHS[2][:100],
            MONTHS[3][:100],
            MONTHS[month][:20],
        )
        summarise(month, rows, targets=np.arange(3000) % 3).succeeded()
    assert merged("*.sum")[0].count == 6000


def test_unlike_summaries_are_refused_by_name():
    labels = labelled(0, MONTHS[0])
    summarise("pca", MONTHS[0]).succeeded()
    summarise("head", MONTHS[0], targets=labels).succeeded()
    rows = MONTHS[1][: len(labels)]
    for first, words, (given, flags, targets) in [
        ("pca", "width: 24 and 20", (rows[:, :20], (), None)),
        ("pca", "centring", (rows, ("--no-center",), None)),
        ("pca", "kind", (rows, (), labels)),
        ("head", "ridge: auto and 2; choose", (rows, ("--ridge", 2), labels)),
        ("head", "their task: classify and regress; .*--task", (rows, (), rows[:, 0])),
        (
            "head",
            "how they spell their labels: .* one has text",
            (rows, (), np.arange(len(rows)) % 2),
        ),
        ("head", "class weights", (rows, ("--class-weight", "b=2"), labels)),
    ]:
        summarise("other", given, *flags, targets=targets).succeeded()
        refusal = call("merge", f"{first}.sum", "other.sum", "--out", "merged")
        refusal.refused(f"{first}.sum and other.sum differ in {words}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--half-life", 100), "half-life"),
        (("--rule", "plain", "--step", 0.1), "plain rule"),
        (("--loss", "cross-entropy"), "cross-entropy"),
        (("--memory", "selected"), "selected memory"),
    ],
)
def test_a_fit_that_could_not_be_merged_is_refused_at_the_start(flags, words):
    targets = labelled(0, MONTHS[0]) if flags[0] in ("--loss", "--memory") else None
    summarise(0, MONTHS[0], *flags, targets=targets).refused(f"{words}.* cannot be merged")
    assert not Path("0.out").exists()


def test_no_file_is_lost_or_mistaken():
    for month in range(3):
        summarise(month, MONTHS[month]).succeeded()
    call("merge", "0.sum", "1.sum", "--summary", "total").succeeded()
    before = Path("total").read_bytes()
    call("merge", "2.sum", "--summary", "total").refused("2 other files, which would be lost")
    call("merge", "1.sum", "2.sum", "--summary", "total").refused("1 other file, which would be")
    call("merge", "2.sum", "--out", "total").refused("total is a summary")
    call("fit", "2.npy", "--rank", 4, "--out", "total").refused("total is a summary")
    call("merge", "2.sum", "--out", "2.npy").refused("2.npy holds data")
    fit = "fit", "1.npy", "--rank", 4, "--out", "out", "--summary"
    for other in ("total", "0.sum", "0.out", "0.npy"):
        call(*fit, other).refused(f"{other} .* would be lost")
    call(*fit, "1.sum").succeeded()
    call(*fit, "./out").refused("both name")
    call(*fit, "1.npy").refused("both an input and the output")
    call("merge", "total", "2.sum", "--out", "total").refused("both an input and the output")
    assert Path("total").read_bytes() == before
    call("merge", "0.out", "--out", "merged").refused("0.out is a result")
    call("merge", "0.npy", "--out", "merged").refused("0.npy .* not an eigenstream summary")
    call("transform", "0.sum", "0.npy", "--out", "codes.npy").refused("0.sum is a summary")
    shutil.copy("0.out", "3.sum")
    call("merge", "*.sum", "--out", "merged").refused("3.sum is a result")
    shutil.copy("0.sum", "sum.safetensors")
    call("fit", "sum.safetensors", "--rank", 1, "--out", "out").refused("sum.safetensors .*summary")


def test_a_damaged_summary_gives_one_line_even_in_a_folder():
    for month in range(2):
        summarise(month, MONTHS[month]).succeeded()
    assert merged(".")[0].count == len(MONTHS[0]) + len(MONTHS[1])
    whole = Path("1.sum").read_bytes()
    places = 0, 12, 30, 100, 400, len(whole) // 2, len(whole) - 1
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for spoilt in (*flipped, whole[:5], whole[:-8], bytes(len(whole))):
        Path("1.sum").write_bytes(spoilt)
        call("merge", ".", "--out", "merged").refused("1.sum is damaged")


@pytest.mark.parametrize("head", [False, True])
def test_a_summary_shows_no_row(head):
    """So few rows are their own statistics, and all are in a head's validation sample."""
    rows = np.random.default_rng(0).standard_normal((60, 200)).astype(np.float32)
    summarise(0, rows, targets=np.arange(60) % 2 if head else None).succeeded()
    centred = rows - rows.mean(0)
    centred /= np.linalg.norm(centred, axis=1, keepdims=True)
    stored = [x[:, :200] for x in safetensors.numpy.load_file("0.sum").values() if x.ndim == 2]
    vectors = np.vstack([x for x in stored if x.shape[1] == 200])
    assert len(vectors) >= 60
    assert np.abs(vectors @ centred.T / np.linalg.norm(vectors, axis=1)[:, None]).max() < 0.7


def test_workers_on_a_named_server_that_restarts():
    rows = drifting(600, power=0.5)[0]
    np.save("rows.npy", rows)
    fit = "fit", "rows.npy", "--rank", 8, "--out", "out", "--server"
    with closing(Checkpoints(Path("state"))) as disk, hosted(checkpoints=disk) as (hub, address):
        call(*fit, address, "--job", "plain").succeeded()
        call(*fit, address, "--job", "plain", "--summary", "first").refused("but no summary")
        finish(start(*fit, address, "--workers", 2, "--summary", "first")).succeeded()
        hub.save()
    with closing(Checkpoints(Path("state"))) as disk, hosted(checkpoints=disk) as (_, address):
        call(*fit, address, "--summary", "again").succeeded()
    assert truth.excess(merged("first")[0].components, rows) < 5e-4
    first, again = (load_summary(Path(name)).parts["data"].summary for name in ("first", "again"))
    assert first.count == again.count == len(rows)
    np.testing.assert_allclose(first.covariance(), again.covariance(), rtol=0, atol=1e-7)


def test_each_site_gets_the_summary_of_all(served):
    labels = [labelled(month, rows) for month, rows in enumerate(MONTHS[:3])]
    for month in range(2):
        np.save(f"{month}.npy", MONTHS[month])
        np.save(f"labels-{month}.npy", labels[month])

    def site(month):
        where = "--server", served[1], "--job", "year", "--site", month, "--expect", 2
        files = "--targets", f"labels-{month}.npy", "--out", month, "--summary", f"{month}.sum"
        return "fit-head", f"{month}.npy", *files, *where, "--ridge", 2

    other = start(*site(0))
    call(*site(1)).succeeded()
    finish(other).succeeded()
    call("merge", "0.sum", "1.sum", "--out", "merged").refused("same rows")
    summarise(2, MONTHS[2], "--ridge", 2, targets=labels[2]).succeeded()
    weight, _ = truth.ridge(np.vstack(MONTHS[:3]), one_hot(np.concatenate(labels)), 2)
    np.testing.assert_allclose(merged("0.sum", "2.sum")[0].weight, weight, rtol=0, atol=1e-9)
