"""Comparing the marks of two models."""

import torch
from torch import Tensor

from eigenstream.core.model_mark import SAMPLES, same_weights
from eigenstream.proto import service_pb2 as pb


def first_difference(known: pb.ModelMark, given: pb.ModelMark) -> str:
    """The module at the deepest place that both watch, if their weights differ up to there."""
    if not (places := set(known.depths) & set(given.depths)):
        return ""
    place = max(sorted(places), key=given.depths.__getitem__)
    name, depth = (
        place.rpartition(":")[0] or "the model",
        min(known.depths[place], given.depths[place]),
    )
    own, theirs = (torch.tensor(mark.sizes[:depth], device="cpu") for mark in (known, given))
    read = (own > 0) & (theirs > 0)
    if known.depths[place] != given.depths[place]:  # a flattened model lists other weights
        return name if own.any() and theirs.any() else ""
    same = torch.equal(own[read], theirs[read])
    return (
        "" if same and same_weights(*(_samples(m, depth)[read] for m in (known, given))) else name
    )


def _samples(mark: pb.ModelMark, depth: int) -> Tensor:
    values = mark.samples[: depth * SAMPLES]
    return torch.tensor(values, dtype=torch.float32, device="cpu").view(depth, SAMPLES)
