"""Signs that a few huge values have swamped all the other rows of a stream."""

from collections.abc import Mapping
from statistics import median_low

from eigenstream.core.linalg.precision import isolated
from eigenstream.core.linalg.products import matmul
from eigenstream.core.subspace.summary import Summary

_RATIO = 1e8  # of mean squares. Beside that, float32 keeps nothing of the smaller rows.
_LEFT = 1e-5  # the share of the variance that float32's rounding may leave off one direction
_FEW_ROWS = 8  # a model's massive first tokens are many more


def mean_square(summary: Summary) -> float:
    return float(summary.variance + summary.mean @ summary.mean)


def far_larger(mean_squares: Mapping[str, float]) -> list[str]:
    """The workers whose rows dwarf those of a typical one."""
    typical = median_low([size for size in mean_squares.values() if size] or [0.0])
    return [worker for worker, size in mean_squares.items() if size > _RATIO * typical]


@isolated()
def has_huge_row(summary: Summary) -> bool:
    """Whether all the variance lies along the mean, and comes from a few rows.

    One huge row x among n does that, with a mean of x/n and a covariance of xxᵀ/n.
    """
    length, variance = summary.mean.norm(), summary.variance
    few = 0 < length.square() * summary.weight < _FEW_ROWS * variance
    if summary.width == 1 or summary.count <= 2 * _FEW_ROWS or not few:
        return False
    direction = (summary.mean / length).to(summary.matrix.dtype)[:, None]
    image = matmul(summary.matrix, direction).double()
    along = (image * (direction if summary.dense else image)).sum()
    return bool(along > (1 - _LEFT) * variance)
