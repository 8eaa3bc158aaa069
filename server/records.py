"""Checkpoint files: a magic word, a SHA-256 of the rest, a format version and a message."""

import hashlib
import logging
from pathlib import Path

from google.protobuf.message import Message

from eigenstream.core.errors import DamagedError, InputError
from eigenstream.store.atomic import replacing

# Format 1 lacks a subspace's `exact` and `height`, which `store.migrations` supplies. Before
# format 3, a sketch has no lost rows, and is read as giving lower bounds. Before format 4, a
# head has no validation sample. Before format 5, a fit keeps no summary, and its sites have no
# marks, names or order. Before format 6, a live job has no model or list of servers, its slots
# have no runs or trails, and there is no record of deletions.
FORMAT = 6
_MAGIC = b"eigenstream\n"
log = logging.getLogger("eigenstream.server")


def previous(path: Path) -> Path:
    return path.with_suffix(".previous")


def write(path: Path, message: Message) -> None:
    version, body = FORMAT.to_bytes(4, "little"), message.SerializeToString()
    digest = hashlib.sha256(version)
    digest.update(body)
    with replacing(path, previous=previous(path), mode=0o600) as file:
        file.writelines([_MAGIC, digest.digest(), version, body])


def read(path: Path) -> bytes:
    """The message in a file or, if that is damaged or missing, in the one kept before it."""
    try:
        return _checked(path)
    except (DamagedError, FileNotFoundError) as error:
        if not previous(path).exists():
            raise
        body = _checked(previous(path))
        if isinstance(error, DamagedError):
            log.warning("%s; using the checkpoint before it", error)
            path.replace(path.with_suffix(".damaged"))  # or the next write would keep it instead
        return body


def _checked(path: Path) -> bytes:
    content = path.read_bytes()
    start = len(_MAGIC) + 32
    if content[:start] != _MAGIC + hashlib.sha256(memoryview(content)[start:]).digest():
        raise DamagedError(f"{path} is damaged")
    if (version := int.from_bytes(content[start : start + 4], "little")) > FORMAT:
        raise InputError(f"{path} has format {version}, which needs a newer eigenstream")
    return content[start + 4 :]
