"""Subspace streams on the wire."""

from dataclasses import replace

from eigenstream.core.checks import at_most
from eigenstream.core.errors import InputError
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.gradient import Gradient
from eigenstream.core.subspace.lost import LOST_ROWS
from eigenstream.core.subspace.methods import SubspaceMethod, subspace_method
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.subspace.tracking import LiveBasis
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto import tensors
from eigenstream.proto.encoding import MAX_COUNT, Encoding, read_fields, write_fields
from eigenstream.store import migrations
from eigenstream.store.states import SUBSPACE_SETTINGS


class SubspaceEncoding(Encoding[SubspaceSettings, LiveBasis]):
    """For both rules: a summary, the plain rule's gradient, and the second pass's codes."""

    def write_settings(self, message: pb.Stream, settings: SubspaceSettings) -> None:
        write_fields(message.subspace, settings, SUBSPACE_SETTINGS)
        # For an end that knows no `height`: what makes format 1's rules come to the same.
        message.subspace.oversampling = settings.height // settings.rank or 4

    def read_method(self, message: pb.Stream) -> SubspaceMethod:
        given = read_fields(message.subspace, SUBSPACE_SETTINGS)
        if given["height"] is None:
            given |= migrations.resolved(given | {"oversampling": message.subspace.oversampling})
        return subspace_method(SubspaceSettings(**given))

    def write_contribution(self, message: pb.Cache, contribution: Contribution) -> None:
        if gradient := contribution.gradient:
            message.gradient.count = gradient.count
            tensors.write(message.gradient.matrix, gradient.matrix)
        if summary := contribution.statistics:
            if gradient:  # one batch's worth has no use for a wider mean
                summary = replace(summary, mean=summary.mean.to(gradient.matrix.dtype))
            write_summary(message.summary, summary)
        if contribution.measurement:
            write_summary(message.codes, contribution.measurement)

    def read_contribution(self, message: pb.Cache, settings: SubspaceSettings) -> Contribution:
        summary = gradient = codes = None
        if message.HasField("summary"):
            height = None if settings.exact else settings.height
            summary = read_summary(message.summary, settings.width, height)
        if message.HasField("gradient"):
            if settings.rule != "plain":
                raise InputError("the summary rule takes no gradient")
            at_most("a gradient's count", message.gradient.count, MAX_COUNT)
            shape = settings.rank, settings.width
            matrix = tensors.read(message.gradient.matrix, "the gradient", *shape)
            gradient = Gradient(message.gradient.count, matrix.to(settings.dtype))
        if message.HasField("codes"):
            codes = read_summary(message.codes, settings.rank, None)
        return Contribution(summary, message.clock, gradient, codes)

    def write_model(self, message: pb.Model, live: LiveBasis, want: pb.Want) -> None:
        message.basis.variance = live.variance
        for name in ("basis", "mean", "gram"):
            tensors.write(getattr(message.basis, name), getattr(live, name))

    def read_model(
        self, message: pb.Model, settings: SubspaceSettings, earlier: LiveBasis | None
    ) -> LiveBasis:
        found, rank, width = message.basis, settings.rank, settings.width
        return LiveBasis(
            version=message.version,
            basis=tensors.read(found.basis, "the basis", rank, width),
            mean=tensors.read(found.mean, "the mean", width),
            gram=tensors.read(found.gram, "the codes' covariance", rank, rank),
            variance=found.variance,
        )


def write_summary(message: pb.Summary, summary: Summary) -> None:
    write_fields(message, summary, ("count", "weight"))
    message.variance, message.unbiased = float(summary.variance), not summary.lower_bounds
    if summary.lost is not None:
        tensors.write(message.lost, summary.lost)
    tensors.write(message.mean, summary.mean)
    (tensors.write_symmetric if summary.dense else tensors.write)(message.matrix, summary.matrix)


def read_summary(
    message: pb.Summary, width: int, height: int | None, *, weighted: bool = False
) -> Summary:
    """`height` bounds a sketch's rows. None allows an exact summary, in either form."""
    count, weight, variance = message.count, message.weight, message.variance
    at_most("a summary's count", count, MAX_COUNT)
    if not (0 <= weight <= count * (1e90 if weighted else 1 + 1e-9) and 0 <= variance < 1e290):
        raise InputError(f"a summary of {count} rows has weight {weight} and variance {variance}")
    mean = tensors.read(message.mean, "the mean", width).double()
    if dense := height is None and len(message.matrix.shape) == 1:
        matrix = tensors.read_symmetric(message.matrix, "the covariance", width)
    else:
        rows = range(1 + (width if height is None else height))
        matrix = tensors.read(message.matrix, "the matrix", rows, width)
    summary = Summary(count, weight, mean, mean.new_tensor(variance), matrix, dense)
    if height and message.HasField("lost"):
        lost = tensors.read(message.lost, "the lost rows", LOST_ROWS, width, rough=True)
        summary = replace(summary, lost=lost)
    return replace(summary, lower_bounds=bool(height and count) and not message.unbiased)
