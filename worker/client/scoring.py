"""Scoring heads on a worker's own sampled rows, for a server that is not sent them."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from eigenstream.core.heads.findings import Findings
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.worker_side import own_tally
from eigenstream.worker.client.stream import WorkerStream


def publish_scores(streams: Iterable[WorkerStream], pull: Callable[[], None]) -> bool:
    """Returns whether there were any. `pull` pushes, and brings the models that include that."""
    scored = False
    for stream in streams:  # one at a time, as each brings d×d numbers
        settings, published = stream.spec.method.settings, stream.pending.parts.get("statistics")
        if not (isinstance(settings, HeadSettings) and settings.private and published):
            continue
        stream.pulls_detail, stream.live, stream.pulls = "regression", None, True
        try:
            pull()
        finally:
            live, stream.pulls, stream.pulls_detail = stream.live, False, ""
        stream.live = None
        if live and live.head.count >= published.count:
            tally = own_tally(published.glance(), live, settings)
            stream.publish_parts(
                measurement=Findings(tally and replace(tally, count=live.head.count))
            )
            scored = True
    return scored
