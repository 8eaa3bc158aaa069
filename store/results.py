"""A result: subspaces and heads by stream name, and the fields of each that its file keeps."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from eigenstream.core.errors import IncompleteError, InputError
from eigenstream.core.heads.result import Head
from eigenstream.core.subspace.result import Subspace
from eigenstream.store.atomic import replacing
from eigenstream.store.locations import locate, read_whole
from eigenstream.store.result_files import LATER_HEAD_VALUES, ResultFile, is_thin, notice_of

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
        LATER_HEAD_VALUES,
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
        return tuple(n for n, s in found if n in self.layers and is_thin(s.count, s.components))

    @property
    def notice(self) -> str:
        """Words for the layers that have no rows or too few, if there are any."""
        return notice_of(self.idle, self.thin)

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
        names = self.columns, self.targets, self.vectors
        file = ResultFile(streams, tensors, self.layers, self.lacking, self.idle, *names)
        return file.to_bytes(safetensors.torch)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "the result") -> Result:
        return cls.unpacked(ResultFile.from_bytes(data, name, safetensors.torch))

    @classmethod
    def unpacked(cls, file: ResultFile) -> Result:
        tensors = {key: torch.as_tensor(each, device="cpu") for key, each in file.tensors.items()}
        streams = {key: _rebuild(entry, key, tensors) for key, entry in file.streams.items()}
        result = cls(streams, file.layers, file.lacking, file.idle)
        return result.named(file.columns, file.targets, file.vectors)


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


def _rebuild(entry: dict[str, Any], prefix: str, tensors: dict[str, Tensor]) -> Any:
    if (layout := LAYOUTS.get(entry["kind"])) is None:
        raise InputError(f"{prefix!r} is a {entry['kind']!r}, which needs a newer eigenstream")
    values: dict[str, Any] = {name: tensors[f"{prefix}/{name}"] for name in layout.tensors}
    for name in (*layout.values, *(name for name in layout.later if name in entry)):
        values[name] = tuple(entry[name]) if isinstance(entry[name], list) else entry[name]
    for name in layout.parts:
        values[name] = entry[name] and _rebuild(entry[name], f"{prefix}/{name}", tensors)
    return layout.answer(**values)
