"""Every kernel against float64 torch. These run on a GPU if there is one.

Otherwise they need TRITON_INTERPRET=1 before Triton is imported, so `test_kernels.py` runs them
in a process of their own. The interpreter cannot multiply bfloat16, and hides TF32's error.
"""

import pytest
import torch

from eigenstream.core.kernels import head, update
from eigenstream.core.kernels.scan import fused_scan
from eigenstream.core.linalg import gram_schmidt, polar
from eigenstream.core.subspace.scan import blocked_scan
from tests.standin.interpreter import allow_runtime_bounds
from tests.truth import spectrum_rows

allow_runtime_bounds()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
on_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def error(found, true):
    return float((found.double().cpu() - true.double()).norm() / true.double().norm())


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize(("count", "width", "rank"), [(1, 1, 1), (70, 33, 5), (130, 200, 137)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize(
    ("products", "tolerance"),
    [(torch.float32, 1e-5), pytest.param(torch.bfloat16, 1e-2, marks=on_gpu)],
)
def test_scan(count, width, rank, dtype, products, tolerance):
    rows = (normal(width, count) * 9 + 100).to(dtype).T  # not contiguous
    shift, test_matrix = torch.full((width,), 99.5), normal(rank, width, seed=1).to(products)
    found = fused_scan(rows.to(DEVICE), None, shift.to(DEVICE), test_matrix.to(DEVICE))
    true = blocked_scan(rows.double(), shift, test_matrix.double())
    assert (found.count, found.dropped) == (count, 0)
    assert found.energy == pytest.approx(true.energy, rel=1e-5)
    assert error(found.total, true.total) < 1e-5
    for name in ("code_total", "code_gram", "cross"):
        assert error(getattr(found, name), getattr(true, name)) < tolerance


@pytest.mark.filterwarnings("ignore:invalid value")
def test_scan_masks_rows_and_counts_the_non_finite_ones():
    rows, test_matrix, shift = (
        normal(100, 70).float(),
        normal(9, 70, seed=1).float(),
        torch.zeros(70),
    )
    keep, test_matrix = torch.arange(100) % 5 > 0, test_matrix / 70**0.5
    rows[~keep], rows[1, 69], rows[99, 0] = torch.nan, torch.nan, -torch.inf
    found = fused_scan(*(x.to(DEVICE) for x in (rows, keep, shift, test_matrix)))
    true = blocked_scan(rows[keep].double(), shift, test_matrix.double())
    assert (found.count, found.dropped) == (true.count, true.dropped) == (78, 2)
    assert error(found.cross, true.cross) < 1e-5
    assert error(found.total, true.total) < 1e-5
    assert found.unseen / true.unseen == pytest.approx(1, abs=1e-5)


@on_gpu
def test_scan_reaches_past_two_to_the_31_elements():
    rows = torch.zeros(2**19 + 64, 4096, dtype=torch.bfloat16, device=DEVICE)
    rows[-64:] = tail = normal(64, 4096).bfloat16()
    test_matrix, shift = normal(16, 4096, seed=1).float(), torch.zeros(4096)
    found = fused_scan(rows, None, shift.to(DEVICE), test_matrix.to(DEVICE))
    assert error(found.cross, blocked_scan(tail.double(), shift, test_matrix.double()).cross) < 1e-5


@pytest.mark.parametrize(
    ("width", "rank", "condition"), [(7, 1, 10.0), (300, 33, 10.0), (300, 33, 1e8), (90, 66, 1e3)]
)
def test_summary_update(width, rank, condition):
    stack = spectrum_rows(150, condition ** -torch.linspace(0, 1, width))
    factors = [(0.25, stack[:50]), (0.75, stack[50:])]
    covariance = sum(share * rows.T @ rows for share, rows in factors)
    basis = polar.starting_basis(rank, width)
    fused = update.FusedUpdate(0.5)
    for _ in range(2):  # on a GPU, the second is a replay
        on_device = [(share, rows.to(DEVICE)) for share, rows in factors]
        found, gram = fused.summary_step(basis.to(DEVICE), on_device, float(covariance.trace()))
        assert error(gram, basis @ covariance @ basis.T) < 1e-5
        true = polar.summary_step(basis.float(), (basis @ covariance).float(), 0.5)
        assert error(found, true) < 1e-3
        assert polar.defect(found) < 1e-5
        basis = polar.polar(true.double())


@pytest.mark.parametrize("step", [1e-3, 1.0, 1e30])
def test_plain_update(step):
    basis, shares = polar.starting_basis(20, 90), (0.3, 0.7)
    gradients = [
        (share, normal(20, 90, seed=seed + 1).float()) for seed, share in enumerate(shares)
    ]
    on_device = [(share, gradient.to(DEVICE)) for share, gradient in gradients]
    found = update.FusedUpdate(step).plain_step(basis.to(DEVICE), on_device, 1.0)
    true = polar.plain_step(basis, sum(share * g.double() for share, g in gradients), step)
    assert error(found, true) < 1e-5


def test_polar_stays_finite_on_rank_deficient_rows():
    rows = (normal(12, 3) @ normal(3, 50, seed=1)).float()
    assert update.polar(rows.to(DEVICE)).isfinite().all()


@pytest.mark.parametrize(("size", "width", "rank"), [(1, 3, 1), (64, 90, 64), (21, 45, 9)])
def test_panel(size, width, rank):
    panel = normal(size, rank) @ normal(rank, width, seed=1)
    gram, floor = panel @ panel.T, panel.new_tensor(1e-6)
    found, order, count = head.fused_eliminate(gram.to(DEVICE), floor.to(DEVICE))
    true, true_order, true_count = gram_schmidt.eliminate(gram, floor)
    assert (order.tolist(), int(count)) == (true_order.tolist(), int(true_count))
    assert error(found[: len(true)], true) < 1e-10
    assert not found[len(true) :].any()


def test_correction():
    weight, basis, targets = normal(35, 70), polar.starting_basis(41, 70), normal(41, 35, seed=2)
    found = head.fused_correct(*(x.to(DEVICE) for x in (weight, basis, targets)), 0.3)
    assert error(found, weight + 0.3 * (targets.T - weight @ basis.T) @ basis) < 1e-13
