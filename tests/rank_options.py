"""Run under torchrun with two ranks, by `test_rank_options.py`."""

import os
import weakref
from datetime import timedelta
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import eigenstream as es
from tests import truth

RANK = int(os.environ["RANK"])
STEPS, BATCH, HALF_LIFE = 12, 100, 800
OWN_ROWS = truth.decaying_rows(400 + 100 * RANK, 10, seed=RANK).roll(3 * RANK, 1)


def attach_alone():
    with es.attach(model := nn.Sequential(nn.Identity()), "0", 3, pool_ranks=False) as tap:
        model(OWN_ROWS)
    found = tap.result()["0"]
    assert found.count == len(OWN_ROWS)
    assert truth.distance(found.components, truth.pca(OWN_ROWS, 3)[1]) < 1e-5


def projection_alone():
    layer = es.Projection.live(10, 3, pool_ranks=False)
    for _ in range(40):
        layer(OWN_ROWS)
        layer.sync()
    assert truth.distance(layer.basis, truth.pca(OWN_ROWS, 3)[1]) < 1e-3


def correction_alone():
    head, targets = nn.Linear(10, 2), OWN_ROWS[:, :2] * OWN_ROWS[:, 2:4]
    with es.MemoryCorrection(head, ridge=1.0, pool_ranks=False) as correction:
        head(OWN_ROWS)
        correction.step(targets)
        correction.flush()
    np.testing.assert_allclose(
        head.weight.detach(), truth.ridge(OWN_ROWS, targets, 1)[0], atol=1e-6
    )


def batch(step, rank):
    """Rows near a plane that turns and moves with each step, and differs a little by rank."""
    planes = np.random.default_rng(0).standard_normal((3, 2, 10))
    codes = np.random.default_rng([step, rank]).standard_normal((BATCH, 2)) + step / 4
    return torch.from_numpy(
        codes @ (planes[0] + step / 20 * planes[1] + rank / 20 * planes[2])
    ).float()


def assert_faded(basis, mean, ranks, tolerance):
    """A step's rows weigh alike, and halve with each half-life of these ranks' later rows."""
    rows = truth.wide(torch.cat([batch(step, rank) for step in range(STEPS) for rank in ranks]))
    each = BATCH * len(ranks)
    weights = np.repeat(0.5 ** (np.arange(STEPS)[::-1] * each / HALF_LIFE), each)
    variances, directions = np.linalg.eigh(np.cov(rows.T, aweights=weights, bias=True))
    np.testing.assert_allclose(mean, np.average(rows, 0, weights), atol=1e-5)
    assert truth.distance(basis, directions.T[-2:]) < tolerance
    return variances[::-1][:2]


def attach_fades(ranks, **options):
    model = nn.Sequential(nn.Identity())
    with es.attach(model, "0", 2, half_life=HALF_LIFE, **options) as tap:
        for step in range(STEPS):
            model(batch(step, RANK))
    found = tap.result()["0"]
    variances = assert_faded(found.components, found.mean, ranks, 1e-5)
    np.testing.assert_allclose(found.explained_variance, variances, rtol=2e-3)


def projection_fades(ranks, **options):
    layer = es.Projection.live(10, 2, half_life=HALF_LIFE, **options)
    for step in range(STEPS):
        layer(batch(step, RANK))
        layer.sync()
    assert_faded(layer.basis, layer.mean, ranks, 0.03)  # one step a sync leaves it a little behind


def unequal_ranks_get_their_due():
    """One channel is the rank and the other the age in steps, so the mean tells both."""
    sizes, ages = (90, 10), np.arange(400)[::-1]
    model = nn.Sequential(layer := es.Projection.live(2, 1, half_life=HALF_LIFE))
    with es.attach(model, "0", 1, on="input", half_life=HALF_LIFE) as tap:
        for age in ages:
            model(torch.tensor([RANK, float(age)]).expand(sizes[RANK], 2))
            layer.sync()
    due = 0.1, np.average(ages, weights=0.5 ** (ages * sum(sizes) / HALF_LIFE))
    np.testing.assert_allclose(layer.mean, due, rtol=0.02)
    np.testing.assert_allclose(tap.result()["0:input"].mean, due, rtol=0.05)


def the_group_goes_with_torchs_own():
    """Threads of a group that is still there at exit abort the process about half of the time."""
    made, make = [], dist.new_group

    def new_group(**how):
        made.append(weakref.ref(group := make(**how)))
        return group

    with mock.patch.object(dist, "new_group", new_group):
        (layer := es.Projection.live(10, 2))(OWN_ROWS)
        assert [layer.sync(), layer.sync(), len(made)] == [1, 1, 1]
    dist.destroy_process_group()
    assert made[0]() is None


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    for turn in range(2):
        if turn == RANK:  # the other rank is at the barrier, so a collective call would fail
            attach_alone()
            projection_alone()
            correction_alone()
            attach_fades([RANK], pool_ranks=False)
            projection_fades([RANK], pool_ranks=False)
        dist.barrier()
    attach_fades([0, 1])
    projection_fades([0, 1])
    unequal_ranks_get_their_due()
    the_group_goes_with_torchs_own()


if __name__ == "__main__":
    main()
