"""Merging the statistics of fits that were made apart, on different rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.checks import listed
from eigenstream.core.concealing import concealed
from eigenstream.core.devices import CPU, moved
from eigenstream.core.errors import InputError
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.method import HeadMethod
from eigenstream.core.heads.settings import HeadSettings, class_weight_of
from eigenstream.core.heads.targets import Label, united
from eigenstream.core.heads.validation.repeats import crowding_in
from eigenstream.core.heads.validation.sample import SIZE, merged
from eigenstream.core.linalg.precision import isolated
from eigenstream.core.method import Contribution, StreamState
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.settings import FEW_ROWS, MAX_EXACT_WIDTH, MAX_RANK, SubspaceSettings
from eigenstream.core.subspace.summary import Summary, pool
from eigenstream.core.subspace.truncation import truncated

_ROOM = 4  # times a sketch's height, that the parts may fill before the last of them has come
# What two parts must agree in, by the name that a refusal gives it.
_SHARED = {
    "width": "width",
    "center": "centring",
    "outputs": "their number of targets",
    "intercept": "having an intercept",
    "source": "the basis in front of the head",
    "class_weight": "class weights",
}


def check_mergeable(settings: SubspaceSettings | HeadSettings) -> None:
    """Refuse a kind of fit whose statistics do not add up to those of one fit."""
    if settings.half_life:
        raise InputError("a fit with a half-life cannot be merged: its rows have no common clock")
    if isinstance(settings, SubspaceSettings):
        if settings.rule == "plain":
            raise InputError("a fit by the plain rule cannot be merged: it keeps no summary")
    elif settings.loss != "squared":
        raise InputError("a cross-entropy head cannot be merged: it needs all its rows again")
    elif settings.memory != "condensed":
        raise InputError("a head with the selected memory cannot be merged: it keeps raw rows")


def unlike_names(own: Sequence[Label], theirs: Sequence[Label]) -> str:
    """Words for how two lists of names differ, if they do and neither is empty."""
    if not (own and theirs) or tuple(own) == tuple(theirs):
        return ""
    ours, others = (sorted(map(str, {*a} - {*b})) for a, b in ((own, theirs), (theirs, own)))
    if ours and others:
        return f"one has {listed(ours)}, and the other {listed(others)}"
    return (
        f"only one has {listed(ours or others)}" if ours or others else "they are in another order"
    )


def for_merging(settings: SubspaceSettings) -> SubspaceSettings:
    """With a sketch that is tall enough, or else the covariance, if that then costs no more."""
    height = _height(settings)
    cheap = settings.method == "auto" and settings.width <= min(4 * height, MAX_EXACT_WIDTH)
    exact = settings.exact or cheap
    return replace(settings, exact=exact, height=0 if exact else height)


@dataclass(frozen=True)
class Part:
    """One stream's settings, and the statistics of some rows: a `Summary`, or a head's `Memory`."""

    settings: Any
    statistics: Any

    @property
    def is_head(self) -> bool:
        return isinstance(self.settings, HeadSettings)

    @property
    def summary(self) -> Summary:
        found: Summary = self.statistics.summary if self.is_head else self.statistics
        return found

    @property
    def pooled(self) -> Summary:
        """`summary`, with any classes that are kept apart."""
        if not self.is_head:
            return self.summary
        found: Summary = self.statistics.joined([1.0] * len(self.statistics.by_class))
        return found

    @property
    def task(self) -> str:
        """As `--task` spells it."""
        if self.settings.multilabel:
            return "multi-label"
        return "regress" if self.settings.outputs else "classify"

    @property
    def estimated(self) -> bool:
        """Whether a sketch has left something out, so that the variances are estimates."""
        return self.summary.lost is not None or self.summary.lower_bounds

    def difference(self, other: Part) -> str:
        """Words for what keeps the two from being merged, if anything does."""
        if self.is_head != other.is_head:
            return "kind: one is a subspace, and one a head"
        if self.is_head and self.task != other.task:
            return f"their task: {self.task} and {other.task}; fit both with the same --task"
        for key, words in _SHARED.items():
            own, theirs = (getattr(part.settings, key, None) for part in (self, other))
            if own != theirs:
                return f"{words}: {own} and {theirs}" if isinstance(own, int) else words
        labels = (*self.statistics.labels, *other.statistics.labels) if self.is_head else ()
        mixed = len({isinstance(label, str) for label in labels}) > 1
        return "their labels: one has text, and one numbers; spell them alike" if mixed else ""

    @property
    def labels(self) -> tuple[Label, ...]:
        """The classes that it has rows of, and any others that it has weights for."""
        if not self.is_head:
            return ()
        weights = () if self.settings.class_weight == "balanced" else self.settings.class_weight
        return tuple(dict.fromkeys([*self.statistics.labels, *dict(weights)]))

    def respelled(self, spelling: Mapping[Label, Label]) -> Part:
        """With other names for its classes."""
        if all(spelling[label] == label for label in self.labels):
            return self
        labels, weights = [spelling[x] for x in self.statistics.labels], self.settings.class_weight
        memory = replace(self.statistics, labels=tuple(labels)).relabelled(united(labels))
        if weights != "balanced":
            weights = class_weight_of({spelling[label]: weight for label, weight in weights})
        return Part(replace(self.settings, class_weight=weights), memory)

    def reordered(self, order: Sequence[int]) -> Part:
        """With its first columns taken from these places. It must hold no sampled rows."""
        index = torch.tensor([*order, *range(len(order), self.summary.width)], device="cpu")
        if not self.is_head:
            return Part(self.settings, _reordered(self.summary, index))
        by_class = tuple(_reordered(each, index[: each.width]) for each in self.statistics.by_class)
        summary = _reordered(self.summary, index)
        return Part(self.settings, replace(self.statistics, summary=summary, by_class=by_class))

    @isolated()
    def joined(self, other: Part) -> Part:
        """Of both parts' rows, at the lower of their ranks. `compact` then bounds its size."""
        theirs = moved(other.statistics, self.summary.mean.device)
        if self.is_head:
            return Part(self.settings, _pooled_memory([self.statistics, theirs]))
        settings = _pooled_settings(self.settings, other.settings)
        summary = pool([self.statistics, theirs], tall=True)
        if summary.dense:
            return Part(replace(settings, exact=True, height=0), summary)
        settings = Part(settings, summary)._resolved().settings
        if settings.exact and summary.height > summary.width:
            summary = replace(summary, matrix=summary.covariance(), dense=True)
        elif not settings.exact and summary.height > _ROOM * settings.height:
            summary = truncated(summary, _ROOM // 2 * settings.height)
        return Part(settings, summary)

    @isolated()
    def compact(self) -> Part:
        """No larger than one fit's statistics."""
        if self.is_head or self.settings.exact:
            return self
        summary, settings = truncated(self.statistics, self.settings.height), self.settings
        lost = None if summary.lost is None else summary.lost.to(settings.lost_dtype)
        return Part(settings, replace(summary, matrix=summary.matrix.to(settings.dtype), lost=lost))

    @isolated()
    def without_rows(self) -> Part:
        """On the CPU, with nothing of any one row that their means and covariance do not tell."""
        memory = concealed(moved(self.statistics, CPU))
        if not self.is_head:
            return Part(self.settings, memory)
        sample, crowding = memory.validation, memory.crowding
        if sample.has_rows:
            classes = len(memory.labels)
            crowding = crowding_in(sample.known(), memory.count, self.settings.width, classes)
        kept = replace(memory, validation=sample.withheld().filled(), crowding=min(crowding, SIZE))
        return Part(replace(self.settings, private=True), kept)

    def solver(self, name: str) -> Callable[[], Any]:
        """The call that gives its `Subspace` or `Head`."""
        method = HeadMethod(self.settings) if self.is_head else SummaryRule(self.settings)
        state = StreamState(name, method, {"": Contribution(self.statistics)})
        return lambda: (replace(state, live=state.step()) if self.is_head else state).solve()

    def _resolved(self) -> Part:
        """Parts that were exact for having few rows may, together, be better as a sketch."""
        settings = self.settings
        many = self.summary.count > FEW_ROWS and settings.rank <= MAX_RANK
        if not (settings.exact and settings.method == "auto" and many):
            return self
        sketch = replace(settings, exact=False, height=_height(settings))
        return replace(self, settings=for_merging(sketch))


def _height(settings: SubspaceSettings) -> int:
    """What is minor in each part may be major in their sum, and no second pass will mend that."""
    return min(
        max(6 * settings.rank, 128, 0 if settings.exact else settings.height), settings.width
    )


def _pooled_settings(own: SubspaceSettings, theirs: SubspaceSettings) -> SubspaceSettings:
    heights = [_height(each) for each in (own, theirs) if not each.exact]
    return replace(
        own,
        rank=min(own.rank, theirs.rank),
        share=own.share if (own.share, own.rank) == (theirs.share, theirs.rank) else None,
        method=own.method if own.method == theirs.method else "auto",
        float64=own.float64 or theirs.float64,
        exact=not heights,
        height=max(heights, default=0),
    )


def _reordered(summary: Summary, index: Tensor) -> Summary:
    matrix = summary.matrix[index[:, None], index] if summary.dense else summary.matrix[:, index]
    lost = None if summary.lost is None else summary.lost[:, index]
    return replace(summary, mean=summary.mean[index], matrix=matrix, lost=lost)


def _pooled_memory(memories: Sequence[Memory]) -> Memory:
    if len(given := [memory for memory in memories if memory.count]) < 2:
        return (given or memories)[0]
    labels = united(*(memory.labels for memory in memories))
    given = [memory.relabelled(labels) for memory in given]
    count = sum(memory.count for memory in given)
    by_class = tuple(map(pool, zip(*(memory.by_class for memory in given), strict=True)))
    if by_class:  # the summary then only counts
        weight = math.fsum(memory.weight for memory in given)
        summary = replace(given[0].summary, count=count, weight=weight)
    else:
        summary = pool([memory.summary for memory in given])
    sample = merged([memory.validation for memory in given], len(labels))
    crowding = sum(memory.crowding * memory.count for memory in given) / count
    return Memory(summary, labels, validation=sample, by_class=by_class, crowding=crowding)
