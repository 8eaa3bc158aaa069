"""On the wire: what workers are sent to try on their own rows, and what they find."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from google.protobuf.message import Message

from eigenstream.core.errors import InputError
from eigenstream.core.heads.findings import Findings
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.ridge import Regression
from eigenstream.core.heads.settings import MAX_OUTPUTS, HeadSettings
from eigenstream.core.heads.softmax.fit import Verdict
from eigenstream.core.heads.softmax.trials import FOLDS, Deal, Report, Trial
from eigenstream.core.heads.spectrum import Spectrum
from eigenstream.core.heads.validation.sample import SIZE
from eigenstream.core.heads.validation.score import LOGIT_SCALES, Tally
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto import tensors
from eigenstream.proto.encoding import read_fields, write_fields

_TALLY = ("weight", "right", "commonest", "count")
_VERDICT = ("standardised", "loss", "shortfall", "score", "count")
_OUTPUTS = range(MAX_OUTPUTS + 1)


def write_findings(message: pb.Findings, findings: Findings) -> None:
    message.passes = findings.passes
    if tally := findings.tally:
        _write(message.tally, tally, _TALLY, ("errors", "spreads", "means", "log_losses"))
    if report := findings.report:
        _write(message.report, report, ("trial",), ("losses", "gradient", "curvature", "held_out"))
    if findings.verdict:
        write_verdict(message.verdict, findings.verdict)


def read_findings(message: pb.Findings, settings: HeadSettings) -> Findings:
    has, width = message.HasField, settings.width
    return Findings(
        _read_tally(message.tally, settings) if has("tally") else None,
        message.passes,
        _read_report(message.report, width) if has("report") else None,
        read_verdict(message.verdict, width) if has("verdict") else None,
    )


def write_verdict(message: pb.Verdict, verdict: Verdict) -> None:
    _write(message, verdict, _VERDICT, ("affine",))
    message.ridges.extend(verdict.ridges)


def read_verdict(message: pb.Verdict, width: int) -> Verdict:
    if not (message.ridges and all(0 <= ridge < math.inf for ridge in message.ridges)):
        raise InputError("a verdict needs ridges that are finite and at least 0")
    fields = _read(message, _VERDICT, affine=(_OUTPUTS, width + 1))
    return Verdict(ridges=tuple(message.ridges), **fields)


def write_trial(message: pb.Trial, trial: Trial) -> None:
    _write(message, trial, ("id", "far", "rows"), ("weights", "at_mean", "class_weights"))
    if deal := trial.deal:
        message.folded = True
        message.ids.extend(deal.ids.tolist())
        message.folds.extend(deal.folds.tolist())
        tensors.write(message.recurring, deal.recurring)


def read_trial(message: pb.Trial, head: Head) -> Trial:
    deal, heads, (outputs, width) = None, range(FOLDS + 1), head.weight.shape
    if message.folded:
        recurring = tensors.read(message.recurring, "the recurring shares", range(SIZE + 1))
        lists = (
            torch.tensor(list(x), dtype=torch.long, device="cpu")
            for x in (message.ids, message.folds)
        )
        deal = Deal(next(lists), next(lists), recurring)
    shapes = {"weights": (heads, outputs, width), "at_mean": (heads, outputs)}
    fields = _read(message, ("id", "far", "rows"), class_weights=(len(head.labels) or 1,), **shapes)
    return Trial(mean=head.mean, labels=head.labels, deal=deal, **fields)


def write_regression(message: pb.Regression, regression: Regression) -> None:
    own = ("directions", "variances", "cross", "target_mean")
    _write(message, regression.spectrum, ("weight",), own)
    _write(message, regression, ("independent",), ("ridges", "class_weights"))


def read_regression(message: pb.Regression, head: Head, settings: HeadSettings) -> Regression:
    (outputs, width), rank = head.weight.shape, next(iter(message.variances.shape), 0)
    shapes = {"directions": (rank, width), "variances": (rank,), "cross": (rank, outputs)}
    own = _read(message, ("weight",), target_mean=(outputs,), **shapes)
    rest = _read(message, ("independent",), ridges=(_OUTPUTS,), class_weights=(_OUTPUTS,))
    return Regression(Spectrum(mean=head.mean, intercept=settings.intercept, **own), **rest)


def _read_tally(message: pb.Tally, settings: HeadSettings) -> Tally:
    if max(message.right, message.commonest) > message.weight * (1 + 1e-6):
        raise InputError("a tally has more rows right than it has rows")
    targets = 0 if settings.multilabel else settings.outputs
    scales = 0 if targets else len(LOGIT_SCALES)
    return Tally(
        **_read(
            message,
            _TALLY,
            errors=(targets,),
            spreads=(targets,),
            means=(targets,),
            log_losses=(scales,),
        )
    )


def _read_report(message: pb.TrialReport, width: int) -> Report:
    curvature = tensors.read(
        message.curvature, "the curvature", range(FOLDS + 1), _OUTPUTS, _OUTPUTS
    )
    heads, outputs, _ = curvature.shape
    shapes = {
        "losses": (heads,),
        "gradient": (heads, outputs, width + 1),
        "held_out": (heads, range(outputs + 3)),
    }
    return Report(curvature=curvature.double(), **_read(message, ("trial",), **shapes))


def _write(message: Message, source: object, values: Sequence[str], arrays: Sequence[str]) -> None:
    write_fields(message, source, values)
    for name in arrays:
        tensors.write(getattr(message, name), getattr(source, name))


def _read(
    message: Message, values: Sequence[str], **shapes: Sequence[int | range]
) -> dict[str, Any]:
    found = read_fields(message, values)
    for name, value in found.items():
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"{name} must be finite and at least 0, not {value}")
    for name, shape in shapes.items():
        found[name] = tensors.read(getattr(message, name), name, *shape).double()
    return found
