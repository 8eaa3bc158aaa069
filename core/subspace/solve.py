"""From a pooled summary to a `Subspace`, and from a second pass to its true variances."""

from dataclasses import replace

import torch
from torch import Tensor

from eigenstream.core.linalg.decompose import cholesky_qr, descending_eigh, iterated_eigh
from eigenstream.core.subspace.lost import lost_covariance
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.subspace.truncation import leading_codes


def eigensolve(summary: Summary, settings: SubspaceSettings) -> Subspace:
    """The leading components of a pooled summary, with the variance that its lost rows add."""
    rank = settings.rank
    about = summary if settings.center else summary.uncentred()
    if about.dense:
        rough = settings.method == "auto" and not settings.float64
        values, basis = (iterated_eigh if rough else descending_eigh)(about.matrix, rank)
    else:
        rows = leading_codes(about.matrix, rank) @ about.matrix.double()
        rows = torch.cat([rows, rows.new_zeros(rank - len(rows), settings.width)])
        values, basis = rows.square().sum(1), cholesky_qr(rows)
    if summary.lost is not None:
        lacking = lost_covariance(summary.lost.double() @ basis.T)
        values, turn = descending_eigh(values.diag() + lacking)
        basis = turn @ basis
    return assemble(basis, values, summary, settings)


def assemble(
    basis: Tensor, values: Tensor, summary: Summary, settings: SubspaceSettings
) -> Subspace:
    """The subspace of a basis, given the variance per unit of weight along each of its rows."""
    total, mean = float(summary.variance), summary.mean
    if not settings.center:
        total, mean = total + float(mean.square().sum()), torch.zeros_like(mean)
    scale = _unbiased(summary, settings)
    draft = Subspace(
        basis, mean, values * scale, total * scale, summary.count, summary.lower_bounds
    )
    return _tidy(draft, settings.dtype, sketched=not settings.exact)


def rayleigh_ritz(draft: Subspace, codes: Summary, settings: SubspaceSettings) -> Subspace:
    """Turn a draft within its span so that its variances are those measured on its `codes`."""
    values, turn = descending_eigh((codes if settings.center else codes.uncentred()).covariance())
    basis = turn @ draft.components.to(turn)
    variances = values * _unbiased(codes, settings)
    measured = replace(draft, components=basis, explained_variance=variances, lower_bounds=False)
    return _tidy(measured, settings.dtype, sketched=False)


def _unbiased(summary: Summary, settings: SubspaceSettings) -> float:
    centred = settings.center and summary.count > 1
    return summary.count / (summary.count - 1) if centred else 1.0


def _tidy(subspace: Subspace, dtype: torch.dtype, *, sketched: bool) -> Subspace:
    """Zero the variances that are only rounding, and make each row's largest entry positive."""
    basis, total = subspace.components.double().cpu(), subspace.total_variance
    mean, values = subspace.mean.double().cpu(), subspace.explained_variance.cpu()
    # Each value was rounded to its type, which leaves noise in proportion to its size.
    rounding = (4 * torch.finfo(dtype).eps) ** 2 * (total + basis.square() @ mean.square())
    # A float64 eigensolve resolves 1e-14 of the total, and a float32 sketch's rounds 1e-10.
    resolution = 1e-10 if sketched and dtype == torch.float32 else 1e-14
    values = torch.where(values > rounding.clamp_min(resolution * total), values, 0)
    values, order = values.sort(descending=True, stable=True)
    basis = basis[order]
    basis = basis * basis.gather(1, basis.abs().argmax(1, keepdim=True)).sign()
    basis, mean = basis.to(dtype), mean.to(dtype)
    return replace(subspace, components=basis, mean=mean, explained_variance=values)
