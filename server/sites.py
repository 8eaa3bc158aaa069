"""What the sites of one fit must agree on, and must not share."""

from collections.abc import Iterable, Sequence

from eigenstream.core.checks import at_most
from eigenstream.core.errors import ConflictError
from eigenstream.core.heads.targets import Label
from eigenstream.core.merging import unlike_names
from eigenstream.proto import service_pb2 as pb
from eigenstream.store.vocabulary import misleads, twins

_MAX_FILES = 1_000_000


def check_beside(request: pb.OpenRequest, sites: Iterable[pb.OpenRequest]) -> None:
    """Refuse a site whose rows cannot be pooled with those of a job's other sites."""
    at_most("the number of a site's files", len(request.marks), _MAX_FILES)
    marks = set(request.marks)
    named = _named(request)
    for site in (site for site in sites if site.site != request.site):
        for words, theirs in _named(site).items():
            if how := unlike_names(named[words], theirs):
                raise ConflictError(
                    f"sites {site.site!r} and {request.site!r} differ in their {words}: {how}; "
                    "give every site the same ones, in the same order"
                )
        if bool(site.targets) != bool(request.targets) and misleads(
            site.targets or request.targets
        ):
            raise ConflictError(
                f"only one of sites {site.site!r} and {request.site!r} names its targets, and "
                "a number may be such a name or a code; save both as a ClassLabel, or neither"
            )
        if how := twins(_labels(site.classes), _labels(request.classes)):
            raise ConflictError(
                f"sites {site.site!r} and {request.site!r} may spell one class two ways: "
                f"{how}; spell them alike"
            )
        if not marks.isdisjoint(site.marks):
            raise ConflictError(
                f"site {request.site!r} has a file that site {site.site!r} has already given "
                f"job {request.job!r}, so its rows would count twice"
            )


def _named(site: pb.OpenRequest) -> dict[str, Sequence[Label]]:
    return {"columns": site.columns, "targets": site.targets, "labels' names": _labels(site.names)}


def _labels(message: pb.Labels) -> list[Label]:
    return [*message.numbers, *message.texts]
