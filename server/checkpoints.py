"""The state folder: a folder for each job, with one file for the job and one for each slot.

A slot's file holds its summaries together with its place in the data, so files of different ages
still agree, and a shard's final push costs one write however many shards there are.
"""

import copy
import errno
import fcntl
import hashlib
import logging
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from google.protobuf.message import Message

from eigenstream.core.errors import ConflictError, DamagedError, UnavailableError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import DiskFullError
from eigenstream.proto.streams import StreamSpec
from eigenstream.server import records
from eigenstream.server.deletions import Deletions
from eigenstream.server.fit_job import FitJob
from eigenstream.server.job import Job
from eigenstream.server.live_job import LiveJob
from eigenstream.server.pacing import DiskRests, FairLock
from eigenstream.store.atomic import sync_folder

log = logging.getLogger("eigenstream.server")
_DELETIONS = "deletions.checkpoint"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@dataclass
class _OnDisk:
    """What a job's files hold, as of their last write."""

    outline: object = None  # see `_outline`
    versions: object = None  # of the live models
    slots: dict[str, tuple[int, int]] = field(default_factory=dict)  # each one's epoch and sequence
    deleted: bool = False
    saved_at: float = field(default_factory=time.time)  # as of when they hold all of it


class Checkpoints:
    """Saves jobs, and loads them. It only reads a running job, under the lock that it is given."""

    def __init__(self, folder: Path, only: Collection[str] = ()) -> None:
        """`only` is for a command's own server: it loads those jobs, and leaves others alone."""
        self.folder, self._only = folder, only
        self.full = False  # whether the last write found no room
        self.saved_at, self.error = time.time(), ""  # when everything was last on disk
        self._writing = FairLock()  # so that a durable push waits for one file, and not for all
        self._rests: DiskRests[Job] = DiskRests()
        self._written = 0  # bytes
        self._deleted_at = 0  # the latest deletion on disk
        self._on_disk: WeakKeyDictionary[Job, _OnDisk] = WeakKeyDictionary()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._claim = (folder / "lock").open("a")
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._claim.close()
            raise ConflictError(f"another eigenstream process is using {folder}") from None

    def close(self) -> None:
        self._claim.close()

    def load(self, device: torch.device, now: float) -> dict[str, Job]:
        jobs = {}
        wanted = map(self._folder_of, self._only)
        for folder in sorted(wanted if self._only else self.folder.glob("job-" + "[0-9a-f]" * 32)):
            for leftover in folder.glob(".*.partial"):
                leftover.unlink()
            with suppress(FileNotFoundError):  # a crash came before the job's first checkpoint
                job = _read_job(folder, device, now)
                slots = {name: (slot.epoch, slot.sequence) for name, slot in job.slots.items()}
                jobs[job.name], self._on_disk[job] = job, _OnDisk(*_outline(job), slots)
                log.info("restored job %r", job.name)
        return jobs

    def load_deletions(self) -> Deletions:
        try:
            found = Deletions(pb.Deletions.FromString(records.read(self.folder / _DELETIONS)))
        except FileNotFoundError:
            return Deletions()
        self._deleted_at = found.latest
        return found

    def save_deletions(self, deletions: Deletions, lock: threading.Lock) -> None:
        with self._writing:
            if (latest := deletions.latest) != self._deleted_at:
                with lock:
                    record = deletions.record()
                with self._reporting():
                    records.write(self.folder / _DELETIONS, record)
                self._deleted_at = latest

    def save_arrival(self, job: Job, lock: threading.Lock, slot: str) -> None:
        """Put a new live worker on disk, so that no crash makes the job forget that it had one."""
        if slot not in self._on_disk.get(job, _OnDisk()).slots:
            with suppress(UnavailableError):  # it is reported, and the next save tries again
                self.save(job, lock, slot)

    def save_without_site(self, job: Job, lock: threading.Lock) -> None:
        """Remove the files of a site that has been dropped, and the earlier record that has it."""
        with self._writing, self._reporting():
            saved = self._on_disk.setdefault(job, _OnDisk())
            for _ in range(2):
                saved.outline = None
                self._save_job(job, lock, models=True)
            if isinstance(job, FitJob):  # whose other slots may have lost what came of a draft
                saved.slots = dict.fromkeys(saved.slots, (-1, -1))
            for name in list(saved.slots):
                self._save_slot(job, lock, name)

    def save(self, job: Job, lock: threading.Lock, slot: str) -> None:
        """Put one slot on disk, and whatever of its job it needs. `lock` guards the job."""
        with self._writing, self._reporting():
            self._save_job(job, lock, models=False)
            self._save_slot(job, lock, slot)

    def save_all(self, jobs: Collection[Job], lock: threading.Lock, *, paced: bool = False) -> None:
        """If `paced`, it passes over jobs that rest, and models that only the metrics see."""
        with self._reporting():
            for job in jobs:
                if not (paced and self._rests.resting(job, time.monotonic())):
                    pulled = any(stream.ever_pulled for stream in job.streams.values())
                    self._save_whole(job, lock, models=pulled or not paced)
        self.saved_at = min((self._on_disk[job].saved_at for job in jobs), default=time.time())
        self.error = ""

    def _save_whole(self, job: Job, lock: threading.Lock, *, models: bool) -> None:
        started_at, began, before = time.time(), time.monotonic(), self._written
        with self._writing:
            self._save_job(job, lock, models=models)
            with lock:  # those on disk too, since the job may have dropped some
                names = {*job.slots, *self._on_disk[job].slots}
        for name in names:
            with self._writing:
                self._save_slot(job, lock, name)
        self._on_disk[job].saved_at, now = started_at, time.monotonic()
        self._rests.charge(job, self._written - before, now - began, now)

    def _write(self, path: Path, message: Message) -> None:
        records.write(path, message)
        self._written += path.stat().st_size

    def remove(self, job: Job) -> None:
        with self._writing, self._reporting():
            if (folder := self._folder_of(job.name)).exists():
                # Renamed first, so that a crash cannot leave half a job.
                shutil.rmtree(self.folder / "deleted", ignore_errors=True)
                shutil.rmtree(folder.replace(self.folder / "deleted"))
                sync_folder(self.folder)
            self._on_disk[job] = _OnDisk(deleted=True)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            who = "" if self._only else "the server "
            message = f"{who}cannot write to {self.folder}: {error.strerror}"
            self.full = error.errno in _NO_ROOM
            if message != self.error and not (self._only and self.full):  # its command will say so
                log.error("%s", message)
            self.error = message
            raise (DiskFullError if self.full else UnavailableError)(message) from error
        self.full = False

    def _folder_of(self, job: str) -> Path:
        return self.folder / f"job-{_file_name(job)}"

    def _save_job(self, job: Job, lock: threading.Lock, *, models: bool) -> None:
        saved = self._on_disk.setdefault(job, _OnDisk())
        with lock:
            outline, versions = _outline(job)
            stale = outline != saved.outline or (models and versions != saved.versions)
            if saved.deleted or not stale:
                return
            record, lives = job.record(), [(s.spec, s.live) for s in job.streams.values()]
        if not (folder := self._folder_of(job.name)).exists():
            folder.mkdir()
            sync_folder(self.folder)
        with job.writing():
            for spec, live in lives:
                record.sites[0].streams.append(spec.to_message())
                if live is not None:
                    spec.write_model(record.models.add(), live, pb.Want())
            # A result twice, since the slots that an earlier record would need are about to go.
            for _ in range(2 if (done := bool(record.result)) else 1):
                self._write(folder / "job.checkpoint", record)
            del record
        if done:
            for path in folder.glob("slot-*"):
                path.unlink()
            saved.slots = {}
        saved.outline, saved.versions = outline, versions

    def _save_slot(self, job: Job, lock: threading.Lock, name: str) -> None:
        path = self._folder_of(job.name) / f"slot-{_file_name(name)}.checkpoint"
        with lock:
            slot, done = copy.copy(job.slots.get(name)), job.phase == pb.PHASE_DONE
        if (saved := self._on_disk[job]).deleted:
            return
        if done:  # the job finished meanwhile, so its result now stands for the slot
            self._save_job(job, lock, models=False)
        elif slot is None:
            records.previous(path).unlink(missing_ok=True)
            path.unlink(missing_ok=True)
            saved.slots.pop(name, None)
        elif (slot.epoch, slot.sequence) != saved.slots.get(name, (0, 0)):
            with job.writing():
                self._write(path, slot.rebuilding(job.streams))
            saved.slots[name] = slot.epoch, slot.sequence


def _file_name(name: str) -> str:
    """Names are users' text, so only their hashes reach a path."""
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def _outline(job: Job) -> tuple[object, object]:
    """Values that change with a job's record: one with its shape, and one with its models."""
    sites = [site.ByteSize() for site in job.sites.values()] if isinstance(job, FitJob) else []
    model = (len(job.model.marks), job.model.training) if isinstance(job, LiveJob) else None
    versions = [stream.live and stream.live.version for stream in job.streams.values()]
    return (job.phase, sites, model, len(job.streams), job.spread), versions


def _admitted(*_: object) -> None:
    """What was saved is loaded, whatever the budget is now."""


def _read_job(folder: Path, device: torch.device, now: float) -> Job:
    record = pb.JobRecord.FromString(records.read(folder / "job.checkpoint"))
    first = record.sites[0]
    specs = [StreamSpec.from_message(stream) for stream in first.streams]
    job = FitJob(first) if first.sites else LiveJob(first.job)
    for site in record.sites:
        job.join(site, specs, now, _admitted)
    if isinstance(job, FitJob):
        job.resume(record)
    if job.over:
        return job
    for model in record.models:
        job.streams[model.stream].live = job.streams[model.stream].spec.read_model(model)
    for path in sorted({path.with_suffix(".checkpoint") for path in folder.glob("slot-*")}):
        try:
            push = pb.PushRequest.FromString(records.read(path))
        except DamagedError as error:
            if not job.expected_sites:  # nothing else knows that these rows were ever there
                raise
            log.warning("%s; its shard of job %r must be collected again", error, job.name)
            continue
        except FileNotFoundError:
            continue
        # A slot may be newer than the job's record. Its worker will then open the job again.
        known = push.slot in job.slots or not job.expected_sites
        if known and all(cache.stream in job.streams for cache in push.caches):
            job.accept(push, job.decode(push, device, {}), now, _admitted)
    for stream in job.streams.values():
        parts = (slot.contributions.get(stream.spec.name) for slot in job.slots.values())
        held = [part for part in parts if part]
        stream.clock = max([sum(part.count for part in held), *(part.clock for part in held)])
    return job
