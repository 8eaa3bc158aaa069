import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import decomposition
from sklearn.utils.estimator_checks import check_estimator

import eigenstream as es
from tests import truth


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("options", [{}, {"n_components": 1, "method": "sketch", "whiten": True}])
def test_check_estimator(options):
    check_estimator(es.PCA(**options))


@pytest.mark.parametrize("count", [30, 5000])
@pytest.mark.parametrize("whiten", [False, True])
def test_float64_matches_scikit_learn(count, whiten):
    rows = truth.spectrum_rows(count, 1 / np.arange(1, 301)).numpy() + 5
    ours = es.PCA(6, method="exact", whiten=whiten).fit(rows)
    theirs = decomposition.PCA(6, svd_solver="full", whiten=whiten).fit(rows)
    for name in vars(theirs):
        if name.endswith("_") and not name.startswith("_"):
            np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-11, 1e-12)
    codes = ours.transform(rows)
    np.testing.assert_allclose(codes, theirs.transform(rows), atol=1e-10)
    np.testing.assert_allclose(ours.inverse_transform(codes), theirs.inverse_transform(codes))
    assert np.linalg.norm(ours.components_ @ ours.components_.T - np.eye(6)) < 1e-13


@pytest.mark.parametrize("center", [True, False])
def test_sketch_variances_are_those_along_its_components(center):
    rows = truth.decaying_rows(20_001, 400).numpy()
    pca = es.PCA(16, center=center).fit(rows)
    along = np.diag(pca.components_ @ truth.covariance(rows, center) @ pca.components_.T)
    np.testing.assert_allclose(pca.explained_variance_, along, rtol=1e-5)
    assert truth.excess(pca.components_, rows, center) < 5e-4
    assert np.linalg.norm(truth.wide(pca.components_) @ pca.components_.T - np.eye(16)) < 1e-5
    assert pca.partial_fit(rows[:5]).n_samples_seen_ == 20_006
    np.testing.assert_allclose(pca.explained_variance_, along, rtol=5e-3)


def test_tensors_in_give_tensors_out_with_their_leading_axes():
    rows = truth.decaying_rows(600, 20).view(6, 100, 20)
    pca = es.PCA(3).fit(rows)
    assert isinstance(pca.components_, torch.Tensor)
    assert pca.inverse_transform(pca.transform(rows)).shape == rows.shape
    np.testing.assert_array_equal(pca.transform(rows.numpy()), pca.transform(rows))


def test_share_of_variance():
    rows = truth.decaying_rows(3000, 60)
    values = truth.pca(rows, 60)[0]
    needed = int(np.searchsorted(values.cumsum() / values.sum(), 0.9)) + 1
    assert es.PCA(0.9).fit(rows).n_components_ == needed
    assert es.PCA(0.9, max_components=3).fit(rows).n_components_ == 3


@pytest.mark.parametrize("method", ["sketch", "exact"])
def test_arrays_in_any_layout(method):
    rows = truth.decaying_rows(3000, 60).numpy()
    frozen = rows.copy()
    frozen.flags.writeable = False
    layouts = [np.asfortranarray(rows), rows.astype(">f4"), rows[::-1].copy()[::-1], frozen]
    expected = es.PCA(3, method=method).fit_transform(rows)
    for given in [*layouts, pd.DataFrame(rows)]:
        np.testing.assert_allclose(
            es.PCA(3, method=method).fit_transform(given), expected, atol=1e-4
        )


def test_data_frames_keep_their_names():
    frame = pd.DataFrame(truth.decaying_rows(50, 3).numpy(), columns=["a", "b", "c"])
    pca = es.PCA(2).set_output(transform="pandas").fit(frame)
    assert list(pca.transform(frame).columns) == ["pca0", "pca1"]
    with pytest.raises(ValueError, match="feature names"):
        pca.transform(frame[["b", "a", "c"]])


@pytest.mark.parametrize(
    ("options", "width", "message"),
    [
        ({"n_components": 9}, 8, "rank 9 is above the rows' width of 8"),
        ({"n_components": 1.5}, 8, "between 0 and 1"),
        ({"n_components": 2, "method": "fast"}, 8, "method must be one of"),
        ({"n_components": 2, "method": "exact"}, 20_000, "above the limit of 16,384"),
    ],
)
def test_bad_settings(options, width, message):
    with pytest.raises(ValueError, match=message):
        es.PCA(**options).fit(np.ones((3, width)))
