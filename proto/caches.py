"""What a slot holds of one stream, and its encoding. Decoding checks everything."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.heads.cross_entropy import HeadGradient
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.result import Label
from eigenstream.core.subspace.gradient import Gradient
from eigenstream.core.subspace.settings import MAX_OUTPUTS, HeadSettings, Settings, at_most
from eigenstream.core.subspace.summary import Summary
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto import tensors

_MAX_COUNT = 2**50  # so that the counts of every slot add up within 64 bits


@dataclass(frozen=True)
class Cache:
    memory: Memory | None = None  # for a subspace, a summary with no labels
    clock: int = 0
    gradient: Gradient | HeadGradient | None = None
    codes: Summary | None = None

    @property
    def count(self) -> int:
        return self.memory.summary.count if self.memory else 0

    def updated(self, new: Cache) -> Cache:
        memory, clock = (new.memory, new.clock) if new.memory else (self.memory, self.clock)
        return Cache(memory, clock, new.gradient or self.gradient, new.codes or self.codes)

    def to(self, device: torch.device) -> Cache:
        memory, gradient = self.memory, self.gradient
        if memory is not None:
            samples = None if memory.samples is None else memory.samples.to(device)
            memory = Memory(memory.summary.to(device), memory.labels, samples)
        if isinstance(gradient, Gradient):
            gradient = replace(gradient, matrix=gradient.matrix.to(device))
        return replace(self, memory=memory, gradient=gradient)

    @property
    def nbytes(self) -> int:
        held = [self.memory, self.memory and self.memory.summary, self.gradient, self.codes]
        values = (value for part in held if part for value in vars(part).values())
        return sum(value.nbytes for value in values if isinstance(value, Tensor))


def write_labels(message: pb.Labels, labels: tuple[Label, ...]) -> None:
    message.texts.extend(label for label in labels if isinstance(label, str))
    message.numbers.extend(label for label in labels if not isinstance(label, str))


def read_labels(message: pb.Labels) -> tuple[Label, ...]:
    at_most("the number of classes", len(message.numbers) + len(message.texts), MAX_OUTPUTS)
    labels: tuple[Label, ...] = (*message.numbers, *message.texts)
    if (message.numbers and message.texts) or len(set(labels)) < len(labels):
        raise InputError("the labels repeat, or mix strings and numbers")
    return labels


def write_cache(message: pb.Cache, stream: str, cache: Cache) -> None:
    message.stream = stream
    if memory := cache.memory:
        message.clock = cache.clock
        summary = memory.summary
        if isinstance(cache.gradient, Gradient):  # one batch's worth has no use for a wider mean
            summary = replace(summary, mean=summary.mean.to(cache.gradient.matrix.dtype))
        _write_summary(message.summary, summary)
        if memory.labels:
            write_labels(message.labels, memory.labels)
        if memory.samples is not None:
            tensors.write(message.samples, memory.samples)
    if gradient := cache.gradient:
        message.gradient.count = gradient.count
        tensors.write(message.gradient.matrix, gradient.matrix)
        if isinstance(gradient, HeadGradient):
            message.gradient.loss = gradient.loss
            tensors.write(message.gradient.anchor, gradient.anchor)
            write_labels(message.gradient.labels, gradient.labels)
    if cache.codes:
        _write_summary(message.codes, cache.codes)


def read_cache(message: pb.Cache, settings: Settings) -> Cache:
    at_most("a cache's clock", message.clock, _MAX_COUNT << 12)
    codes = None
    if message.HasField("codes"):
        if isinstance(settings, HeadSettings):
            raise InputError("a head has no codes to measure")
        codes = _read_summary(message.codes, settings.rank, None)
    memory = _read_memory(message, settings) if message.HasField("summary") else None
    gradient = _read_gradient(message.gradient, settings) if message.HasField("gradient") else None
    return Cache(memory, message.clock, gradient, codes)


def _read_memory(message: pb.Cache, settings: Settings) -> Memory:
    if not isinstance(settings, HeadSettings):
        rows = None if settings.exact else settings.size
        return Memory(_read_summary(message.summary, settings.width, rows))
    labels = read_labels(message.labels)
    if bool(labels) == bool(settings.outputs) and (labels or message.summary.count):
        raise InputError("a classifier's memory needs labels, and a regressor's has none")
    width = settings.width + settings.outputs + len(labels)
    if settings.memory == "condensed":
        return Memory(_read_summary(message.summary, width, None), labels)
    samples = None
    if message.summary.count:
        samples = tensors.read(
            message.samples, "the sample matrix", range(settings.width + 2), width
        ).double()
    return Memory(_read_summary(message.summary, width, 0), labels, samples)


def _read_gradient(message: pb.Gradient, settings: Settings) -> Gradient | HeadGradient:
    at_most("a gradient's count", message.count, _MAX_COUNT)
    if not isinstance(settings, HeadSettings):
        if settings.rule != "plain":
            raise InputError("the summary rule takes no gradient")
        matrix = tensors.read(message.matrix, "the gradient", settings.rank, settings.width)
        return Gradient(message.count, matrix.to(settings.dtype))
    if settings.loss != "cross-entropy" or not 0 <= message.loss < 1e300:
        raise InputError("a head's gradient needs cross-entropy, and a finite loss")
    labels = read_labels(message.labels)
    shape = len(labels), settings.width + 1
    anchor = tensors.read(message.anchor, "the gradient's anchor", *shape)
    matrix = tensors.read(message.matrix, "the gradient", *shape)
    return HeadGradient(labels, anchor, matrix, message.count, message.loss)


def _write_summary(message: pb.Summary, summary: Summary) -> None:
    message.count, message.weight, message.variance = (
        summary.count,
        summary.weight,
        summary.variance,
    )
    tensors.write(message.mean, summary.mean)
    (tensors.write_symmetric if summary.dense else tensors.write)(message.matrix, summary.matrix)


def _read_summary(message: pb.Summary, width: int, rows: int | None) -> Summary:
    """`rows` bounds a sketch's height. None allows an exact summary, in either form."""
    count, weight, variance = message.count, message.weight, message.variance
    at_most("a summary's count", count, _MAX_COUNT)
    if not (0 <= weight <= count * (1 + 1e-9) and 0 <= variance < 1e290):
        raise InputError(f"a summary of {count} rows has weight {weight} and variance {variance}")
    mean = tensors.read(message.mean, "the mean", width).double()
    if rows is None and len(message.matrix.shape) == 1:
        matrix = tensors.read_symmetric(message.matrix, "the covariance", width)
        return Summary(count, weight, mean, variance, matrix, dense=True)
    height = range(1 + (width if rows is None else rows))
    return Summary(
        count, weight, mean, variance, tensors.read(message.matrix, "the matrix", height, width)
    )
