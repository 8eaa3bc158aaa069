"""What a live job notes of each push, to tell reruns and huge values by."""

from collections.abc import Iterable, Mapping

import torch

from eigenstream.core.checks import at_most
from eigenstream.core.method import Contribution
from eigenstream.core.redealing import redealt
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.subspace.swamping import has_huge_row, mean_square
from eigenstream.core.trail import Digest
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import MAX_STREAMS, check_name
from eigenstream.server.slot import Slot

_JUMP = 100  # the growth of a mean square in one push, from which a huge row is looked for
_COMPARED = 32  # columns of the workers' means
_STILL = 1e-4  # of the squared distance by which new rows from one source would move a mean


def trails_after(
    slot: Slot, request: pb.PushRequest, pushed: Mapping[str, Contribution]
) -> dict[str, Digest]:
    """A trail goes with its statistics. A layer's heads share one."""
    at_most("the number of streams in a job", len(request.elsewhere), MAX_STREAMS)
    given = dict(request.elsewhere)
    for name in given:
        check_name("stream", name)
    for cache in request.caches:
        if (part := pushed[cache.stream]).statistics:
            given[cache.stream] = cache.trail if cache.trail.rows == part.count else pb.Trail()
    kept = {n: digest for n, digest in slot.trails.items() if request.base and n not in given}
    new = {name: Digest(trail.rows, trail.spans) for name, trail in given.items() if trail.rows}
    shared = {digest: digest for digest in new.values()}
    return kept | {name: shared[digest] for name, digest in new.items()}


def measure(
    slot: Slot, before: Slot, request: pb.PushRequest, pushed: Mapping[str, Contribution]
) -> None:
    """Note the size of the rows that a push has brought, and whether they move their mean."""
    before = before if request.base else Slot(slot.name)
    sizes, swamped = dict(before.mean_squares), set(before.swamped)
    pinned = {*before.pinned, *filter(pushed.__contains__, request.pinned)}
    for name, part in pushed.items():
        if not (summary := _summary(part)):
            continue
        old_size, sizes[name] = sizes.get(name, 0.0), mean_square(summary)
        if name in swamped or sizes[name] > _JUMP * old_size or summary.count < _JUMP:
            (swamped.add if has_huge_row(summary) else swamped.discard)(name)
        if (old := _summary(before.contributions.get(name))) and old.count < summary.count:
            (pinned.add if _kept_mean(old, summary) else pinned.discard)(name)
    slot.mean_squares, slot.swamped, slot.pinned = sizes, frozenset(swamped), frozenset(pinned)


def redealt_among(slots: Iterable[Slot], stream: str) -> list[str]:
    """The earlier workers whose rows of a stream have all been read again by the later ones."""
    ordered = sorted(slots, key=lambda slot: slot.epoch)
    found = {
        slot.name: own for slot in ordered if (own := _summary(slot.contributions.get(stream)))
    }
    if not found:
        return []
    width = min(_COMPARED, *(own.width for own in found.values()))
    means = torch.stack([own.mean[:width] for own in found.values()]).tolist()
    names = [*found]
    return [names[place] for place in redealt([own.count for own in found.values()], means)]


def _summary(part: Contribution | None) -> Summary | None:
    found = part and getattr(part.statistics, "summary", part.statistics)
    return found if isinstance(found, Summary) and found.count else None


def _kept_mean(old: Summary, new: Summary) -> bool:
    """A head's summary may have gained columns for new classes."""
    usual = new.variance * (1 / old.count - 1 / new.count)
    return old.width == new.width and bool((new.mean - old.mean).square().sum() < _STILL * usual)
