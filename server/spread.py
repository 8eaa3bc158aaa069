"""A server's side of a live job that is spread over several. docs/servers.md gives the rules.

Servers never talk to each other. A worker first offers its new streams to each in turn, and then
settles the answer on all of them by opening the job.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from eigenstream.core.balance import balance
from eigenstream.core.checks import at_most
from eigenstream.core.errors import ConflictError, IncompleteError, InputError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import split_addresses
from eigenstream.proto.streams import MAX_NAME, MAX_STREAMS, check_name
from eigenstream.server.job import Job
from eigenstream.store.results import Result

_OFFER_SECONDS = 120.0  # for a worker to settle an offer, even if it meets dead servers on its way
_OFFERED_JOBS = 32  # that have offers at once, which bounds their memory

type Table = dict[str, pb.Placement]  # by stream, in the order in which they first ran


def settled(job: Job, request: pb.OpenRequest) -> pb.Spread | None:
    """The job's spread once it has taken this request, which it may refuse."""
    given = request.spread if request.HasField("spread") else None
    if given is not None:
        _check_form(given)
    if not request.sites:  # the job has other words for a fit
        _check_list(job, given)
    if given is None:
        return None
    table = _table(job.spread)
    for new in given.placements:
        if table.setdefault(new.stream, new).server != new.server:
            raise ConflictError(
                f"workers of job {job.name!r} that reached different servers have put "
                f"{new.stream!r} on two of them; start all the servers, and use another job name"
            )
    at_most("the number of streams in a job", len(table), MAX_STREAMS)
    for stream in request.streams:
        if stream.name not in table or table[stream.name].server != given.place:
            raise InputError(f"stream {stream.name!r} was not placed on this server")
    return pb.Spread(servers=given.servers, place=given.place, placements=table.values())


def export_part(
    job: Job, request: pb.ExportRequest, reply: pb.ExportReply, solve: Callable[[Job], bytes]
) -> None:
    """Give the result of this server's streams, if the caller knows that there may be others."""
    if job.spread:
        if not request.part:
            raise IncompleteError(f"{_where(job.name, job.spread)}; export it from all of them")
        reply.spread.CopyFrom(job.spread)
    try:
        reply.result = solve(job)
    except IncompleteError as error:
        if not (job.spread and all(stream.spec.layer for stream in job.streams.values())):
            raise
        # Layers with no answer cost the other servers' layers nothing.
        reply.result = Result({}, lacking=str(error), idle=job.streams).to_bytes()


@dataclass
class _Offer:
    place: int
    made_at: float = 0.0
    table: Table = field(default_factory=dict)


class Offers:
    """Placements that workers have yet to settle. They are why workers who ask at once agree."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._offers: dict[tuple[str, ...], _Offer] = {}  # by job and servers, oldest first

    def place(self, request: pb.PlaceRequest, job: Job | None, now: float) -> pb.Spread:
        """A stream keeps the server that it has here, or else in the request, or else gets one."""
        check_name("job", request.job)
        _check_form(given := request.spread)
        if job is not None:
            _check_list(job, given)
        with self._lock:
            recent = list(self._offers.items())[-_OFFERED_JOBS:]
            self._offers = {key: o for key, o in recent if now - o.made_at < _OFFER_SECONDS}
            offer = self._offers.get(key := (request.job, *given.servers), _Offer(given.place))
            _check_place(given, offer.place)
            table = offer.table | _table(job.spread if job else None)
            new = _table(given, lambda each: each.stream not in table)
            at_most("the number of streams in a job", len(table) + len(new), MAX_STREAMS)
            _complete((table := table | new).values(), len(given.servers))
            self._offers.pop(key, None)
            self._offers[key] = _Offer(given.place, now, table)
        return pb.Spread(placements=[table[each.stream] for each in given.placements])


def _complete(placements: Iterable[pb.Placement], servers: int) -> None:
    """Choose a server for those that have none, whatever the order in which they come."""
    loads, open_ = [0] * servers, []
    for each in sorted(placements, key=lambda each: each.stream):
        if each.HasField("server"):
            loads[each.server] += each.nbytes
        else:
            open_.append(each)
    for each, server in zip(open_, balance([each.nbytes for each in open_], loads), strict=True):
        each.server = server


def _table(spread: pb.Spread | None, keep: Callable[[pb.Placement], bool] = bool) -> Table:
    return {each.stream: each for each in spread.placements if keep(each)} if spread else {}


def _check_form(spread: pb.Spread) -> None:
    servers = tuple(spread.servers)
    at_most("the length of a server's address", max(map(len, servers), default=0), 2 * MAX_NAME)
    if len(servers) < 2 or split_addresses(",".join(servers)) != servers:
        raise InputError("a job is spread over two or more servers, in sorted order")
    at_most("the number of streams in a job", len(spread.placements), MAX_STREAMS)
    for each in spread.placements:
        check_name("stream", each.stream)
    if max([spread.place, *(each.server for each in spread.placements)]) >= len(servers):
        raise InputError(f"a place is named that is not among the job's {len(servers)} servers")


def _check_list(job: Job, given: pb.Spread | None) -> None:
    held, remedy = job.spread, "give every worker the same list, or use another job name"
    if held is None:
        if given is not None and job.streams:
            raise ConflictError(f"job {job.name!r} is on one server alone; {remedy}")
    elif given is None or given.servers != held.servers:
        raise ConflictError(f"{_where(job.name, held)}; {remedy}")
    else:
        _check_place(given, held.place)


def _check_place(given: pb.Spread, place: int) -> None:
    if given.place != place:
        names = given.servers[place], given.servers[given.place]
        raise ConflictError("{} and {} lead to the same server; list each one once".format(*names))


def _where(job: str, spread: pb.Spread) -> str:
    return f"job {job!r} is spread over the servers {','.join(spread.servers)}"
