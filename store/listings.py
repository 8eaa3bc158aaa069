"""What there is at a URL. Each file's stamp is kept, so that reading it needs no other request."""

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eigenstream.core.errors import InputError
from eigenstream.store.urls import filesystem, is_web, names_folder, read_range, reporting

# Each of fsspec's back ends has its own word. Those that follow the contents come first.
_VERSIONS = (
    *("ETag", "etag", "generation", "blob_id", "sha", "Content-MD5", "Digest"),
    *("mtime", "LastModified", "Last-Modified", "last_modified"),
    *("modified", "modify", "modificationTime"),
)
_BLOCK = 4096  # bytes


@dataclass(frozen=True)
class Stamp:
    """What changes when a file is rewritten."""

    size: int
    version: str  # an ETag, or a modification time, which on a disk is in nanoseconds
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
        own = _stamp_of(info) if info["type"] == "file" else None
        if own and (is_web(url) or (own.size and not names_folder(url))):
            return {"": own if own.version else _sampled(url, own.size)}
        inside = _named(key, fs.find(key, detail=True))
    files = {name: _stamp_of(info) for name, info in inside}
    folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
    return _but_markers(url, files, folders) or ({"": own} if own else {})


def children(url: Path) -> dict[str, Stamp | None]:
    """What is directly in a folder. A subfolder has no stamp."""
    with reporting(url):
        fs, key = filesystem(url)
        fs.invalidate_cache()
        infos = fs.ls(key, detail=True)
    files = _named(key, {info["name"]: info for info in infos if info["type"] == "file"})
    others = _named(key, {info["name"]: info for info in infos if info["type"] != "file"})
    folders = dict.fromkeys(name for name, _ in others)
    return folders | _but_markers(url, {name: _stamp_of(info) for name, info in files}, folders)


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


def _but_markers(url: Path, files: dict[str, Stamp], folders: Collection[str]) -> dict[str, Stamp]:
    """Some writers mark a folder with an empty file of its name."""
    if both := next((name for name in files if name in folders and files[name].size), None):
        raise InputError(f"{url / both} is both a file and a folder; rename one of them")
    return {name: found for name, found in files.items() if name not in folders}


def _sampled(url: Path, size: int) -> Stamp:
    """Where a server gives no version, a file's first, middle and last bytes stand for one."""
    last = max(size - _BLOCK, 0)
    starts = sorted({0, last // 2, last}) if size else []
    blocks = (read_range(url, start, min(start + _BLOCK, size)) for start in starts)
    return Stamp(size, hashlib.sha256(b"".join(blocks)).hexdigest()[:32])


def _stamp_of(info: Mapping[str, Any]) -> Stamp:
    return Stamp(info["size"], next((str(info[key]) for key in _VERSIONS if info.get(key)), ""))
