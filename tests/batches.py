"""Padded batches, and checking a tap against the real rows of one."""

import torch

from tests.models import assert_is_pca, learned, recorded

CROSS_KEYS = "decoder.block.0.layer.1.EncDecAttention.k"


def batch(lengths, size=None, left=False):
    """Token ids, with the pad id 0 in the padding, and the flags of the real ones."""
    real = torch.arange(size or max(lengths)) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if left else real
    return torch.randint(3, 39, real.shape, generator=torch.Generator().manual_seed(1)) * real, real


def outputs(model, name, run):
    """A module's rows in one call, with the padding still among them."""
    return recorded(model.get_submodule(name), run)


def check(model, name, run, real, watching=None, **options):
    rows = outputs(model, name, run)[real.flatten()]
    assert_is_pca(learned(watching or model, "" if watching else name, run, **options), rows)
