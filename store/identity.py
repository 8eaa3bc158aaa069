"""Telling one job's data from another's."""

import hashlib
from collections.abc import Sequence
from pathlib import Path


def fingerprint(paths: Sequence[Path], *details: object) -> str:
    """Tells one set of files from another, by their names, sizes and modification times."""
    stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr((stats, details)).encode()).hexdigest()[:32]
