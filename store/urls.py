"""URLs, through fsspec: making paths of them, and wording their failures."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, cast

from eigenstream.core.errors import EigenstreamError, InputError, first_line
from eigenstream.store.read_ahead import THREADS

SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]+)(?:::.*)?://")
# A password may hold a slash. A user alone, as in abfs://container@account, is no secret.
_SECRET = re.compile(r"://[^/@]*:[^@]*@|\?[\w-]+=|^https?://([^/]*@|.*\?)", re.I)
S3 = ("s3", "s3a")
_NO_KEYS = (
    "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, "
    "or FSSPECS3_ANON=true for a public bucket, or AWS_EC2_METADATA_DISABLED=false for the "
    "instance's role"
)


class StorageError(EigenstreamError):
    """Storage that cannot be used just now. It is no `InputError`, so a fit keeps its state."""


class DeniedError(StorageError):
    """The credentials do not allow it."""


def path_of(url: str, scheme: str) -> Path:
    if _SECRET.search(url):
        raise StorageError(
            f"{scheme}://... has a password or a query, which is refused since commands are seen "
            "and logged; put credentials in the environment or in fsspec's configuration"
        )
    if "::" in url.partition("://")[0]:
        raise StorageError("a chain of URLs is not read; give the URL of the file itself")
    try:
        import fsspec
        from upath import UPath

        fsspec.get_filesystem_class(scheme)
        options = _s3_options() if scheme in S3 else {}
        return cast(Path, UPath(scheme + url[len(scheme) :], **options))
    except ImportError as error:
        if scheme in S3 or error.name in ("fsspec", "upath"):
            raise StorageError(f"{url} needs eigenstream's [s3] extra; install that") from error
        raise StorageError(f"{url}: {first_line(error)}") from error
    except ValueError as error:
        raise StorageError(f"{url} is not a URL that fsspec knows: {first_line(error)}") from error


def is_web(path: Path) -> bool:
    """A web server has no folders, only pages."""
    return str(path).startswith(("http://", "https://"))


def filesystem(path: Path) -> tuple[Any, str]:
    """A URL's fsspec file system, and its name in that."""
    url: Any = path
    return url.fs, url.path


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Word a failed request in one line. Each of fsspec's back ends has errors of its own."""
    try:
        yield
    except (EigenstreamError, MemoryError):
        raise
    except Exception as error:
        cause = error.__cause__ or error
        if type(cause).__name__ == "NoCredentialsError":
            raise StorageError(f"{path}: {_NO_KEYS}") from error
        if isinstance(error, PermissionError) or getattr(cause, "status", 0) in (401, 403):
            raise DeniedError(f"{path}: access is denied ({first_line(cause)})") from error
        if isinstance(error, FileNotFoundError) and not isinstance(error.__cause__, OSError):
            what = "bucket" if "NoSuchBucket" in str(cause) else "file"
            raise InputError(f"{path}: no such {what}") from error
        words = re.sub(r"(?<=://)[^/\s]*@|\?\S*", "", first_line(cause))  # as of a signed redirect
        raise StorageError(f"{path} cannot be reached: {words}") from error


def _s3_options() -> dict[str, Any]:
    from fsspec.config import conf

    given = conf.get("s3", {})
    own = {"max_pool_connections": 2 * THREADS, "retries": {"mode": "standard", "max_attempts": 3}}
    return {
        "session": _session(given.get("profile"), os.environ.get("AWS_EC2_METADATA_DISABLED", "")),
        "config_kwargs": own | given.get("config_kwargs", {}),
        "use_listings_cache": False,
    }


@cache
def _session(profile: str | None, metadata_disabled: str) -> Any:
    """One that asks no instance metadata service for keys, unless the user has turned that on."""
    from aiobotocore.session import AioSession  # type: ignore[import-untyped]

    class Session(AioSession):  # type: ignore[misc]
        def __reduce__(self) -> tuple[Any, ...]:  # a worker process finds its own keys
            return _session, (profile, metadata_disabled)

    session = Session(profile=profile)
    if metadata_disabled.lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    return session
