"""Writing a file so that a crash or an error leaves the earlier one whole."""

import fcntl
import functools
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from eigenstream.core.errors import InputError
from eigenstream.store.listings import Stamp
from eigenstream.store.locations import filesystem, fresh_stamps, is_local, reporting
from eigenstream.store.s3 import LARGEST_PART, S3
from eigenstream.store.urls import is_web, names_folder, scheme_of

# In these an upload is all or nothing. Elsewhere, as over SFTP, a file is renamed into place.
_OBJECT_STORES = (*S3, "gs", "gcs", "az", "abfs", "abfss", "hf")


@dataclass(frozen=True)
class Revision:
    """What is at a path, if anything, for a writer that must replace only what it has read."""

    stamp: Stamp | None
    inode: int = 0  # since two quick writes may share a size and a time

    @classmethod
    def of(cls, path: Path) -> Self:
        (found,) = fresh_stamps([path])
        return cls(found, path.stat().st_ino if found and is_local(path) else 0)

    def check(self, path: Path) -> None:
        if self.of(path) != self:
            raise InputError(f"{path} was changed by another command meanwhile; run this one again")


def check_writable(path: Path) -> None:
    """Refuse an output path now, before long work is spent on it."""
    if not is_local(path):
        _check_url(path)
    elif path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder or a device, not a file to replace")
    elif not os.access(folder := _target(path).parent, os.W_OK) or not folder.is_dir():
        raise InputError(f"cannot write {path}: its folder is missing or read-only")


def check_not_among(out: Path, inputs: Iterable[Path]) -> None:
    """An input may be a folder, as a Zarr store is."""
    alike = [path for path in inputs if is_local(path) == is_local(out)]
    if is_local(out):
        places = [place for place in (_target(out), *_target(out).parents) if place.exists()]
        own = {(found.st_dev, found.st_ino) for found in map(Path.stat, places)}
        among = any((found.st_dev, found.st_ino) in own for found in map(Path.stat, alike))
    else:
        among = any(f"{out}/".startswith(f"{path}/") for path in alike)
    if among:
        raise InputError(f"{out} is both an input and the output; write the output elsewhere")


def replacing(
    path: Path,
    *,
    previous: Path | None = None,
    mode: int = 0o666,
    size: int = 0,
    revision: Revision | None = None,
) -> AbstractContextManager[BinaryIO]:
    """Open a file that takes `path`'s place once it is whole.

    On a disk it keeps the old one's mode and owner, or has `mode`. The old one becomes `previous`.
    If it is known to need `size` bytes, a disk without room is refused at once.
    Given a `revision`, it replaces no other.
    """
    if size:
        folder = _target(path).parent if is_local(path) else tempfile.gettempdir()
        total, _, free = shutil.disk_usage(folder)
        if total and free < size:  # some network disks report no sizes
            raise InputError(f"{path} needs {size:,} bytes, but {folder} has only {free:,} free")
    if is_local(path):
        return _renaming(path, previous, mode, revision)
    return _uploading(path, revision)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _renaming(
    path: Path, previous: Path | None, mode: int, revision: Revision | None
) -> Iterator[BinaryIO]:
    target = _target(path)
    partial, old = _partial(target), target.stat() if target.exists() else None
    if old and not stat.S_ISREG(old.st_mode):
        raise InputError(f"{path} is a folder or a device, not a file to replace")
    try:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else mode)
        with os.fdopen(descriptor, "wb") as file:
            if old:
                _take_over(descriptor, old)
            yield file
            file.flush()
            os.fsync(descriptor)
        if previous is not None and old:
            target.replace(previous)
        with _holding(path, revision) if revision else nullcontext():
            partial.replace(target)
        sync_folder(target.parent)
    except OSError as error:
        if error.errno and error.filename in (None, partial, str(partial)):
            error.filename = str(path)  # a failed write names no file
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _holding(path: Path, revision: Revision) -> Iterator[None]:
    """The lock is the folder's, since the file may be absent, and is about to be another."""
    descriptor = os.open(_target(path).parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network disks have no such locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        revision.check(path)
        yield
    finally:
        os.close(descriptor)


def _take_over(descriptor: int, old: os.stat_result) -> None:
    """Some disks have no owners or modes, and only root may give a file away."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    # What the old group could do must not pass to another.
    kept = 0o777 if os.fstat(descriptor).st_gid == old.st_gid else 0o707
    with suppress(OSError):
        os.fchmod(descriptor, old.st_mode & kept)


def _target(path: Path) -> Path:
    """A link stays, and the file that it leads to is replaced.

    But a read-only file behind a link is a cache's, as under DVC or git-annex, so the link goes.
    """
    if path.exists() and not path.stat().st_mode & 0o222:
        return path.absolute()
    return Path(os.path.realpath(path))


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}.partial")


@contextmanager
def _uploading(path: Path, revision: Revision | None) -> Iterator[BinaryIO]:
    """Through a local file, so that writers can seek, and nothing is sent until all is known."""
    with tempfile.TemporaryDirectory(prefix="eigenstream-") as folder:
        with (whole := Path(folder, "output")).open("wb") as file:
            yield file
        if revision:
            revision.check(path)
        with reporting(path):
            fs, key = filesystem(path)
            if revision and scheme_of(path) in S3:
                _put_over(revision, whole, path)
            elif scheme_of(path) in _OBJECT_STORES:
                fs.put_file(str(whole), key)
            else:
                fs.put_file(str(whole), partial := filesystem(_partial(path))[1])
                fs.mv(partial, key)


def _put_over(revision: Revision, whole: Path, url: Path) -> None:
    """S3 checks the revision as it writes, in an upload of one part."""
    fs, key = filesystem(url)
    held = revision.stamp
    condition = {"IfMatch": held.version} if held else {"IfNoneMatch": "*"}
    try:
        fs.put_file(str(whole), key, chunksize=LARGEST_PART, **condition)
    except OSError:
        revision.check(url)
        raise


def _check_url(path: Path) -> None:
    """Only a write shows that one is allowed."""
    if is_web(path):
        raise InputError(f"cannot write {path}: a web server's files can only be read")
    with reporting(path):
        fs, key = filesystem(path)
        if names_folder(path) or fs.isdir(key):
            raise InputError(f"{path} is a folder, not a file to replace")
        if scheme_of(path) in S3:  # an upload that is never completed is no object
            bucket, name, _ = fs.split_path(key)
            upload = fs.call_s3("create_multipart_upload", Bucket=bucket, Key=name)
            undo = functools.partial(fs.abort_mpu, bucket, name, upload["UploadId"])
        else:
            fs.pipe_file(trial := filesystem(_partial(path))[1], b"")
            undo = functools.partial(fs.rm_file, trial)
        with suppress(PermissionError):  # a writer may have no right to delete
            undo()
