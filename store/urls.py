"""URLs as paths, their fsspec file systems, and the words for their failures."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, cast

from eigenstream.core.errors import EigenstreamError, InputError, first_line
from eigenstream.store.s3 import NO_KEYS, S3, s3_options

SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]+)(?:::.*)?://")
# A password may hold a slash. A user alone, as in abfs://container@account, is no secret.
_SECRET = re.compile(r"://[^/@]*:[^@]*@|\?[\w-]+=|^https?://([^/]*@|.*\?)", re.I)
_systems: dict[str, Any] = {}  # by the scheme and host, or bucket
_connecting = threading.Lock()
os.register_at_fork(after_in_child=_systems.clear)  # their threads do not come along
# Its warning of each retry would be printed whole, with the request's headers and signed address.
logging.getLogger("fsspec.http").addHandler(logging.NullHandler())


class StorageError(EigenstreamError):
    """Storage that cannot be used just now. It is no `InputError`, so a fit keeps its state."""


class DeniedError(StorageError):
    """The credentials do not allow it."""


@dataclass(frozen=True, order=True)
class Url:
    """Stands in for a `Path`, as a name only. It holds no settings and no credentials."""

    anchor: str  # the scheme, with the host or bucket
    names: tuple[str, ...]
    slashed: bool = field(default=False, compare=False)  # at its end, so that it is no object

    def __str__(self) -> str:
        return "/".join(self.parts)

    def __truediv__(self, name: str) -> Url:
        return Url(self.anchor, (*self.names, *name.split("/")))

    @property
    def parts(self) -> tuple[str, ...]:
        return self.anchor, *self.names

    @property
    def name(self) -> str:
        return self.names[-1] if self.names else ""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> Url:
        return Url(self.anchor, self.names[:-1])

    @property
    def parents(self) -> list[Url]:
        return [self.parent, *self.parent.parents] if self.names else []

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def absolute(self) -> Url:
        return self

    resolve = absolute


def path_of(url: str, scheme: str) -> Path:
    if _SECRET.search(url):
        raise StorageError(
            f"{scheme}://... has a password or a query, which is refused since commands are seen "
            "and logged; put credentials in the environment or in fsspec's configuration"
        )
    before, _, rest = url.partition("://")
    if "::" in before:
        raise StorageError("a chain of URLs is not read; give the URL of the file itself")
    try:
        import fsspec

        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        if scheme in (*S3, "http", "https") or error.name == "fsspec":
            raise StorageError(f"{url} needs eigenstream's [s3] extra; install that") from error
        raise StorageError(f"{url}: {first_line(error)}") from error
    except ValueError as error:
        raise StorageError(f"{url} is not a URL that fsspec knows: {first_line(error)}") from error
    host, *names = rest.rstrip("/").split("/")
    return cast(Path, Url(f"{scheme}://{host}", tuple(names), rest.endswith("/")))


def scheme_of(url: Path) -> str:
    return url.anchor.partition(":")[0]


def names_folder(url: Path) -> bool:
    return cast(Url, url).slashed or not url.name


def is_web(path: Path) -> bool:
    """A web server has no folders, only pages."""
    return scheme_of(path) in ("http", "https")


def filesystem(url: Path) -> tuple[Any, str]:
    """A URL's fsspec file system, and its name in that."""
    with _connecting:
        if (fs := _systems.get(url.anchor)) is None:
            from fsspec import url_to_fs

            options = s3_options() if scheme_of(url) in S3 else {}
            fs = _systems[url.anchor] = url_to_fs(url.anchor, **options)[0]
    return fs, fs._strip_protocol(str(url))


def read_range(url: Path, start: int, stop: int) -> bytes:
    async def refuse_whole(response: Any) -> None:
        """By its headers, or else each range would cost a download of the whole file."""
        if response.status == HTTPStatus.OK and response.content_length != stop - start:
            response.close()
            raise StorageError(f"{url} is on a server that cannot send part of a file; download it")

    with reporting(url):
        fs, key = filesystem(url)
        checks = {"raise_for_status": refuse_whole} if is_web(url) else {}
        return cast(bytes, fs.cat_file(key, start=start, end=stop, **checks))


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Word a failed request in one line. Each of fsspec's back ends has errors of its own."""
    try:
        yield
    except (EigenstreamError, MemoryError):
        raise
    except Exception as error:
        cause = error.__cause__ or error
        words = re.sub(r"(?<=://)[^/\s]*@|\?\S*", "", first_line(cause))  # as of a signed redirect
        status = getattr(cause, "status", 404)  # to fsspec, any failure on the web is a lack
        if type(cause).__name__ == "NoCredentialsError":
            raise StorageError(f"{path}: {NO_KEYS}") from error
        if isinstance(error, PermissionError) or status in (401, 403):
            raise DeniedError(f"{path}: access is denied ({words})") from error
        unanswered = isinstance(error.__cause__, OSError) or status != 404
        if isinstance(error, FileNotFoundError) and not unanswered:
            what = "bucket" if "NoSuchBucket" in str(cause) else "file"
            raise InputError(f"{path}: no such {what}") from error
        raise StorageError(f"{path} cannot be reached: {words}") from error
