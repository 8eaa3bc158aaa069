"""Signed sums of what a sketch leaves out, which make its variances unbiased.

Each discarded row is added, with a random sign, to one of a few *lost* rows L. This is the
CountSketch of Clarkson and Woodruff (2013). In expectation LᵀL is the scatter of all those rows.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from eigenstream.core.linalg.draws import integers
from eigenstream.core.linalg.precision import widest
from eigenstream.core.linalg.products import gram
from eigenstream.core.transfers import numbers

# They give what a variance lacks to about √(2/127), or 13%. With a row for the rows' plain sum
# they fill a GPU's tiles.
LOST_ROWS = 127
_NEIGHBOURS = 4  # components on each side, which lack about as much


def draw_labels(count: int, seed: int, device: torch.device) -> Tensor:
    """Where each row goes: label i adds it to lost row i, and LOST_ROWS + i takes it off."""
    return integers((count,), 2 * LOST_ROWS, seed, device)


def draw_signs(count: int, seed: int, like: Tensor) -> Tensor:
    """Such labels as a count×LOST_ROWS matrix S, so that Sᵀ·rows are the lost rows."""
    return _signs(like.dtype, like.device).index_select(0, draw_labels(count, seed, like.device))


def signed_sums(by_label: Tensor) -> Tensor:
    """The lost rows, from the plain sum of the rows under each label."""
    return by_label[:LOST_ROWS] - by_label[LOST_ROWS:]


def pooled(parts: Tensor, shares: Sequence[float], seed: int) -> Tensor:
    """Several parts' lost rows as one set. The parts may have drawn alike, so each gets signs."""
    factors = _factors(shares, seed, parts.device).view(-1, *(1,) * (parts.ndim - 3), LOST_ROWS, 1)
    return (parts * factors.to(parts)).sum(0)


def pooled_in_turn(parts: Sequence[Tensor], shares: Sequence[float], seed: int) -> Tensor:
    """`pooled`, for more parts than it would do to stack."""
    total = parts[0].new_zeros(parts[0].shape, dtype=widest(parts))
    for part, factors in zip(parts, _factors(shares, seed, total.device).to(total), strict=True):
        total.addcmul_(part, factors)
    return total


def lost_covariance(codes: Tensor) -> Tensor:
    """The k×k covariance that a summary lacks, from the codes of its lost rows.

    Chance would spoil a whitening, through the worst of k variances and through k² correlations.
    So the variances move half way to their neighbours', though by no more than chance explains, and
    the correlations shrink by the share that it explains, as in Ledoit and Wolf (2004).
    """
    covariance, rank = gram(codes.double().T), codes.shape[1]
    variances = covariance.diagonal().clamp_min(1e-300)
    scale, logs = variances.rsqrt(), variances.log()
    near = avg_pool1d(logs[None], 2 * _NEIGHBOURS + 1, 1, _NEIGHBOURS, count_include_pad=False)[0]
    error = math.sqrt(2 / len(codes))
    spread = (logs + ((near - logs) / 2).clamp(-error, error)).div(
        2
    ).exp() * covariance.diagonal().sign()
    correlation = (covariance * scale * scale[:, None]).fill_diagonal_(0)
    chance = rank * (rank - 1) / len(codes) / correlation.square().sum().clamp_min(1e-300)
    return (correlation * (1 - chance).clamp_min(0)).fill_diagonal_(1) * spread * spread[:, None]


def _factors(shares: Sequence[float], seed: int, device: torch.device) -> Tensor:
    signs = integers((len(shares), LOST_ROWS, 1), 2, seed, device)
    roots = numbers([math.sqrt(share) for share in shares], device).view(-1, 1, 1)
    return roots.where(signs > 0, -roots)


@cache
def _signs(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The copy waits, once, so that any stream may read it at any time."""
    identity = torch.eye(LOST_ROWS, dtype=dtype, device="cpu")
    return torch.cat([identity, -identity]).to(device)
