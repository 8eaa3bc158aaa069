"""The sketch: a Nyström summary of p rows, on a probe that the worker aims itself.

Rows are scanned against a fixed probe for a *round*, which costs two matrix products and nothing
else. At the end of a round its Nyström factor joins the open summary, and the probe is aimed along
that summary's rows. The probe's last rows are random scouts. A piece that lights them up, or any
other row of the probe, is a surprise: the open summary is sealed, and a new one starts from power
iterations on that piece, so that new directions gather weight before they compete with the past.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from eigenstream.core.linalg.decompose import orthonormal_rows
from eigenstream.core.linalg.precision import fits_float32, noise, working_type
from eigenstream.core.linalg.products import matmul
from eigenstream.core.subspace.accumulator import UNLIMITED, SummaryAccumulator
from eigenstream.core.subspace.nystrom import LONG, TestMatrix
from eigenstream.core.subspace.scan import Sums, scan
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary, merge


class Sketch(SummaryAccumulator):
    """Keeps p×d numbers a few times over, however many rows it sees.

    Where batches are shuffled, each is a fair sample, so rounds can grow with the count.
    """

    _one_round = False

    def __init__(self, settings: SubspaceSettings) -> None:
        super().__init__(settings.width, 3 * settings.height, settings.half_life)
        self._settings = settings
        self._sealed = self._open = Summary.empty(settings.width)
        self._probe: TestMatrix | None = None
        self._round: Sums | None = None

    def restore(self, statistics: Summary) -> None:
        self._sealed, self.count = statistics, statistics.count

    def folded(self) -> Summary:
        """`snapshot`, for the computing thread, which can use the probe's quicker products."""
        self.flush()
        dtype = self._folding_type()
        return self._merge(self._sealed, self._open, *self._pending(dtype), products=dtype)

    def again(self, like: Tensor, *, last: bool) -> Sketch:
        """An empty sketch whose probe stays where this one points: a power step on its rows.

        Only the `last` step's rounding reaches the result.
        """
        after, summary = Sketch(self._settings), self.folded()
        long = not last or self.count >= LONG
        after._probe = TestMatrix.along(
            summary,
            summary.mean,
            like,
            self._settings,
            seed=self.count + last,
            weight=self.count,
            long=long,
        )
        after._one_round = True
        return after

    def _round_size(self) -> int:
        if self._one_round:
            rows = UNLIMITED
        elif self._shuffled:  # a probe is only as good as the rows that aimed it
            rows = self._open.count + min(self._sealed.count, self._open.count)
        else:
            rows = min(self._open.count, max(64 * self._settings.rank, 2048))
        return min(max(8 * self._settings.height, rows), 2 * self._span)

    def _piece_size(self) -> int:
        least = max(8 * self._settings.height, 1024)
        return max(least, min(self._round_size(), 1 << 15)) if self._shuffled else least

    def _take(self, rows: Tensor, mask: Tensor | None) -> int:
        if (probe := self._probe) is not None:
            sums = scan(rows, mask, probe.shift, probe.rows)
            if not probe.surprised_by(sums):
                self.dropped += sums.dropped
                self._round = sums if self._round is None else self._round + sums
                if self._round.count >= self._round_size():
                    self._end_round(probe, self._round, rows)
                return sums.count
        if len(rows := self._usable(rows, mask)):
            self._start_afresh(rows)
        return len(rows)

    def _end_round(self, probe: TestMatrix, sums: Sums, like: Tensor) -> None:
        # The open summary holds the probe back. That steadies it while rounds are short, but would
        # drown a slow drift in the end, and a long round of shuffled rows aims best on its own.
        dtype = self._folding_type()
        if self._shuffled or self._open.weight > max(8 * sums.weight, self._sealed.weight / 4):
            self._seal(products=dtype)
        mean = probe.shift + sums.total / sums.weight
        sums = probe.sums_for(self._open) + sums if self._open.count else sums
        self._open, self._round = self._merge(probe.nystrom(sums, dtype), products=dtype), None
        self._aim(mean, like)

    def _start_afresh(self, rows: Tensor) -> None:
        """Summarise these rows by power iterations, and make sure that they steer the probe."""
        size = self._settings.height
        unsealed = self._open.weight + (self._round.weight if self._round else 0)
        if unsealed > 16 * max(len(rows), size):
            self._seal(*self._pending())
            self._round = None
        many = len(rows) > 2 * size
        fresh = Summary.of(rows, working_type(rows.dtype) if many else torch.float64)
        fresh = fresh if fits_float32(fresh.variance) else Summary.of(rows).checked()
        if many:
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

    def _seal(self, *others: Summary, products: torch.dtype = torch.float64) -> None:
        if self._sealed.count or others:
            self._sealed = self._merge(self._sealed, self._open, *others, products=products)
        else:
            self._sealed = self._open
        self._open = Summary.empty(self.width, self._device)

    def _folding_type(self) -> torch.dtype:
        """float32's noise is lost beside bfloat16's, unless the sealed rows are far the larger."""
        if (probe := self._probe) is None or probe.rows.dtype != torch.bfloat16:
            return torch.float64
        alike = self._sealed.variance <= 16 * float(probe.expected.sum())
        return torch.float32 if alike else torch.float64

    def _pending(self, dtype: torch.dtype = torch.float64) -> list[Summary]:
        return [self._probe.nystrom(self._round, dtype)] if self._probe and self._round else []

    def _aim(self, mean: Tensor, like: Tensor) -> None:
        seed = self._sealed.count + self._open.count
        long = self._open.weight + self._shuffled * self._sealed.weight >= LONG
        weight = self._sealed.weight + self._open.weight
        self._probe = TestMatrix.along(
            self._open, mean, like, self._settings, seed=seed, weight=weight, long=long
        )

    def _merge(self, *parts: Summary, products: torch.dtype = torch.float64) -> Summary:
        return merge(parts, self._settings.height, self._settings.dtype, products)

    def _fade(self, factor: float) -> None:
        self._sealed, self._open = self._sealed.faded(factor), self._open.faded(factor)
        self._round = self._round.faded(factor) if self._round else None

    def _summarise(self, held: list[Summary]) -> Summary:
        return self._merge(self._sealed, self._open, *self._pending(), *held)
