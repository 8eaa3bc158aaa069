"""What a ridge regression predicts for a sampled row when it is fitted without that row's group.

Taking one weighted row out of a regression has a closed form, so nothing is fitted again. A group
of near-copies leaves as its mean.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from eigenstream.core.heads.spectrum import Spectrum
from eigenstream.core.heads.validation.repeats import Repeats

_PINNING = 1e6  # times the median weight
_LEAST_ROOM = 1e-7  # between a leverage and 1, below which their difference is rounding


class Residuals(NamedTuple):
    """Targets less predictions, rows×outputs. They are NaN where a ridge is too small to tell."""

    trained: Tensor  # by the head of all the rows
    unseen: Tensor  # by the head that lacks the row's whole group
    recurring: Tensor  # by the head that lacks one copy of the row


class HeldOut:
    """`weights` are the sampled rows' in the regression, which has `independent` rows."""

    def __init__(
        self, spectrum: Spectrum, repeats: Repeats, weights: Tensor, independent: float
    ) -> None:
        self._spectrum, self._repeats, self._independent = spectrum, repeats, independent
        self._codes = codes = spectrum.codes(repeats.sample.rows[:, : len(spectrum.mean)])
        self._shares = shares = weights / spectrum.weight
        groups, self._squares = repeats.groups, codes.square()
        self.group_shares = torch.zeros_like(shares).index_add(0, groups, shares)[groups]
        # Such a row pins the head whatever the ridge, and its leverage cannot be told from 1.
        self.pinned = self.group_shares > (_PINNING * shares.quantile(0.5)).clamp_min(0.01)
        sizes = groups.bincount()[groups].double()
        self._once = 1 / sizes / (1 / sizes).sum()  # averages over groups, and not over rows
        self._grouped = grouped = (sizes > 1).nonzero()[:, 0]
        self._group_of = groups[grouped].unique(return_inverse=True)[1]
        self._centres = self._group_means(codes)

    def residuals(self, targets: Tensor, cross: Tensor, ridges: Tensor) -> Residuals:
        """For centred targets, their covariance with the codes, and one ridge or one each."""
        spectrum, grouped, shares = self._spectrum, self._grouped, self.group_shares[:, None]
        inverse, intercept = spectrum.inverse(ridges), float(spectrum.intercept)
        trained = targets - self._codes @ (cross * inverse)
        own = self._squares @ inverse + intercept
        leverage, reach, missed = shares * own, shares * own, trained.clone()
        if len(grouped):
            centres, codes = self._centres, self._codes[grouped]
            leverage[grouped] = shares[grouped] * (centres.square() @ inverse + intercept)
            reach[grouped] = shares[grouped] * (centres * codes @ inverse + intercept)
            missed[grouped] = self._group_means(trained)
        unseen = trained + reach * missed / _room(leverage)
        if not self._repeats.whole:
            # Copies that were not sampled have stayed in. On average, leverages must add up.
            freedom = spectrum.variances @ inverse + intercept
            lacking = (1 - self._once @ leverage) / _room(freedom / self._independent)
            unseen *= lacking.clamp_min(1)
        copy = (self._shares / self._repeats.sample.counts)[:, None]
        held = unseen, trained / _room(copy * own)
        return Residuals(trained, *(trained.where(self.pinned[:, None], each) for each in held))

    def _group_means(self, values: Tensor) -> Tensor:
        """For the rows that are in a group with others."""
        grouped, places = self._grouped, self._group_of
        parts = (self._shares / self.group_shares).nan_to_num()[grouped, None] * values[grouped]
        return torch.zeros_like(parts).index_add(0, places, parts)[places]


def _room(leverage: Tensor) -> Tensor:
    return (1 - leverage).where(1 - leverage > _LEAST_ROOM, torch.nan)
