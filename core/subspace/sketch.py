"""The sketch: a summary of p rows, by Nyström approximations on a test matrix that adapts.

Tropp, Yurtsever, Udell and Cevher (2017) sketch a stream against one random test matrix. Here the
matrix stays fixed only for a *round* of rows, which costs two products and nothing else. Its
Nyström factor then joins the summary of the *recent* rows, and the matrix is aimed along that
summary, so each round is also a step of subspace iteration.

A piece that the matrix fits badly is a *surprise*. The recent summary is then merged into that of
the *past*, and a new one starts from power iterations on the piece, as in Halko, Martinsson and
Tropp (2011). New directions thus gather weight before they have to compete with the old.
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

# A round ends with eigensolves of size p, so it needs many more rows than p to be worth it.
_LEAST_ROUND = 8  # rows for each row of the sketch
# A stream may drift, so its rounds stop growing at these many rows for each component, or in all.
_LONGEST_ROUND, _LONGEST_SMALL_ROUND = 64, 2048
_LEAST_PIECE, _LONGEST_PIECE = 1024, 1 << 15  # rows that are checked for a surprise together
_OUTWEIGHS = 16  # the ratio at which a summary would hide the directions of a lighter one


class Sketch(SummaryAccumulator):
    """Keeps p×d numbers a few times over, however many rows it sees.

    Where batches are shuffled, each is a fair sample, so rounds can grow with the count.
    """

    _one_round = False

    def __init__(self, settings: SubspaceSettings) -> None:
        super().__init__(settings.width, 3 * settings.height, settings.half_life)
        self._settings = settings
        self._past = self._recent = Summary.empty(settings.width)
        self._test_matrix: TestMatrix | None = None
        self._round: Sums | None = None

    def restore(self, statistics: Summary) -> None:
        self._past, self.count = statistics, statistics.count

    def folded(self) -> Summary:
        """`snapshot` at the end of a pass, with products no wider than the pass's own."""
        self.flush()
        dtype = self._folding_type()
        return self._merge(self._past, self._recent, *self._pending(dtype), products=dtype)

    def again(self, like: Tensor, *, last: bool) -> Sketch:
        """An empty sketch whose test matrix stays where this one points: a power step on its rows.

        Only the `last` step's rounding reaches the result.
        """
        after, summary = Sketch(self._settings), self.folded()
        seed, long = self.count + last, not last or self.count >= LONG
        after._test_matrix = TestMatrix.along(
            summary, summary.mean, like, self._settings, seed=seed, weight=self.count, long=long
        )
        after._one_round = True
        return after

    def _round_size(self) -> int:
        if self._one_round:
            rows = UNLIMITED
        elif self._shuffled:  # a test matrix is only as good as the rows that aimed it
            rows = self._recent.count + min(self._past.count, self._recent.count)
        else:
            longest = max(_LONGEST_ROUND * self._settings.rank, _LONGEST_SMALL_ROUND)
            rows = min(self._recent.count, longest)
        return min(max(_LEAST_ROUND * self._settings.height, rows), 2 * self._span)

    def _piece_size(self) -> int:
        least = max(_LEAST_ROUND * self._settings.height, _LEAST_PIECE)
        return max(least, min(self._round_size(), _LONGEST_PIECE)) if self._shuffled else least

    def _take(self, rows: Tensor, mask: Tensor | None) -> int:
        if (test_matrix := self._test_matrix) is not None:
            sums = scan(rows, mask, test_matrix.shift, test_matrix.rows)
            if not test_matrix.surprised_by(sums):
                self.dropped += sums.dropped
                self._round = sums if self._round is None else self._round + sums
                if self._round.count >= self._round_size():
                    self._end_round(test_matrix, self._round, rows)
                return sums.count
        if len(rows := self._usable(rows, mask)):
            self._start_afresh(rows)
        return len(rows)

    def _end_round(self, test_matrix: TestMatrix, sums: Sums, like: Tensor) -> None:
        # The recent summary holds the aim back. That steadies it while rounds are short, but would
        # drown a slow drift, so it is retired once it outweighs eight rounds and a quarter of the
        # past. A long round of shuffled rows aims best on its own.
        dtype = self._folding_type()
        if self._shuffled or self._recent.weight > max(8 * sums.weight, self._past.weight / 4):
            self._retire(products=dtype)
        mean = test_matrix.shift + sums.total / sums.weight
        sums = test_matrix.sums_for(self._recent) + sums if self._recent.count else sums
        self._recent = self._merge(test_matrix.nystrom(sums, dtype), products=dtype)
        self._round = None
        self._aim(mean, like)

    def _start_afresh(self, rows: Tensor) -> None:
        """Summarise these rows by power iterations, and aim the test matrix at them."""
        size = self._settings.height
        recent_weight = self._recent.weight + (self._round.weight if self._round else 0)
        if recent_weight > _OUTWEIGHS * max(len(rows), size):
            self._retire(*self._pending())
            self._round = None
        # Up to twice the sketch's height, the rows themselves are as cheap to merge as a factor.
        many = len(rows) > 2 * size
        fresh = Summary.of(rows, working_type(rows.dtype) if many else torch.float64)
        fresh = fresh if fits_float32(fresh.variance) else Summary.of(rows).checked()
        if many:
            scale = math.sqrt(fresh.variance) or 1.0
            unit = fresh.matrix.div_(scale).to(working_type(rows.dtype))
            factor = noise(size, self.width, self._past.count).to(unit)
            if self._test_matrix is not None:  # a tenth of noise reaches what it is blind to
                factor = self._test_matrix.rows.to(unit) + 0.1 / math.sqrt(self.width) * factor
            for _ in range(3 if self._test_matrix is None else 2):
                # Orthonormalise before the second product: whitening after it amplifies rounding.
                factor = matmul(orthonormal_rows(matmul(unit, factor.T).T), unit)
            fresh = replace(fresh, matrix=factor.double() * scale)
        self._recent, self._round = self._merge(self._recent, *self._pending(), fresh), None
        self._aim(fresh.mean, rows)

    def _retire(self, *others: Summary, products: torch.dtype = torch.float64) -> None:
        """Merge the recent summary, and these, into the past."""
        if self._past.count or others:
            self._past = self._merge(self._past, self._recent, *others, products=products)
        else:
            self._past = self._recent
        self._recent = Summary.empty(self.width, self._device)

    def _folding_type(self) -> torch.dtype:
        """float32's noise is lost beside bfloat16's, unless the past rows are far the larger."""
        if (test_matrix := self._test_matrix) is None or test_matrix.rows.dtype != torch.bfloat16:
            return torch.float64
        alike = self._past.variance <= _OUTWEIGHS * float(test_matrix.expected.sum())
        return torch.float32 if alike else torch.float64

    def _pending(self, dtype: torch.dtype = torch.float64) -> list[Summary]:
        matrix, sums = self._test_matrix, self._round
        return [matrix.nystrom(sums, dtype)] if matrix and sums else []

    def _aim(self, mean: Tensor, like: Tensor) -> None:
        seed = self._past.count + self._recent.count
        long = self._recent.weight + self._shuffled * self._past.weight >= LONG
        weight = self._past.weight + self._recent.weight
        self._test_matrix = TestMatrix.along(
            self._recent, mean, like, self._settings, seed=seed, weight=weight, long=long
        )

    def _merge(self, *parts: Summary, products: torch.dtype = torch.float64) -> Summary:
        return merge(parts, self._settings.height, self._settings.dtype, products)

    def _fade(self, factor: float) -> None:
        self._past, self._recent = self._past.faded(factor), self._recent.faded(factor)
        self._round = self._round.faded(factor) if self._round else None

    def _summarise(self, held: list[Summary]) -> Summary:
        return self._merge(self._past, self._recent, *self._pending(), *held)
