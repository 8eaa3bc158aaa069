"""The weights that make the watched activations, so that a server can tell models apart."""

from collections.abc import Iterable, Mapping
from itertools import groupby

import torch
from torch import Tensor, nn

from eigenstream.core.linalg.precision import isolated
from eigenstream.core.model_mark import SAMPLES, same_weights, sampled
from eigenstream.proto import service_pb2 as pb


class WatchedWeights:
    """Samples the weights of each watched module, and of all that the model lists before it.

    Later ones are left out, since workers may put heads of their own on one backbone.
    """

    def __init__(self, modules: Mapping[str, nn.Module], places: Iterable[tuple[str, str]]) -> None:
        """A place is a module's name, with "input" or "output". It waits for the device."""
        weights: list[Tensor] = []
        ends: dict[tuple[str, str], int] = {}
        for name, module in modules.items():
            ends[name, "input"] = len(weights)
            weights += module.parameters(recurse=False)
            parts = name.split(".")
            for depth in range(len(parts) + 1):  # it and those around it reach at least this far
                ends[".".join(parts[:depth]), "output"] = len(weights)
        depths = {f"{name}:{on}": ends[name, on] for name, on in places}
        weights = weights[: max(depths.values())]
        self._readable = [weight for weight in weights if _is_whole(weight)]
        self._samples, self._writes = _sampled(self._readable), self._count_writes()
        sizes = [weight.numel() * _is_whole(weight) for weight in weights]
        samples = torch.zeros(len(sizes), SAMPLES, device="cpu", dtype=torch.float32)
        samples[[size > 0 for size in sizes]] = self._samples
        self._mark = pb.ModelMark(sizes=sizes, samples=samples.flatten().tolist(), depths=depths)

    @property
    def mark(self) -> pb.ModelMark:
        """Of the weights as they first were. It is another object once they have changed."""
        if not self._mark.training and self._count_writes() != self._writes:
            self._note_training()
        return self._mark

    def look_again(self) -> None:
        """Notice writes that torch does not count, as through `.data`. It waits for the device."""
        readable = not self._mark.training and all(map(_is_whole, self._readable))
        if readable and not same_weights(_sampled(self._readable), self._samples):
            self._note_training()

    def _note_training(self) -> None:
        mark = pb.ModelMark(training=True)
        mark.MergeFrom(self._mark)
        self._mark = mark

    def _count_writes(self) -> int:
        return sum(weight._version for weight in self._readable if not weight.is_inference())


def _is_whole(weight: Tensor) -> bool:
    """False for one that is sharded, offloaded, quantised or not yet made."""
    plain = type(weight) is nn.Parameter and not getattr(weight, "_fsdp_flattened", False)
    dense = plain and weight.layout == torch.strided and not weight.is_meta
    return dense and weight.is_floating_point() and weight.numel() > 0


@isolated()
def _sampled(weights: Iterable[Tensor]) -> Tensor:
    runs = groupby(weights, lambda weight: weight.device)
    parts = [torch.stack([*map(sampled, run)]).cpu() for _, run in runs]
    return torch.cat([torch.empty(0, SAMPLES, device="cpu", dtype=torch.float32), *parts])
