"""The leading singular vectors of a stack of matrices S, from a few products with it.

It is block Lanczos bidiagonalisation (Golub, Luk and Overton, 1981). Orthonormal directions V give
codes V·Sᵀ, whose orthonormal basis U gives the sums U·S. Those are a projection of S, whatever
rounding V and the codes have, so their singular values can only grow towards the true ones. As in
Davidson's method, the next directions are just the largest of the residuals, so that vectors which
have converged cost nothing more.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.linalg.decompose import descending_eigh, orthonormal_rows, outside
from eigenstream.core.linalg.draws import noise
from eigenstream.core.linalg.graded import BLURRED
from eigenstream.core.linalg.products import gram, matmul
from eigenstream.core.transfers import to_device, to_host

_SCOUTS = 16  # random directions, which reach whatever a start is blind to
_STEPS, _STARTS = 7, 5  # a flat spectrum takes two or three starts
_VALUE_ERROR = 5e-3  # the share that any one value may lack. The lost rows err by more.


@dataclass(frozen=True)
class Stack:
    """Matrices on top of each other, each times a scale. They are read where they lie."""

    blocks: Sequence[Tensor]
    scales: Sequence[float]

    def codes(self, directions: Tensor) -> Tensor:
        """directions·Sᵀ."""
        pairs = zip(self.blocks, self.scales, strict=True)
        return torch.cat([matmul(b.to(directions), directions.T).mul_(s) for b, s in pairs]).T

    def sums(self, codes: Tensor) -> Tensor:
        """codes·S."""
        total = codes.new_zeros(len(codes), self.blocks[0].shape[1])
        shares = codes.split([len(block) for block in self.blocks], 1)
        for own, block, scale in zip(shares, self.blocks, self.scales, strict=True):
            total += matmul(own * scale, block.to(codes))
        return total


def start_height(count: int) -> int:
    """The most rows of a start that repay their products."""
    return count + max(5 * count // 8, 16)


def krylov_height(count: int) -> int:
    """The most rows that each of V, U and the sums ever has."""
    return start_height(count) + _SCOUTS + (_STEPS - 1) * _step_height(count)


def leading_rows(stack: Stack, start: Tensor, count: int, excess: float) -> Tensor | None:
    """The leading right singular vectors times their values: `start_height` float64 rows.

    The stack's squares must add up to at most one, and what they lack of that counts as left out.
    The first `count` rows leave out about `excess` more than the best ones do, at most. It is None
    if one of their values is too small for an eigensolve to resolve.
    """
    for seed in range(_STARTS):
        scouts = noise((start_height(count) + _SCOUTS - len(start), start.shape[1]), seed)
        steps = _steps(stack, torch.cat([start, to_device(scouts, start.device).to(start)]), count)
        history = [next(steps)[0]]
        for values, turn, sums in steps:  # noqa: B007  # the last ones make the rows
            history.append(values)
            if not values[count - 1] > BLURRED:
                return None
            if converged := _converged(history, count, excess):
                break
        rows = turn[: start_height(count)] @ sums.double()
        if converged:
            break
        start = rows.to(start)
    return rows


def _step_height(count: int) -> int:
    return max(3 * count // 4, 24)


def _steps(stack: Stack, first: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """After each step, the leading squared values, the turn that makes their rows, and the sums."""
    directions = new = orthonormal_rows(first)
    basis = orthonormal_rows(stack.codes(new))
    sums = stack.sums(basis)
    overlap = to_host(gram(sums.double()))
    for step in range(1, _STEPS + 1):
        values, turn = descending_eigh(overlap, len(first))
        yield values, (turn := to_device(turn, sums.device)), sums
        if step == _STEPS:
            return
        residuals = matmul(turn.to(sums), sums)
        residuals -= matmul(matmul(residuals, directions.T), directions)
        largest = descending_eigh(to_host(gram(residuals)).double(), _step_height(count))[1]
        new = _beyond(matmul(to_device(largest, sums.device).to(sums), residuals), directions)
        codes = _beyond(stack.codes(new), basis)
        directions, basis = torch.cat([directions, new]), torch.cat([basis, codes])
        sums = torch.cat([sums, stack.sums(codes)])
        wide = sums.double()
        border = to_host(wide[len(overlap) :] @ wide.T)
        overlap = torch.cat([torch.cat([overlap, border[:, : len(overlap)].T], 1), border])


def _beyond(rows: Tensor, basis: Tensor) -> Tensor:
    """Orthonormal rows for their span outside a basis. Those that QR fills in may be shorter."""
    return outside(orthonormal_rows(outside(rows, basis, passes=1)), basis, passes=1)


def _converged(history: list[Tensor], count: int, excess: float) -> bool:
    """Whether the gains to come are small, if they shrink as slowly as anything so far suggests.

    The nearer the last spare value is to the wanted ones, the less a step gains of what is lacking.
    A spare value may also be on its way into the wanted ones.
    """
    values, gains = history[-1], torch.stack(history).diff(dim=0)
    ratio = float(values[start_height(count) - 1] / values[count - 1]) ** 2
    if len(gains) > 1:
        before, last = gains[-2:, :count].sum(1).tolist()
        ratio = max(ratio, last / max(before, 1e-300))
    limits = values + gains[-1] * ratio / max(1 - ratio, 0.1)
    lacking = limits.topk(count).values - values[:count]
    left_out = max(1 - float(values[:count].sum()), float(values[count:].sum()))
    each = bool((lacking <= _VALUE_ERROR * values[:count]).all())
    return each and float(lacking.sum()) <= excess * left_out
