"""The model that a live job's rows come from."""

import torch
from torch import Tensor

from eigenstream.core.checks import at_most
from eigenstream.core.errors import ConflictError, InputError
from eigenstream.core.model_mark import SAMPLES, same_weights
from eigenstream.proto import service_pb2 as pb

_MOST_MARKS = 256


class KnownModel:
    """The first mark that came for each watched place. Once the model trains, any is accepted."""

    def __init__(self, job: str) -> None:
        self._job = job
        self.marks: list[pb.ModelMark] = []
        self.training = False

    def check(self, mark: pb.ModelMark) -> None:
        deepest = max(mark.depths.values(), default=0)
        if len(mark.samples) != SAMPLES * len(mark.sizes) or deepest > len(mark.sizes):
            raise InputError("a model's mark has too few weights or samples")
        if self.training:
            return
        at_most("the number of sets of layers", len(self.marks) + self._is_new(mark), _MOST_MARKS)
        for known in self.marks:
            if place := _first_difference(known, mark):
                raise ConflictError(
                    f"job {self._job!r} has rows from a model with other weights, at or before "
                    f"{place.rpartition(':')[0]!r}; use another job name or, to follow training, "
                    "give a new job a half_life="
                )

    def add(self, mark: pb.ModelMark) -> None:
        """Take in a mark that has passed the check."""
        if mark.training:
            self.training, self.marks = True, [pb.ModelMark(training=True)]
        elif not self.training and self._is_new(mark):
            self.marks.append(pb.ModelMark())
            self.marks[-1].CopyFrom(mark)  # a part of a message would keep all of it alive

    def _is_new(self, mark: pb.ModelMark) -> bool:
        return bool(set(mark.depths).difference(*(known.depths for known in self.marks)))


def _first_difference(known: pb.ModelMark, given: pb.ModelMark) -> str:
    """The deepest place that both watch, if their weights differ up to there."""
    if not (places := set(known.depths) & set(given.depths)):
        return ""
    place = max(sorted(places), key=given.depths.__getitem__)
    depth = min(known.depths[place], given.depths[place])
    own, theirs = (torch.tensor(mark.sizes[:depth], device="cpu") for mark in (known, given))
    read = (own > 0) & (theirs > 0)
    if known.depths[place] != given.depths[place]:  # a sharded model may list other weights
        return place if read.all() else ""
    same = torch.equal(own[read], theirs[read])
    return (
        "" if same and same_weights(*(_samples(m, depth)[read] for m in (known, given))) else place
    )


def _samples(mark: pb.ModelMark, depth: int) -> Tensor:
    values = mark.samples[: depth * SAMPLES]
    return torch.tensor(values, dtype=torch.float32, device="cpu").view(depth, SAMPLES)
