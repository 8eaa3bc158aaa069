"""`PCA` on CUDA tensors with sample weights, and with columns of unlike scale."""

import numpy as np
import pytest
import torch

import eigenstream as es
from tests.test_pca import assert_resolves, dated_table
from tests.test_pca_weights import ROWS, WHOLE, assert_is_pca_of, covariance


@pytest.mark.parametrize("method", ["exact", "sketch"])
def test_weights(method):
    rows = torch.from_numpy(np.where(WHOLE[:, None] > 0, ROWS, np.float32("nan")))
    weights = torch.from_numpy(WHOLE).cuda()
    whole = es.PCA(4, method=method).fit(rows.cuda(), sample_weight=weights)
    assert whole.components_.is_cuda
    streamed = es.PCA(4, method=method).partial_fit(rows[:9].cuda(), sample_weight=weights[:9])
    streamed.partial_fit(rows[9:3990].cuda(), sample_weight=weights[9:3990])
    streamed.partial_fit(rows[3990:], sample_weight=weights[3990:])
    for pca in (whole.partial_fit(ROWS[:1], sample_weight=1e-30), streamed):
        assert_is_pca_of(pca, covariance(ROWS, WHOLE))


@pytest.mark.parametrize("method", ["exact", "sketch"])
def test_a_timestamp(method):
    rows = dated_table(2500, 80, 1e3, 3)
    pca = es.PCA(6, method=method).fit(torch.from_numpy(rows).cuda())
    assert_resolves(pca.subspace_, rows, 4, 1e-9)
