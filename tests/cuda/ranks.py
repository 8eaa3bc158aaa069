"""Run under torchrun with two ranks, by `test_training.py`. With one card, they share it."""

import os

import torch
import torch.distributed as dist

import eigenstream as es
from tests import truth

RANK = int(os.environ["RANK"])
HALVES = truth.decaying_rows(1024, 200), 2 * truth.decaying_rows(1024, 200, seed=1).roll(7, 1)


def main():
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    dist.init_process_group("gloo")
    layer = es.Projection.live(200, 2, "reconstruct", half_life=1e6).cuda()
    for step in range(1, 16):
        layer(HALVES[RANK].cuda().requires_grad_()).sum().backward()
        assert layer.sync() == step
        bases = [None, None]
        dist.all_gather_object(bases, layer.basis.cpu())
        assert torch.equal(*bases)
    assert layer.basis.device == torch.device("cuda", torch.cuda.current_device())
    assert truth.excess(layer.basis.cpu(), torch.cat(HALVES)) < 1e-3
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
