"""`MemoryCorrection`: keeps a model's output layer at the pooled answer, beside any optimiser."""

import hashlib
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from eigenstream.core.errors import IncompleteError, InputError
from eigenstream.core.heads.accumulator import SelectedMemory
from eigenstream.core.heads.adapter import best_adapter, corrected_layer
from eigenstream.core.heads.ridge import Excitation
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.solver import LiveHead
from eigenstream.core.heads.targets import Classes, Targets, check_batch
from eigenstream.core.linalg.gram_schmidt import correct
from eigenstream.core.linalg.precision import isolated
from eigenstream.head_worker import HeadWorker
from eigenstream.runtime.local import LocalCoordinator
from eigenstream.runtime.ranks import ALONE, RankGroup
from eigenstream.runtime.server import ServerCoordinator
from eigenstream.store.results import Result
from eigenstream.worker.capture.hooks import Hooks, eagerly, recomputing
from eigenstream.worker.capture.layers import tensor_in
from eigenstream.worker.client.uplink import BRISK

IGNORED = -100  # the label that torch's own losses skip


class MemoryCorrection:
    """Call `step(targets)` after the optimiser's step.

    It remembers the layer's latest input with those targets, and corrects the layer in every
    direction that the memory has excited. At the default gain the correction is whole, so no
    learning rate can swamp it.

    Args:
        head: The output layer.
        adapter: The (down, up) layers of a low-rank adapter on a frozen `head`, to correct instead.
        scale: The factor on that adapter's output.
        loss: "cross-entropy" or "squared". By default, the first for integer targets.
        gain: The share of the error that a step removes, between 0 and 2.
        ridge, memory, half_life: As for `MemoryClassifier`.
        max_age: With a server, the rows after which a silent worker stops counting.
        backbone: The module that makes the features. Its weights identify them.
        refresh: With the selected memory, pass its samples through `backbone` every so many steps.
        server, job, stream: Pool with other workers, through a server.
        pool_ranks: Ranks share their head, which needs a server. False gives each its own.
    """

    def __init__(
        self,
        head: nn.Linear,
        *,
        adapter: tuple[nn.Linear, nn.Linear] | None = None,
        scale: float = 1.0,
        loss: str | None = None,
        gain: float = 1.0,
        ridge: float | None = None,
        memory: str = "condensed",
        half_life: float | None = None,
        max_age: float | None = None,
        backbone: nn.Module | None = None,
        refresh: int | None = None,
        server: str | None = None,
        job: str | None = None,
        stream: str = "data",
        pool_ranks: bool = True,
    ) -> None:
        if refresh is not None and (memory != "selected" or backbone is None or refresh < 1):
            raise InputError(
                "refresh is a number of steps, and needs memory='selected' and backbone="
            )
        if not 0 < gain < 2:
            raise InputError(f"the gain must lie between 0 and 2, not {gain}")
        if server is None and RankGroup(pool_ranks, 0).place[1] > 1:
            raise InputError("each rank would learn its own head; pass server= or pool_ranks=False")
        self._head, self._adapter, self._scale, self._loss = head, adapter, scale, loss
        self._backbone, self._refresh, self._stream = backbone, refresh, stream
        self._gain, self._tracking = gain, bool(half_life or refresh)
        self._settings = HeadSettings(
            width=head.in_features,
            loss=loss or "squared",
            memory=memory,
            ridge=ridge,
            intercept=head.bias is not None,
            source="" if self._tracking or backbone is None else _fingerprint(backbone),
            half_life=half_life,
            max_age=max_age,
        )
        self._versions = _versions(backbone)
        self._coordinator = (
            ServerCoordinator(ALONE, server, job, BRISK) if server else LocalCoordinator()
        )
        self._worker: HeadWorker | None = None
        self._features: Tensor | None = None
        self._inputs: Tensor | None = None  # of the selected samples
        self._moving, self._steps = False, 0
        self._best: tuple[LiveHead, Tensor, Tensor] | None = None
        self._hooks = Hooks()
        self._hooks.add(head, "input", eagerly(self._see))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._hooks.remove()
        if self._worker:
            self._worker.stream.publish()
        self._coordinator.close()

    def step(self, targets: Tensor, inputs: Tensor | None = None) -> None:
        """`inputs`, the batch that went into the backbone, is needed only with `refresh`."""
        if (features := self._features) is None:
            raise InputError(
                "step() needs a forward of the head, with gradients on, since the last"
            )
        self._check_backbone()
        if self._refresh and (inputs is None or len(inputs) != len(features)):
            raise InputError("with refresh, step() needs inputs=, one for each row of features")
        features, wanted, inputs = self._examples(features, targets.detach(), inputs)
        worker = self._worker = self._worker or self._open(features, wanted)
        worker.observe(features, wanted)
        self._features, self._steps = None, self._steps + 1
        if self._refresh and inputs is not None and isinstance(worker.memory, SelectedMemory):
            self._keep_inputs(worker, worker.memory, inputs.detach())
        self._correct(worker.live(fresh=False), self._gain)

    def flush(self, timeout: float = 180.0) -> None:
        """Correct the layer for every row so far: a step may leave the newest for later."""
        self._coordinator.timeout = timeout
        if self._worker:
            self._correct(self._worker.live(fresh=True), 1.0)

    def result(self, timeout: float = 180.0) -> Result:
        """The learned head, after a `flush`."""
        self.flush(timeout)
        if not self._worker or not (live := self._worker.stream.live):
            raise IncompleteError("the memory has no rows yet")
        return Result({self._stream: live.head.to_cpu()})

    def _see(self, given: Any) -> None:
        if torch.is_grad_enabled() and not recomputing():
            features = tensor_in(given, 0, "the head")
            self._features = features.detach().reshape(-1, features.shape[-1])
            self._moving = features.requires_grad

    def _check_backbone(self) -> None:
        if self._tracking:
            return
        changed = self._backbone is not None and _versions(self._backbone) != self._versions
        other = changed and self._backbone and _fingerprint(self._backbone) != self._settings.source
        if self._moving or other:
            raise InputError(
                "the backbone is changing, so the memory would mix features from different ones; "
                "freeze it, or follow it with half_life= or refresh="
            )
        self._versions = _versions(self._backbone) if changed else self._versions

    def _examples(
        self, features: Tensor, targets: Tensor, inputs: Tensor | None
    ) -> tuple[Tensor, Targets, Tensor | None]:
        outputs = self._head.out_features
        if targets.is_floating_point():
            wanted = targets.reshape(-1, targets.shape[-1] if outputs > 1 and targets.ndim else 1)
            if wanted.shape[1] != outputs:
                raise InputError(
                    f"the targets have width {wanted.shape[1]}, but the head has {outputs}"
                )
            return features, wanted, inputs
        index = targets.flatten().long()
        if len(index) == len(features) and not (counted := index != IGNORED).all():
            index, features = index[counted], features[counted.to(features.device)]
            inputs = None if inputs is None else inputs[counted.to(inputs.device)]
        if outputs < 2 or ((index < 0) | (index >= outputs)).any():
            raise InputError(f"integer targets must be classes of a head with {outputs} outputs")
        return features, Classes(tuple(range(outputs)), index), inputs

    def _open(self, features: Tensor, targets: Targets) -> HeadWorker:
        """The first batch settles whether this is a classifier, unless it is refused."""
        labelled = isinstance(targets, Classes)
        softmax = labelled and self._settings.memory == "condensed"
        settings = replace(
            self._settings,
            outputs=0 if labelled else self._head.out_features,
            loss=self._loss or ("cross-entropy" if softmax else "squared"),
        )
        check_batch(features, targets, settings)
        return HeadWorker(self._coordinator, self._stream, settings)

    def _keep_inputs(self, worker: HeadWorker, memory: SelectedMemory, inputs: Tensor) -> None:
        known = inputs if self._inputs is None else torch.cat([self._inputs.to(inputs), inputs])
        self._inputs = known[memory.picked.to(known.device)]
        if self._backbone and self._refresh and self._steps % self._refresh == 0:
            modes = [(module, module.training) for module in self._backbone.modules()]
            try:
                with torch.no_grad():
                    memory.refresh(self._backbone.eval()(self._inputs))
                worker.stream.publish()
            finally:
                for module, training in modes:
                    module.training = training

    @isolated()
    def _correct(self, live: LiveHead | None, gain: float) -> None:
        if live is None or live.excitation is None:
            return
        layer, device = self._head, live.head.weight.device
        weight = layer.weight.to(device, torch.float64)
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.to(weight)
        if self._adapter:
            self._correct_adapter(*self._adapter, weight, bias, live, live.excitation, gain)
            return
        weight, bias = corrected_layer(weight, bias, live.head, live.excitation, gain)
        layer.weight.copy_(weight)
        if layer.bias is not None:
            layer.bias.copy_(bias)

    def _correct_adapter(
        self,
        down: nn.Linear,
        up: nn.Linear,
        weight: Tensor,
        bias: Tensor,
        live: LiveHead,
        excitation: Excitation,
        gain: float,
    ) -> None:
        if self._best is None or self._best[0] is not live:
            logits = self._worker is not None and self._worker.settings.loss != "squared"
            rank = down.out_features
            best = best_adapter(weight, bias, live.head, excitation, rank, logits=logits)
            self._best = live, *best
        _, outward, inward = self._best
        present = outward.T @ up.weight.to(weight) @ down.weight.to(weight)
        basis = excitation.basis
        down.weight.copy_(correct(present, basis, basis @ inward.T / self._scale, gain))
        up.weight.copy_(outward)


def _versions(backbone: nn.Module | None) -> list[int]:
    """torch counts the writes to each tensor, which shows cheaply that nothing has changed."""
    tensors = [*backbone.parameters(), *backbone.buffers()] if backbone else []
    return [tensor._version for tensor in tensors]


def _fingerprint(backbone: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in (*backbone.parameters(), *backbone.buffers()):
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
