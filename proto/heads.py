"""Head streams on the wire."""

from dataclasses import replace

import torch
from torch import Tensor

from eigenstream.core.checks import at_most
from eigenstream.core.errors import InputError
from eigenstream.core.heads.cross_entropy import HeadGradient
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.method import HeadMethod
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.ridge import Excitation
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.solver import LiveHead
from eigenstream.core.heads.targets import Label, united
from eigenstream.core.method import Contribution
from eigenstream.core.transfers import to_host
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto import tensors
from eigenstream.proto.encoding import MAX_COUNT, Encoding, read_fields, write_fields
from eigenstream.proto.subspaces import read_summary, write_summary

_SETTINGS = (
    *("width", "outputs", "loss", "memory", "ridge", "intercept", "source"),
    *("half_life", "max_age"),
)
_FIGURES = ("count", "excited_rank", "smallest_singular_value", "ridge", "loss")


class HeadEncoding(Encoding[HeadSettings, LiveHead]):
    """A memory and a gradient. The d×d excitation goes only to workers that want it and lack it."""

    def write_settings(self, message: pb.Stream, settings: HeadSettings) -> None:
        write_fields(message.head, settings, _SETTINGS)
        message.head.gain = 1

    def read_method(self, message: pb.Stream) -> HeadMethod:
        return HeadMethod(HeadSettings(**read_fields(message.head, _SETTINGS)))

    def write_contribution(self, message: pb.Cache, contribution: Contribution) -> None:
        if memory := contribution.statistics:
            write_summary(message.summary, memory.summary)
            _write_labels(message.labels, memory.labels)
            if memory.samples is not None:
                tensors.write(message.samples, memory.samples)
        if gradient := to_host(contribution.gradient):
            message.gradient.count, message.gradient.loss = gradient.count, float(gradient.loss)
            _write_labels(message.gradient.labels, gradient.labels)
            tensors.write(message.gradient.matrix, gradient.matrix)
            tensors.write(message.gradient.anchor, gradient.anchor)

    def read_contribution(self, message: pb.Cache, settings: HeadSettings) -> Contribution:
        if message.HasField("codes"):
            raise InputError("a head has no codes to measure")
        return Contribution(
            _read_memory(message, settings) if message.HasField("summary") else None,
            message.clock,
            _read_gradient(message.gradient, settings) if message.HasField("gradient") else None,
        )

    def want_detail(self, want: pb.Want, live: LiveHead | None) -> None:
        want.built = live.built if live else 0

    def write_model(self, message: pb.Model, live: LiveHead, want: pb.Want) -> None:
        out = message.head
        out.built = live.built
        write_fields(out, live.head, _FIGURES)
        _write_labels(out.labels, live.head.labels)
        mean, head, iterate = to_host((live.head.mean, live.head.affine(), live.iterate.affine()))
        tensors.write(out.mean, mean)
        tensors.write(out.head, head)
        tensors.write(out.iterate, iterate)
        if want.HasField("built") and want.built != live.built and live.excitation:
            tensors.write(out.basis, live.excitation.basis)
            tensors.write(out.spread, live.excitation.spread)

    def read_model(
        self, message: pb.Model, settings: HeadSettings, earlier: LiveHead | None
    ) -> LiveHead:
        given, labels, width = message.head, _read_labels(message.head.labels), settings.width

        def parts(affine: pb.Tensor) -> tuple[Tensor, Tensor]:
            both = tensors.read(affine, "the head", settings.outputs + len(labels), width + 1)
            return both[:, :-1], both[:, -1]

        mean = tensors.read(given.mean, "the mean", width)
        head = Head(*parts(given.head), mean, labels, **read_fields(given, _FIGURES))
        weight, bias = parts(given.iterate)
        excitation = earlier.excitation if earlier and earlier.built == given.built else None
        if given.HasField("basis"):
            basis = tensors.read(given.basis, "the basis", head.excited_rank, width)
            excitation = Excitation(basis, tensors.read(given.spread, "the spread", len(basis)))
        iterate = replace(head, weight=weight, bias=bias)
        return LiveHead(message.version, head, iterate, given.built, excitation)


def _write_labels(message: pb.Labels, labels: tuple[Label, ...]) -> None:
    message.texts.extend(label for label in labels if isinstance(label, str))
    message.numbers.extend(label for label in labels if not isinstance(label, str))


def _read_labels(message: pb.Labels) -> tuple[Label, ...]:
    labels: tuple[Label, ...] = (*message.numbers, *message.texts)
    if len(united(labels)) < len(labels):
        raise InputError("the labels repeat")
    return labels


def _read_memory(message: pb.Cache, settings: HeadSettings) -> Memory:
    labels = _read_labels(message.labels)
    if bool(labels) == bool(settings.outputs) and (labels or message.summary.count):
        raise InputError("a classifier's memory needs labels, and a regressor's has none")
    width, samples = settings.width + settings.outputs + len(labels), None
    if (selected := settings.memory == "selected") and message.summary.count:
        most = range(settings.width + 2)
        samples = tensors.read(message.samples, "the sample matrix", most, width).double()
    return Memory(read_summary(message.summary, width, 0 if selected else None), labels, samples)


def _read_gradient(message: pb.Gradient, settings: HeadSettings) -> HeadGradient:
    at_most("a gradient's count", message.count, MAX_COUNT)
    if settings.loss != "cross-entropy" or not 0 <= message.loss < 1e300:
        raise InputError("a head's gradient needs cross-entropy, and a finite loss")
    labels = _read_labels(message.labels)
    shape = len(labels), settings.width + 1
    anchor = tensors.read(message.anchor, "the gradient's anchor", *shape)
    matrix = tensors.read(message.matrix, "the gradient", *shape)
    loss = torch.tensor(message.loss, dtype=torch.float64, device="cpu")
    return HeadGradient(labels, anchor, matrix, message.count, loss)
