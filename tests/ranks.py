"""Run under torchrun with two ranks, by `test_ranks.py`."""

import os
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import eigenstream as es
from tests import truth
from tests.probing import RIDGE, assert_is_ridge

RANK = int(os.environ["RANK"])
HALVES = truth.decaying_rows(300, 10), truth.decaying_rows(500, 10, seed=1) + 1


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 10))


def pools_every_rank(model, **options):
    with es.attach(model, ["0", "1"], 3, **options) as tap:
        model(HALVES[RANK]).sum().backward()
        assert tap.result().lacking == ""
    found, rows = tap.result()["1"], mlp()[:2](torch.cat(HALVES)).detach()
    assert found.count == 800
    np.testing.assert_allclose(found.explained_variance, truth.pca(rows, 3)[0], rtol=1e-4)
    with pytest.raises(ValueError, match="count twice"):
        es.attach(mlp(), "1", 3).load_state_dict(tap.state_dict() | {"rank": 1 - RANK})


def probes_pool_every_rank(**options):
    """Each rank has classes of its own, and only one has the second stream."""
    model, labels = mlp(), [torch.arange(len(rows)) % 2 + n for n, rows in enumerate(HALVES)]
    layers = ["2", "0"][: 1 + RANK]
    with es.probe(model, layers, ridge=RIDGE, **options) as probes, probes.targets(labels[RANK]):
        model(HALVES[RANK])
    result, rows = probes.result(), mlp()(torch.cat(HALVES)).detach()
    assert_is_ridge(result["2"], rows, torch.cat(labels))
    assert result["0"].count == len(HALVES[1])


def probes_weigh_each_rank(half_life):
    """Rank 1 has three times the rows, at twice the weight, and so six parts in seven."""
    model, weights = nn.Sequential(nn.Identity()), [1.0 + RANK] * (count := 20 + 40 * RANK)
    with es.probe(model, "0", ridge=RIDGE, half_life=half_life) as probes:
        for _ in range(20):
            with probes.targets(torch.randn(count), weights):
                model(torch.full((count, 1), float(RANK)))
    assert float(probes.result()["0"].mean) == pytest.approx(6 / 7, abs=0.01)


def replicas_share_each_version(**options):
    layer = es.Projection.live(20, 3, "reconstruct", half_life=1e4, **options)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*mlp()[:2], layer, nn.Linear(20, 1)))
    while int(layer.version) < 20:
        model(HALVES[RANK]).sum().backward()
        bases = [None, None]
        dist.all_gather_object(bases, (layer.sync(), layer.basis))
        assert bases[0][0] == bases[1][0]
        assert torch.equal(bases[0][1], bases[1][1])
    assert truth.excess(layer.basis, mlp()[:2](torch.cat(HALVES)).detach()) < 0.05
    layer.close()


def main(server):
    pools_every_rank(mlp())  # with no process group
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    pools_every_rank(nn.parallel.DistributedDataParallel(mlp()))
    for _ in range(2):  # the second is a rerun, under the same name
        pools_every_rank(mlp(), server=server, job="attach", worker="w")
    probes_pool_every_rank()
    probes_pool_every_rank(server=server, job="probes")
    probes_weigh_each_rank(None)
    probes_weigh_each_rank(800)
    sharded = mlp()
    for module in (sharded[0], sharded[2], sharded):
        fully_shard(module, mesh=mesh)
    pools_every_rank(sharded)
    pools_every_rank(sharded, server=server, job="attach")

    split = parallelize_module(mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for layer in ("0", "1", es.Layer("2", on="input")):
        with pytest.raises(ValueError, match="tensor-parallel shard"), es.attach(split, layer, 3):
            split(HALVES[0])

    with pytest.raises(ValueError, match="its own head"):
        es.MemoryCorrection(nn.Linear(4, 2))

    replicas_share_each_version()
    replicas_share_each_version(server=server, job="projection")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
