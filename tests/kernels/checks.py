"""Every kernel against float64 torch. These run on a GPU if there is one.

Otherwise they need TRITON_INTERPRET=1 before Triton is imported, so `test_kernels.py` runs them
in a process of their own. The interpreter cannot multiply bfloat16, and hides TF32's error.
"""

import pytest
import torch

from eigenstream.core.kernels import head, update
from eigenstream.core.kernels.codes import fused_codes
from eigenstream.core.kernels.scan import fused_centred
from eigenstream.core.linalg import gram_schmidt, polar
from tests.standin.interpreter import allow_runtime_bounds
from tests.truth import spectrum_rows

allow_runtime_bounds()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
on_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def error(found, true):
    return float((found.double().cpu() - true.double()).norm() / true.double().norm())


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("shape", [(1, 1), (70, 33), (35, 600), (21, 3, 40)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize(("products", "tolerance"), [(torch.float32, 1e-7), (torch.bfloat16, 8e-3)])
def test_centring(shape, dtype, products, tolerance):
    rows = (normal(*shape[::-1]) * 9 + 100).to(dtype).permute(*range(len(shape))[::-1])
    shift = (normal(*shape[1:], seed=1) + 90).float()
    block, squares, total = fused_centred(rows.to(DEVICE), None, shift.to(DEVICE), products)
    true = (rows.double() - shift).movedim(0, -2)
    assert (block.shape, block.dtype) == (true.shape, products)
    assert error(block, true) < tolerance
    assert error(squares, true.square().sum(-1)) < 1e-6
    assert error(total, true.sum(-2)) < 1e-6


@pytest.mark.filterwarnings("ignore:invalid value")
def test_centring_hides_masked_rows_and_shows_other_non_finite_ones():
    rows, keep = normal(100, 70).float(), torch.arange(100) % 5 > 0
    rows[~keep], rows[1, 69], rows[99, 0] = torch.nan, torch.nan, -torch.inf
    given = (x.to(DEVICE) for x in (rows, keep, torch.ones(70)))
    block, squares, total = (x.cpu() for x in fused_centred(*given, torch.float32))
    assert not block[~keep].any()
    assert not squares[~keep].any()
    assert (~squares.isfinite()).nonzero().flatten().tolist() == [1, 99]
    assert error(total[1:69], (rows[keep].double() - 1).sum(0)[1:69]) < 1e-6


@on_gpu
def test_centring_reaches_past_two_to_the_31_elements():
    rows = torch.zeros(2**19 + 64, 4096, dtype=torch.bfloat16, device=DEVICE)
    rows[-64:] = tail = normal(64, 4096).bfloat16()
    block, _, total = fused_centred(rows, None, torch.zeros(4096, device=DEVICE), torch.bfloat16)
    assert torch.equal(block[-64:].cpu(), tail)
    assert error(total, tail.double().sum(0)) < 1e-6


@pytest.mark.parametrize(("count", "width", "rank"), [(1, 1, 1), (130, 300, 5), (9, 4096, 70)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_codes(count, width, rank, dtype):
    rows = (normal(2 * count, width) * 9 + 100).to(dtype)
    mean, basis = (normal(width, seed=1) + 90).float(), normal(rank, width, seed=2).float().abs()
    found = fused_codes(rows.to(DEVICE)[::2], mean.to(DEVICE), basis.to(DEVICE))
    assert error(found, (rows[::2].double() - mean) @ basis.double().T) < 1e-6


@pytest.mark.filterwarnings("ignore:invalid value")
def test_codes_show_the_rows_that_are_not_finite():
    rows = normal(200, 70).float()
    rows[1, 69], rows[199, 0] = torch.nan, -torch.inf
    found = fused_codes(*(x.to(DEVICE) for x in (rows, torch.ones(70), torch.ones(3, 70))))
    assert (~found.isfinite()).any(1).nonzero().flatten().tolist() == [1, 199]


@pytest.mark.parametrize(
    ("width", "rank", "condition"), [(7, 1, 10.0), (300, 33, 10.0), (300, 33, 1e8), (90, 66, 1e3)]
)
def test_summary_update(width, rank, condition):
    stack = spectrum_rows(150, condition ** -torch.linspace(0, 1, width))
    covariance = stack.T @ stack / stack.square().sum()
    basis = polar.starting_basis(rank, width)
    fused = update.FusedUpdate(0.5)
    for _ in range(2):  # on a GPU, the second is a replay
        found = fused.summary_step(basis.to(DEVICE), (basis @ covariance).to(DEVICE))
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
