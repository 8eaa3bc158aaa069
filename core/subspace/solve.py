"""From a pooled summary to a `Subspace`, and from a second pass to its true variances."""

from dataclasses import replace

import torch
from torch import Tensor

from eigenstream.core.linalg.decompose import (
    cholesky_qr,
    completed,
    descending_eigh,
    iterated_eigh,
)
from eigenstream.core.linalg.graded import BLURRED, column_squares, graded_eigh, unlike
from eigenstream.core.subspace.lost import lost_covariance
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.subspace.truncation import leading_codes


def eigensolve(summary: Summary, settings: SubspaceSettings) -> Subspace:
    """The leading components of a pooled summary, with the variance that its lost rows add."""
    if settings.share and settings.exact and not summary.dense:  # few rows span few components
        settings = replace(settings, rank=min(settings.rank, summary.height))
    rank = settings.rank
    about = summary if settings.center else summary.uncentred()
    if about.dense:
        rough = settings.method == "auto" and not settings.float64
        values, basis = (iterated_eigh if rough else descending_eigh)(about.matrix, rank)
    else:
        rows = leading_codes(about.matrix, rank) @ about.matrix.double()
        rows = torch.cat([rows, rows.new_zeros(rank - len(rows), settings.width)])
        values, basis = rows.square().sum(1), cholesky_qr(rows)
    if graded := _blurred(values, about, summary.count - settings.center):
        least = _resolution(settings.dtype, sketched=not settings.exact)
        values, basis = graded_eigh(about.matrix, about.dense, rank, least)
    return with_lost_variance(basis, values, summary, settings, graded=graded)


def with_lost_variance(
    basis: Tensor,
    values: Tensor,
    summary: Summary,
    settings: SubspaceSettings,
    *,
    graded: bool = False,
) -> Subspace:
    """`assemble`, for eigenvalues that lack what the summary's lost rows stand for."""
    if summary.lost is not None:
        lacking = lost_covariance(summary.lost.double() @ basis.T)
        values, basis = _turned(values.diag() + lacking, basis, graded)
    return assemble(basis, values, summary, settings, graded=graded)


def assemble(
    basis: Tensor,
    values: Tensor,
    summary: Summary,
    settings: SubspaceSettings,
    *,
    graded: bool = False,
) -> Subspace:
    """The subspace of a basis, given the variance per unit of weight along each of its rows."""
    total, mean = float(summary.variance), summary.mean
    if not settings.center:
        total, mean = total + float(mean.square().sum()), torch.zeros_like(mean)
    scale = _unbiased(summary, settings)
    draft = Subspace(
        basis, mean, values * scale, total * scale, summary.count, summary.lower_bounds
    )
    return _tidy(draft, settings, sketched=not settings.exact, graded=graded)


def rayleigh_ritz(draft: Subspace, codes: Summary, settings: SubspaceSettings) -> Subspace:
    """Turn a draft within its span so that its variances are those measured on its `codes`."""
    covariance = (codes if settings.center else codes.uncentred()).covariance()
    shares = draft.explained_variance_ratio
    graded = bool(((shares > 0) & (shares < BLURRED)).any())
    values, basis = _turned(covariance, draft.components.to(covariance), graded)
    variances = values * _unbiased(codes, settings)
    measured = replace(draft, components=basis, explained_variance=variances, lower_bounds=False)
    return _tidy(measured, settings, sketched=False, graded=graded)


def _blurred(values: Tensor, about: Summary, freedom: int) -> bool:
    """Whether columns of unlike scale may have hidden some of these values from an eigensolve."""
    clear = int((values > BLURRED * about.variance).sum())
    if clear >= min(len(values), freedom):
        return False
    squares = column_squares(about.matrix, about.dense)
    return clear < int(squares.count_nonzero()) and unlike(squares)


def _turned(covariance: Tensor, basis: Tensor, graded: bool) -> tuple[Tensor, Tensor]:
    """The principal variances and directions of codes in a basis."""
    if graded:
        values, turn = graded_eigh(covariance, True, len(basis), _resolution(torch.float64))
    else:
        values, turn = descending_eigh(covariance)
    return values, turn @ basis


def _unbiased(summary: Summary, settings: SubspaceSettings) -> float:
    centred = settings.center and summary.count > 1
    return summary.count / (summary.count - 1) if centred else 1.0


def _rounding(dtype: torch.dtype) -> float:
    """Each value was rounded to its type, which leaves noise of this share of its square."""
    return (4 * torch.finfo(dtype).eps) ** 2


def _resolution(dtype: torch.dtype, *, sketched: bool = False) -> float:
    """A float64 eigensolve resolves 1e-14 of the total, and a float32 sketch's rounds 1e-10."""
    return 1e-10 if sketched and dtype == torch.float32 else max(1e-14, _rounding(dtype))


def _tidy(
    subspace: Subspace, settings: SubspaceSettings, *, sketched: bool, graded: bool
) -> Subspace:
    """Zero the variances that are only rounding, and make each row's largest entry positive.

    A `graded` solve has judged its own errors, and may have found fewer rows than the rank.
    """
    basis, total, dtype = (
        subspace.components.double().cpu(),
        subspace.total_variance,
        settings.dtype,
    )
    mean, values = subspace.mean.double().cpu(), subspace.explained_variance.cpu()
    squares, least = basis.square(), _resolution(dtype, sketched=sketched) * total
    read = torch.full_like(values, total)
    if graded:  # only the columns that a component reads can add noise to it
        read, least = read.minimum(settings.width * squares @ (values @ squares)), 0.0
    rounding = _rounding(dtype) * (read + squares @ mean.square())
    values = torch.where(values > rounding.clamp_min(least), values, 0)
    values, order = values.sort(descending=True, stable=True)
    # A float64 solve's other rows are arbitrary. A rule for them gives equal fits equal codes.
    solved = settings.float64 and settings.rule == "summary"
    known = int(values.count_nonzero()) if solved else len(values)
    basis = completed(basis[order[:known]], settings.rank)
    values = torch.cat([values, values.new_zeros(settings.rank - len(values))])
    basis = basis * basis.gather(1, basis.abs().argmax(1, keepdim=True)).sign()
    basis, mean = basis.to(dtype), mean.to(dtype)
    return replace(subspace, components=basis, mean=mean, explained_variance=values)
