"""`es.merge`, against one float64 fit of all the rows."""

import copy
import pickle
import sys
import time
from contextlib import suppress
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier

import eigenstream as es
from tests import truth
from tests.months import drifting, labelled, one_hot
from tests.processes import finish, start

MONTHS = drifting(24, 200)
LABELS = [labelled(month, rows) for month, rows in enumerate(MONTHS)]


def test_twelve_sketches_match_one_fit_of_the_year():
    year = np.vstack(months := drifting(600, power=0.5))
    fits = [es.PCA(8, whiten=True).fit(rows) for rows in months]
    before = pickle.dumps(held := [vars(fit._fitted) for fit in fits])
    running = reduce(lambda total, month: es.merge([total, month]), fits)
    continued = es.merge(fits[:11]).partial_fit(months[11])
    for pca in (es.merge(fits), running, continued):
        print(f"excess residual {(excess := truth.excess(pca.components_, year)):.1e}")
        assert excess < 5e-4
        assert pca.n_samples_ == len(year)
        np.testing.assert_allclose(pca.transform(year).var(0), 1, rtol=0.04)
    assert len(pickle.dumps(es.merge(fits))) < len(pickle.dumps(es.merge(fits[:6]))) + 2000
    assert pickle.dumps(held) == before


def test_fits_of_any_method_type_and_weight_merge():
    months = drifting(200, 400)
    parts = [months[0][:20], np.vstack(months[1:4]).astype(float), torch.from_numpy(months[4])]
    weights = [np.arange(20) % 3, np.ones(len(parts[1]), int), np.full(len(parts[2]), 2)]
    fits = [
        es.PCA(4).fit(rows, sample_weight=own) for rows, own in zip(parts, weights, strict=True)
    ]
    assert [fit._fitted.method.settings.exact for fit in fits] == [True, False, True]
    repeated = np.vstack(parts).repeat(np.concatenate(weights), 0)
    pca = es.merge(fits)
    assert pca.n_samples_ == len(repeated)
    assert truth.excess(pca.components_, repeated) < 5e-4
    np.testing.assert_allclose(pca.explained_variance_, truth.pca(repeated, 4)[0], rtol=5e-3)


def test_many_small_exact_fits_of_wide_rows_become_a_sketch():
    months = np.split(truth.decaying_rows(1800, 1100).numpy(), 12)
    pca = es.merge([es.PCA(8).fit(rows) for rows in months])
    assert len(pickle.dumps(pca)) < 1100 * 1100
    assert truth.excess(pca.components_, np.vstack(months)) < 5e-4


@pytest.mark.parametrize("wanted", [None, 0.9])
def test_the_number_of_components_follows_from_all_the_rows(wanted):
    parts = [rows[:7].astype(float) for rows in MONTHS[:3]]
    pca, whole = es.merge([es.PCA(wanted).fit(rows) for rows in parts]), np.vstack(parts)
    variances = truth.pca(whole, 21)[0]
    count = int((variances.cumsum() / variances.sum() < wanted).sum()) + 1 if wanted else 21
    np.testing.assert_allclose(pca.explained_variance_, variances[:count], atol=1e-12)


def test_classifiers_of_other_classes_match_pooled_ridge():
    fits = [es.MemoryClassifier(ridge=2).fit(*pair) for pair in zip(MONTHS, LABELS, strict=True)]
    alone = fits[0].coef_.copy()
    weight, bias = truth.ridge(np.vstack(MONTHS), one_hot(np.concatenate(LABELS)), 2)
    nested = es.merge([es.merge(fits[:1]), es.merge(pickle.loads(pickle.dumps(fits[1:11])))])
    for head in (es.merge(fits), nested.partial_fit(MONTHS[11], LABELS[11])):
        assert list(head.classes_) == list("abcde")
        np.testing.assert_allclose(head.coef_, weight, rtol=0, atol=1e-9)
        np.testing.assert_allclose(head.intercept_, bias, rtol=0, atol=1e-9)
    np.testing.assert_array_equal(fits[0].coef_, alone)


def test_regressors_choose_the_ridge_that_one_fit_would():
    values = [rows[:, 0] + np.sin(1e3 * rows[:, 1]) for rows in MONTHS[:3]]
    head = es.merge(es.MemoryRegressor().fit(*pair) for pair in zip(MONTHS, values, strict=False))
    whole = es.MemoryRegressor().fit(np.vstack(MONTHS[:3]), np.concatenate(values))
    assert head.ridge_ == pytest.approx(whole.ridge_)
    assert head.validation_score_ == pytest.approx(whole.validation_score_)
    np.testing.assert_allclose(head.predict(MONTHS[5]), whole.predict(MONTHS[5]), atol=1e-6)


def test_classes_are_balanced_over_all_the_rows_or_refused():
    pairs, blank = list(zip(MONTHS[:3], LABELS, strict=False)), es.MemoryClassifier(ridge=3)
    blank.set_params(class_weight="balanced")
    peer = RidgeClassifier(3, class_weight="balanced")
    peer.fit(truth.wide(np.vstack(MONTHS[:3])), np.concatenate(LABELS[:3]))
    head = es.merge([clone(blank).partial_fit(*pair) for pair in pairs])
    np.testing.assert_allclose(2 * head.coef_, peer.coef_, atol=1e-9)
    with pytest.raises(ValueError, match="use partial_fit for each"):
        es.merge([clone(blank).fit(*pair) for pair in pairs])


@pytest.mark.parametrize("blank", [es.PCA(3), es.MemoryRegressor()], ids=["PCA", "head"])
def test_the_same_rows_are_never_merged_twice(blank):
    def fitted(*batches):
        return reduce(lambda fit, rows: fit.partial_fit(rows, rows[:, 0]), batches, clone(blank))

    first, second, tiny = fitted(MONTHS[0]), fitted(MONTHS[1]), fitted(MONTHS[2][:2])
    for twin in (
        first,
        clone(blank).fit(MONTHS[0].astype(float), MONTHS[0][:, 1]),
        fitted(*np.split(MONTHS[0][::-1], 20)),
        fitted(MONTHS[3], MONTHS[0]),
        es.merge([fitted(MONTHS[3]), first]),
        copy.deepcopy(first).partial_fit(MONTHS[3], MONTHS[3][:, 0]),
    ):
        with pytest.raises(
            ValueError, match="estimator 1 and estimator 2 hold some of the same rows"
        ):
            es.merge([second, first, twin])
    with pytest.raises(ValueError, match="same rows"):
        es.merge([tiny, pickle.loads(pickle.dumps(tiny))])


def test_rows_that_only_have_much_in_common_merge():
    common = [np.vstack([MONTHS[0], np.zeros((900, 24)), rows[:20]]) for rows in MONTHS[1:3]]
    standardised = [(rows - rows.mean(0)) / rows.std(0) for rows in common]
    flags = [np.random.default_rng(seed).integers(0, 2, (200, 3)) for seed in range(2)]
    for parts in (common, standardised, flags, [MONTHS[0][:1]] * 2):
        assert es.merge([es.PCA(1).fit(x) for x in parts]).n_samples_ == sum(map(len, parts))


def test_one_large_column_hides_no_difference():
    days = [np.c_[1e4 * np.arange(200), rows[:200]] for rows in MONTHS[:2]]
    assert es.merge([es.PCA(2).fit(rows) for rows in days]).n_samples_ == 400
    fits = [es.PCA(2).fit(rows) for rows in (days[0], days[0][::-1])]
    with pytest.raises(ValueError, match=r"same rows.* force=True"):
        es.merge(fits)
    assert es.merge(fits, force=True).n_samples_ == 400


@pytest.mark.parametrize("blank", [es.PCA(3), es.MemoryRegressor()], ids=["PCA", "head"])
def test_one_array_under_two_masks_merges(blank):
    rows, even = MONTHS[0], np.arange(len(MONTHS[0])) % 2
    fits = [clone(blank).fit(rows, rows[:, 0], sample_weight=mask) for mask in (even, 1 - even)]
    assert es.merge(fits).result()["data"].count == len(rows)


@pytest.mark.parametrize("wanted", [None, 0.95])
def test_few_rows_too_wide_for_a_covariance_merge(wanted):
    rows = np.random.default_rng(0).standard_normal((60, 16_400))
    pca = es.merge([es.PCA(wanted).fit(part) for part in np.split(rows, 2)])
    variances = np.linalg.svd(rows - rows.mean(0), compute_uv=False) ** 2 / 59
    count = int((variances.cumsum() / variances.sum() < wanted).sum()) + 1 if wanted else 60
    np.testing.assert_allclose(pca.explained_variance_, variances[:count], atol=1e-9)


def test_a_sketched_share_grows_past_its_first_rows():
    rows = np.random.default_rng(0).standard_normal((400, 60))
    blank = es.PCA(0.9, method="sketch", max_components=256)
    continued = clone(blank).fit(rows[:10]).partial_fit(rows[10:])
    for pca in (continued, es.merge([clone(blank).fit(part) for part in np.split(rows, 40)])):
        assert truth.variances_along(pca.components_, rows).sum() >= 0.9 * rows.var(0, ddof=1).sum()


def test_targets_of_other_names_are_refused():
    y = pd.DataFrame({"price": MONTHS[0][:, 0], "age": MONTHS[0][:, 1]})
    head, rows = es.MemoryRegressor().fit(MONTHS[0], y), MONTHS[1][: len(y)]
    assert head.result().targets == ("price", "age")
    with pytest.raises(ValueError, match="targets' names: they are in another order"):
        es.merge([head, es.MemoryRegressor().fit(rows, y[["age", "price"]])])
    with pytest.raises(ValueError, match=r"columns of y .* another order"):
        head.partial_fit(rows, y[["age", "price"]])


def test_unlike_estimators_are_refused_by_name():
    rows, labels, frame = MONTHS[1], LABELS[1], pd.DataFrame(MONTHS[0]).add_prefix("x")
    pca, head = es.PCA(3).fit(frame), es.MemoryClassifier().fit(MONTHS[0], LABELS[0])
    for first, other, words in [
        (pca, es.PCA(3).fit(rows[:, :20]), "0 and 1 differ in width: 24 and 20"),
        (pca, es.PCA(3, center=False).fit(rows), "centring"),
        (pca, es.PCA(4).fit(rows), "n_components: 3 and 4"),
        (pca, es.PCA(3).fit(pd.DataFrame(rows, columns=frame.columns[::-1])), "columns' names"),
        (pca, es.PCA(3, half_life=50).fit(rows), "half-life"),
        (pca, es.PCA(3), "estimator 1 is not fitted"),
        (pca, pca.result(), "estimator 1 is of type Result"),
        (pca, head, "type: PCA and MemoryClassifier"),
        (head, es.MemoryClassifier("cross-entropy").partial_fit(rows, labels), "cross-entropy"),
        (head, es.MemoryClassifier(memory="selected").fit(rows, labels), "selected memory"),
        (
            head,
            es.MemoryClassifier(subspace=es.PCA().fit(rows).subspace_).fit(rows, labels),
            "basis",
        ),
    ]:
        with pytest.raises(ValueError, match=words):
            es.merge([first, other])
    assert list(es.merge([pca, es.PCA(3).fit(rows)]).feature_names_in_) == list(frame)
    with pytest.raises(ValueError, match="one or more"):
        es.merge([])


def test_labels_beyond_the_declared_classes_are_refused():
    rows, head = MONTHS[0][:4], es.MemoryClassifier()
    with pytest.raises(ValueError, match="label 7, which is not among the classes"):
        head.partial_fit(rows, [0, 1, 7, -100], classes=[0, 1, 2])
    head.partial_fit(rows, [0, 1, 1, -100], classes=[0, 1, 2])
    with pytest.raises(ValueError, match="label 3"):
        head.partial_fit(rows, [0, 1, 2, 3])
    assert head.head_.count == 3
    assert list(head.partial_fit(rows, [0, 1, 2, 3], classes=[3]).classes_) == [0, 1, 2, 3]
    assert list(head.fit(rows, [0, 1, 0, 1]).partial_fit(rows, [5] * 4).classes_) == [0, 1, 5]


def test_the_dask_example_listens_on_loopback_alone(tmp_path):
    np.save(tmp_path / "rows.npy", rows := np.vstack(drifting(40, 7500)))
    example = Path(__file__).parents[1] / "examples" / "fit_dask_array.py"
    process = start(example, tmp_path / "rows.npy", tmp_path / "out", command=[sys.executable])
    hosts, family, deadline = set(), psutil.Process(process.pid), time.monotonic() + 90
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.Error):
            for member in (family, *family.children(recursive=True)):
                hosts |= {c.laddr.ip for c in member.net_connections() if c.status == "LISTEN"}
        time.sleep(0.2)
    assert finish(process, 5).succeeded().out.startswith(f"{len(rows):,} rows")
    assert hosts == {"127.0.0.1"}
    found = es.load(tmp_path / "out")["data"]
    np.testing.assert_allclose(found.explained_variance, truth.pca(rows, 16)[0], rtol=1e-4)
