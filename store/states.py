"""The state of a `Tap` or of probes, as tensors and plain values. See docs/protocol.md."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from eigenstream.core.errors import InputError
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.validation.sample import Sample
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.trail import Digest
from eigenstream.store import migrations

FORMAT = 6  # which adds a worker's lineage. A summary has none, and holds format 4, or 5 for heads.
# The stored fields, in a state and in a checkpoint.
SUBSPACE_SETTINGS = (
    *("width", "rank", "share", "method", "center", "float64", "rule", "step"),
    *("half_life", "max_age", "exact", "height"),
)
_SUMMARY = ("count", "weight", "mean", "variance", "matrix", "dense", "lost", "lower_bounds")

_HEAD_SETTINGS = (
    *("width", "outputs", "loss", "memory", "ridge", "intercept", "source", "half_life"),
    *("max_age", "multilabel", "class_weight", "private"),
)
_SAMPLE = ("ids", "counts", "weights", "age_weights", "classes", "rows")

# Each one's settings, layer and statistics: a subspace's `Summary`, or a head's `Memory`.
Streams = Mapping[str, tuple[Any, dict[str, Any] | None, Any]]


def write_state(rank: int, worker: str | None, streams: Streams) -> dict[str, Any]:
    saved = {}
    for name, (settings, layer, statistics) in streams.items():
        write = _write_head if isinstance(settings, HeadSettings) else _write_subspace
        saved[name] = write(settings, statistics) | {"layer": layer}
    version = FORMAT if any("labels" in stream for stream in saved.values()) else 4
    return {"format": version, "rank": rank, "worker": worker, "streams": saved}


def with_lineage(
    state: dict[str, Any], run: str, digests: Mapping[str, Digest | None], model: bytes
) -> dict[str, Any]:
    """With what a server knows the worker by: its run's id, digests and model's mark."""
    trails = {name: torch.from_numpy(each.table.copy()) for name, each in digests.items() if each}
    mark = torch.from_numpy(np.frombuffer(model, np.uint8).copy())
    return state | {"format": FORMAT, "run": run, "trails": trails, "model": mark}


def read_model_mark(state: Mapping[str, Any]) -> bytes:
    return bytes(state["model"].numpy(force=True)) if "model" in state else b""


def read_lineage(state: Mapping[str, Any]) -> tuple[str, dict[str, Digest]]:
    if state["format"] < 6:
        return migrations.run_of(state), {}
    counts = {name: saved["summary"]["count"] for name, saved in state["streams"].items()}
    tables = {name: table.numpy(force=True) for name, table in state["trails"].items()}
    return state["run"], {
        name: Digest(counts[name], table.astype("<f4").tobytes()) for name, table in tables.items()
    }


def read_state(state: Mapping[str, Any]) -> tuple[int, str | None, Streams]:
    if (version := state["format"]) > FORMAT:
        raise InputError(f"the state has format {version}, which needs a newer eigenstream")
    streams = {}
    for name, saved in state["streams"].items():
        settings, kept = _read_head(saved) if "labels" in saved else _read_subspace(saved, version)
        streams[name] = settings, saved["layer"], kept
    return state["rank"], state["worker"], streams


def _write_subspace(settings: SubspaceSettings, summary: Summary) -> dict[str, Any]:
    return {"settings": _fields(settings, SUBSPACE_SETTINGS), "summary": _fields(summary, _SUMMARY)}


def _read_subspace(saved: Mapping[str, Any], version: int) -> tuple[SubspaceSettings, Summary]:
    given, fields = saved["settings"], saved["summary"]
    given = given | migrations.resolved(given) if version == 1 else given
    settings = _made(SubspaceSettings, given, SUBSPACE_SETTINGS)
    fields = fields | migrations.unrecorded(fields, settings.exact) if version < 3 else fields
    return settings, _made(Summary, fields, _SUMMARY)


def _write_head(settings: HeadSettings, memory: Memory) -> dict[str, Any]:
    return {
        "settings": _fields(settings, _HEAD_SETTINGS),
        "summary": _fields(memory.summary, _SUMMARY),
        "labels": memory.labels,
        "validation": _fields(memory.validation, _SAMPLE),
        "by_class": [_fields(part, _SUMMARY) for part in memory.by_class],
    }


def _read_head(saved: Mapping[str, Any]) -> tuple[HeadSettings, Memory]:
    summary, *parts = (_made(Summary, x, _SUMMARY) for x in (saved["summary"], *saved["by_class"]))
    sample = _made(Sample, saved["validation"], _SAMPLE)
    memory = Memory(summary, tuple(saved["labels"]), validation=sample, by_class=tuple(parts))
    return _made(HeadSettings, saved["settings"], _HEAD_SETTINGS), memory


def _fields(value: object, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}


def _made[T](kind: Callable[..., T], fields: Mapping[str, Any], names: Sequence[str]) -> T:
    return kind(**{name: fields[name] for name in names})
