"""Live bases and heads on the wire."""

from dataclasses import replace

from torch import Tensor

from eigenstream.core.heads.method import LiveHead
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.ridge import Excitation
from eigenstream.core.subspace.settings import HeadSettings, Settings
from eigenstream.core.subspace.tracking import LiveBasis
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto import tensors
from eigenstream.proto.caches import read_labels, write_labels

Live = LiveBasis | LiveHead
_FIGURES = ("count", "excited_rank", "smallest_singular_value", "ridge", "loss")


def write_model(message: pb.Model, stream: str, live: Live, *, with_basis: bool = False) -> None:
    message.stream, message.version = stream, live.version
    if isinstance(live, LiveBasis):
        message.basis.variance = live.variance
        for name in ("basis", "mean", "gram"):
            tensors.write(getattr(message.basis, name), getattr(live, name))
        return
    out = message.head
    out.built = live.built
    for name in _FIGURES:
        setattr(out, name, getattr(live.head, name))
    write_labels(out.labels, live.head.labels)
    tensors.write(out.mean, live.head.mean)
    tensors.write(out.head, live.head.affine())
    tensors.write(out.iterate, live.iterate.affine())
    if with_basis and live.excitation is not None:
        tensors.write(out.basis, live.excitation.basis)
        tensors.write(out.spread, live.excitation.spread)


def read_model(message: pb.Model, settings: Settings) -> Live:
    width = settings.width
    if not isinstance(settings, HeadSettings):
        found, rank = message.basis, settings.rank
        return LiveBasis(
            version=message.version,
            basis=tensors.read(found.basis, "the basis", rank, width),
            mean=tensors.read(found.mean, "the mean", width),
            gram=tensors.read(found.gram, "the codes' covariance", rank, rank),
            variance=found.variance,
        )
    given, labels = message.head, read_labels(message.head.labels)

    def parts(affine: pb.Tensor) -> tuple[Tensor, Tensor]:
        both = tensors.read(affine, "the head", settings.outputs + len(labels), width + 1)
        return both[:, :-1], both[:, -1]

    mean = tensors.read(given.mean, "the mean", width)
    head = Head(
        *parts(given.head), mean, labels, **{name: getattr(given, name) for name in _FIGURES}
    )
    weight, bias = parts(given.iterate)
    excitation = None
    if given.HasField("basis"):
        basis = tensors.read(given.basis, "the basis", head.excited_rank, width)
        excitation = Excitation(basis, tensors.read(given.spread, "the spread", head.excited_rank))
    iterate = replace(head, weight=weight, bias=bias)
    return LiveHead(message.version, head, iterate, given.built, excitation)
