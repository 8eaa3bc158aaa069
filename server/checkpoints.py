"""The state folder: a folder for each job, with one file for the job and one for each slot.

A slot's file holds its summaries together with its place in the data, so files of different ages
still agree, and a shard's final push costs one write however many shards there are.
"""

from __future__ import annotations

import copy
import fcntl
import hashlib
import logging
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from eigenstream.core.errors import ConflictError, DamagedError, UnavailableError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.caches import read_cache
from eigenstream.proto.models import read_model, write_model
from eigenstream.proto.streams import StreamSpec
from eigenstream.server import records
from eigenstream.server.job import Job
from eigenstream.store.atomic import sync_folder

log = logging.getLogger("eigenstream.server")


class Checkpoints:
    def __init__(self, folder: Path, only: str | None = None) -> None:
        """With `only`, load that one job, and leave any others as they are."""
        self.folder = folder
        self._pattern = "job-" + (_file_name(only) if only else "[0-9a-f]" * 32)
        self.saved_at, self.error = time.time(), ""  # when everything was last on disk
        self._writing = threading.Lock()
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
        for folder in sorted(self.folder.glob(self._pattern)):
            for leftover in folder.glob(".*.partial"):
                leftover.unlink()
            with suppress(FileNotFoundError):  # a crash came before the job's first checkpoint
                job = _read_job(folder, device, now)
                jobs[job.name] = job
                log.info("restored job %r", job.name)
        return jobs

    def save(self, job: Job, lock: threading.Lock, slot: str) -> None:
        """Put one slot on disk, and whatever of its job it needs. `lock` guards the job."""
        with self._writing, self._reporting():
            self._save_job(job, lock, models=False)
            self._save_slot(job, lock, slot)

    def save_all(self, jobs: Iterable[Job], lock: threading.Lock) -> None:
        began = time.time()
        with self._reporting():
            for job in jobs:
                with self._writing:
                    self._save_job(job, lock, models=True)
                with lock:
                    names, job.evicted = [*job.evicted, *job.slots], []
                for name in names:
                    with self._writing:
                        self._save_slot(job, lock, name)
        self.saved_at, self.error = began, ""

    def remove(self, job: Job) -> None:
        with self._writing, self._reporting():
            if (folder := self._folder_of(job.name)).exists():
                # Renamed first, so that a crash cannot leave half a job.
                shutil.rmtree(self.folder / "deleted", ignore_errors=True)
                shutil.rmtree(folder.replace(self.folder / "deleted"))
                sync_folder(self.folder)
            job.deleted = True

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"the server cannot write to {self.folder}: {error.strerror}"
            if message != self.error:
                log.error("%s", message)
            self.error = message
            raise UnavailableError(message) from error

    def _folder_of(self, job: str) -> Path:
        return self.folder / f"job-{_file_name(job)}"

    def _save_job(self, job: Job, lock: threading.Lock, *, models: bool) -> None:
        with lock:
            changes = job.changes, job.model_changes
            stale = job.changes != job.saved_changes[0] or (models and changes != job.saved_changes)
            if job.deleted or not stale:
                return
            record, lives = _job_record(job), {name: s.live for name, s in job.streams.items()}
        for name, live in lives.items():
            if live is not None:
                write_model(record.models.add(), name, live)
        if not (folder := self._folder_of(job.name)).exists():
            folder.mkdir()
            sync_folder(self.folder)
        records.write(folder / "job.checkpoint", record)
        if record.result:
            # Twice, since the slots that an earlier record would need are about to go.
            records.write(folder / "job.checkpoint", record)
            for path in folder.glob("slot-*"):
                path.unlink()
        job.saved_changes = changes

    def _save_slot(self, job: Job, lock: threading.Lock, name: str) -> None:
        path = self._folder_of(job.name) / f"slot-{_file_name(name)}.checkpoint"
        with lock:
            slot = job.slots.get(name)
            taken, done = copy.copy(slot), job.phase == pb.PHASE_DONE
        if job.deleted:
            return
        if done:  # the job finished meanwhile, so its result now stands for the slot
            self._save_job(job, lock, models=False)
        elif slot is None or taken is None:
            records.previous(path).unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        elif taken.changes != taken.saved_changes:
            records.write(path, taken.record())
            slot.saved_changes = taken.changes


def _file_name(name: str) -> str:
    """Names are users' text, so only their hashes reach a path."""
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def _job_record(job: Job) -> pb.JobRecord:
    record = pb.JobRecord(draft=job.draft, draft_id=job.draft_id, result=job.result)
    record.sites.extend(job.sites.values() or [pb.OpenRequest()])
    first = record.sites[0]
    first.streams.extend(stream.spec.to_message() for stream in job.streams.values())
    for site in record.sites:
        site.job, site.sites, site.second_pass = job.name, job.expected_sites, job.second_pass
    return record


def _read_job(folder: Path, device: torch.device, now: float) -> Job:
    record = pb.JobRecord.FromString(records.read(folder / "job.checkpoint"))
    specs = [StreamSpec.from_message(stream) for stream in record.sites[0].streams]
    job = Job(record.sites[0], now)
    for site in record.sites:
        job.join(site, specs, now)
    job.saved_changes = job.changes, job.model_changes
    if record.result:
        job.finish(record.result)
        return job
    if record.draft:
        job.phase, job.draft, job.draft_id = pb.PHASE_REFINE, record.draft, record.draft_id
    for model in record.models:
        stream = job.streams[model.stream]
        stream.live = read_model(model, stream.spec.settings)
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
            settings = [job.streams[cache.stream].spec.settings for cache in push.caches]
            caches = {
                c.stream: read_cache(c, s).to(device)
                for c, s in zip(push.caches, settings, strict=True)
            }
            slot = job.slot(push.slot)
            job.accept(slot, push, caches, now)
            slot.saved_changes = slot.changes
    for name, stream in job.streams.items():
        caches = job.caches_of(name)
        latest = max((cache.clock for cache in caches.values()), default=0)
        stream.clock = max(latest, sum(cache.count for cache in caches.values()))
    return job
