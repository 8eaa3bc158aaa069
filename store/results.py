"""Result files: safetensors, with a format version and a checksum. See docs/protocol.md."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from eigenstream.core.checks import listed
from eigenstream.core.errors import DamagedError, IncompleteError, InputError
from eigenstream.core.heads.result import Head
from eigenstream.core.subspace.result import Subspace
from eigenstream.store.arrays import safetensors_header
from eigenstream.store.atomic import replacing
from eigenstream.store.locations import locate, read_whole

FORMAT = 4
SUMMARY_KEY = "eigenstream-summary"  # in the metadata of a summary, which is no result
_THIN = 2  # rows for each component, below which a subspace is little more than its rows
ROWS_STREAM = "data"  # the name of the one stream in a fit over files


@dataclass(frozen=True)
class Layout:
    """The fields that a result stores of one kind of answer, whatever others its class has."""

    answer: type
    tensors: tuple[str, ...]
    values: tuple[str, ...]  # as JSON
    parts: tuple[str, ...] = ()  # answers within it, or None
    later: tuple[str, ...] = ()  # values from format 3 on, which are stored unless at their default


LAYOUTS = {
    "subspace": Layout(
        Subspace,
        ("components", "mean", "explained_variance"),
        ("total_variance", "count", "lower_bounds"),
    ),
    "head": Layout(
        Head,
        ("weight", "bias", "mean"),
        ("labels", "count", "excited_rank", "smallest_singular_value", "ridge", "loss"),
        ("subspace",),
        (
            *("standardised", "multilabel", "validation_score", "majority_share"),
            *("logit_scale", "shortfall"),
        ),
    ),
}


class Result(Mapping[str, Subspace | Head]):
    """Subspaces and heads by stream name.

    `layers` says where in a model each was taken. `lacking` names the sites, shards or live workers
    that had not finished. `idle` names the watched layers that got no rows, such as
    experts that no token reached. Where a table gave the names, `columns` are the features', and
    `targets` are a regressor's outputs', or those that a classifier's integers stand for.
    `vectors` names the one column or array that held the rows.
    """

    def __init__(
        self,
        streams: Mapping[str, Subspace | Head],
        layers: Mapping[str, Any] | None = None,
        lacking: str = "",
        idle: Iterable[str] = (),
        *,
        columns: Iterable[str] = (),
        targets: Iterable[str] = (),
        vectors: str = "",
    ) -> None:
        self.vectors = vectors
        self.idle, self.columns, self.targets = tuple(idle), tuple(columns), tuple(targets)
        self._streams, self.layers, self.lacking = dict(streams), dict(layers or {}), lacking

    @classmethod
    def solved(
        cls, solvers: Mapping[str, Callable[[], Any]], layers: Mapping[str, Any], lacking: str = ""
    ) -> Result:
        """Of each stream's answer. A layer with no rows costs the others nothing."""
        answers, idle = {}, {}
        for name, solve in solvers.items():
            try:
                answers[name] = solve()
            except IncompleteError as error:
                idle[name] = error
                if name not in layers or len(idle) == len(solvers):
                    raise
        return cls(answers, {n: layers[n] for n in answers if n in layers}, lacking, idle)

    def named(
        self, columns: Iterable[str], targets: Iterable[str] = (), vectors: str = ""
    ) -> Result:
        """The same answers, of these columns."""
        return Result(
            self,
            self.layers,
            self.lacking,
            self.idle,
            columns=columns,
            targets=targets,
            vectors=vectors,
        )

    @property
    def thin(self) -> tuple[str, ...]:
        """The layers with fewer than two rows for each component."""
        found = ((name, each) for name, each in self.items() if isinstance(each, Subspace))
        return tuple(
            n for n, s in found if n in self.layers and s.count < _THIN * len(s.components)
        )

    @property
    def notice(self) -> str:
        """Words for the layers that have no rows or too few, if there are any."""
        parts = ("no rows reached", self.idle), ("too few rows for the rank reached", self.thin)
        return "; ".join(f"{words} {listed(names)}" for words, names in parts if names)

    def __getitem__(self, name: str) -> Subspace | Head:
        return self._streams[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._streams)

    def __len__(self) -> int:
        return len(self._streams)

    def __repr__(self) -> str:
        return f"Result({list(self)})"

    def subspace(self, name: str) -> Subspace:
        """The stream of that name, which must be a subspace."""
        if not isinstance(found := self.get(name), Subspace):
            raise InputError(f"the result has no subspace named {name!r}")
        return found

    def head(self, name: str) -> Head:
        """The stream of that name, which must be a head."""
        if not isinstance(found := self.get(name), Head):
            raise InputError(f"the result has no head named {name!r}")
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(locate(path)) as file:
            file.write(self.to_bytes())

    def to_bytes(self) -> bytes:
        tensors: dict[str, Tensor] = {}
        streams = {name: _describe(value, name, tensors) for name, value in self.items()}
        fields = {"format": 1, "streams": streams, "layers": self.layers, "lacking": self.lacking}
        # What format 1 can hold stays in it, so that older workers can read a server's results.
        if self.columns or self.targets or self.vectors:
            names = {"columns": self.columns, "targets": self.targets, "vectors": self.vectors}
            fields |= {"format": FORMAT, "idle": self.idle, **names}
        elif any(map(_needs_format_3, streams.values())):
            fields |= {"format": 3, "idle": self.idle}
        elif self.idle or any("rows" in layer for layer in self.layers.values()):
            fields |= {"format": 2, "idle": self.idle}
        contents = json.dumps(fields)
        metadata = {"eigenstream": contents, "sha256": checksum(contents, tensors)}
        return safetensors.torch.save(tensors, metadata)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "the result") -> Result:
        summary = False
        try:
            tensors = safetensors.torch.load(data)
            metadata = safetensors_header(data)["__metadata__"]
            summary = SUMMARY_KEY in metadata
            contents, expected = metadata["eigenstream"], metadata["sha256"]
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            if summary:
                remedy = "make one from it with eigenstream merge"
                raise InputError(f"{name} is a summary, not a result; {remedy}") from None
            raise DamagedError(f"{name} is damaged, or is not an eigenstream result") from error
        if expected != checksum(contents, tensors):
            raise DamagedError(f"{name} is damaged: its checksum does not match")
        found = json.loads(contents)
        if found["format"] > FORMAT:
            raise InputError(
                f"{name} has format {found['format']}, which needs a newer eigenstream"
            )
        streams = {key: _rebuild(entry, key, tensors) for key, entry in found["streams"].items()}
        result = cls(streams, found["layers"], found["lacking"], found.get("idle", ()))
        return result.named(
            found.get("columns", ()), found.get("targets", ()), found.get("vectors", "")
        )


def load(path: str | os.PathLike[str]) -> Result:
    """Open a result file, by its path or its URL."""
    return Result.from_bytes(read_whole(found := locate(path)), str(found))


def _describe(value: Any, prefix: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    kind, layout = next(item for item in LAYOUTS.items() if isinstance(value, item[1].answer))
    for name in layout.tensors:
        tensor = getattr(value, name).cpu()
        tensors[f"{prefix}/{name}"] = tensor.clone(memory_format=torch.contiguous_format)
    entry = {"kind": kind} | {name: getattr(value, name) for name in layout.values}
    later = ((name, getattr(value, name)) for name in layout.later)
    entry |= {name: own for name, own in later if own is not getattr(layout.answer, name)}
    for name in layout.parts:
        part = getattr(value, name)
        entry[name] = part and _describe(part, f"{prefix}/{name}", tensors)
    return entry


def _needs_format_3(entry: dict[str, Any]) -> bool:
    later = not entry.keys().isdisjoint(LAYOUTS["head"].later)
    return later or isinstance(entry.get("ridge"), tuple)


def _rebuild(entry: dict[str, Any], prefix: str, tensors: dict[str, Tensor]) -> Any:
    if (layout := LAYOUTS.get(entry["kind"])) is None:
        raise InputError(f"{prefix!r} is a {entry['kind']!r}, which needs a newer eigenstream")
    values: dict[str, Any] = {name: tensors[f"{prefix}/{name}"] for name in layout.tensors}
    for name in (*layout.values, *(name for name in layout.later if name in entry)):
        values[name] = tuple(entry[name]) if isinstance(entry[name], list) else entry[name]
    for name in layout.parts:
        values[name] = entry[name] and _rebuild(entry[name], f"{prefix}/{name}", tensors)
    return layout.answer(**values)


def checksum(contents: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(contents.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
