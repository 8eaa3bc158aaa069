"""A finished subspace, and how it is solved from a summary and measured on rows."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.linalg.decompose import cholesky_qr, descending_eigh
from eigenstream.core.linalg.precision import fits_float32, precise, working_type
from eigenstream.core.linalg.products import affine
from eigenstream.core.subspace.scan import centred_codes
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary, leading


@dataclass(frozen=True, eq=False)
class Subspace:
    """The top principal directions of `count` rows."""

    components: Tensor  # k×d, orthonormal rows, largest variance first
    mean: Tensor  # zero without centring
    explained_variance: Tensor  # float64; zero for components past the data's rank
    total_variance: float
    count: int
    lower_bounds: bool = False  # the variances come from one pass, and may read low

    @property
    def width(self) -> int:
        return self.components.shape[1]

    @property
    def rank(self) -> int:
        """How many of the components carry variance."""
        return int((self.explained_variance > 0).sum())

    @property
    def explained_variance_ratio(self) -> Tensor:
        return self.explained_variance / (self.total_variance or 1.0)

    @property
    def fingerprint(self) -> str:
        """Equal for two subspaces only if they give the same codes."""
        digest = hashlib.sha256()
        for tensor in (self.components, self.mean):
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def truncated(self, rank: int) -> Subspace:
        if not 0 < rank <= len(self.components):
            raise InputError(f"rank {rank} is not among the {len(self.components)} fitted")
        kept = self.explained_variance[:rank]
        return replace(self, components=self.components[:rank], explained_variance=kept)

    def covering(self, share: float | None) -> Subspace:
        """The fewest components that hold `share` of the variance, or else all of them."""
        if share is None:
            return self
        short = int((self.explained_variance_ratio.cumsum(0) < share).sum())
        return self.truncated(min(short + 1, len(self.components)))

    def whitening(self) -> Tensor:
        """The factor that gives each code unit variance, or zero where there is none."""
        return self.explained_variance.rsqrt().nan_to_num(posinf=0)

    def transform(self, rows: Tensor, *, whiten: bool = False) -> Tensor:
        """The codes of rows with any leading axes, on the rows' device. Not differentiable."""
        if rows.shape[-1] != self.width:
            raise InputError(f"the rows have width {rows.shape[-1]}, not {self.width} as fitted")
        with precise():
            basis = self.components * self.whitening()[:, None] if whiten else self.components
            basis = basis.to(rows.device, working_type(rows.dtype))
            mean, flat = self.mean.to(basis), rows.reshape(-1, self.width)
            # A modest mean is taken off the codes instead, which saves a pass over the rows.
            modest = float(self.mean.double().square().sum()) <= 100 * self.total_variance
            packed = flat.is_contiguous() or flat.T.is_contiguous()
            if modest and packed and flat.dtype == basis.dtype:
                codes = affine(flat, basis, -(basis @ mean))
            else:
                codes = centred_codes(flat, mean, basis)
            return codes.view(*rows.shape[:-1], len(basis))

    def inverse_transform(self, codes: Tensor, *, whiten: bool = False) -> Tensor:
        """The rows that these codes stand for."""
        if codes.shape[-1] != (rank := len(self.components)):
            raise InputError(f"the codes have width {codes.shape[-1]}, not {rank} as fitted")
        with precise():
            basis = self.components
            basis = basis * self.explained_variance.sqrt()[:, None] if whiten else basis
            basis = basis.to(codes.device, working_type(codes.dtype))
            rows = affine(codes.reshape(-1, rank).to(basis), basis.T, self.mean.to(basis))
            return rows.view(*codes.shape[:-1], self.width)

    def codes_to_measure(self, rows: Tensor) -> Tensor:
        """`transform`, in float64 if the scale is too extreme for float32 sums."""
        return self.transform(rows if fits_float32(self.total_variance) else rows.double())


def solve(summary: Summary, settings: SubspaceSettings) -> Subspace:
    """The eigensolve of a pooled summary."""
    rank = settings.rank
    about = summary if settings.center else summary.uncentred()
    if about.dense:
        values, vectors = descending_eigh(about.matrix, rank)
        return assemble(vectors, values, summary, settings)
    rows = leading(about, rank)
    rows = torch.cat([rows, rows.new_zeros(rank - len(rows), settings.width)])
    return assemble(cholesky_qr(rows), rows.square().sum(1), summary, settings)


def assemble(
    basis: Tensor, values: Tensor, summary: Summary, settings: SubspaceSettings
) -> Subspace:
    """The subspace of a basis, given the variance per unit of weight along each of its rows."""
    total, mean = summary.variance, summary.mean
    if not settings.center:
        total, mean = total + float(mean.square().sum()), torch.zeros_like(mean)
    scale = _unbiased(summary, settings)
    draft = Subspace(basis, mean, values * scale, total * scale, summary.count, not settings.exact)
    return _tidy(draft, settings.dtype)


def refine(draft: Subspace, codes: Summary, settings: SubspaceSettings) -> Subspace:
    """Turn a draft within its span so that its variances are those measured on its `codes`."""
    values, turn = descending_eigh((codes if settings.center else codes.uncentred()).covariance())
    basis = turn @ draft.components.to(turn)
    variances = values * _unbiased(codes, settings)
    measured = replace(draft, components=basis, explained_variance=variances, lower_bounds=False)
    return _tidy(measured, settings.dtype)


def _unbiased(summary: Summary, settings: SubspaceSettings) -> float:
    centred = settings.center and summary.count > 1
    return summary.count / (summary.count - 1) if centred else 1.0


def _tidy(subspace: Subspace, dtype: torch.dtype) -> Subspace:
    """Zero the variances that are only rounding, and make each row's largest entry positive."""
    basis, total = subspace.components.double().cpu(), subspace.total_variance
    mean, values = subspace.mean.double().cpu(), subspace.explained_variance.cpu()
    rounding = (4 * torch.finfo(dtype).eps) ** 2 * (total + basis.square() @ mean.square())
    resolution = 1e-10 if subspace.lower_bounds and dtype == torch.float32 else 1e-14
    values = torch.where(values > rounding.clamp_min(resolution * total), values, 0)
    values, order = values.sort(descending=True, stable=True)
    basis = basis[order]
    basis = basis * basis.gather(1, basis.abs().argmax(1, keepdim=True)).sign()
    return replace(
        subspace, components=basis.to(dtype), mean=mean.to(dtype), explained_variance=values
    )
