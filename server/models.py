"""The model that a live job's rows come from."""

from eigenstream.core.checks import at_most
from eigenstream.core.errors import ConflictError, InputError
from eigenstream.core.model_mark import SAMPLES
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.model_marks import first_difference

_MOST_MARKS = 256
_REMEDY = "use another job name or, to follow training, give a new job a half_life="


class KnownModel:
    """The first mark that came for each watched place. Once the model trains, any is accepted."""

    def __init__(self, job: str) -> None:
        self._job = job
        self.marks: list[pb.ModelMark] = []
        self.training = False

    def check(self, mark: pb.ModelMark, *, settled: bool = False) -> None:
        """`settled` is for a job in which a worker has finished. It cannot begin to train."""
        deepest = max(mark.depths.values(), default=0)
        if len(mark.samples) != SAMPLES * len(mark.sizes) or deepest > len(mark.sizes):
            raise InputError("a model's mark has too few weights or samples")
        if self.training:
            return
        if mark.training and settled and self.marks:
            raise ConflictError(
                f"job {self._job!r} has finished workers of a fixed model, and this one's weights "
                f"have changed; {_REMEDY}"
            )
        at_most("the number of sets of layers", len(self.marks) + self._is_new(mark), _MOST_MARKS)
        for known in self.marks:
            if place := first_difference(known, mark):
                raise ConflictError(
                    f"job {self._job!r} has rows from a model with other weights, at or before "
                    f"{place!r}; {_REMEDY}"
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
