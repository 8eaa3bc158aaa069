"""The sites of one fit: what they must agree on, and must not share."""

from collections.abc import Sequence

from eigenstream.core.checks import at_most
from eigenstream.core.errors import ConflictError
from eigenstream.core.heads.targets import Label
from eigenstream.core.merging import unlike_names
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.encoding import write_fields
from eigenstream.store.vocabulary import misleads, twins

_MAX_FILES = 1_000_000
_SETTLED = ("job", "sites", "site", "shards", "data", "second_pass", "in_order", "rows")


class Sites(dict[str, pb.OpenRequest]):
    """What each site has said of its rows, by name. It is what a checkpoint keeps of them."""

    nbytes = 0

    @property
    def shards(self) -> int:
        return sum(site.shards for site in self.values())

    @property
    def marks(self) -> list[int]:
        return [mark for site in self.values() for mark in site.marks]

    def add(self, request: pb.OpenRequest) -> pb.OpenRequest:
        """A site's first request settles it. Later ones can only fill in what that left out."""
        if request.site not in self:
            write_fields(self.setdefault(request.site, pb.OpenRequest()), request, _SETTLED)
        site = self[request.site]
        site.summary |= request.summary
        # The first may have had no use for these, or come from an older release.
        for key in ("marks", "columns", "targets"):
            if not getattr(site, key):
                getattr(site, key).extend(getattr(request, key))
        for key in ("names", "classes"):
            if not getattr(site, key).ByteSize():
                getattr(site, key).CopyFrom(getattr(request, key))
        self.nbytes = sum(each.ByteSize() for each in self.values())
        return site

    def remove(self, name: str) -> None:
        self.nbytes -= self.pop(name).ByteSize()

    def write_names(self, reply: pb.ExportReply) -> None:
        reply.names.CopyFrom(max((site.names for site in self.values()), key=pb.Labels.ByteSize))
        reply.columns.extend(max((site.columns for site in self.values()), key=len))
        reply.targets.extend(max((site.targets for site in self.values()), key=len))

    def check(self, request: pb.OpenRequest) -> None:
        """Refuse a site whose rows cannot be pooled with those of the others."""
        at_most("the number of a site's files", len(request.marks), _MAX_FILES)
        marks = set(request.marks)
        named = _named(request)
        for site in (site for site in self.values() if site.site != request.site):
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
            both = site.classes, request.classes
            if any(each.texts for each in both) and any(each.numbers for each in both):
                raise ConflictError(
                    f"one of sites {site.site!r} and {request.site!r} has numbers for classes, "
                    "and the other has text; save them alike"
                )
            if how := twins(*map(_labels, both)):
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
