"""The two methods that learn a subspace: the summary rule and the plain rule."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.devices import has_kernels
from eigenstream.core.errors import IncompleteError
from eigenstream.core.footprint import Footprint, Load
from eigenstream.core.linalg import polar
from eigenstream.core.linalg.decompose import descending_eigh
from eigenstream.core.linalg.precision import fits_float32
from eigenstream.core.method import Contributions, Method
from eigenstream.core.subspace import tracking
from eigenstream.core.subspace.covariance import RESOLVED_SHARE, Covariance
from eigenstream.core.subspace.gradient import GradientAccumulator
from eigenstream.core.subspace.lost import LOST_ROWS, lost_covariance
from eigenstream.core.subspace.pooling import solve_bytes, solve_pooled
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.sketch import Sketch
from eigenstream.core.subspace.solve import assemble, rayleigh_ritz
from eigenstream.core.subspace.summary import Summary, pool, pool_means
from eigenstream.core.subspace.tracking import LiveBasis
from eigenstream.core.transfers import to_device, to_host

if TYPE_CHECKING:
    from eigenstream.core.kernels.update import FusedUpdate

_ESCAPE_PERIOD = 8  # a search costs about two steps, so one in eight adds a quarter
_SETTLED = 1e-3  # a row that turns by this angle gains about a millionth of its variance


def subspace_method(settings: SubspaceSettings) -> SubspaceMethod:
    return PlainRule(settings) if settings.rule == "plain" else SummaryRule(settings)


class SubspaceMethod(Method[SubspaceSettings, LiveBasis, Subspace]):
    """What the rules share: the figures, and the second pass that measures a draft."""

    kind = "subspace"

    @abstractmethod
    def draft(self, contributions: Contributions, live: Any) -> Subspace:
        """Every component up to the rank, whatever share of the variance was asked for."""

    def solve(self, contributions: Contributions, live: Any) -> Subspace:
        return self.draft(contributions, live).covering(self.settings.share)

    def measure(
        self, draft: Subspace, pieces: Iterable[Tensor], weights: Iterable[Tensor] = ()
    ) -> Summary:
        """One worker's second pass: the summary of its rows' codes in the draft."""
        codes = Covariance(self.settings.rank, rank=self.settings.rank)
        for rows, own in zip_longest(pieces, weights):
            rows = rows if fits_float32(draft.total_variance) else rows.double()
            codes.add(Batch(draft.transform(rows), strict=False, weights=own))
        return codes.snapshot()

    def refine(self, contributions: Contributions, live: Any, draft: Subspace) -> Subspace:
        codes = [part.measurement for part in contributions.values() if part.measurement]
        rows = sum(part.count for part in contributions.values())
        if (measured := sum(part.count for part in codes)) != rows:
            raise IncompleteError(f"the second pass saw {measured:,} rows of {rows:,}")
        return rayleigh_ritz(draft, pool(codes), self.settings).covering(self.settings.share)

    def figures(self, model: LiveBasis | Subspace | None) -> dict[str, float]:
        if model is None:
            return {"rank": self.settings.rank}
        if isinstance(model, LiveBasis):
            defect, kept, total = model.defect, float(model.gram.trace()), model.variance
        else:
            defect, total = polar.defect(model.components), model.total_variance
            kept = float(model.explained_variance.sum())
        return {
            "rank": self.settings.rank,
            "orthogonality_defect": defect,
            "captured_variance": min(kept / total, 1.0) if total else 1.0,
            "reconstruction_error": max(total - kept, 0.0),
            "basis_drift": model.drift if isinstance(model, LiveBasis) else 0.0,
        }

    def footprint(self, load: Load) -> Footprint:
        """A server keeps the live basis, the last answer, and a start of up to twice its size."""
        width, rank = self.settings.width, self.settings.rank
        basis, gram = (rank + 1) * width * self.settings.dtype.itemsize, 8 * rank**2
        model = (2 if self.settings.exact else 4) * basis + gram + 64 * width
        # A polar step, or tidying an answer, makes several float64 bases. Means are pooled whole.
        usual = 8 * (10 * rank * width + 4 * rank**2 + 4 * load.workers * width)
        work = usual + self._work_bytes(load.workers)
        # A fit's second pass adds the covariance of its codes.
        measured = load.rows is not None and (self.iterative or not self.settings.exact)
        held = self.nbytes + measured * (gram + 8 * rank)
        # A triangle is shorter, but just fewer rows than columns are not.
        return Footprint(held, held, model, basis + gram, work + measured * 4 * gram)

    @abstractmethod
    def _work_bytes(self, workers: int) -> int:
        """What a step or a solve copies of so many contributions."""

    def __getstate__(self) -> dict[str, Any]:
        return {"settings": self.settings}  # a copy captures graphs of its own

    def _fusable(self, device: torch.device) -> bool:
        return not self.settings.float64 and has_kernels(device)

    @cached_property
    def _fused(self) -> FusedUpdate:
        from eigenstream.core.kernels.update import FusedUpdate

        return FusedUpdate(self.settings.step or polar.GAIN)


class SummaryRule(SubspaceMethod):
    """Workers push a sketch or a covariance of all their rows. The answer is an eigensolve."""

    def accumulator(self, seed: int = 0) -> Accumulator[Summary]:
        settings = self.settings
        if not settings.exact:
            return Sketch(settings, seed)
        # Each of the fewest components that hold a share is above what that share leaves over.
        checked = 0 if (settings.share or 1) <= 1 - RESOLVED_SHARE else settings.rank
        float64 = settings.method == "exact"
        return Covariance(settings.width, settings.half_life, None if float64 else checked)

    def step(self, contributions: Contributions, live: LiveBasis | None) -> LiveBasis:
        parts, live = _summaries(contributions), live or LiveBasis.start(self.settings)
        centre, shares, offsets = pool_means(parts)
        if not self.settings.center:
            offsets, centre = torch.cat([offsets, centre.mean[None]]), centre.uncentred()
        terms = [(s, part.matrix, part.dense) for s, part in zip(shares, parts, strict=True)]
        terms.append((1.0, offsets, False))
        basis = to_device(live.basis, offsets.device)
        image = tracking.image(wide := basis.double(), terms, centre.variance)
        if self._fusable(basis.device):
            rows = self._fused.summary_step(basis, image).double()
        else:
            rows = polar.summary_step(wide, image, self.settings.step or polar.GAIN)
        if live.version % _ESCAPE_PERIOD == _ESCAPE_PERIOD - 1:
            rows = torch.cat([rows, tracking.strongest_outside(rows, terms)])
        found = rows, tracking.gram(rows, terms), tracking.lost_codes(rows, parts, shares)
        known = live.basis if live.basis.is_cpu else basis, centre.mean, centre.variance

        # A fused step's one wait. What is left is small, or would wait again.
        (rows, gram, codes), (basis, mean, variance) = to_host((found, known))
        gram = gram if codes is None else gram + lost_covariance(codes)
        rows, gram = tracking.escaped(rows, gram) if len(rows) > len(basis) else (rows, gram)
        return replace(live, basis=basis).successor(rows, gram, mean, float(variance))

    def draft(self, contributions: Contributions, live: Any) -> Subspace:
        return solve_pooled(_summaries(contributions), self.settings)[0]

    def solve_from(
        self, contributions: Contributions, live: Any, start: Tensor | None
    ) -> tuple[Subspace, Tensor | None]:
        found, start = solve_pooled(_summaries(contributions), self.settings, start)
        return found.covering(self.settings.share), start

    def settled(self, live: LiveBasis) -> bool:
        return live.drift < _SETTLED

    @property
    def nbytes(self) -> int:
        settings = self.settings
        sketch = (
            settings.height * settings.dtype.itemsize + LOST_ROWS * settings.lost_dtype.itemsize
        )
        exact = 8 * (settings.height or settings.width)
        return settings.width * (8 + (exact if settings.exact else sketch))

    @property
    def wire_bytes(self) -> int:
        dense = self.settings.exact and not self.settings.height
        return self.nbytes // 2 if dense else self.nbytes  # one triangle travels

    def _work_bytes(self, workers: int) -> int:
        settings = self.settings
        each = (settings.height or settings.width) * settings.width
        stacked = each if settings.exact and not settings.height else tracking.STACKED
        # A search outside the basis makes three float64 copies of a stack.
        step = 28 * min(workers * each, max(stacked, each))
        codes = 16 * workers * LOST_ROWS * settings.rank * (not settings.exact)
        return max(step + codes, solve_bytes(settings, workers))


class PlainRule(SubspaceMethod):
    """Workers push a batch's gradient, as in Oja's rule (1982). The answer is the live basis."""

    iterative = True

    def accumulator(self) -> Accumulator[Summary]:
        return GradientAccumulator(self.settings)

    def step(self, contributions: Contributions, live: LiveBasis | None) -> LiveBasis | None:
        given = [part for part in contributions.values() if part.gradient]
        if not (total := math.fsum(part.gradient.count * part.age_weight for part in given)):
            return live
        shared = [(p.gradient.count * p.age_weight / total, p.gradient.matrix) for p in given]
        centre, live = self._centre(contributions), live or LiveBasis.start(self.settings)
        centre = centre if self.settings.center else centre.uncentred()
        live = replace(live, basis=live.basis.cpu())
        basis = live.basis.to(centre.mean)
        mean = sum((share * gradient.double() for share, gradient in shared), basis * 0)
        variance = float(centre.variance)
        if self._fusable(basis.device) and fits_float32(variance):
            turned = self._fused.plain_step(basis, shared, variance)
        else:
            turned = polar.plain_step(basis, mean, self.settings.step or 0)
        turned, gram, middle = to_host((turned, mean @ basis.T / -2, centre.mean))
        return live.successor(turned, gram, middle, variance)

    def draft(self, contributions: Contributions, live: LiveBasis) -> Subspace:
        centre = self._centre(contributions)
        values, turn = descending_eigh(live.gram.to(centre.mean))
        return assemble(turn @ live.basis.to(turn), values, centre, self.settings)

    @property
    def nbytes(self) -> int:
        return self.settings.width * (8 + self.settings.rank * self.settings.dtype.itemsize)

    def _work_bytes(self, workers: int) -> int:
        return workers * self.nbytes  # a GPU stacks the gradients

    def _centre(self, contributions: Contributions) -> Summary:
        """Only gradients age. The mean and the total variance are those of all the rows."""
        parts = [part.statistics for part in contributions.values() if part.statistics]
        return pool_means([part for part in parts if part.weight])[0]


def _summaries(contributions: Contributions) -> list[Summary]:
    return [p.statistics.faded(p.age_weight) for p in contributions.values() if p.weight]
