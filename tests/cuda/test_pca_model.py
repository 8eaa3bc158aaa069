"""The probabilistic model of a `PCA` that was fitted to CUDA tensors."""

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

import eigenstream as es
from tests.test_pca import dated_table, jacobi_variances
from tests.test_pca_model import ROWS, model_covariance


def test_the_model_stays_on_the_device():
    rows, covariance = torch.from_numpy(ROWS).cuda(), model_covariance(ROWS, 4)
    pca, density = es.PCA(4).fit(rows), multivariate_normal(ROWS.mean(0), covariance).logpdf(ROWS)
    found = pca.get_covariance(), pca.get_precision(), pca.score_samples(rows)
    for ours, right in zip(found, (covariance, np.linalg.inv(covariance), density), strict=True):
        assert ours.is_cuda
        np.testing.assert_allclose(ours.cpu(), right, atol=1e-9)
    assert pca.score(rows) == pytest.approx(density.mean())


def test_the_noise_beside_a_timestamp():
    pca = es.PCA(6).fit(torch.from_numpy(rows := dated_table(500, 40, 1e3)).cuda())
    assert pca.noise_variance_ == pytest.approx(jacobi_variances(rows)[6:].mean())
