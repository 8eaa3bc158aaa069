"""A live worker's way to its job: an `Uplink` to each server, so that each fails alone."""

import copy
import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial

from eigenstream.core.checks import listed
from eigenstream.core.errors import EigenstreamError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL, Link
from eigenstream.store.results import Result
from eigenstream.worker.client.live import Identity, LiveClient
from eigenstream.worker.client.parts import joined
from eigenstream.worker.client.placing import Placer
from eigenstream.worker.client.retry import retrying
from eigenstream.worker.client.scoring import publish_scores
from eigenstream.worker.client.servers import Servers, side_by_side
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.client.uplink import Pace, Uplink


class Uplinks:
    """Sends each stream to its server. The worker has a slot of the same name on each."""

    def __init__(
        self, addresses: str, opening: pb.OpenRequest, worker: Identity, pace: Pace
    ) -> None:
        self._servers, self._job, self._left = Servers(addresses), opening.job, False
        openings = [copy.copy(opening) for _ in self._servers.links]
        pairs = zip(self._servers.links, openings, strict=True)
        clients = [LiveClient(link, own, worker) for link, own in pairs]
        self._clients = {Uplink(client, pace): client for client in clients}
        self.all = list(self._clients)
        self._placer = Placer(self._servers, openings, self._deliver) if self.all[1:] else None

    @property
    def names(self) -> set[str]:
        """Of this worker's slots."""
        return {uplink.client.name for uplink in self.all if uplink.streams}

    def add(self, stream: WorkerStream) -> None:
        if self._placer:
            self._placer.add(stream)
        else:
            self._deliver(stream, 0)

    def flush(self, patience: float) -> None:
        """Return once the servers hold all that is published."""
        self._on_each(lambda uplink: uplink.flush(patience), patience)

    def score(self, patience: float) -> None:
        """`flush`, with scores for the heads whose result is all that is wanted of them."""
        if self._left:
            self.leave(patience)
        else:
            self._on_each(partial(_score, patience=patience), patience)

    def leave(self, patience: float) -> None:
        """Push the last rows. The worker counts as finished only if every server takes them.

        A server that never heard from this worker could not say that its rows are missing.
        """
        self._left, finished = True, list[Uplink]()
        for uplink, link in zip(self.all, self._servers.links, strict=True):
            if uplink.lost:
                link.redial()

        def finish(uplink: Uplink) -> None:
            _score(uplink, patience, pb.Progress(collected=True))
            finished.append(uplink)

        try:
            self._on_each(finish, patience)
        except EigenstreamError:
            for uplink in finished:
                uplink.mark(pb.Progress())
            side_by_side([partial(uplink.flush, 0) for uplink in finished])
            raise
        if self._placer:
            self._placer.tell()

    def export(self, patience: float, askers: Collection[str]) -> Result:
        """The whole job's result, for workers that have just pushed all their rows."""
        outcomes = self._servers.ask(partial(self._part, patience=patience))
        return Result.unpacked(joined(self._job, outcomes, askers=askers))

    def step(self, patience: float) -> None:
        """Have this worker's own servers step on all that they hold, or say why they cannot."""
        links = dict(zip(self.all, self._servers.links, strict=True))
        self._on_each(lambda uplink: self._part(links[uplink], patience), patience)

    def stop(self) -> None:
        """End the work in the background."""
        for each in self._background:
            each.close()

    def hang_up(self) -> None:
        self.stop()
        # The garbage collector may call this on a thread that the rest would have to wait for.
        if threading.current_thread().name.startswith("eigenstream-"):
            return
        self._servers.close()
        for each in self._background:
            each.join()

    @property
    def _background(self) -> Sequence[Placer | Uplink]:
        return [self._placer, *self.all] if self._placer else self.all

    def _deliver(self, stream: WorkerStream, place: int) -> None:
        self.all[place].add(stream)
        self.all[place].start()

    def _part(self, link: Link, patience: float) -> pb.ExportReply:
        request = pb.ExportRequest(protocol=PROTOCOL, job=self._job, part=True)
        return retrying(partial(link.export, request), patience)

    def _on_each(self, call: Callable[[Uplink], object], patience: float) -> None:
        """For each server that has one of this worker's streams. All end before any error rises."""

        def checked(uplink: Uplink) -> None:
            call(uplink)
            self._clients[uplink].check()

        if self._placer is None:
            if self.all[0].streams:
                checked(self.all[0])
            return
        retrying(self._placer.place, patience)
        busy = [uplink for uplink in self.all if uplink.streams]
        outcomes = side_by_side([partial(checked, uplink) for uplink in busy])
        for uplink, outcome in zip(busy, outcomes, strict=True):
            if isinstance(outcome, EigenstreamError):
                raise type(outcome)(f"for {listed(list(uplink.streams), 3)}: {outcome}")


def _score(uplink: Uplink, patience: float, progress: pb.Progress | None = None) -> None:
    unfollowed = [stream for stream in uplink.streams.values() if not stream.pulls]
    publish_scores(unfollowed, partial(uplink.flush, patience, wait=True))
    if progress is not None:
        uplink.mark(progress)
    uplink.flush(patience)
