"""`PCA`, `MemoryClassifier` and `MemoryRegressor` on CUDA tensors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import eigenstream as es
from eigenstream.core.devices import load_solvers
from tests import truth
from tests.cuda.moves import MOVES
from tests.standin import counts, solvers

ROWS = truth.decaying_rows(9000, 200)
FEATURES, LABELS = map(torch.from_numpy, truth.blobs(1500, 20, 4))
ORDER = torch.randperm(1500, generator=torch.Generator().manual_seed(0))
FEATURES, LABELS = FEATURES[ORDER], LABELS[ORDER]
TARGETS = FEATURES[:, :2] * FEATURES[:, 2:4]
WEIGHT, BIAS = truth.ridge(FEATURES, np.eye(4)[LABELS], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("method", ["sketch", "exact"])
def test_pca(dtype, method, launches):
    rows = truth.decaying_rows(20_001, 333).to(dtype)
    pca = es.PCA(9, method=method).fit(rows.cuda())
    assert pca.transform(rows.cuda()).is_cuda
    assert truth.excess(pca.components_.cpu(), rows) < 5e-4
    if method == "sketch" and dtype != torch.float64:
        launches.include("centre_kernel")


@pytest.mark.parametrize("strong", [0, 3])
def test_pca_starts_on_a_sample_and_finds_the_rows_that_it_lacks(strong, launches):
    rows = truth.decaying_rows(140_000, 128).float()
    rows[1 : 1 + 3 * strong : 3] = 60 * torch.randn(strong, 128)  # the sample is every third row
    on_card = rows.cuda()
    counts.reset()
    pca = es.PCA(6, method="sketch").fit(on_card)
    assert counts.total("linalg:eigh") <= 8
    assert truth.excess(pca.components_.cpu(), rows) < 1e-4
    codes = (rows.double() - pca.mean_.cpu()) @ pca.components_.cpu().double().T
    np.testing.assert_allclose(pca.explained_variance_.cpu(), codes.var(0), rtol=1e-5)
    assert (pca.transform(on_card).cpu() - codes).norm() < 2e-6 * codes.norm()
    launches.include("centre_kernel", "codes_kernel")


def test_two_threads_may_make_the_first_fits_together():
    solvers.loaded.clear()
    load_solvers.cache_clear()
    with ThreadPoolExecutor(2) as pool:
        fits = pool.map(lambda _: es.PCA(4, method="exact").fit(ROWS[:300].cuda()), range(2))
    for pca in fits:
        assert truth.excess(pca.components_.cpu(), ROWS[:300]) < 1e-6


def test_the_classifier():
    probe = es.MemoryClassifier(ridge=1.0).fit(FEATURES.cuda(), LABELS.cuda())
    np.testing.assert_allclose(probe.coef_.cpu(), WEIGHT, atol=1e-9)
    np.testing.assert_allclose(probe.intercept_.cpu(), BIAS, atol=1e-9)
    predicted = probe.predict(FEATURES.cuda())
    assert predicted.is_cuda
    np.testing.assert_array_equal(predicted.cpu(), (FEATURES.numpy() @ WEIGHT.T + BIAS).argmax(1))


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_default_head_is_the_same_on_either_device(class_weight):
    """With copies, near-copies, weights, and a column of another scale."""
    features = torch.cat([FEATURES[::9], FEATURES[::27], FEATURES[::18] + 0.01]).double()
    features[:, 0] *= 1e5
    labels = torch.cat([LABELS[::9], LABELS[::27], LABELS[::18]])
    weights = torch.linspace(0, 2, len(labels))
    on_cpu, on_cuda = (
        es.MemoryClassifier(class_weight=class_weight)
        .partial_fit(features.to(device), labels.to(device), sample_weight=weights.to(device))
        .head_
        for device in ("cpu", "cuda")
    )
    assert on_cuda.weight.is_cuda
    assert on_cuda.validation_score == pytest.approx(on_cpu.validation_score)
    np.testing.assert_allclose(on_cuda.weight.cpu(), on_cpu.weight, rtol=1e-6)


def test_the_classifier_with_cross_entropy():
    probe = es.MemoryClassifier("cross-entropy", ridge=1.0).fit(FEATURES.cuda(), LABELS.cuda())
    best = LogisticRegression(tol=1e-8, max_iter=1000).fit(truth.wide(FEATURES), LABELS)
    found = probe.predict_proba(FEATURES.cuda()).cpu().numpy()
    assert np.abs(found - best.predict_proba(truth.wide(FEATURES))).max() < 0.01


def test_the_regressor_on_a_subspace():
    subspace = es.PCA(6).fit(FEATURES.cuda()).subspace_
    probe = es.MemoryRegressor(ridge=1.0, subspace=subspace).fit(FEATURES.cuda(), TARGETS.cuda())
    codes = truth.wide(FEATURES) @ truth.pca(FEATURES, 6)[1].T
    weight, bias = truth.ridge(codes, TARGETS, 1)
    found = probe.predict(FEATURES.cuda()).cpu()
    np.testing.assert_allclose(found, codes @ weight.T + bias, atol=1e-3)


def test_the_selected_memory_finds_an_exact_map(launches):
    features, weight = FEATURES.double(), torch.randn(3, 20, dtype=torch.float64)
    probe = es.MemoryRegressor(memory="selected").fit(features.cuda(), (features @ weight.T).cuda())
    np.testing.assert_allclose(probe.coef_.cpu(), weight, atol=1e-9)
    launches.include("panel_kernel", "correct_kernel")


@pytest.mark.parametrize("rounding", [0, 2**-52])
@pytest.mark.parametrize("batch", [25, 50])
def test_the_selected_memory_under_a_half_life_picks_as_the_cpu_does(batch, rounding, launches):
    """On noisy targets another sample gives another head, so no pick may hang on a last bit.

    The stand-in rounds as the CPU does. `rounding` is the difference that a card would make.
    """

    def weight_of(features):
        probe = es.MemoryRegressor(memory="selected", half_life=200)
        for rows, targets in zip(features.split(batch), TARGETS[:300].split(batch), strict=True):
            probe.partial_fit(rows, targets)
        return probe.coef_.cpu()

    features = FEATURES[:300].double()
    found = weight_of(features.cuda() * (1 + rounding))
    np.testing.assert_allclose(found, weight_of(features), atol=1e-6)
    launches.include("panel_kernel")


def test_the_classifier_scores_cuda_tensors():
    probe = es.MemoryClassifier(ridge=1.0).fit(FEATURES.cuda(), LABELS.cuda())
    right = (FEATURES.numpy() @ WEIGHT.T + BIAS).argmax(1) == LABELS.numpy()
    assert probe.score(FEATURES.cuda(), LABELS.cuda()) == pytest.approx(right.mean())


def test_the_regressor_scores_cuda_tensors():
    probe = es.MemoryRegressor(ridge=1.0).fit(FEATURES.cuda(), TARGETS.cuda())
    weight, bias = truth.ridge(FEATURES, TARGETS, 1)
    errors = truth.wide(TARGETS) - truth.wide(FEATURES) @ weight.T - bias
    explained = 1 - np.mean(errors.var(0) / truth.wide(TARGETS).var(0))
    assert probe.score(FEATURES.cuda(), TARGETS.cuda()) == pytest.approx(explained, abs=1e-5)


def test_classes_may_be_a_cuda_tensor():
    probe = es.MemoryClassifier(ridge=1.0)
    probe.partial_fit(FEATURES.cuda(), LABELS.cuda(), classes=torch.arange(5).cuda())
    assert probe.classes_.tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(probe.coef_.cpu()[:4], WEIGHT, atol=1e-9)


@pytest.mark.parametrize(("before", "after"), MOVES)
def test_torch_refuses_to_mix_devices(before, after):
    """So the tests below have something to withstand."""
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat([FEATURES.to(before), FEATURES.to(after)])


@pytest.mark.parametrize(("before", "after"), MOVES)
@pytest.mark.parametrize("method", ["sketch", "exact"])
def test_pca_takes_rows_that_change_device(before, after, method):
    """Each device has a large batch, and a small one that is only held."""
    pca, batches = es.PCA(4, method=method), ROWS.split([4490, 10, 10, 4490])
    for batch, device in zip(batches, [before, before, after, after], strict=True):
        pca.partial_fit(batch.to(device))
    assert pca.n_samples_ == len(ROWS)
    assert truth.excess(pca.components_.cpu(), ROWS) < 1e-3


@pytest.mark.parametrize(("before", "after"), MOVES)
def test_a_head_takes_rows_that_change_device(before, after):
    probe = es.MemoryClassifier(ridge=1.0)
    for rows, device in zip(torch.arange(1500).chunk(2), [before, after], strict=True):
        probe.partial_fit(FEATURES[rows].to(device), LABELS[rows].to(device))
        assert probe.coef_.device == torch.device(device)
    np.testing.assert_allclose(probe.coef_.cpu(), WEIGHT, atol=1e-9)


@pytest.mark.parametrize(("before", "after"), MOVES)
def test_cross_entropy_takes_rows_that_change_device(before, after):
    order = torch.randperm(1500)

    def weight_on(*devices):
        probe = es.MemoryClassifier("cross-entropy", ridge=1.0)
        for rows, device in zip(order.chunk(10), devices * 5, strict=True):
            probe.partial_fit(FEATURES[rows].to(device), LABELS[rows].to(device))
        return probe.coef_.cpu()

    np.testing.assert_allclose(weight_on(before, after), weight_on("cpu", "cpu"), atol=1e-4)


@pytest.mark.parametrize(("before", "after"), MOVES)
def test_the_selected_memory_takes_rows_that_change_device(before, after):
    probe, weight = es.MemoryRegressor(memory="selected"), torch.randn(3, 20, dtype=torch.float64)
    batches = FEATURES[:36].double().chunk(3)  # the last adds no sample
    for features, device in zip(batches, [before, after, before], strict=True):
        probe.partial_fit(features.to(device), (features @ weight.T).to(device))
        assert probe.coef_.device == torch.device(device)
    np.testing.assert_allclose(probe.coef_.cpu(), weight, atol=1e-9)


@pytest.mark.usefixtures("tf32")
class TestUnderTF32:
    def test_an_unguarded_product_is_rounded(self):
        """So the tests below have something to withstand."""
        product = (ROWS[:512].cuda() @ ROWS[:512].cuda().T).cpu()
        error = np.abs(product.numpy() - truth.wide(ROWS[:512]) @ truth.wide(ROWS[:512]).T).max()
        assert 1e-3 < error < 1e-1

    def test_ill_conditioned_rows(self, launches):
        variances = np.r_[np.logspace(8, 0, 24), np.logspace(0, -1, 104)]
        rows = truth.spectrum_rows(16384, variances).float()
        pca = es.PCA(24, method="sketch").partial_fit(rows.cuda())
        assert truth.excess(pca.components_.cpu(), rows) < 1e-3
        assert (truth.wide(pca.explained_variance_.cpu()) < 1.001 * truth.pca(rows, 24)[0]).all()
        launches.include("centre_kernel")

    @pytest.mark.parametrize("method", ["sketch", "auto", "exact"])
    def test_pca(self, method):
        rows = ROWS[:2000, :100]
        pca = es.PCA(4, method=method).fit(rows.cuda())
        components = pca.components_.cpu()
        assert truth.excess(components, rows) < 5e-4
        measured = truth.variances_along(components, rows)
        np.testing.assert_allclose(pca.explained_variance_.cpu(), measured, rtol=2e-6)
        assert torch.get_float32_matmul_precision() == "high"

    def test_transform(self):
        pca = es.PCA(4).fit(ROWS)
        basis, mean = truth.wide(pca.components_), truth.wide(pca.mean_)
        codes = pca.transform(ROWS.cuda())
        np.testing.assert_allclose(codes.cpu(), (truth.wide(ROWS) - mean) @ basis.T, atol=1e-5)
        rows = pca.inverse_transform(codes).cpu()
        np.testing.assert_allclose(rows, truth.wide(codes.cpu()) @ basis + mean, atol=1e-5)

    def test_a_head(self):
        probe = es.MemoryClassifier(ridge=1.0).fit(FEATURES.cuda(), LABELS.cuda())
        np.testing.assert_allclose(probe.coef_.cpu(), WEIGHT, atol=1e-9)
        scores = probe.decision_function(FEATURES.cuda()).cpu()
        np.testing.assert_allclose(scores, FEATURES.numpy() @ WEIGHT.T + BIAS, atol=1e-5)
