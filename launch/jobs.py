"""The `delete` command."""

from collections.abc import Mapping
from contextlib import closing

from eigenstream.core.errors import EigenstreamError, NotFoundError, UnavailableError
from eigenstream.launch.console import say
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access
from eigenstream.proto.link import PROTOCOL
from eigenstream.worker.client.servers import Outcome, Servers, failures, replies_among, together


def delete_job(addresses: str, access: Access, job: str) -> None:
    """It can be run again after a failure, until no server has the job."""
    with closing(Servers(addresses, access)) as servers:

        def ask(*, check_only: bool) -> dict[str, Outcome[pb.DeleteReply]]:
            request = pb.DeleteRequest(protocol=PROTOCOL, job=job, check_only=check_only)
            return servers.ask(lambda link: link.delete(request))

        checked = ask(check_only=True) if len(servers.links) > 1 else {}
        # No part goes while a server would refuse. But one that is down may never be back.
        errors = failures(checked).items()
        if refusals := {key: e for key, e in errors if not isinstance(e, UnavailableError)}:
            raise together(refusals)
        # An older server deletes when it is asked to check, and so has nothing left the next time.
        done = ask(check_only=False).items()
        outcomes = {
            k: checked.get(k, out) if isinstance(out, NotFoundError) else out for k, out in done
        }
    _report(f"job {job!r}", outcomes)


def delete_site(addresses: str, access: Access, job: str, site: str) -> None:
    request = pb.DeleteRequest(protocol=PROTOCOL, job=job, site=site)
    with closing(Servers(addresses, access)) as servers:
        _report(f"{site!r} from job {job!r}", servers.ask(lambda link: link.delete_site(request)))


def _report(what: str, outcomes: Mapping[str, Outcome[pb.DeleteReply]]) -> None:
    replies = replies_among(outcomes)
    if errors := failures(outcomes):
        raise EigenstreamError(
            f"deleted {what} only on {', '.join(replies)}, so run this again: {together(errors)}"
        )
    spreads = [reply.spread for reply in replies.values()]
    places = {spread.place for spread in spreads}
    if len(outcomes) < len(servers := max((spread.servers for spread in spreads), key=len)):
        rest = ",".join(server for place, server in enumerate(servers) if place not in places)
        say(f"deleted {what} on {', '.join(replies)}; it may still be on {rest}")
    else:
        say(f"deleted {what}")
