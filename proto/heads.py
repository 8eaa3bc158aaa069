"""Head streams on the wire."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.checks import at_most
from eigenstream.core.errors import InputError
from eigenstream.core.heads.excitation import Excitation
from eigenstream.core.heads.live import LiveHead
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.method import HeadMethod
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.gradient import HeadGradient
from eigenstream.core.heads.targets import Label, united
from eigenstream.core.heads.validation.sample import SIZE, Sample
from eigenstream.core.method import Contribution
from eigenstream.core.transfers import to_host
from eigenstream.proto import findings, tensors
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.encoding import MAX_COUNT, Encoding, read_fields, write_fields
from eigenstream.proto.subspaces import read_summary, write_summary

_SETTINGS = (
    *("width", "outputs", "loss", "ridge", "intercept", "source"),
    *("half_life", "max_age", "multilabel", "private"),
)
_FIGURES = ("count", "excited_rank", "smallest_singular_value", "standardised", "loss")
_SAMPLED = "+sample"  # which an end that would ignore the newer settings refuses


class HeadEncoding(Encoding[HeadSettings, LiveHead]):
    """A memory and a gradient. The d×d excitation goes only to workers that want it and lack it."""

    def write_settings(self, message: pb.Stream, settings: HeadSettings) -> None:
        write_fields(out := message.head, settings, _SETTINGS)
        out.gain, out.memory = 1, settings.memory + _SAMPLED
        if settings.class_weight == "balanced":
            out.balanced = True
        elif settings.class_weight:
            labels, weights = zip(*settings.class_weight, strict=True)
            write_labels(out.weighted_classes, labels)
            out.class_weights.extend(weights)

    def read_method(self, message: pb.Stream) -> HeadMethod:
        given, labels = message.head, read_labels(message.head.weighted_classes)
        if len(labels) != len(given.class_weights):
            raise InputError("each weighted class needs one weight")
        weights = (
            "balanced" if given.balanced else tuple(zip(labels, given.class_weights, strict=True))
        )
        more: dict[str, Any] = {
            "memory": given.memory.removesuffix(_SAMPLED),
            "class_weight": weights,
        }
        # Whoever does not say so has not agreed to send rows.
        more |= {} if given.memory.endswith(_SAMPLED) else {"private": True}
        return HeadMethod(HeadSettings(**read_fields(given, _SETTINGS) | more))

    def write_contribution(self, message: pb.Cache, contribution: Contribution) -> None:
        if memory := contribution.statistics:
            write_summary(message.summary, memory.summary)
            write_labels(message.labels, memory.labels)
            if memory.samples is not None:
                tensors.write(message.samples, memory.samples)
            for part in memory.by_class:
                write_summary(message.by_class.add(), part)
            _write_sample(message.validation, memory)
        if contribution.measurement:
            findings.write_findings(message.findings, to_host(contribution.measurement))
        if gradient := to_host(contribution.gradient):
            message.gradient.count, message.gradient.loss = gradient.count, float(gradient.loss)
            write_labels(message.gradient.labels, gradient.labels)
            tensors.write(message.gradient.matrix, gradient.matrix)
            tensors.write(message.gradient.anchor, gradient.anchor)

    def read_contribution(self, message: pb.Cache, settings: HeadSettings) -> Contribution:
        if message.HasField("codes"):
            raise InputError("a head has no codes to measure")
        return Contribution(
            _read_memory(message, settings) if message.HasField("summary") else None,
            message.clock,
            _read_gradient(message.gradient, settings) if message.HasField("gradient") else None,
            findings.read_findings(message.findings, settings)
            if message.HasField("findings")
            else None,
        )

    def want_detail(self, want: pb.Want, detail: str, live: LiveHead | None) -> None:
        if detail == "basis":
            want.built = live.built if live else 0
        want.regression = detail == "regression"

    def write_model(self, message: pb.Model, live: LiveHead, want: pb.Want) -> None:
        out = message.head
        out.built = live.built
        write_fields(out, live.head, _FIGURES)
        write_labels(out.labels, live.head.labels)
        if isinstance(live.head.ridge, tuple):
            out.ridges.extend(live.head.ridge)
        else:
            out.ridge = live.head.ridge
        mean, head, iterate = to_host((live.head.mean, live.head.affine(), live.iterate.affine()))
        tensors.write(out.mean, mean)
        tensors.write(out.head, head)
        tensors.write(out.iterate, iterate)
        if want.HasField("built") and want.built != live.built and live.excitation:
            tensors.write(out.basis, live.excitation.basis)
            tensors.write(out.spread, live.excitation.spread)
        if want.regression and live.solver and (regression := live.solver.regression):
            findings.write_regression(out.regression, regression)
        if live.trial:
            findings.write_trial(out.trial, to_host(live.trial))
        if live.verdict:
            findings.write_verdict(out.verdict, live.verdict)

    def read_model(
        self, message: pb.Model, settings: HeadSettings, earlier: LiveHead | None
    ) -> LiveHead:
        given, labels, width = message.head, read_labels(message.head.labels), settings.width

        def parts(affine: pb.Tensor) -> tuple[Tensor, Tensor]:
            both = tensors.read(affine, "the head", settings.outputs + len(labels), width + 1)
            return both[:, :-1], both[:, -1]

        mean = tensors.read(given.mean, "the mean", width)
        figures = read_fields(given, _FIGURES)
        figures["ridge"] = tuple(given.ridges) or given.ridge
        head = Head(*parts(given.head), mean, labels, **figures)
        weight, bias = parts(given.iterate)
        excitation = earlier.excitation if earlier and earlier.built == given.built else None
        if given.HasField("basis"):
            basis = tensors.read(given.basis, "the basis", head.excited_rank, width)
            excitation = Excitation(basis, tensors.read(given.spread, "the spread", len(basis)))
        iterate = replace(head, weight=weight, bias=bias)
        has = given.HasField
        return LiveHead(
            *(message.version, head, iterate, given.built),
            trial=findings.read_trial(given.trial, head) if has("trial") else None,
            verdict=findings.read_verdict(given.verdict, width) if has("verdict") else None,
            sent_excitation=excitation,
            sent_regression=findings.read_regression(given.regression, head, settings)
            if has("regression")
            else None,
        )


def write_labels(message: pb.Labels, labels: tuple[Label, ...]) -> None:
    message.texts.extend(label for label in labels if isinstance(label, str))
    message.numbers.extend(label for label in labels if not isinstance(label, str))


def read_labels(message: pb.Labels) -> tuple[Label, ...]:
    labels: tuple[Label, ...] = (*message.numbers, *message.texts)
    if len(united(labels)) < len(labels):
        raise InputError("the labels repeat")
    return labels


def _read_memory(message: pb.Cache, settings: HeadSettings) -> Memory:
    labels = read_labels(message.labels)
    if bool(labels) == bool(settings.outputs) and (labels or message.summary.count):
        raise InputError("a classifier's memory needs labels, and a regressor's has none")
    width, samples = settings.width + settings.outputs + len(labels), None
    if (selected := settings.memory == "selected") and message.summary.count:
        most = range(settings.width + 2)
        samples = tensors.read(message.samples, "the sample matrix", most, width).double()
    apart = settings.class_weight == "balanced"
    summary = read_summary(message.summary, width, 0 if selected or apart else None, weighted=True)
    if len(message.by_class) != (len(labels) if apart and summary.count else 0):
        raise InputError("only balanced classes are kept apart, and then all of them")
    parts = (read_summary(part, settings.width, None, weighted=True) for part in message.by_class)
    sample, crowding = _read_sample(message.validation, settings, len(labels))
    if sample.counts.sum() > summary.count:
        raise InputError("a sample stands for more rows than its summary has")
    return Memory(summary, labels, samples, sample, tuple(parts), crowding=crowding)


def _write_sample(message: pb.Sample, memory: Memory) -> None:
    sample = memory.validation.withheld() if memory.withholds else memory.validation
    if len(sample := sample.filled()):
        message.ids.extend(sample.ids.tolist())
        message.classes.extend(sample.classes.tolist())
        amounts = torch.stack([sample.counts, sample.weights, sample.age_weights], 1)
        tensors.write(message.amounts, amounts)
        message.crowding = memory.crowding
        if sample.has_rows:
            tensors.write(message.rows, sample.rows)


def _read_sample(message: pb.Sample, settings: HeadSettings, labels: int) -> tuple[Sample, float]:
    if not (size := len(message.ids)):
        return Sample.empty(), 1.0
    at_most("the number of sampled rows", size, SIZE)
    amounts = tensors.read(message.amounts, "the sample's amounts", size, 3).double()
    placed = len(message.classes) == size and max(message.classes) < max(labels, 1)
    if not (placed and (amounts >= 0).all() and 1e-30 < message.crowding <= SIZE):
        raise InputError("a sample needs a known class for each row, and no negative amounts")
    ids, classes = (
        torch.tensor(list(each), device="cpu") for each in (message.ids, message.classes)
    )
    rows, columns = amounts[:, :0], settings.width + settings.outputs
    if message.HasField("rows"):
        rows = tensors.read(message.rows, "the sampled rows", size, columns)
    counts, weights, age_weights = amounts.T.contiguous()
    return Sample(ids, counts, weights, age_weights, classes, rows), message.crowding


def _read_gradient(message: pb.Gradient, settings: HeadSettings) -> HeadGradient:
    at_most("a gradient's count", message.count, MAX_COUNT)
    if settings.loss != "cross-entropy" or not 0 <= message.loss < 1e300:
        raise InputError("a head's gradient needs cross-entropy, and a finite loss")
    labels = read_labels(message.labels)
    shape = len(labels) + settings.outputs, settings.width + 1
    anchor = tensors.read(message.anchor, "the gradient's anchor", *shape)
    matrix = tensors.read(message.matrix, "the gradient", *shape)
    loss = torch.tensor(message.loss, dtype=torch.float64, device="cpu")
    return HeadGradient(labels, anchor, matrix, message.count, loss)
