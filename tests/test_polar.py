import numpy as np
import pytest
import torch

from eigenstream.core.accumulator import Batch
from eigenstream.core.linalg import polar
from eigenstream.core.method import Contribution, age_weight
from eigenstream.core.subspace.methods import PlainRule
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.subspace.tracking import LiveBasis
from tests import truth
from tests.messages import summary_rule


def followed(rule, summaries, steps, live=None):
    for _ in range(steps):
        live = rule.step({str(i): Contribution(part) for i, part in enumerate(summaries)}, live)
    return live


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
@pytest.mark.parametrize("step", [1e-6, 1.0, 1e12, 1e300])
@pytest.mark.parametrize("rank_of_gradient", [0, 1, 64])
def test_polar_stays_orthonormal(dtype, limit, step, rank_of_gradient):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(n, rank_of_gradient, generator=generator) for n in (64, 768))
    moved = polar.plain_step(polar.starting_basis(64, 768), (left @ right.T).double(), step)
    found = truth.wide(moved.to(dtype))
    assert np.linalg.norm(found @ found.T - np.eye(64)) < limit


def test_polar_is_the_nearest_orthonormal_matrix():
    rows = truth.spectrum_rows(5, np.ones(20))
    values, vectors = np.linalg.eigh((rows @ rows.T).numpy())
    np.testing.assert_allclose(polar.polar(rows), vectors / values**0.5 @ vectors.T @ rows.numpy())


@pytest.mark.parametrize("step", [1e-3, 0.03, 0.3, 1.0, 10.0])
def test_plain_rule_shrinks_the_tangent_by_the_known_ratio(step):
    first, second = 3.0, 1.25
    rotation = polar.starting_basis(2, 6)
    signs = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]], dtype=torch.float64)
    rows = signs * torch.tensor([first, second], dtype=torch.float64).sqrt() @ rotation
    rule = PlainRule(SubspaceOptions(1, rule="plain", step=step).resolve(6, torch.float64))
    start = (0.6 * rotation[:1] + 0.8 * rotation[1:], torch.zeros(6, dtype=torch.float64))
    worker, live = rule.accumulator(), LiveBasis(0, *start, torch.eye(1))
    for _ in range(4):
        before = (live.basis @ rotation.T)[0]
        worker.add(Batch(rows), live)
        live = rule.step({"": Contribution(worker.snapshot(), gradient=worker.gradient)}, live)
        after = (live.basis @ rotation.T)[0]
        ratio = float(after[1] / after[0] / (before[1] / before[0]))
        assert ratio == pytest.approx((1 + 2 * step * second) / (1 + 2 * step * first), abs=1e-12)


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize("center", [True, False])
def test_summary_rule_converges_at_any_scale(scale, center):
    rows = truth.decaying_rows(60, 80) * scale
    parts = [Summary.of(half) for half in (rows[:20] + scale, rows[20:])]
    parts = [Summary(**vars(part) | {"matrix": part.matrix.float()}) for part in parts]
    live = followed(summary_rule(80, 4, center=center), parts, 150)
    assert truth.excess(live.basis, torch.cat([rows[:20] + scale, rows[20:]]), center) < 1e-5
    assert polar.defect(live.basis) < 1e-5


def test_live_basis_escapes_a_direction_at_right_angles():
    rows = torch.zeros(40, 9, dtype=torch.float64)
    rows[:20, :2], rows[20:, 8] = truth.spectrum_rows(20, [1, 1]), 7 * (-1) ** torch.arange(20)
    start = LiveBasis(0, torch.eye(9)[:1], torch.zeros(9), torch.eye(1))
    parts = [Summary.of(rows[:20]), Summary.of(rows[20:])]
    live = followed(summary_rule(9, 1, center=False), parts, 16, start)
    assert abs(live.basis[0, 8]) > 0.999


def test_age_weights():
    assert [age_weight(age, 100, 250) for age in (0, 100, 200, 251)] == [1, 0.5, 0.25, 0]
    assert age_weight(1e18, None) == 1
