"""Many workers' sketches, solved by iteration, against a float64 eigensolve of the same stack."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from eigenstream.core.accumulator import Batch
from eigenstream.core.linalg import krylov
from eigenstream.core.method import Contribution, StreamState
from eigenstream.core.subspace import pooling
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.core.subspace.summary import Summary
from tests import truth

WIDTH, RANK, WORKERS, EACH = 320, 8, 12, 400
FALLING = np.arange(1.0, WIDTH + 1) ** -1.0


def rule(dtype=torch.float32, rank=RANK, **options):
    return SummaryRule(SubspaceOptions(rank, method="sketch", **options).resolve(WIDTH, dtype))


def sketch(rows, seed=0):
    (accumulator := rule(rows.dtype).accumulator(seed)).add(Batch(rows))
    return accumulator.snapshot()


def shards(variances=FALLING, unlike=0.0):
    chance = np.random.default_rng(0)
    own = (variances * np.exp(unlike * chance.standard_normal(WIDTH)) for _ in range(WORKERS))
    return [truth.spectrum_rows(EACH, each, seed) for seed, each in enumerate(own)]


def sketches(rows, dtype=torch.float32):
    return [sketch(each.to(dtype), seed) for seed, each in enumerate(rows)]


@cache
def usual():
    return sketches([rows + 0.3 for rows in shards()])


def state(parts, method=None, clock=0):
    held = {
        str(number): part if isinstance(part, Contribution) else Contribution(part)
        for number, part in enumerate(parts)
    }
    return StreamState("data", method or rule(), held, clock)


def solved(parts, method=None, start=None, clock=0):
    return state(parts, method, clock).solve_from(start)[0]


def check(parts, method=None, start=None, ages=None):
    """Without lost rows, the answer is the leading eigenpairs of the pooled FᵀF."""
    method, parts = method or rule(), [replace(part, lost=None) for part in parts]
    ages = ages or [0] * len(parts)
    aged = [Contribution(part, max(ages) - age) for part, age in zip(parts, ages, strict=True)]
    found = solved(aged, method, start, max(ages))
    weights = np.array([p.weight for p in parts]) * 0.5 ** (
        np.array(ages) / (method.settings.half_life or 1)
    )
    shares, means = weights / weights.sum(), np.stack([truth.wide(p.mean) for p in parts])
    means -= shares @ means * method.settings.center
    own = [np.vstack([truth.wide(p.matrix), mean]) for p, mean in zip(parts, means, strict=True)]
    stack = np.vstack([share**0.5 * rows for share, rows in zip(shares, own, strict=True)])
    values = np.linalg.svd(stack, compute_uv=False) ** 2
    basis = np.linalg.qr(truth.wide(found.components).T).Q
    left_out = np.square(stack - stack @ basis @ basis.T).sum()
    assert left_out / values[basis.shape[1] :].sum() - 1 < 1e-3
    np.testing.assert_allclose(found.explained_variance, values[: basis.shape[1]], rtol=6e-3)
    return found


@pytest.fixture
def passes(monkeypatch):
    """The heights of the products with the stack. No eigensolve of the stack is allowed."""
    heights, codes = [], krylov.Stack.codes
    monkeypatch.setattr(krylov.Stack, "codes", lambda s, v: heights.append(len(v)) or codes(s, v))
    monkeypatch.delattr(pooling, "pool_within")
    return heights


@pytest.mark.parametrize("unlike", [0, 1])
@pytest.mark.parametrize("power", [0, 0.3, 1, 2, 6])
def test_any_spectrum_and_unlike_workers(passes, power, unlike):
    check(sketches(shards(FALLING**power, unlike)))


def test_like_workers_take_few_passes_however_many_there_are(passes):
    for copies in (1, 20):
        passes.clear()
        check(usual() * copies)
        assert len(passes) <= 3


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [*((torch.float32, s) for s in (1e-20, 1e15)), *((torch.float64, s) for s in (1e-99, 1e99))],
)
def test_any_scale(passes, dtype, scale):
    check(sketches([rows * scale for rows in shards()], dtype), rule(dtype))


def test_a_few_huge_directions(passes):
    check(sketches(shards(FALLING * np.where(np.arange(WIDTH) < 2, 1e6, 1))))


def test_options(passes):
    assert not check(usual(), rule(center=False)).mean.any()
    assert 1 < len(check(usual(), rule(share=0.3)).components) < RANK
    unlike = sketches(shards(unlike=1))
    check(unlike, rule(half_life=100), ages=[*range(0, 550, 50), 50_000])


@pytest.mark.parametrize("strength", [1.05, 1.3, 3])
@pytest.mark.parametrize("holders", [1, WORKERS - 1])
def test_a_direction_at_right_angles_to_the_start_is_found(passes, strength, holders):
    """Neither the last answer nor the heaviest worker has any of it."""
    blind = [replace(p, matrix=p.matrix * (torch.arange(WIDTH) > 0)) for p in usual()]
    blind = [replace(p, mean=p.mean * 0, lost=None) for p in blind]
    last, warm = state(blind).solve_from(None)
    added = strength * float(last.explained_variance[-1]) * WORKERS / holders
    row = torch.eye(WIDTH)[:1] * added**0.5
    late = [
        replace(p, matrix=torch.cat([p.matrix[:-1], row]), variance=p.variance + added)
        for p in blind[-holders:]
    ]
    for start in (None, warm):
        found = check([*blind[:-holders], *late], start=start)
        assert found.components[:, 0].square().sum() > 0.9


def test_the_last_answer_saves_passes_and_may_be_about_other_rows(passes):
    parts = sketches(shards(FALLING**0.5, unlike=0.5))
    start, cold = state(parts[:-1]).solve_from(None)[1], len(passes)
    check(parts, start=start)
    assert len(passes) - cold < cold
    check([replace(p, matrix=p.matrix.flip(1)) for p in parts], start=start)


def test_a_heaviest_worker_with_nothing_to_show(passes):
    constant = replace(Summary.of(torch.zeros(2, WIDTH)), count=1000, weight=1000.0)
    check([replace(constant, matrix=constant.matrix.float()), *usual()])


def test_lost_rows_make_the_variances_true_of_the_rows(passes):
    rows = shards(FALLING**0.6)
    parts = sketches(rows)
    found, bare = solved(parts), solved([replace(part, lost=None) for part in parts])
    true = truth.variances_along(found.components, torch.cat(rows))
    np.testing.assert_allclose(found.explained_variance, true, rtol=0.03)
    assert bare.explained_variance[-1] < 0.95 * true[-1]


def test_a_solve_repeats_exactly(passes):
    assert state(usual()).solve().fingerprint == solved(usual()).fingerprint


def test_graded_columns_keep_their_small_variances():
    rows = shards()
    for each in rows:
        each[:, 0] *= 1e9
    found = solved(sketches(rows, torch.float64), rule(torch.float64))
    whole = truth.wide(torch.cat(rows))
    values = np.linalg.svd(whole - whole.mean(0), compute_uv=False)[:RANK] ** 2 / (len(whole) - 1)
    np.testing.assert_allclose(found.explained_variance, values, rtol=0.02)


@pytest.mark.parametrize("rank", [0, 3])
def test_rows_of_a_lower_rank(rank):
    found = solved(sketches(shards(FALLING * (np.arange(WIDTH) < rank))))
    assert found.rank == rank
    np.testing.assert_allclose(found.components @ found.components.T, np.eye(RANK), atol=1e-6)


def test_workers_that_all_lag_past_the_maximum_age_still_give_an_answer():
    first, second = (Summary.of(rows[:5]) for rows in shards()[:2])
    method = rule(half_life=100, max_age=20)
    found = solved([Contribution(first, 400), Contribution(second, 500)], method, clock=900)
    np.testing.assert_allclose(found.mean, second.mean, rtol=1e-6)
