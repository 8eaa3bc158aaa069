"""Finding sampled rows that are nearly the same, as augmented images are."""

import math

import torch
from torch import Tensor

from eigenstream.core.heads.validation.sample import Sample
from eigenstream.core.linalg.decompose import descending_eigh
from eigenstream.core.linalg.draws import noise
from eigenstream.core.linalg.products import gram, matmul
from eigenstream.core.transfers import to_device

FEW = 16  # fewer groups than this are categories, and not a data set that was copied
# The squared distance of near-copies, as a share of that of unrelated rows.
_NEAR, _FAIRLY_NEAR = 0.08, 0.3
_NEARLY_ALL = 0.85
_SKETCH = 64  # the dimensions in which distances are measured
_BLOCK = 512  # rows that are compared with the others at a time
_CHECKED = 512  # rows whose nearest neighbours' targets are compared with their own


def leaders(sample: Sample, width: int) -> Tensor:
    """For each row, the place of the first that is near it, in its features and in its targets."""
    features, targets = sample.rows.double().tensor_split([width], 1)
    alone = torch.arange(len(sample), device=features.device)
    # Rows that share a one-hot category are alike in many columns, and yet no copies.
    two_valued = ((features == features.amin(0)) | (features == features.amax(0))).all(0)
    features = (features - features[0])[:, ~two_valued]
    sizes = sample.classes.bincount().clamp_min(1)
    sums = features.new_zeros(len(sizes), features.shape[1]).index_add(0, sample.classes, features)
    # Nor are the rows of a tight class.
    points = _sketched(features - (sums / sizes[:, None])[sample.classes])
    if not points.any():
        return alone
    # A few strong directions, such as an image's brightness, must not decide what is near.
    spreads, axes = descending_eigh(gram(points.double().T))
    damping = 1 / (spreads + spreads.mean())
    points, spreads = matmul(points, (axes.T * damping.sqrt()).float()), spreads * damping
    dimensions = float(spreads.sum().square() / spreads.square().sum())
    alike = sample.classes[:, None] == sample.classes
    if targets.numel():
        aims = _sketched(targets - targets.mean(0))
        alike &= torch.cdist(aims, aims) <= math.sqrt(
            2 * _NEAR * float(aims.square().sum(1).mean())
        )
    found = _grouped(points, alike, (0.1 / len(points)) ** (2 / dimensions))
    sizes = found.bincount()
    if not len(grouped := (sizes[found] > 1).nonzero()[:, 0]):
        return alone
    if targets.numel() and sizes.count_nonzero() < min(FEW, len(found) / 4):
        return alone
    return found if _agree(_sketched(features - features.mean(0)), alike, grouped) else alone


def _grouped(points: Tensor, alike: Tensor, by_chance: float) -> Tensor:
    """Some rows are fairly near others in any real data. If nearly all are, they were made so."""
    halves = points.square().sum(1) / 2
    for reach, least in ((_FAIRLY_NEAR, _NEARLY_ALL), (_NEAR, 0)):
        bars, firsts = (1 - min(reach, by_chance)) * halves, []
        for start in range(0, len(points), _BLOCK):
            own, earlier = slice(start, start + _BLOCK), slice(start + _BLOCK)
            near = matmul(points[own], points[earlier].T) > bars[own, None] + bars[earlier]
            near &= alike[own, earlier]
            near.diagonal(start).fill_(True)
            firsts.append(near.byte().argmax(1))
        found = torch.cat(firsts)
        for _ in range(3):  # a row's leader may have one of its own
            found = found[found]
        sizes = found.bincount()
        if (sizes[found] > 1).double().mean() >= least or sizes.max() == 1:
            break
    return found


def _agree(points: Tensor, alike: Tensor, rows: Tensor) -> bool:
    """Whether these rows' nearest neighbours share their targets, as copies would."""
    rows = rows[:: len(rows) // _CHECKED + 1]
    distances = torch.cdist(points[rows], points).scatter_(1, rows[:, None], math.inf)
    return bool(alike[rows, distances.argmin(1)].double().mean() >= _NEARLY_ALL)


def _sketched(centred: Tensor) -> Tensor:
    """In few dimensions, with about the same distances, and with no column far above the rest."""
    scales: Tensor = torch.linalg.vector_norm(centred, dim=0)
    scales = scales.clamp_min(scales.quantile(0.75)) if len(scales) else scales
    points = (centred / scales.where(scales > 0, 1)).float()
    if points.shape[1] <= _SKETCH:
        return points
    return matmul(points, to_device(noise((points.shape[1], _SKETCH), seed=0), points.device))
