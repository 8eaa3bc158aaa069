"""Where a file is, on a disk or at a URL, and reading it there. See docs/storage.md.

A URL has a `Path`'s names and parts, and its type. Its bytes come only through this module.
"""

import atexit
import os
import shutil
import stat
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from eigenstream.core.errors import InputError
from eigenstream.store import listings, read_ahead
from eigenstream.store.listings import Stamp as Stamp
from eigenstream.store.mounts import on_network_disk
from eigenstream.store.read_ahead import THREADS, WINDOW, FarFile
from eigenstream.store.urls import SCHEME, DeniedError, Url, is_web, path_of, read_range
from eigenstream.store.urls import filesystem as filesystem
from eigenstream.store.urls import reporting as reporting

_copies: dict[tuple[Path, Stamp], Path] = {}


def locate(name: str | os.PathLike[str] | Url) -> Path:
    """The path that a name or a URL stands for."""
    if isinstance(name, Url):
        return cast(Path, name)
    if not (match := SCHEME.match(text := os.fspath(name))):
        return Path(text)
    scheme = match[1].lower()
    return Path(text[match.end() :]) if scheme == "file" else path_of(text, scheme)


def is_local(path: Path) -> bool:
    """Whether the operating system can open it."""
    return isinstance(path, Path)


def is_far(path: Path) -> bool:
    """Whether each read costs a round trip, as at a URL or on a network disk."""
    return not is_local(path) or on_network_disk(path)


def in_parallel[T, R](call: Callable[[T], R], items: Sequence[T], paths: Iterable[Path]) -> list[R]:
    """`call` of each item: many at once, if any of the paths that they read is far."""
    if len(items) < 2 or not any(map(is_far, paths)):
        return [call(item) for item in items]
    with ThreadPoolExecutor(THREADS, "eigenstream-open") as pool:
        return list(pool.map(call, items))


def stamp(path: Path) -> Stamp:
    """Of a file, or of all that is in a folder. A URL's is the one that it was found with."""
    if is_local(path):
        return _local_stamp(path)
    if str(path) not in listings.known:
        if (found := _stamp_now(path)) is None:
            raise InputError(f"{path}: no such file")
        listings.known[str(path)] = found
    return listings.known[str(path)]


def listing(folder: Path) -> dict[str, Stamp]:
    """The files under a folder, by their names from there on. Those at a URL are then known."""
    if is_local(folder):
        inside = filter(Path.is_file, folder.rglob("*"))
        return {str(file.relative_to(folder)): _local_stamp(file) for file in inside}
    listings.remember(folder, files := listings.files_under(folder))
    return files


def fresh_stamps(paths: Sequence[Path]) -> list[Stamp | None]:
    """As they are now, or None for one that is gone. Many URLs in a folder share a request."""

    def look(group: list[Path]) -> dict[Path, Stamp | None]:
        beside = {}
        with suppress(InputError, DeniedError):
            beside = listings.children(group[0].parent) if len(group) > 1 else {}
        return {path: beside.get(path.name) or _stamp_now(path) for path in group}

    groups = defaultdict(list)
    for path in dict.fromkeys(paths):
        groups[path if is_local(path) or is_web(path) else path.parent].append(path)
    folders = (
        folder for folder in {p.parent for p in paths} if not is_local(folder) or folder.is_dir()
    )
    looks = in_parallel(look, list(groups.values()), folders)
    now = {path: found for each in looks for path, found in each.items()}
    return [now[path] for path in paths]


def reading(path: Path) -> BinaryIO:
    """The file's bytes, for a library to read and seek in."""
    return cast(BinaryIO, read_ahead.Reader(_far(path))) if is_far(path) else path.open("rb")


def read_ranges(path: Path, ranges: Sequence[tuple[int, int]], out: memoryview) -> None:
    """Fill `out` with the bytes at each offset and length, one range after another."""
    if is_far(path):
        reader = read_ahead.Reader(file := _far(path))
        for offset, length in ranges if sum(size for _, size in ranges) <= WINDOW else ():
            read_ahead.request(file, offset, offset + length)
        for offset, length in ranges:
            reader.seek(offset)
            if reader.readinto(out[:length]) < length:
                raise cut_short(path)
            out = out[length:]
        return
    with path.open("rb", buffering=0) as local:
        descriptor = local.fileno()
        for offset, length in ranges:
            while length:  # one call reads at most 2 GB
                if not (got := os.preadv(descriptor, [out[:length]], offset)):
                    raise cut_short(path)
                out, offset, length = out[got:], offset + got, length - got


def read_whole(path: Path) -> bytes:
    """The file as it is now."""
    if is_local(path):
        return path.read_bytes()
    with reporting(path):
        fs, key = filesystem(path)
        return cast(bytes, fs.cat_file(key))


def expect(path: Path, length: int) -> None:
    """Begin to fetch the first bytes of a far file that is soon to be read."""
    if is_far(path) and not (found := stamp(path)).folder and (path, found) not in _copies:
        read_ahead.request(_far(path), 0, length)


def local_copy(path: Path) -> Path:
    """The file on a disk, for a library that takes only a name. A download is kept until exit."""
    if is_local(path):
        return path
    if (key := (path, stamp(path))) not in _copies:
        folder = Path(tempfile.mkdtemp(prefix="eigenstream-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        with reading(path) as source, (folder / path.name).open("wb") as copy:
            shutil.copyfileobj(source, copy, 8 << 20)
        _copies[key] = folder / path.name
    return _copies[key]


def cut_short(path: Path) -> InputError:
    return InputError(f"{path} was cut short or changed while it was being read")


def _far(path: Path) -> FarFile:
    found = stamp(path)
    return FarFile((str(path), found), found.size, partial(_fetch, path))


def _fetch(path: Path, start: int, stop: int) -> bytes:
    if is_local(path):
        with path.open("rb") as file:
            file.seek(start)
            data = file.read(stop - start)
    else:
        data = read_range(path, start, stop)
    if len(data) < stop - start:
        raise cut_short(path)
    return data


def _stamp_now(path: Path) -> Stamp | None:
    try:
        if is_local(path):
            return _local_stamp(path)
        return listings.stamp_of_all(files) if (files := listings.files_under(path)) else None
    except (FileNotFoundError, InputError):
        return None


def _local_stamp(path: Path) -> Stamp:
    if not stat.S_ISDIR((found := path.stat()).st_mode):
        return Stamp(found.st_size, str(found.st_mtime_ns))
    return listings.stamp_of_all(listing(path))
