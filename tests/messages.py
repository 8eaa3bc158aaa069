"""Requests for the tests that talk to a server directly."""

from eigenstream.core.method import Contribution
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.core.subspace.summary import Summary
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.proto.streams import StreamSpec
from eigenstream.store.results import Result


def summary_rule(width, rank, **options):
    return SummaryRule(SubspaceOptions(rank, **options).resolve(width))


METHOD = summary_rule(12, 2)


def opening(job="job", method=METHOD, streams=("data",), **fields):
    specs = [StreamSpec(name, method).to_message() for name in streams]
    return pb.OpenRequest(protocol=PROTOCOL, job=job, streams=specs, **fields)


def claiming(slot, job="job"):
    return pb.ClaimRequest(protocol=PROTOCOL, job=job, slot=slot)


def pushing(rows, slot="w", epoch=1, sequence=1, *, job="job", stream="data", clock=0, **fields):
    """A push of these rows' lossless summary, or of a summary."""
    request = pb.PushRequest(
        protocol=PROTOCOL, job=job, slot=slot, epoch=epoch, sequence=sequence, **fields
    )
    summary = rows if isinstance(rows, Summary) else Summary.of(rows)
    StreamSpec(stream, METHOD).write_contribution(
        request.caches.add(), Contribution(summary, clock)
    )
    return request


def exported(link, job="job", partial=False):
    reply = link.export(pb.ExportRequest(protocol=PROTOCOL, job=job, partial=partial))
    return Result.from_bytes(reply.result)
