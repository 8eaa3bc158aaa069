"""The `export` and `delete` commands."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.result import Subspace
from eigenstream.launch.console import say
from eigenstream.launch.destinations import check_result_place
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access
from eigenstream.proto.heads import read_labels
from eigenstream.proto.link import PROTOCOL
from eigenstream.store.atomic import check_not_among
from eigenstream.store.results import Result, load
from eigenstream.store.summaries import completed
from eigenstream.worker.client.remote import Remote


def export_job(
    address: str, access: Access, job: str, out: Path, partial: bool, basis: Path | None
) -> None:
    check_not_among(out, [basis] if basis else [])
    check_result_place(out)
    with closing(Remote(address, access)) as link:
        reply = link.export(pb.ExportRequest(protocol=PROTOCOL, job=job, partial=partial))
    if not (result := Result.from_bytes(reply.result)):
        raise InputError(f"every row of job {job!r} is of one class, so it has no head")
    result = completed(result, _bases(job, reply.bases, basis), read_labels(reply.names))
    result.named(reply.columns, reply.targets).save(out)
    say(f"wrote {out}")


def delete_job(address: str, access: Access, job: str) -> None:
    with closing(Remote(address, access)) as link:
        link.delete(pb.DeleteRequest(protocol=PROTOCOL, job=job))
    say(f"deleted job {job!r}")


def _bases(job: str, wanted: Mapping[str, str], path: Path | None) -> dict[str, Subspace]:
    """The subspace in front of each head. The server has only their fingerprints."""
    if path is None:
        if wanted:
            raise InputError(f"job {job!r} was fitted with --basis; give export that file too")
        return {}
    given = {s.fingerprint: s for s in load(path).values() if isinstance(s, Subspace)}
    if not wanted or not set(wanted.values()) <= given.keys():
        raise InputError(f"job {job!r} was not fitted on the basis in {path}")
    return {name: given[source] for name, source in wanted.items()}
