"""Where a sketch misses the best components, a default fit takes the covariance."""

import numpy as np
import pytest
import torch

import eigenstream as es
from tests import truth
from tests.processes import run


def rows_falling_by(power):
    return truth.spectrum_rows(6000, torch.arange(1, 401.0).double() ** -power).float()


@pytest.mark.parametrize("power", [0, 0.3, 0.5, 0.7, 1])
def test_the_variances_are_the_largest_eigenvalues(power):
    rows = rows_falling_by(power)
    np.testing.assert_allclose(
        es.PCA(8).fit(rows).explained_variance_, truth.pca(rows, 8)[0], rtol=0.015
    )


def test_a_sketch_stays_where_it_does_well_or_was_asked_for():
    for power, method in (1, "auto"), (0, "sketch"):
        pca = es.PCA(8, method=method).fit(rows_falling_by(power))
        assert not pca._fitted.method.settings.exact


def test_a_fit_warns_of_a_flat_spectrum_where_it_would_not_take_the_covariance(tmp_path):
    np.save(rows := tmp_path / "rows.npy", np.random.default_rng(0).random((1100, 4100), "float32"))
    outcome = run("fit", rows, "--rank", 4, "--workers", 1, "--out", tmp_path / "out")
    assert "the spectrum is flat" in outcome.succeeded().err
