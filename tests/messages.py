"""Requests for the tests that talk to a server directly."""

from eigenstream.core.heads.memory import Memory
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.caches import Cache, write_cache
from eigenstream.proto.link import PROTOCOL
from eigenstream.proto.streams import StreamSpec
from eigenstream.store.results import Result

SETTINGS = SubspaceSettings(12, 2)


def opening(job="job", settings=SETTINGS, streams=("data",), **fields):
    specs = [StreamSpec(name, settings).to_message() for name in streams]
    return pb.OpenRequest(protocol=PROTOCOL, job=job, streams=specs, **fields)


def claiming(slot, job="job"):
    return pb.ClaimRequest(protocol=PROTOCOL, job=job, slot=slot)


def pushing(rows, slot="w", epoch=1, sequence=1, *, job="job", stream="data", clock=0, **fields):
    """A push of these rows' lossless summary, or of a summary."""
    request = pb.PushRequest(
        protocol=PROTOCOL, job=job, slot=slot, epoch=epoch, sequence=sequence, **fields
    )
    summary = rows if isinstance(rows, Summary) else Summary.of(rows)
    write_cache(request.caches.add(), stream, Cache(Memory(summary), clock))
    return request


def exported(link, job="job", partial=False):
    reply = link.export(pb.ExportRequest(protocol=PROTOCOL, job=job, partial=partial))
    return Result.from_bytes(reply.result)
