"""Random numbers from a CUDA generator, which `guard.cpp` gives only a seed and an offset."""

import random

import torch


def check(generator):
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def for_one_draw(generator):
    """A host generator. As on a card, its numbers are not those of the CPU's with that seed."""
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator().manual_seed(random.Random(f"{seed} {offset}").getrandbits(63))
