"""Blocked Modified Gram-Schmidt that carries targets along, and the correction built on it.

Carrying the targets as extra columns is Björck's (1967) stable way to solve least squares by MGS.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.devices import has_kernels
from eigenstream.core.transfers import to_device, to_host

EPSILON = 3e-7  # residuals below this share of the largest row are rounding in float32 data
PANEL = 64  # rows at a time: a panel's Gram matrix fits one GPU block's registers
DECAY = 1e-2  # a row that keeps less of its squared length, and so loses digits, waits a panel


@dataclass(frozen=True)
class Orthogonalised:
    """What `orthogonalise` makes of some rows and their targets."""

    basis: Tensor  # Q: r orthonormal rows
    targets: Tensor  # T: the targets after the same steps, so that Q·B = T if rows·B = targets
    picked: Tensor  # the r rows that were accepted, in order, on the CPU


def orthogonalise(rows: Tensor, targets: Tensor, epsilon: float = EPSILON) -> Orthogonalised:
    """Accept rows greedily, longest residual first, while it exceeds ε times the longest row.

    ε must be well above float64's rounding, which is all that is left of an accepted row.

    How many panels that takes depends on the rows, and asking a GPU makes the host wait for it. But
    a panel too many changes nothing. So a GPU is given enough panels for full rank and some to
    spare, and only then asked what is left.
    """
    search, spare = _Search(rows, targets, epsilon), 2
    while search.wanted:
        search.run(1 if rows.is_cpu else math.ceil(search.wanted / PANEL) + spare)
        spare *= 8
    done, width = search.done[: len(search.picked)], rows.shape[1]
    return Orthogonalised(done[:, :width], done[:, width:], search.picked)


class _Search:
    """Gram-Schmidt part of the way through: the rows accepted, and the residuals of the others."""

    def __init__(self, rows: Tensor, targets: Tensor, epsilon: float) -> None:
        self._width, self._work = rows.shape[1], torch.cat([rows, targets], 1).double()
        self._index = torch.arange(len(rows), device="cpu")  # of the rows that `_work` still holds
        self._lengths = torch.linalg.vector_norm(self._work[:, : self._width], dim=1)
        self._floor = epsilon * self._lengths.max() if len(rows) else self._lengths.sum()
        self.wanted = min(rows.shape)  # the most rows that may yet be accepted
        self.done = self._work.new_zeros(self.wanted + PANEL, self._work.shape[1])
        self.picked = self._index[:0]

    def run(self, panels: int) -> None:
        """Work through some panels, and then wait once to hear which rows they accepted."""
        rank, size = len(self.picked), min(PANEL, len(self._work))
        places = torch.arange(rank, rank + size, device=self._work.device)
        steps = [self._panel(places, rank + min(n * size, self.wanted)) for n in range(panels)]
        chosen, order = map(torch.stack, zip(*steps, strict=True))
        chosen, order, left = to_host((chosen, order, self._lengths > self._floor))
        accepted = chosen.gather(1, order.clamp_min(0))[order >= 0]
        self.picked = torch.cat([self.picked, self._index[accepted]])
        left = left.nonzero()[:, 0]
        self.wanted = min(len(left), self._width - len(self.picked)) if len(accepted) else 0
        if self.wanted:
            self._index, left = self._index[left], to_device(left, self._work.device)
            self._work, self._lengths = self._work.index_select(0, left), self._lengths[left]

    def _panel(self, places: Tensor, most: int) -> tuple[Tensor, Tensor]:
        """Accept what it can of the longest residuals. Returns those, and `eliminate`'s order.

        `places` are the next free rows of `done`, and move on. At `most` so many are in use.
        """
        width, chosen = self._width, self._lengths.topk(len(places)).indices
        panel = _without(self._work[chosen], self.done[:most], width)  # the reorthogonalisation
        mixing, order, count = _eliminate(panel[:, :width] @ panel[:, :width].T, self._floor)
        panel = mixing @ panel
        self.done.index_copy_(0, places[: len(panel)], panel)
        places += count
        residuals = _without(self._work, panel, width)[:, :width]
        self._lengths = torch.linalg.vector_norm(residuals, dim=1)
        return chosen, order


def _without(work: Tensor, accepted: Tensor, width: int) -> Tensor:
    return work.addmm_(work[:, :width] @ accepted[:, :width].T, accepted, alpha=-1)


def _eliminate(gram: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if has_kernels(gram.device):
        from eigenstream.core.kernels.head import fused_eliminate

        return fused_eliminate(gram, floor)
    return eliminate(gram, floor)


def eliminate(gram: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pivoted MGS within a panel, on its Gram matrix alone.

    Returns the matrix that turns the panel into the accepted rows, their places in the panel, and
    their number. Places of −1 make up the panel's size.
    """
    size = len(gram)
    least = torch.maximum(DECAY * gram.diagonal(), floor.square())
    state = torch.cat([gram, torch.eye(size, dtype=gram.dtype, device=gram.device)], 1)
    residual = state.diagonal()
    steps, order = [], []
    for _ in range(size):
        length, pivot = (residual * (residual > least)).max(0)
        if not length > 0:
            break
        order.append(int(pivot))
        steps.append(state[order[-1]] * length.rsqrt())
        state.addr_(steps[-1][:size], steps[-1], alpha=-1)
    mixing = torch.stack(steps)[:, size:] if steps else state[:0, size:]
    places = torch.tensor(order + [-1] * (size - len(order)), device=gram.device)
    return mixing, places, places.new_tensor(len(order))


def correct(weight: Tensor, basis: Tensor, targets: Tensor, gain: float) -> Tensor:
    """B + γ·Q(T − QᵀB), for a weight laid out like `nn.Linear`'s.

    The error shrinks by |1 − γ| along every row of the basis, and nothing else moves.
    """
    if has_kernels(weight.device) and len(basis):
        from eigenstream.core.kernels.head import fused_correct

        return fused_correct(weight, basis, targets, gain)
    return weight.addmm(targets.T - weight @ basis.T, basis, alpha=gain)
