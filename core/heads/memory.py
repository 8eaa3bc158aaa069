"""What a worker remembers of its features and targets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import Label, relabelled
from eigenstream.core.heads.validation.sample import Sample
from eigenstream.core.linalg.gram_schmidt import orthogonalise
from eigenstream.core.linalg.moments import moment_sums
from eigenstream.core.subspace.covariance import dense_summary
from eigenstream.core.subspace.summary import Summary, pool
from eigenstream.core.subspace.weighted import weighted_summary
from eigenstream.core.transfers import to_device

# Unit rows tie for the longest, which would leave the choice among them to rounding, and so to the
# device. Lengthening later ones by up to this much decides it.
_TIE_BREAK = 1e-6


@dataclass(frozen=True)
class Memory:
    """The summary of [features | targets], with a target column for each label.

    A condensed memory is exact. A selected one has no rows in its summary: it keeps `samples`.
    Nor has one whose classes are yet to be balanced: it keeps their features apart, `by_class`.
    """

    summary: Summary
    labels: tuple[Label, ...] = ()
    samples: Tensor | None = None
    validation: Sample = field(default_factory=Sample.empty)
    by_class: tuple[Summary, ...] = ()
    withholds: bool = False  # whether a push leaves out the validation sample's rows
    crowding: float = 1.0  # see `crowding_in`

    @property
    def count(self) -> int:
        return self.summary.count

    @property
    def weight(self) -> float:
        return self.summary.weight

    def relabelled(self, labels: tuple[Label, ...]) -> Memory:
        if labels == self.labels:
            return self
        summary, start = self.summary, self.summary.width - len(self.labels)

        def widen(values: Tensor, dim: int) -> Tensor:
            return relabelled(values, self.labels, labels, start=start, dim=dim)

        matrix = widen(summary.matrix, 1)
        matrix = widen(matrix, 0) if summary.dense else matrix
        samples = None if self.samples is None else widen(self.samples, 1)
        own = dict(zip(self.labels, self.by_class, strict=False))
        empty = Summary.empty(start, matrix.device)
        return replace(
            self,
            summary=replace(summary, mean=widen(summary.mean, 0), matrix=matrix),
            labels=labels,
            samples=samples,
            validation=self.validation.relabelled(self.labels, labels),
            by_class=tuple(own.get(label, empty) for label in labels) if own else (),
        )

    def joined(self, class_weights: Sequence[float]) -> Summary:
        """The summary of [features | targets]. Classes that were kept apart get these weights."""
        if not self.by_class:
            return self.summary
        parts = [
            part.faded(factor) for part, factor in zip(self.by_class, class_weights, strict=True)
        ]
        within = pool([replace(part, mean=torch.zeros_like(part.mean)) for part in parts])
        means = torch.stack([part.mean for part in parts])
        means = torch.cat([means, torch.eye(len(means), dtype=means.dtype, device=means.device)], 1)
        weights = torch.tensor([part.weight for part in parts], dtype=torch.float64, device="cpu")
        between, more = exact_summary(means, weights), len(parts)
        matrix = torch.nn.functional.pad(within.matrix, (0, more, 0, more * within.dense))
        # With one mean and half the weight each, the two pool to half the sum of their covariances.
        whole = pool([replace(within, mean=between.mean, matrix=matrix), between])
        doubled = whole.matrix * (2 if whole.dense else math.sqrt(2))
        figures = within.count, within.weight, whole.mean, 2 * whole.variance
        return Summary(*figures, doubled, whole.dense)


def exact_summary(rows: Tensor, weights: Tensor | None) -> Summary:
    """The exact summary of some rows, in whichever form is smaller. The weights are on the CPU."""
    few = len(rows) < rows.shape[1]
    if weights is None:
        return Summary.of(rows) if few else dense_summary(rows, torch.float64)
    if not weights.any():
        return replace(Summary.empty(rows.shape[1], rows.device), count=len(rows))
    found = weighted_summary(rows, weights)
    if few:
        return found
    covariance = moment_sums(found.matrix, torch.zeros_like(found.mean))[1]
    return replace(found, matrix=covariance, dense=True)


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
