"""The sketch: a summary of p rows, by Nyström approximations on a test matrix that adapts.

Tropp, Yurtsever, Udell and Cevher (2017) sketch a stream against one random test matrix. Here the
matrix stays fixed only for a *round* of rows, which costs two products and nothing else. Then it is
aimed along the Nyström factor, whose rows are scanned to open the next round's sums. So each round
is a step of subspace iteration, which both folds its rows in and truncates.

A batch that the matrix fits badly gets a *second look*, with a matrix that is aimed at it too. If
the open sums would drown it, they are first *sealed*: merged into a second summary. New directions
thus gather weight before they have to compete with the old.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.devices import CPU
from eigenstream.core.linalg.draws import noise
from eigenstream.core.linalg.moments import rough_mean
from eigenstream.core.linalg.precision import fits_float32, isolated, working_type
from eigenstream.core.linalg.products import matmul
from eigenstream.core.subspace.accumulator import UNLIMITED, SummaryAccumulator
from eigenstream.core.subspace.nystrom import LONG, TestMatrix, products_for, with_lost
from eigenstream.core.subspace.scan import Scan, Sums, scan
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary, pool, refuse_overflow
from eigenstream.core.subspace.surprise import Array, Findings, Verdict
from eigenstream.core.subspace.truncation import condensed, leading_codes, truncated
from eigenstream.core.subspace.weighted import evened
from eigenstream.core.transfers import to_host

# The fewest rows in a round, for each row of the sketch, so that they outweigh the cost of its end.
_LEAST_ROUND, _LEAST_SHUFFLED_ROUND = 24, 8
_LONGEST_ROUND = 1 << 20  # rows that float32 sums can take
_PIECE, _LONGEST_PIECE = 8192, 1 << 16  # rows that are judged together, in order and shuffled
# A verdict's stray, times its rows' share of some weight, is about the excess that it could cause.
_BATCH_STRAY, _RISE = 0.05, 1.5  # of the stream, or this rise in what is missed: a second look
_ROUND_STRAY, _OPEN_STRAY = 0.02, 0.15  # of the stream, or of the open sums: the round ends
_YOUNG = 64  # rows for each of the sketch's, which a new stream is assumed to reach
_DROWNS = 4  # the ratio of weights at which the open sums would hide a batch's new directions
_FADED = 1e-12  # a weight that is as good as none
_HEAVY = 1e12  # and one beyond which float32 sums might overflow


@dataclass(frozen=True)
class _Round:
    """A test matrix, and what has come since it was aimed."""

    matrix: TestMatrix
    verdict: Verdict  # on the latest batch
    rows: int = 0
    stray: float = 0.0  # summed over the rows
    usual: Array | None = None  # what the matrix missed of the first batch that had not aimed it


class Sketch(SummaryAccumulator):
    """Keeps p×d numbers a few times over, however many rows it sees.

    Where batches are shuffled, each is a fair sample, so none needs a second look, and p is lower.
    In `one_round` the test matrix moves only for a surprise.
    """

    _round: _Round  # once `_aimed`
    _aimed = False
    _unit = 1.0  # what a row of the latest piece weighs. Every weight in here is a multiple of it.

    def __init__(self, settings: SubspaceSettings, seed: int = 0, one_round: bool = False) -> None:
        super().__init__(settings.width, 3 * settings.height, settings.half_life)
        self._settings, self._one_round = settings, one_round
        self._sealed = Summary.empty(settings.width)
        self._open: Sums | None = None
        self._seed = hash((1 << 30, seed)) if seed else 1 << 30

    def restore(self, statistics: Summary) -> None:
        self._sealed, self._counted = statistics, statistics.count
        self._seed = hash((self._seed, statistics.count))

    @isolated()
    def snapshot(self) -> Summary:
        summary = truncated(self.glance(), (settings := self._settings).height)
        lost = None if summary.lost is None else summary.lost.to(settings.lost_dtype)
        return replace(summary, matrix=summary.matrix.to(settings.dtype), lost=lost)

    def again(self, *, last: bool) -> Sketch:
        """An empty sketch whose test matrix stays where this one points: a power step on its rows.

        Only the `last` step's rounding reaches the result.
        """
        self.flush()
        after = Sketch(self._settings, one_round=True)
        after._round, after._seed = self._round, self._seed
        after._aimed = after._shuffled = True
        after._aim(
            condensed(self._with_sealed(self._recent()), self._height), self.count if last else LONG
        )
        return after

    @property
    def _height(self) -> int:
        if self._aimed:
            return self._round.matrix.rows.shape[-2]
        return self._settings.height if self._shuffled else self._settings.stream_height

    @property
    def _weight(self) -> float:
        return self._sealed.weight + (self._open.weight if self._open else 0)

    def _round_size(self) -> float:
        """A test matrix is only as good as the rows that aimed it, so rounds grow with those."""
        if self._one_round:
            return UNLIMITED
        aimed_by = self._round.matrix.weight if self._aimed else 0
        if self._shuffled:
            rows = max(_LEAST_SHUFFLED_ROUND * self._height, min(self._sealed.weight, 2 * aimed_by))
        else:
            rows = max(_LEAST_ROUND * self._height, 3 * aimed_by)
        return min(rows, 2 * self._span, _LONGEST_ROUND)

    def _piece_size(self) -> int:
        if self._shuffled and self.device != CPU:  # where each verdict is a wait
            return _LONGEST_ROUND
        rows = min(max(self._round_size(), 1024), _LONGEST_PIECE) if self._shuffled else _PIECE
        return max(_LEAST_SHUFFLED_ROUND * self._height, int(rows))

    def _take(self, rows: Tensor, finite: bool) -> int:
        if self._few(rows):
            if len(rows := rows if finite else self._usable(rows)):
                refuse_overflow((fresh := Summary.of(rows)).variance, rows.dtype)
                self._sealed = condensed(self._with_sealed([fresh]), self._height)
            return len(rows)
        scanned, findings = self._begin(rows, None)
        if scanned and (verdict := self._judge(to_host(findings), len(rows))):
            self._finish(rows, None, len(rows), scanned, verdict)
        elif not finite and len(usable := self._usable(rows)) < len(rows):
            return self._take(usable, finite=True) if len(usable) else 0
        else:
            self._start_afresh(rows)
        return len(rows)

    def _take_weighted(self, piece: Summary, weights: Tensor, dtype: torch.dtype) -> None:
        """A scan counts each row as one, so the earlier rows change their weight instead."""
        before = self._weight * self._unit
        unit = max(piece.weight / piece.count, 1e-100 * before)  # which keeps their ratio finite
        if self._open and self._open.weight * self._unit > _HEAVY * unit:
            self._seal(self._recent())
        if before:
            self._fade(self._unit / unit)
        self._unit, rows = unit, evened(piece, weights)
        self._take(rows.to(dtype) if fits_float32(piece.variance.numpy(force=True)) else rows, True)

    def _few(self, rows: Tensor) -> bool:
        """Too few to aim a test matrix by, as under a short half-life. They are sealed whole."""
        return len(rows) <= 2 * self._settings.height

    def _begin(self, rows: Tensor, mask: Tensor | None) -> tuple[Scan | None, Findings | None]:
        if not self._aimed or self._few(rows):
            return None, None
        scanned = self._scan(rows, mask, self._round.matrix)
        return scanned, Findings.of(scanned, self._round.matrix)

    def _judge(self, figures: Findings, count: int) -> Verdict | None:
        now = self._round
        weight = now.matrix.weight if self._one_round else self._weight
        usual = now.verdict.missed if now.usual is None else now.usual
        verdict = figures.verdict(now.matrix, count, self._settings.rank, weight, usual)
        return verdict if verdict.calm and verdict.precise else None

    def _finish(
        self, rows: Tensor, mask: Tensor | None, count: int, work: Scan, verdict: Verdict
    ) -> None:
        before, drifts = self._round, not self._shuffled
        weight = max(self._weight + count, min(_YOUNG * self._height, self.half_life or math.inf))
        usual = verdict.missed if before.usual is None else before.usual
        stray = verdict.stray * count
        self._round = replace(before, verdict=verdict, stray=before.stray + stray, usual=usual)
        if drifts and (verdict.rise > _RISE or stray > _BATCH_STRAY * weight):
            self._look_again(rows, mask, work.counting(count))
            return
        self._extend(work.counting(count))
        ripe = self._round.rows >= _LEAST_ROUND * self._height
        bearable = min(_ROUND_STRAY * weight, _OPEN_STRAY * (self._weight - self._sealed.weight))
        moved = drifts and ripe and self._round.stray > bearable
        if moved or self._round.rows >= self._round_size():
            self._end_round(moved)

    def _extend(self, sums: Sums) -> None:
        """Add to the open sums. They keep all the lost rows, which saves the memory of a set."""
        if self._open:
            self._open += sums
        elif self._sealed.matrix.dtype == sums.cross.dtype and self._sealed.weight < _HEAVY:
            self._open = with_lost(sums, self._sealed)
            self._sealed = replace(self._sealed, lost=None)
        else:
            self._open = sums
        matrix, residual = self._round.matrix, self._round.verdict.residual
        # Within a round the products may only get narrower, since its end allows for the last's.
        if products_for(matrix.rows, residual, self._weight) == torch.bfloat16:
            matrix = replace(matrix, rows=matrix.rows.bfloat16())
        self._round = replace(self._round, matrix=matrix, rows=self._round.rows + sums.count)

    def _end_round(self, moved: bool) -> None:
        (recent,) = self._recent()
        self._aim(recent, self._weight)
        # The open sums hold the aim back. That steadies it while rounds are short, but would drown
        # a slow drift. A long round of shuffled rows aims best on its own.
        heavy = recent.weight > max(_YOUNG * self._height, self._sealed.weight / 4)
        if self._shuffled or (moved and heavy):
            self._seal([recent])
        else:
            self._open = self._round.matrix.sums_for(recent, self._draw())

    def _look_again(self, rows: Tensor, mask: Tensor | None, sums: Sums) -> None:
        """Aim at these rows too, by the sums of their first scan, and scan them again."""
        recent, matrix = self._recent(), self._round.matrix
        if self._open and self._open.weight <= _DROWNS * sums.weight:
            self._aim(matrix.nystrom(self._open + sums), self._weight)
            self._open = self._round.matrix.sums_for(recent[0], self._draw())
        else:
            self._aim(matrix.nystrom(sums), self._weight)
            self._seal(recent)
        self._extend(self._scan(rows, mask, self._round.matrix).counting(sums.count))

    def _start_afresh(self, rows: Tensor) -> None:
        """Seal what is open, and aim at these rows by power iterations, as precise as they need."""
        self._seal(self._recent())
        shift = rough_mean(rows)
        start = noise((*shift.shape[:-1], self._height, self.width), self._draw(), rows.device)
        start /= math.sqrt(self.width)
        if self._aimed:  # a tenth of noise reaches what it is blind to
            start = self._round.matrix.rows + 0.1 * start
        for dtype in dict.fromkeys([working_type(rows.dtype), torch.float64]):
            matrix = TestMatrix(start.to(dtype), shift.to(dtype), shift[..., :0], 0.0)
            for _ in range(2):
                found = matrix.nystrom(self._scan(rows, None, matrix).sums)
                matrix = TestMatrix.along(found, dtype, self._draw(), settled=False)
            scanned = self._scan(rows, None, matrix)
            findings = to_host(Findings.of(scanned, matrix))
            verdict = findings.verdict(matrix, len(rows), self._settings.rank, 0, None)
            if verdict.precise:
                break
        refuse_overflow(scanned.sums.energy / len(rows), rows.dtype)
        self._round, self._aimed = _Round(matrix, verdict), True
        self._extend(scanned.sums)
        if self._shuffled and not self._one_round:  # early errors stay, so take every step there is
            self._end_round(moved=False)

    def _scan(self, rows: Tensor, mask: Tensor | None, matrix: TestMatrix) -> Scan:
        return scan(rows, mask, matrix.shift, matrix.rows, self._draw())

    def _aim(self, summary: Summary, weight: float) -> None:
        if self._shuffled:  # with few rows to spare, the scouts must replace only the weakest
            turn = leading_codes(rows := summary.matrix, summary.height).to(rows)
            summary = replace(summary, matrix=matmul(turn, rows))
        dtype = products_for(summary.matrix, (verdict := self._round.verdict).residual, weight)
        self._round = _Round(TestMatrix.along(summary, dtype, self._draw(), settled=True), verdict)

    def _recent(self) -> list[Summary]:
        """The summary of the open sums, if there are any."""
        return [self._round.matrix.nystrom(self._open)] if self._open else []

    def _seal(self, recent: list[Summary]) -> None:
        self._sealed, self._open = condensed(self._with_sealed(recent), self._height), None

    def _with_sealed(self, others: list[Summary]) -> Summary:
        return _stacked([self._sealed, *others])

    def _draw(self) -> int:
        self._seed += 1
        return self._seed

    def _fade(self, factor: float) -> None:
        if self._open and self._open.weight * factor < _FADED:  # the sums would underflow
            self._sealed = replace(self._sealed, count=self._sealed.count + self._open.count)
            self._open = None
        self._sealed = self._sealed.faded(factor)
        self._open = self._open.faded(factor) if self._open else None

    def _summarise(self, held: list[Summary]) -> Summary:
        own = [part.faded(self._unit) for part in (self._sealed, *self._recent())]
        return _stacked([*own, *held])


def _stacked(parts: list[Summary]) -> Summary:
    types = [part.matrix.dtype for part in parts if part.weight]
    return pool(parts, torch.float64 if torch.float64 in types else torch.float32, tall=True)
