"""The `export` command. It imports torch only to complete a fit's heads."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.launch.console import say
from eigenstream.launch.destinations import check_result_place
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access
from eigenstream.proto.link import PROTOCOL
from eigenstream.store.atomic import check_not_among, replacing
from eigenstream.store.result_files import ResultFile
from eigenstream.worker.client.parts import joined
from eigenstream.worker.client.retry import retrying
from eigenstream.worker.client.servers import Servers, replies_among


def export_job(
    addresses: str, access: Access, job: str, out: Path, partial: bool, basis: Path | None
) -> None:
    check_not_among(out, [basis] if basis else [])
    check_result_place(out)
    request = pb.ExportRequest(protocol=PROTOCOL, job=job, partial=partial, part=True)
    with closing(Servers(addresses, access)) as servers:
        outcomes = servers.ask(lambda link: retrying(lambda: link.export(request), 0))
    if not (result := joined(job, outcomes, partial=partial)).streams:
        raise InputError(f"every row of job {job!r} is of one class, so it has no head")
    reply = next(iter(replies_among(outcomes).values()))  # a fit has only one
    if basis or reply.bases or reply.names.ByteSize():
        result = _completed(job, result, reply, basis)
    content = replace(result, columns=[*reply.columns], targets=[*reply.targets]).to_bytes()
    with replacing(out) as file:
        file.write(content)
    for warning in filter(None, [result.lacking and f"it lacks {result.lacking}", result.notice]):
        say(f"warning: {warning}")
    say(f"wrote {out}")


def _completed(job: str, file: ResultFile, reply: pb.ExportReply, basis: Path | None) -> ResultFile:
    """With the names of each head's flags, and its subspace, of which a server has only a mark."""
    from eigenstream.core.subspace.result import Subspace
    from eigenstream.proto.heads import read_labels
    from eigenstream.store.results import Result, load
    from eigenstream.store.summaries import completed

    if reply.bases and basis is None:
        raise InputError(f"job {job!r} was fitted with --basis; give export that file too")
    answers = load(basis).values() if basis else ()
    given = {each.fingerprint: each for each in answers if isinstance(each, Subspace)}
    if basis and not (reply.bases and set(reply.bases.values()) <= given.keys()):
        raise InputError(f"job {job!r} was not fitted on the basis in {basis}")
    bases = {name: given[source] for name, source in reply.bases.items()}
    result = completed(Result.unpacked(file), bases, read_labels(reply.names))
    return ResultFile.from_bytes(result.to_bytes())
