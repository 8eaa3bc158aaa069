"""The targets that a user gives for one forward, read by their type and the task."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.checks import one_of
from eigenstream.core.errors import InputError
from eigenstream.core.heads.targets import IGNORED_LABEL, Classes, Targets, classes_of
from eigenstream.core.transfers import to_host
from eigenstream.core.weights import checked_weights

TASKS = ("auto", "classify", "regress", "multi-label")
LARGEST = 1e100  # of a target or a feature, so that no memory overflows after another has its rows
Shape = tuple[int, ...]


@dataclass(frozen=True)
class ForwardTargets:
    """On the host. Whether their last axis is one of outputs shows only beside the input."""

    task: str  # never "auto"
    values: Tensor  # in float64, or else an index into `labels` with −1 for none
    labels: tuple[Any, ...]
    weights: Tensor | None
    role: str | None  # in an encoder-decoder, the sequence that they are for

    @classmethod
    def of(
        cls, given: Any, task: str = "auto", weights: Any = None, role: str | None = None
    ) -> ForwardTargets:
        """From tensors, arrays or nested lists. By default floats are regression targets."""
        one_of("task", task, *TASKS)
        one_of("the sequence", role or "source", "source", "target")
        given, weights = _on_host(given, weights)
        values = _array(given)
        kind = values.dtype.kind
        if task == "auto":  # nothing but −100 may stand for several outputs too
            blank = kind == "i" and (values == IGNORED_LABEL).all()
            task = "regress" if kind == "f" or blank else "classify"
        if kind not in "fiubU" or (kind == "U" and task != "classify"):
            raise InputError(f"the targets hold {values.dtype} values, which {task!r} cannot take")
        if not values.ndim or not values.size:
            raise InputError("the targets need an axis of samples, with an entry for each")
        if task != "classify":
            numbers = torch.from_numpy(values.astype(np.float64))
            return cls(task, numbers, (), _weights(weights), role)
        if kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
            raise InputError("class labels are integers or strings; fractions need task='regress'")
        classes = classes_of(values if kind == "U" else values.astype(np.int64))
        index = classes.index.view(values.shape)
        if kind == "U":
            index = index.masked_fill(torch.from_numpy(values == str(IGNORED_LABEL)), -1)
        return cls(task, index, classes.labels, _weights(weights), role)

    @property
    def shape(self) -> Shape:
        return tuple(self.values.shape)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Those that their samples or positions may have: without an axis of outputs, and with."""
        shape = self.shape
        without = [shape] if self.task != "multi-label" else []
        outputs = len(shape) > 1 and (self.task != "classify" or shape[1:] == (1,))
        return (*without, *([shape[:-1]] if outputs else []))

    def along(self, shape: Shape) -> Entries:
        """Read as one entry for each position of one of `shapes`."""
        count, weights = int(np.prod(shape)), self.weights
        if weights is not None:
            if weights.shape not in (shape, shape[:1]):
                raise InputError(
                    f"sample_weight has shape {(*weights.shape,)}, and the targets lie on {shape}"
                )
            weights = weights.repeat_interleave(count // weights.numel())
        if self.task == "classify":
            classes = Classes(self.labels, self.values.flatten())
            return Entries(classes, weights, classes.index >= 0, self.task)
        values = self.values.reshape(count, -1)
        return Entries(values, weights, (values != IGNORED_LABEL).any(1), self.task)


@dataclass(frozen=True)
class Entries:
    """A target and a weight for each sample or position, in a flat order."""

    targets: Targets
    weights: Tensor | None
    present: Tensor  # false for −100
    task: str

    def counted(self, entries: Tensor) -> Tensor:
        """Which of these give a row. A negative one is none."""
        counts = self.present if self.weights is None else self.present & (self.weights != 0)
        return (entries >= 0) & counts[entries.clamp_min(0)]

    def at(self, entries: Tensor, dtype: torch.dtype) -> tuple[Targets, Tensor | None]:
        """For some rows of this type. Only these are checked, and only their classes count."""
        targets = self.targets[entries]
        if isinstance(targets, Classes):
            seen, index = targets.index.unique(return_inverse=True)
            targets = Classes(tuple(targets.labels[place] for place in seen.tolist()), index)
        elif (targets == IGNORED_LABEL).any():
            raise InputError(
                "only some of a target's outputs are −100; a head's outputs share their rows, so "
                "make them all −100 to skip it, or probe each output on its own"
            )
        elif self.task == "multi-label" and not ((targets == 0) | (targets == 1)).all():
            raise InputError("multi-label targets are flags, each 0 or 1")
        elif not (targets.abs() <= LARGEST).all():
            raise InputError(f"a target is NaN, infinite or beyond {LARGEST}; −100 skips one")
        elif dtype != torch.float64 and len(targets):
            targets = _narrowed(targets)
        if self.weights is None:
            return targets, None
        used = torch.zeros_like(self.weights).index_put_((entries,), self.weights[entries])
        return targets, checked_weights(used, len(used))[entries]


def _narrowed(values: Tensor) -> Tensor:
    """In float32, unless that would blur their spread. In float64 each layer's sums would wait."""
    error, spread = (values.float() - values).abs().amax(0), values.amax(0) - values.amin(0)
    return values.float() if (error <= 1e-6 * spread).all() else values


def _on_host(*given: Any) -> list[Any]:
    """With one wait for both."""
    tensors = to_host(tuple(x.detach() if isinstance(x, Tensor) else None for x in given))
    return [
        own if x is None else (x.double() if x.is_floating_point() else x).numpy()
        for own, x in zip(given, tensors, strict=True)
    ]


def _array(given: Any) -> NDArray[Any]:
    try:
        values: NDArray[Any] = np.asarray(given)
    except ValueError:
        raise InputError("the targets differ in length; pad them with −100") from None
    if values.dtype.kind == "S":
        return np.char.decode(values)
    # NumPy makes strings of any numbers beside them, and pandas keeps its strings as objects.
    if values.dtype.kind in "OT" or (values.dtype.kind == "U" and values is not given):
        items = np.asarray(given, object).ravel().tolist()
        if len({isinstance(item, str) for item in items if not _is_ignored(item)}) > 1:
            raise InputError("the labels mix strings with other values; −100 marks one to skip")
        return np.array(items).reshape(values.shape) if np.ndim(items) == 1 else values
    return values


def _is_ignored(item: Any) -> bool:
    return isinstance(item, int | np.integer) and item == IGNORED_LABEL


def _weights(given: Any) -> Tensor | None:
    if given is None:
        return None
    try:
        return torch.from_numpy(np.array(given, np.float64))
    except (TypeError, ValueError):
        raise InputError("sample_weight takes a number for each sample or each target") from None
