"""The sketch: a Nyström summary of p rows, on a probe that the worker aims itself.

Rows are scanned against a fixed probe for a *round*, which costs two matrix products and nothing
else. At the end of a round its Nyström factor is merged into the open summary, and the probe is
aimed along that summary's rows. The probe's last rows are random scouts. A piece that lights them
up, or any other row of the probe, is a surprise: the open summary is sealed, and a new one starts
from power iterations on that piece, so that new directions gather weight before they compete
with the past.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.condenser import Condenser, check_range
from eigenstream.core.decompose import descending_eigh, orthonormal_rows
from eigenstream.core.numerics import fast_bfloat16, fits_float32, matmul, noise, working_type
from eigenstream.core.scan import Sums, scan
from eigenstream.core.settings import SubspaceSettings
from eigenstream.core.summary import Summary, merge

SCOUTS = 8
SURPRISE = 1.5  # how much more than usual the scouts may find
FLARE = 16.0  # how much more than expected any one row of the probe may find
# The least residual share that bfloat16's noise, 1e-6 of the variance, leaves intact. Over many
# blocks that noise averages out, so a long stream can bear less.
BFLOAT16_RESIDUAL, BFLOAT16_RESIDUAL_WHEN_LONG, LONG = 5e-3, 1e-3, 8192

# Eigenvalues of the codes' correlation below this are rounding, which whitening would amplify.
_RESOLUTION = {torch.bfloat16: 1e-2, torch.float32: 1e-3, torch.float64: 1e-12}


@dataclass(frozen=True)
class Probe:
    """Orthonormal `rows`, in the type that the products run in, and what each should find."""

    rows: Tensor
    shift: Tensor
    expected: Tensor

    def surprised_by(self, sums: Sums) -> bool:
        found = sums.code_gram.diagonal() / max(sums.weight, 1)
        scouted = found[-SCOUTS:].sum() <= SURPRISE * self.expected[-SCOUTS:].sum()
        usual = scouted & (found <= FLARE * self.expected).all()
        return not (math.isfinite(sums.energy) and usual)

    def nystrom(self, sums: Sums) -> Summary:
        """F = (YᵀY)^(−1/2)·YᵀX, about the rows' own mean: a projection of X, whatever Y is."""
        if sums.weight < 1e-20:  # faded out of the sums' range
            return replace(Summary.empty(len(self.shift), self.shift.device), count=sums.count)
        offset, code_mean = sums.total / sums.weight, sums.code_total / sums.weight
        cross = (sums.cross.double() / sums.weight).addr_(code_mean, offset, alpha=-1)
        spread = sums.code_gram / sums.weight
        scale = spread.diagonal().rsqrt().nan_to_num(posinf=0)
        values, vectors = descending_eigh(
            spread.addr(code_mean, code_mean, alpha=-1) * scale * scale[:, None]
        )
        gains = torch.where(values > _RESOLUTION[self.rows.dtype], values.rsqrt(), 0)
        factor = (gains[:, None] * vectors * scale) @ cross
        variance = max(sums.energy / sums.weight - float(offset.square().sum()), 0.0)
        return Summary(sums.count, sums.weight, self.shift + offset, variance, factor)


class Sketch(Condenser):
    """Keeps p×d numbers a few times over, however many rows it sees.

    With `shuffled` every batch is known to be a fair sample, so rounds can grow with the count.
    """

    def __init__(self, settings: SubspaceSettings, *, shuffled: bool = False) -> None:
        super().__init__(settings.width, 3 * settings.size, settings.half_life)
        self._settings = settings
        self.shuffled = shuffled
        self._sealed = self._open = Summary.empty(settings.width)
        self._probe: Probe | None = None
        self._round: Sums | None = None

    def _round_size(self) -> int:
        longest = math.inf if self.shuffled else max(64 * self._settings.rank, 2048)
        rows = max(8 * self._settings.size, min(self._open.count, longest))
        return int(min(rows, 2 * self._span))

    def _piece_size(self) -> int:
        least = max(8 * self._settings.size, 1024)
        return max(least, min(self._round_size(), 8192)) if self.shuffled else least

    def _take(self, rows: Tensor, keep: Tensor | None) -> int:
        if (probe := self._probe) is not None:
            sums = scan(rows, keep, probe.shift, probe.rows)
            if not probe.surprised_by(sums):
                self.dropped += sums.dropped
                self._round = sums if self._round is None else self._round + sums
                if self._round.count >= self._round_size():
                    self._end_round(probe, self._round, rows)
                return sums.count
        if len(rows := self._usable(rows, keep)):
            self._start_afresh(rows)
        return len(rows)

    def _end_round(self, probe: Probe, sums: Sums, like: Tensor) -> None:
        # An open summary that has outgrown the round would drown a slow drift, so it is sealed.
        if self._open.weight > max(8 * sums.weight, self._sealed.weight / 4):
            self._seal()
        fresh = probe.nystrom(sums)
        self._open, self._round = self._merge(self._open, fresh), None
        self._aim(fresh.mean, like)

    def _start_afresh(self, rows: Tensor) -> None:
        """Summarise these rows by power iterations, and make sure that they steer the probe."""
        size = self._settings.size
        self._sealed, self._open = self._sealed.to(rows.device), self._open.to(rows.device)
        if self._open.weight + (self._round.weight if self._round else 0) > 16 * max(
            len(rows), size
        ):
            self._seal(*self._pending())
            self._round = None
        fresh = Summary.of(rows)
        check_range(fresh.variance)
        if len(rows) > 2 * size:
            scale = math.sqrt(fresh.variance) or 1.0
            unit = fresh.matrix.div_(scale).to(working_type(rows.dtype))
            factor = noise(size, self.width, self._sealed.count).to(unit)
            if self._probe is not None:
                factor = self._probe.rows.to(unit) + 0.1 / math.sqrt(self.width) * factor
            for _ in range(3 if self._probe is None else 2):
                # Orthonormalise before the second product: whitening after it amplifies rounding.
                factor = matmul(orthonormal_rows(matmul(unit, factor.T).T), unit)
            fresh = replace(fresh, matrix=factor.double() * scale)
        self._open, self._round = self._merge(self._open, *self._pending(), fresh), None
        self._aim(fresh.mean, rows)

    def _seal(self, *others: Summary) -> None:
        self._sealed = self._merge(self._sealed, self._open, *others)
        self._open = Summary.empty(self.width)

    def _pending(self) -> list[Summary]:
        return [self._probe.nystrom(self._round)] if self._probe and self._round else []

    def _aim(self, mean: Tensor, like: Tensor) -> None:
        """Point the probe along the open summary, in the narrowest type that is safe for it."""
        size, summary = self._settings.size, self._open
        known = summary.matrix[: size if size == self.width else size - SCOUTS].double()
        variances = known.square().sum(1)
        dtype = working_type(like.dtype) if fits_float32(summary.variance) else torch.float64
        scouts = noise(size - len(known), self.width, self._sealed.count + summary.count).to(known)
        unit = known * variances.rsqrt().nan_to_num(posinf=0)[:, None]
        rows = orthonormal_rows(torch.cat([unit, scouts]).to(dtype))

        missed = max(summary.variance - float(variances.sum()), 0.0) / max(
            self.width - len(known), 1
        )
        missed *= 1 + 4 * size / max(summary.weight, 1)  # a probe fits its own rows too well
        expected = torch.cat([variances, variances.new_zeros(len(scouts))]).clamp_min(missed)
        expected += 100 * torch.finfo(dtype).eps ** 2 * summary.variance
        residual = summary.variance - float(variances[: self._settings.rank].sum())
        least = BFLOAT16_RESIDUAL if summary.weight < LONG else BFLOAT16_RESIDUAL_WHEN_LONG
        roomy = fits_float32(summary.variance) and residual > least * summary.variance
        if roomy and fast_bfloat16(like.device):
            rows = rows.bfloat16()
        self._probe = Probe(rows, mean.to(working_type(like.dtype)).double(), expected)

    def _merge(self, *parts: Summary) -> Summary:
        return merge(parts, self._settings.size, self._settings.dtype)

    def _fade(self, factor: float) -> None:
        self._sealed, self._open = self._sealed.faded(factor), self._open.faded(factor)
        self._round = self._round.faded(factor) if self._round else None

    def _summarise(self, held: list[Summary]) -> Summary:
        parts = [self._sealed, self._open, *self._pending(), *held]
        return self._merge(*(part.to(parts[-1].mean.device) for part in parts))

    def _restore(self, summary: Summary) -> None:
        self._sealed = summary
