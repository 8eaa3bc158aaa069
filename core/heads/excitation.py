"""The directions that features have excited, by Modified Gram-Schmidt, and an exact fit in them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.heads.memory import exciting, unit_samples
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.spectrum import Spectrum
from eigenstream.core.linalg.gram_schmidt import orthogonalise
from eigenstream.core.transfers import to_device


@dataclass(frozen=True)
class Excitation:
    """An orthonormal basis of those directions, and the features' spread along each."""

    basis: Tensor
    spread: Tensor


@dataclass(frozen=True)
class ExactFit:
    """basis·weightᵀ = targets, for a head whose output at `mean` is `target_mean`."""

    excitation: Excitation
    targets: Tensor
    mean: Tensor
    target_mean: Tensor
    weakest: float  # the least spread in any excited direction


def excitation_of(raw: Spectrum) -> Excitation:
    """Weak directions that came from a few wide rows' Gram matrix are not yet orthogonal."""
    done = orthogonalise(raw.directions, raw.directions[:, :0])
    return Excitation(done.basis, raw.variances[to_device(done.picked, raw.mean.device)].sqrt())


def exact_fit(samples: Tensor, settings: HeadSettings) -> ExactFit:
    """The equations that the selected samples satisfy exactly."""
    width = settings.width
    if settings.intercept:
        # Choose the samples with the intercept's column, then fit their differences.
        samples = samples[to_device(exciting(samples, settings), samples.device)]
        centre = samples.mean(0)
        rows, targets = (samples - centre).split([width, len(centre) - width], 1)
    else:
        centre = samples.new_zeros(samples.shape[1])
        rows, targets = unit_samples(samples, settings)
    done = orthogonalise(rows, targets)
    centred = samples[:, :width] - centre[:width]
    spread = torch.linalg.svdvals(centred)[: len(done.basis)] / max(len(samples), 1) ** 0.5
    means, weakest = (centre[:width], centre[width:]), float(spread[-1]) if len(spread) else 0.0
    return ExactFit(Excitation(done.basis, spread), done.targets, *means, weakest)
