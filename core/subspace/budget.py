"""Sharing a total rank among subspaces."""

from collections.abc import Sequence

import torch

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.result import Subspace


def allot(subspaces: Sequence[Subspace], total: int) -> list[int]:
    """Ranks of one or more that add up to `total`, and keep the largest mean share of variance.

    Shares, unlike variances, do not depend on a layer's scale, which the next layer's weights
    absorb. They fall within a subspace, so the best choice is simply the largest of them all.
    """
    # Each first component is given, and one with no variance is never worth a rank.
    offers = [subspace.explained_variance_ratio[1 : subspace.rank].cpu() for subspace in subspaces]
    least, most = len(offers), len(offers) + sum(map(len, offers))
    if total < least:
        raise InputError(f"a total of {total} cannot give each of {least} streams a rank of one")
    if total > most:
        raise InputError(
            f"a total of {total} is above the {most} components that hold variance; "
            "fit a higher rank"
        )
    owners = torch.repeat_interleave(torch.tensor([len(shares) for shares in offers]))
    taken = torch.cat(offers).argsort(descending=True, stable=True)[: total - least]
    return (1 + owners[taken].bincount(minlength=least)).tolist()
