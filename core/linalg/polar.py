"""The polar step, and the two rules that move a basis with it. Bases are k×d, with unit rows.

It is the polar retraction on the Stiefel manifold, as in Absil, Mahony and Sepulchre (2008).
"""

import torch
from torch import Tensor

from eigenstream.core.linalg.decompose import orthonormal_rows
from eigenstream.core.linalg.draws import noise

GAIN = 0.5  # the summary rule's γ by default: half a power step, which damps stale pushes
# Added to WAWᵀ as a share of its trace, to keep its inverse well above the type's rounding.
FLOOR = {torch.float32: 1e-6, torch.float64: 1e-13}
MAX_DEFECT = 1e-5  # the ‖WWᵀ − I‖ that float32 rounding can explain


def starting_basis(rank: int, width: int) -> Tensor:
    """The same on every process, so that workers can begin before they hear from the server."""
    return orthonormal_rows(noise((rank, width), seed=0).double())


def polar(rows: Tensor) -> Tensor:
    """The nearest orthonormal rows. By SVD, so any scale and any rank give orthonormal ones."""
    wide = rows.double()
    left, _, right = torch.linalg.svd((wide / wide.abs().max().clamp_min(1e-300)).T, False)
    return torch.mm(right.T, left.T).to(rows.dtype)


def plain_step(basis: Tensor, gradient: Tensor, step: float) -> Tensor:
    """polar(W − η·H), divided through so that a huge η cannot overflow."""
    return polar(basis / max(step, 1) - min(step, 1) * gradient)


def summary_step(basis: Tensor, image: Tensor, gain: float) -> Tensor:
    """polar((1 − γ)·W + γ·(WAWᵀ)⁻¹·WA), given the image WA.

    It is written as W plus a move at right angles to W, which makes the floor on the inverse
    shorten the step without shifting its fixed points.
    """
    gram = image @ basis.T
    floor = FLOOR[basis.dtype] * gram.trace() + torch.finfo(basis.dtype).tiny
    floored = gram + floor * torch.eye(len(basis)).to(basis)
    return polar(basis + gain * torch.linalg.solve(floored, image - gram @ basis))


def defect(basis: Tensor) -> float:
    """‖WWᵀ − I‖, in the Frobenius norm."""
    wide = basis.double()
    return float(torch.linalg.matrix_norm(wide @ wide.T - torch.eye(len(wide)).to(wide)))
