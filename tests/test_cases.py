"""Numerical cases that trip this kind of software, against two-pass float64 PCA."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import eigenstream as es
from eigenstream.core.accumulator import Batch
from eigenstream.core.method import Contribution
from eigenstream.core.subspace import nystrom
from eigenstream.core.subspace.summary import Summary
from tests import truth
from tests.messages import summary_rule

pytestmark = pytest.mark.parametrize("method", ["sketch", "exact", "auto"])


@pytest.fixture(params=[False, True], ids=["float32", "bfloat16"], autouse=True)
def _products(request, monkeypatch):
    """Both kinds of product, whichever this processor is faster with."""
    monkeypatch.setattr(nystrom, "fast_bfloat16", lambda _: request.param)


def streamed(rows, rank, method, batch=1024, **options):
    pca = es.PCA(rank, method=method, **options)
    for part in rows.split(batch):
        pca.partial_fit(part)
    return pca


def both_ways(rows, rank, method, **options):
    return es.PCA(rank, method=method, **options).fit(rows), streamed(rows, rank, method, **options)


def summarised(rule, *batches, start=None, **how):
    accumulator = rule.accumulator()
    if start:
        accumulator.restore(start)
    for rows in batches:
        accumulator.add(Batch(rows, **how))
    return accumulator.snapshot()


def solved(rule, *summaries):
    return rule.solve({str(i): Contribution(part) for i, part in enumerate(summaries)}, None)


def test_small_batches(method):
    rows = (truth.spectrum_rows(18, [4, 3, 2, 1]) @ truth.spectrum_rows(4, np.ones(40))).float()
    pca = streamed(rows, 4, method, batch=[1, 0, 16, 1])
    assert pca.n_samples_seen_ == 18
    assert truth.distance(pca.components_, truth.pca(rows, 4)[1]) < 1e-5


@pytest.mark.parametrize(("count", "width"), [(50, 8), (3000, 8), (3000, 200)])
def test_low_rank_whitens_to_ones_and_zeros(method, count, width):
    rows = (truth.spectrum_rows(count, [2, 1]) @ truth.spectrum_rows(2, np.ones(width)) + 3).float()
    for pca in both_ways(rows, 4, method, whiten=True):
        assert pca.rank_ == 2
        np.testing.assert_allclose(pca.transform(rows).var(0), [1, 1, 0, 0], atol=1e-4)


@pytest.mark.parametrize("value", [0.0, 0.1, 3e38])
def test_constant_rows(method, value):
    rows = torch.full((3000, 50), value)
    for pca in both_ways(rows, 4, method, whiten=True):
        assert pca.rank_ == 0
        assert not pca.transform(rows).any()
        np.testing.assert_allclose(pca.components_ @ pca.components_.T, np.eye(4), atol=1e-6)


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e-12, 0), (1e30, 0), (1, 1e3)])
def test_scale_and_offset(method, scale, offset):
    rows = truth.decaying_rows(5000, 100) * scale + offset
    for pca in both_ways(rows, 4, method):
        assert truth.excess(pca.components_, rows) < 1e-4
        np.testing.assert_allclose(pca.explained_variance_, truth.pca(rows, 4)[0], rtol=5e-3)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.int8, torch.int16, torch.int32]
)
def test_narrow_types_near_their_limit(method, dtype):
    top = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    rows = truth.decaying_rows(3000, 100).double()
    span = top / 2 if dtype.is_floating_point else 100
    rows = (top - (rows - rows.min()) / (rows.max() - rows.min()) * span).to(dtype)
    pca = es.PCA(4, method=method).fit(rows)
    assert truth.excess(pca.components_, rows) < 1e-4
    np.testing.assert_allclose(pca.explained_variance_, truth.pca(rows, 4)[0], rtol=1e-3)


def test_ambient_modes_change_nothing(method):
    rows = truth.decaying_rows(3000, 100)
    expected, random_state = streamed(rows, 4, method).transform(rows), torch.get_rng_state()
    pca = es.PCA(4, method=method)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            pca.partial_fit(rows[:1024].clone())
            assert torch.is_autocast_enabled("cpu")
        pca.partial_fit(rows[1024:2048].clone().requires_grad_())
        with torch.autocast("cpu"):
            assert torch.equal(pca.partial_fit(rows[2048:]).transform(rows), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("count", [20, 100, 5000])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_row_is_named_and_changes_nothing(method, count, value):
    rows, bad = truth.decaying_rows(3000, 100), truth.decaying_rows(count, 100, seed=1)
    bad[count - 3, 7] = bad[count - 1, 0] = value
    pca = streamed(rows, 4, method)
    for call in (pca.partial_fit, pca.fit, pca.transform):
        with pytest.raises(ValueError, match=f"row {count - 3} holds NaN or infinity"):
            call(bad)
    clean = streamed(rows, 4, method).partial_fit(rows)
    assert pca.partial_fit(rows).n_samples_seen_ == 6000
    assert torch.equal(pca.components_, clean.components_)


def test_a_count_past_two_to_the_31(method):
    rows, rule = truth.decaying_rows(20, 50), summary_rule(50, 2, method=method)
    start = replace(Summary.of(rows), count=2**31, weight=2.0**31)
    found = solved(rule, summarised(rule, rows[:1], start=start))
    assert found.count == 2**31 + 1
    assert truth.distance(found.components, truth.pca(rows, 2)[1]) < 1e-5


def test_signs_follow_a_fixed_rule(method):
    rows = truth.decaying_rows(3000, 100)
    first, second = streamed(rows, 4, method), es.PCA(4, method=method).fit(-rows.flip(0))
    assert torch.equal(pickle.loads(pickle.dumps(first)).components_, first.components_)
    assert ((first.components_ * second.components_).sum(1) > 0.99).all()


@pytest.mark.parametrize("count", [1000, 9000])
def test_one_outlier_row(method, count):
    rows = truth.decaying_rows(count, 100)
    rows[-7] *= 1000
    for pca in both_ways(rows, 4, method):
        assert truth.excess(pca.components_, rows) < 1e-3
        assert pca.explained_variance_ratio_[0] > 0.99


@pytest.mark.parametrize("count", [900, 40_000])
def test_lone_rows_that_make_a_component(method, count):
    """Each is too faint to stand out of a long piece, and too strong to leave out."""
    rows = truth.spectrum_rows(count, np.r_[[4, 3, 2, 1], np.full(296, 0.2)]).float()
    rows[[-9, -20]] += truth.spectrum_rows(2, np.full(300, 2.5 * count / 300), seed=1).float()
    for pca in both_ways(rows, 4, method):
        assert truth.excess(pca.components_, rows) < 1e-3


@pytest.mark.parametrize("scale", [3e4, 1e25])
def test_an_early_giant_does_not_blur_what_follows(method, scale):
    rows = truth.decaying_rows(40_000, 100).double()
    rows[:64] += scale * truth.spectrum_rows(64, [1]) @ truth.spectrum_rows(1, np.ones(100))
    rows = rows.float()
    true = truth.pca(rows, 4)[0]
    resolved = true > 1e-10 * true[0]
    for pca in both_ways(rows, 4, method):
        np.testing.assert_allclose(pca.explained_variance_[resolved], true[resolved], rtol=5e-3)


def test_drift_to_other_channels(method):
    rows = torch.zeros(16384, 400)
    rows[:8192, :100] = truth.decaying_rows(8192, 100) - 0.5
    rows[8192:, 300:] = 2 * (truth.decaying_rows(8192, 100, seed=1) - 0.5)
    for pca in both_ways(rows, 16, method):
        assert truth.excess(pca.components_, rows) < 1e-3


@pytest.mark.parametrize("noise_goes_on", [False, True])
def test_quiet_newcomer(method, noise_goes_on):
    rows = torch.zeros(2048, 65)
    rows[:, :64] = truth.spectrum_rows(2048, np.ones(64))
    rows[1024:, :64] *= noise_goes_on
    rows[1024:, 64] = 7 * (-1) ** torch.arange(1024)
    for pca in both_ways(rows, 1, method):
        assert pca.components_[0, 64] > 0.99


@pytest.mark.parametrize("rank", [8, 40])
@pytest.mark.parametrize("jump", [0, 1e4])
def test_conditioning(method, rank, jump):
    variances = np.concatenate([np.logspace(8, 0, 24), np.logspace(0, -1, 104)])
    rows = truth.spectrum_rows(16384, variances).float()
    rows[9000:] += jump
    for pca in both_ways(rows, rank, method):
        assert truth.excess(pca.components_, rows) < 1e-3
        assert (truth.wide(pca.explained_variance_) < 1.001 * truth.pca(rows, rank)[0]).all()


def test_a_long_stream_keeps_its_variances(method):
    blocks, pca = truth.decaying_rows(8 * 256, 48).split(256), es.PCA(4, method=method)
    for block in blocks * 750:
        pca.partial_fit(block)
    np.testing.assert_allclose(
        pca.explained_variance_, truth.pca(torch.cat(blocks), 4)[0], rtol=3e-3
    )


def test_fit_twice_counts_once(method):
    rows = truth.decaying_rows(2001, 100)
    assert es.PCA(4, method=method).fit(rows).fit(rows).n_samples_seen_ == 2001


def test_half_life_forgets(method):
    old, new = truth.decaying_rows(8192, 100), truth.decaying_rows(8192, 100).roll(31, 1)
    pca = streamed(torch.cat([3 * old, new]), 4, method, batch=100, half_life=500)
    assert pca.n_samples_seen_ == 16384
    assert truth.excess(pca.components_, new) < 0.02


def test_many_workers_pool_in_bounded_space(method):
    rows, rule = truth.decaying_rows(6400, 300), summary_rule(300, 4, method=method)
    found = solved(rule, *(summarised(rule, part) for part in rows.split(100)))
    assert found.count == 6400
    assert truth.excess(found.components, rows) < 1e-4


def test_a_resumed_shuffled_pass_is_as_accurate(method):
    rows = truth.spectrum_rows(65_536, 1 / np.arange(1, 301)).float()
    rule, summary = summary_rule(300, 24, method=method), None
    for half in rows.chunk(2):
        summary = summarised(rule, *half.split(1024), start=summary, shuffled=True)
    assert truth.excess(solved(rule, summary).components, rows) < 1e-4
