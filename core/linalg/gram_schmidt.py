"""Blocked Modified Gram-Schmidt that carries targets along, and the correction built on it.

Carrying the targets as extra columns is Björck's (1967) stable way to solve least squares by MGS.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.devices import has_kernels

EPSILON = 3e-7  # residuals below this share of the largest row are rounding in float32 data
PANEL = 32  # rows at a time: a panel's Gram matrix fits one GPU block's registers
DECAY = 1e-2  # a row that keeps less of its squared length, and so loses digits, waits a panel


@dataclass(frozen=True)
class Orthogonalised:
    """What `orthogonalise` makes of some rows and their targets."""

    basis: Tensor  # Q: r orthonormal rows
    targets: Tensor  # T: the targets after the same steps, so that Q·B = T if rows·B = targets
    picked: Tensor  # the r rows that were accepted, in order


def orthogonalise(rows: Tensor, targets: Tensor, epsilon: float = EPSILON) -> Orthogonalised:
    """Accept rows greedily, longest residual first, while it exceeds ε times the longest row."""
    width = rows.shape[1]
    work = torch.cat([rows, targets], 1).double()
    done = work.new_empty(min(len(rows), width), work.shape[1])
    index = torch.arange(len(rows), device=rows.device)
    picked, rank, floor = [index[:0]], 0, None
    while len(work) and rank < width:
        lengths = torch.linalg.vector_norm(work[:, :width], dim=1)
        longest, chosen = lengths.topk(min(PANEL, len(work), width - rank))
        floor = epsilon * float(longest[0]) if floor is None else floor
        if not float(longest[0]) > floor:
            break
        panel = _without(work[chosen], done[:rank], width)  # the reorthogonalisation
        panel, order = _orthogonalise_panel(panel, width, floor)
        done[rank : rank + len(order)] = panel
        rank += len(order)
        picked.append(index[chosen[order]])
        left = lengths > floor
        left[chosen[order] if len(order) else chosen] = False
        work, index = _without(work[left], panel, width), index[left]
    return Orthogonalised(done[:rank, :width], done[:rank, width:], torch.cat(picked))


def _without(work: Tensor, accepted: Tensor, width: int) -> Tensor:
    return work.addmm_(work[:, :width] @ accepted[:, :width].T, accepted, alpha=-1)


def _orthogonalise_panel(panel: Tensor, width: int, floor: float) -> tuple[Tensor, Tensor]:
    if has_kernels(panel.device):
        from eigenstream.core.kernels.head import fused_panel

        return fused_panel(panel, width, floor)
    return eliminate(panel, width, floor)


def eliminate(panel: Tensor, width: int, floor: float) -> tuple[Tensor, Tensor]:
    """Pivoted MGS within a panel. Returns the accepted rows and their places in the panel.

    The steps run on the panel's small Gram matrix, and are then applied in one product.
    """
    size = len(panel)
    gram = panel[:, :width] @ panel[:, :width].T
    least = (DECAY * gram.diagonal()).clamp_min(floor**2)
    state = torch.cat([gram, torch.eye(size).to(gram)], 1)
    residual = state.diagonal()
    steps, order = [], []
    for _ in range(size):
        length, pivot = (residual * (residual > least)).max(0)
        if not length > 0:
            break
        order.append(int(pivot))
        steps.append(state[order[-1]] * length.rsqrt())
        state.addr_(steps[-1][:size], steps[-1], alpha=-1)
    taken = torch.stack(steps)[:, size:] if steps else state[:0, size:]
    return taken @ panel, torch.tensor(order, dtype=torch.long, device=panel.device)


def correct(weight: Tensor, basis: Tensor, targets: Tensor, gain: float) -> Tensor:
    """B + γ·Q(T − QᵀB), for a weight laid out like `nn.Linear`'s.

    The error shrinks by |1 − γ| along every row of the basis, and nothing else moves.
    """
    if has_kernels(weight.device) and len(basis):
        from eigenstream.core.kernels.head import fused_correct

        return fused_correct(weight, basis, targets, gain)
    return weight.addmm(targets.T - weight @ basis.T, basis, alpha=gain)
