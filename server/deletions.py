"""What has been deleted, so that the workers that it had cannot bring it back."""

from eigenstream.core.errors import ConflictError
from eigenstream.proto import service_pb2 as pb
from eigenstream.server.fit_job import FitJob
from eigenstream.server.job import Job
from eigenstream.server.live_job import LiveJob

MOST_DELETIONS = 4_096


class Deletions:
    """The time of each of the latest deletions, of a job or of one site. The hub's lock guards it.

    Times are in microseconds, as epochs are. Whoever joined or claimed before one is refused, and
    whoever comes later uses the name on purpose.
    """

    def __init__(self, record: pb.Deletions | None = None) -> None:
        self._times = {(each.job, each.site): each.at for each in record.entries} if record else {}
        self.latest = max(self._times.values(), default=0)

    def record(self) -> pb.Deletions:
        return pb.Deletions(
            entries=[
                {"job": job, "site": site, "at": at} for (job, site), at in self._times.items()
            ]
        )

    def time(self, now: float) -> int:
        """A time after every deletion, even if the clock has stood still or gone back."""
        return max(int(now * 1e6), self.latest + 1)

    def drop(self, job: Job, site: str, now: float) -> None:
        """Remove a fit's site or a live worker."""
        assert isinstance(job, FitJob | LiveJob)
        after = self._after(job, now)
        job.drop(site, now)
        self._note(job, site, after)

    def add(self, job: Job, now: float) -> None:
        self._note(job, "", self._after(job, now))

    def check(self, job: str, site: str, joined: int) -> None:
        """`joined` is zero for a process that has not been there before."""
        if 0 < joined <= self._times.get((job, ""), 0):
            raise ConflictError(f"job {job!r} was deleted; run this again to begin it afresh")
        if 0 < joined <= self._times.get((job, site), 0):
            raise ConflictError(
                f"{site!r} was deleted from job {job!r}, with its rows; run it again to rejoin"
            )

    def check_claim(self, job: Job, request: pb.ClaimRequest) -> None:
        """A live worker's claim is its first, so it only asks for a name."""
        site = request.slot.rpartition("/")[0] if job.expected_sites else ""
        self.check(job.name, site, request.joined)

    def check_push(self, job: Job | None, request: pb.PushRequest) -> None:
        """A push has only its epoch to go by, which older workers send too."""
        slot = job.slots.get(request.slot) if job else None
        if slot is None or slot.epoch != request.epoch:
            live = job is not None and not job.expected_sites
            self.check(request.job, request.slot, request.epoch)
            self.check(request.job, "" if live else request.slot.rpartition("/")[0], request.epoch)

    def _after(self, job: Job, now: float) -> int:
        return max([self.time(now), *(slot.epoch for slot in job.slots.values())])

    def _note(self, job: Job, site: str, at: int) -> None:
        self.latest = at
        self._times.pop((job.name, site), None)
        self._times[job.name, site] = self.latest
        if len(self._times) > MOST_DELETIONS:
            del self._times[next(iter(self._times))]
