"""What there is at a URL. Each file's stamp is kept, so that reading it needs no other request."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eigenstream.core.errors import InputError
from eigenstream.store.urls import filesystem, is_web, reporting

_VERSIONS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified")


@dataclass(frozen=True)
class Stamp:
    """What changes when a file is rewritten."""

    size: int
    version: str  # an ETag, or a modification time in nanoseconds
    folder: bool = field(default=False, repr=False)


known: dict[str, Stamp] = {}  # by URL, as they were when they were found


def files_under(url: Path) -> dict[str, Stamp]:
    """By their names from there on. If the URL is itself a file, its name is empty."""
    with reporting(url):
        fs, key = filesystem(url)
        fs.invalidate_cache()
        try:
            info = fs.info(key)  # first, since the reader of one object may not list its bucket
        except FileNotFoundError:
            if is_web(url):
                raise
            info = {"type": "directory"}
        if info["type"] == "file" and info["size"] is None:
            raise InputError(f"{url} is on a server that does not give its size; download it")
        if info["type"] == "file":
            return {"": _stamp_of(info)}
        return {name: _stamp_of(info) for name, info in _named(key, fs.find(key, detail=True))}


def children(url: Path) -> dict[str, Stamp | None]:
    """What is directly in a folder. A subfolder has no stamp."""
    with reporting(url):
        fs, key = filesystem(url)
        fs.invalidate_cache()
        inside = _named(key, {info["name"]: info for info in fs.ls(key, detail=True)})
    return {name: _stamp_of(info) if info["type"] == "file" else None for name, info in inside}


def remember(url: Path, files: Mapping[str, Stamp | None]) -> None:
    known.update({str(url / n if n else url): found for n, found in files.items() if found})


def stamp_of_all(files: Mapping[str, Stamp]) -> Stamp:
    """Of what `files_under` gives."""
    if "" in files:
        return files[""]
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:32]
    return Stamp(sum(found.size for found in files.values()), digest, folder=True)


def _named(key: str, infos: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """A name that ends in a slash is only a console's marker of a folder."""
    prefix = key.rstrip("/") + "/"
    inside = (name for name in infos if name.startswith(prefix) and not name.endswith("/"))
    return [(name.removeprefix(prefix), infos[name]) for name in inside]


def _stamp_of(info: Mapping[str, Any]) -> Stamp:
    return Stamp(info["size"], next((str(info[key]) for key in _VERSIONS if info.get(key)), ""))
