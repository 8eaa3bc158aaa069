"""From the servers' replies to the file that `export` writes."""

from collections.abc import Mapping
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.result import Subspace
from eigenstream.launch.console import say
from eigenstream.launch.destinations import check_result_place
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.heads import read_labels
from eigenstream.store.atomic import check_not_among, replacing
from eigenstream.store.results import load
from eigenstream.store.summaries import completed
from eigenstream.worker.client.parts import joined
from eigenstream.worker.client.servers import Outcome, replies_among


def check_place(out: Path, basis: Path | None) -> None:
    check_not_among(out, [basis] if basis else [])
    check_result_place(out)


def save(
    job: str,
    outcomes: Mapping[str, Outcome[pb.ExportReply]],
    out: Path,
    basis: Path | None,
    *,
    partial: bool,
) -> None:
    if not (result := joined(job, outcomes, partial=partial)):
        raise InputError(f"every row of job {job!r} is of one class, so it has no head")
    reply = next(iter(replies_among(outcomes).values()))  # a fit has only one
    bases, names = _bases(job, reply.bases, basis), read_labels(reply.names)
    if bases or names or reply.columns or reply.targets or reply.spread.servers:
        content = completed(result, bases, names).named(reply.columns, reply.targets).to_bytes()
    else:
        content = reply.result
    with replacing(out) as file:
        file.write(content)
    for warning in filter(None, [result.lacking and f"it lacks {result.lacking}", result.notice]):
        say(f"warning: {warning}")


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
