"""What a worker remembers of its features and targets."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import Label, relabelled
from eigenstream.core.linalg.gram_schmidt import orthogonalise
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.transfers import to_device

# Unit rows tie for the longest, which would leave the choice among them to rounding, and so to the
# device. Lengthening later ones by up to this much decides it.
_TIE_BREAK = 1e-6


@dataclass(frozen=True)
class Memory:
    """The summary of [features | targets], with a target column for each label.

    A condensed memory is exact. A selected one has no rows in its summary: it keeps `samples`.
    """

    summary: Summary
    labels: tuple[Label, ...] = ()
    samples: Tensor | None = None

    @property
    def count(self) -> int:
        return self.summary.count

    @property
    def weight(self) -> float:
        return self.summary.weight

    def relabelled(self, labels: tuple[Label, ...]) -> Memory:
        summary, start = self.summary, self.summary.width - len(self.labels)

        def widen(values: Tensor, dim: int) -> Tensor:
            return relabelled(values, self.labels, labels, start=start, dim=dim)

        matrix = widen(summary.matrix, 1)
        matrix = widen(matrix, 0) if summary.dense else matrix
        samples = None if self.samples is None else widen(self.samples, 1)
        return Memory(replace(summary, mean=widen(summary.mean, 0), matrix=matrix), labels, samples)


def unit_samples(samples: Tensor, settings: HeadSettings) -> tuple[Tensor, Tensor]:
    """Each sample's features, with the intercept's column, at unit length; and its targets."""
    features, targets = samples[:, : settings.width], samples[:, settings.width :]
    if settings.intercept:  # at a typical feature's size, so that it is neither lost nor dominant
        scale = features.norm() / math.sqrt(max(features.numel(), 1))
        features = torch.cat([features, scale.where(scale > 0, 1).expand(len(features), 1)], 1)
    lengths = 1 + torch.linspace(0, _TIE_BREAK, len(samples), dtype=torch.float64, device="cpu")
    lengths = to_device(lengths, samples.device)
    factor = (lengths / features.norm(dim=1)).nan_to_num(posinf=0)[:, None]
    return features * factor, targets * factor


def exciting(samples: Tensor, settings: HeadSettings, stale: int = 0) -> Tensor:
    """The indices of samples that span all the samples' directions, chosen by Gram-Schmidt.

    The first `stale` are chosen only for a direction that the rest excite a hundredth as much.
    The indices are on the CPU.
    """
    unit = unit_samples(samples, settings)[0]
    unit[:stale] *= 1e-2
    return orthogonalise(unit, unit[:, :0]).picked
