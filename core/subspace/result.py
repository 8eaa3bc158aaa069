"""A finished subspace."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.errors import InputError, LimitError
from eigenstream.core.linalg.blocks import block_size, centred_codes
from eigenstream.core.linalg.precision import isolated, working_type
from eigenstream.core.linalg.products import affine, matmul


@dataclass(frozen=True, eq=False)
class Subspace:
    """The top principal directions of `count` rows."""

    components: Tensor  # k×d, orthonormal rows, largest variance first
    mean: Tensor  # zero without centring
    explained_variance: Tensor  # float64; zero for components past the data's rank
    total_variance: float
    count: int
    lower_bounds: bool = False  # the variances read low: an older release's sketch made them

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

    def falls_short(self, share: float) -> bool:
        """Whether it would take more components than these to hold `share` of the variance."""
        more = self.rank == len(self.components) < self.width
        return more and float(self.explained_variance_ratio.cumsum(0)[-1]) < share

    def require(self, share: float, remedy: str) -> None:
        if self.falls_short(share):
            held = f"{float(self.explained_variance_ratio.sum()):.2%} of the variance"
            raise LimitError(
                f"{len(self.components):,} components hold only {held}, not {100 * share:g}%; "
                + remedy
            )

    def whitening(self) -> Tensor:
        """The factor that gives each code unit variance, or zero where there is none."""
        return self.explained_variance.rsqrt().nan_to_num(posinf=0)

    def transform(self, rows: Tensor, *, whiten: bool = False) -> Tensor:
        """The codes of rows with any leading axes, on the rows' device. Not differentiable."""
        if rows.shape[-1] != self.width:
            raise InputError(f"the rows have width {rows.shape[-1]}, not {self.width} as fitted")
        with isolated():
            basis = self.components * self.whitening()[:, None] if whiten else self.components
            basis = basis.to(rows.device, working_type(rows.dtype))
            mean, flat = self.mean.to(basis), rows.reshape(-1, self.width)
            # A mean within ten times the rows' spread is taken off the codes instead. That saves a
            # pass over many rows, and costs at most one digit.
            modest = float(self.mean.double().square().sum()) <= 100 * self.total_variance
            packed = flat.is_contiguous() or flat.T.is_contiguous()
            many = flat.is_cpu and len(flat) > block_size(flat)
            if modest and packed and many and flat.dtype == basis.dtype:
                codes = affine(flat, basis, -matmul(basis, mean[:, None])[:, 0])
            else:
                codes = centred_codes(flat, mean, basis)
            return codes.view(*rows.shape[:-1], len(basis))

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """In float64, each row's codes, and its squared distance from the subspace."""
        with isolated():
            basis = self.components.to(rows.device, torch.float64)
            mean, codes, residuals = self.mean.to(basis), [], []
            for block in rows.split(block_size(rows)):
                centred = block - mean
                codes.append(centred @ basis.T)
                residuals.append(centred.addmm_(codes[-1], basis, alpha=-1).square_().sum(1))
            return torch.cat(codes), torch.cat(residuals)

    def inverse_transform(self, codes: Tensor, *, whiten: bool = False) -> Tensor:
        """The rows that these codes stand for."""
        if codes.shape[-1] != (rank := len(self.components)):
            raise InputError(f"the codes have width {codes.shape[-1]}, not {rank} as fitted")
        with isolated():
            basis = self.components
            basis = basis * self.explained_variance.sqrt()[:, None] if whiten else basis
            basis = basis.to(codes.device, working_type(codes.dtype))
            rows = affine(codes.reshape(-1, rank).to(basis), basis.T, self.mean.to(basis))
            return rows.view(*codes.shape[:-1], self.width)
