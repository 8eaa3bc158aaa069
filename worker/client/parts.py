"""Joining the servers' parts of a job's result. What is only a part never passes for the whole."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from eigenstream.core.checks import listed
from eigenstream.core.errors import ConflictError, IncompleteError, UnavailableError
from eigenstream.proto import roster
from eigenstream.proto import service_pb2 as pb
from eigenstream.store.result_files import ResultFile
from eigenstream.worker.client.servers import Outcome, failures, replies_among


def joined(
    job: str,
    outcomes: Mapping[str, Outcome[pb.ExportReply]],
    *,
    partial: bool = False,
    askers: Collection[str] = (),
) -> ResultFile:
    """From each server's outcome, by address. If `partial`, `lacking` names what is missing."""
    replies, errors = replies_among(outcomes), failures(outcomes).values()
    _check_one_job(job, replies)
    spreads = [reply.spread for reply in replies.values()]
    servers = spreads[0].servers
    if refusals := [e for e in errors if not (servers and isinstance(e, UnavailableError))]:
        raise refusals[0]
    parts = [ResultFile.from_bytes(reply.result) for reply in replies.values()]
    unfinished = roster.lacking([reply.roster for reply in replies.values()], askers)
    parts = [
        replace(part, lacking=unfinished) if part.streams and reply.HasField("roster") else part
        for part, reply in zip(parts, replies.values(), strict=True)
    ]
    if not servers:
        return parts[0]
    table = _table(job, spreads)
    # A server that answers, and has none of the streams, need never have heard of the job.
    all_answered = not errors and len(outcomes) >= len(servers)
    absent = {*(table.values() if all_answered else range(len(servers)))}
    gaps = [
        _gap(servers[place], [name for name in table if table[name] == place])
        for place in sorted(absent - {spread.place for spread in spreads})
    ]
    if gaps and not partial:
        why = "it has lost the job, or no worker has reached it yet"
        why = why if all_answered else f"export from all of {','.join(servers)}"
        raise (UnavailableError if errors else IncompleteError)(
            f"the result of job {job!r} would lack {' and '.join(gaps)}: "
            + ("; ".join(map(str, errors)) or why)
        )
    if not any(part.streams for part in parts):
        reasons = [part.lacking for part in parts if part.lacking]
        raise IncompleteError([*reasons, f"job {job!r} has no rows yet"][0])
    present = {spread.place for spread in spreads}
    gaps += roster.lost({reply.spread.place: reply.roster for reply in replies.values()}, servers)
    return _merged([name for name in table if table[name] in present], parts, gaps)


def _check_one_job(job: str, replies: Mapping[str, pb.ExportReply]) -> None:
    seen: dict[int, str] = {}
    first, servers = next((key, reply.spread.servers) for key, reply in replies.items())
    for address, reply in replies.items():
        if address != first and not (servers and reply.spread.servers == servers):
            raise ConflictError(f"{first} and {address} each have a job {job!r} of their own")
        if (other := seen.setdefault(reply.spread.place, address)) != address:
            raise ConflictError(f"{other} and {address} lead to the same server; list it once")


def _table(job: str, spreads: Sequence[pb.Spread]) -> dict[str, int]:
    """Each stream's server, in the order in which the streams first ran."""
    table: dict[str, int] = {}
    for spread in sorted(spreads, key=lambda spread: -len(spread.placements)):
        for each in spread.placements:
            if table.setdefault(each.stream, each.server) != each.server:
                raise ConflictError(
                    f"the rows of {each.stream!r} are split between two servers of job {job!r}; "
                    "start all the servers, and run it again under another job name"
                )
    return table


def _gap(server: str, names: Sequence[str]) -> str:
    return f"the streams on {server} ({listed(names)})" if names else f"any streams on {server}"


def _merged(names: Sequence[str], parts: Sequence[ResultFile], gaps: Sequence[str]) -> ResultFile:
    holder = {name: part for part in parts for name in part.streams}
    streams = {name: holder[name].streams[name] for name in names if name in holder}
    tensors = {key: tensor for part in parts for key, tensor in part.tensors.items()}
    layers = {n: holder[n].layers[n] for n in streams if n in holder[n].layers}
    lacking = dict.fromkeys([*gaps, *(p.lacking for p in parts if p.streams and p.lacking)])
    idle = [name for name in names if name not in holder]
    return ResultFile(streams, tensors, layers, "; ".join(lacking), idle)
