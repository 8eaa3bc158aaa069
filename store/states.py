"""A `Tap`'s state, as tensors and plain values. See docs/protocol.md."""

from collections.abc import Mapping
from typing import Any

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary
from eigenstream.store import migrations

FORMAT = 4
# The stored fields, in a state and in a checkpoint.
SUBSPACE_SETTINGS = (
    *("width", "rank", "share", "method", "center", "float64", "rule", "step"),
    *("half_life", "max_age", "exact", "height"),
)
_SUMMARY = ("count", "weight", "mean", "variance", "matrix", "dense", "lost", "lower_bounds")

Streams = Mapping[str, tuple[SubspaceSettings, dict[str, Any] | None, Summary]]  # with their layers


def write_state(rank: int, worker: str | None, streams: Streams) -> dict[str, Any]:
    saved = {
        name: {
            "settings": {key: getattr(settings, key) for key in SUBSPACE_SETTINGS},
            "layer": layer,
            "summary": {key: getattr(summary, key) for key in _SUMMARY},
        }
        for name, (settings, layer, summary) in streams.items()
    }
    return {"format": FORMAT, "rank": rank, "worker": worker, "streams": saved}


def read_state(state: Mapping[str, Any]) -> tuple[int, str | None, Streams]:
    if state["format"] > FORMAT:
        raise InputError(f"the state has format {state['format']}, which needs a newer eigenstream")
    streams = {}
    for name, saved in state["streams"].items():
        given = saved["settings"]
        given = given | migrations.resolved(given) if state["format"] == 1 else given
        settings = SubspaceSettings(**{key: given[key] for key in SUBSPACE_SETTINGS})
        fields = saved["summary"]
        fields = (
            fields | migrations.unrecorded(fields, settings.exact)
            if state["format"] < 3
            else fields
        )
        summary = Summary(**{key: fields[key] for key in _SUMMARY})
        streams[name] = settings, saved["layer"], summary
    return state["rank"], state["worker"], streams
