"""The weights that make the watched activations, so that a server can tell models apart."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import compress, groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from eigenstream.core.linalg.precision import isolated
from eigenstream.core.model_mark import SAMPLES, same_weights, sampled
from eigenstream.proto import service_pb2 as pb


class WatchedWeights:
    """Samples the weights of each watched module, and of all that the model lists before it.

    Later ones are left out, since workers may put heads of their own on one backbone. But the
    block that holds a watched module counts whole, as its parts need not run in the order listed.
    """

    def __init__(self, modules: Mapping[str, nn.Module], places: Iterable[tuple[str, str]]) -> None:
        """A place is a module's name, with "input" or "output". It waits for the device."""
        weights: list[Tensor | None] = []
        ends: dict[tuple[str, str], int] = {}
        idle = _idle_adapters(modules)
        for name, module in modules.items():
            ends[name, "input"] = len(weights)
            if idle.isdisjoint(around := _around(name)):
                weights += _in_use(name, module, idle)
            for each in around:  # it and those around it reach at least this far
                ends[each, "output"] = len(weights)
        depths = {f"{name}:{on}": ends[_reach(name, on, modules)] for name, on in places}
        whole = [
            weight if _is_whole(weight) else None for weight in weights[: max(depths.values())]
        ]
        readable = [weight for weight in whole if weight is not None]
        sizes = [0 if weight is None else weight.numel() for weight in whole]
        samples = torch.zeros(len(sizes), SAMPLES, device="cpu", dtype=torch.float32)
        samples[[size > 0 for size in sizes]] = found = _sampled(readable)
        self._mark = pb.ModelMark(sizes=sizes, samples=samples.flatten().tolist(), depths=depths)
        # Only a parameter shows training: a batch norm's statistics move with the rows alone.
        learned = [isinstance(weight, nn.Parameter) for weight in readable]
        self._learned = [*compress(readable, learned)]
        self._samples, self._writes = found[learned], self._count_writes()

    @property
    def mark(self) -> pb.ModelMark:
        """Of the weights as they first were. It is another object once they have changed."""
        if not self._mark.training and self._count_writes() != self._writes:
            self._note_training()
        return self._mark

    def look_again(self) -> None:
        """Notice writes that torch does not count, as through `.data`. It waits for the device."""
        whole = [*map(_is_whole, self._learned)]  # FSDP frees what it gathered for the forward
        now = _sampled(compress(self._learned, whole))
        if not self._mark.training and not same_weights(now, self._samples[whole]):
            self._note_training()

    def _note_training(self) -> None:
        mark = pb.ModelMark(training=True)
        mark.MergeFrom(self._mark)
        self._mark = mark

    def _count_writes(self) -> int:
        return sum(weight._version for weight in self._learned if not weight.is_inference())


def _around(name: str) -> list[str]:
    """The names of the modules that hold this one, from the model down to itself."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _reach(name: str, on: str, modules: Mapping[str, nn.Module]) -> tuple[str, str]:
    """The end of the block that holds a place, if it is inside one, and else the place."""
    for holder, block in pairwise(_around(name)[:-1]):
        if isinstance(modules[holder], nn.ModuleList):
            return block, "output"
    return name, on


def _active_adapters(module: nn.Module) -> Collection[str]:
    """Of one of PEFT's layers."""
    layer: Any = module
    return () if layer.disable_adapters else layer.active_adapters


def _idle_adapters(modules: Mapping[str, nn.Module]) -> set[str]:
    """The names of the parts of PEFT's adapters that are loaded, but not in use."""
    return {
        f"{name}.{part}.{adapter}"
        for name, module in modules.items()
        for part in getattr(type(module), "adapter_layer_names", ())
        for adapter in [*getattr(module, part, ())]
        if adapter not in _active_adapters(module)
    }


def _in_use(name: str, module: nn.Module, idle: Collection[str]) -> Iterator[Tensor | None]:
    """A module's own values. None stands for one that it has, but does not use now."""
    for key, weight in module.named_parameters(recurse=False):
        if f"{name}.{key}" not in idle:
            yield weight
    for key, statistic in module.named_buffers(recurse=False):
        if key in ("running_mean", "running_var"):
            yield None if module.training else statistic
    if hasattr(module, "lora_alpha") and isinstance(scales := getattr(module, "scaling", 0), dict):
        for adapter in filter(scales.__contains__, _active_adapters(module)):
            yield torch.tensor([float(scales[adapter])], device="cpu")


def _is_whole(weight: Tensor | None) -> bool:
    """False for one that is sharded, offloaded, quantised or not yet made."""
    if weight is None or type(weight) not in (nn.Parameter, Tensor) or weight.is_meta:
        return False
    dense = weight.layout == torch.strided and not getattr(weight, "_fsdp_flattened", False)
    held = dense and weight.numel() > 0 and weight.untyped_storage().nbytes() > 0
    return held and weight.is_floating_point()


@isolated()
def _sampled(weights: Iterable[Tensor]) -> Tensor:
    runs = groupby(weights, lambda weight: weight.device)
    parts = [torch.stack([*map(sampled, run)]).cpu() for _, run in runs]
    return torch.cat([torch.empty(0, SAMPLES, device="cpu", dtype=torch.float32), *parts])
