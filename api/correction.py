"""`MemoryCorrection`: keeps a model's output layer at the pooled answer, beside any optimiser."""

import hashlib
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from eigenstream.core.accumulator import Batch
from eigenstream.core.devices import mapped
from eigenstream.core.errors import IncompleteError, InputError
from eigenstream.core.heads.accumulators.selected import SelectedMemory
from eigenstream.core.heads.adapter import Adapter, best_adapter, corrected_layer
from eigenstream.core.heads.batches import check_batch, surely_finite
from eigenstream.core.heads.excitation import Excitation
from eigenstream.core.heads.live import LiveHead
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import IGNORED_LABEL, Classes
from eigenstream.core.linalg.gram_schmidt import correct
from eigenstream.core.linalg.precision import isolated
from eigenstream.core.transfers import to_device, to_host
from eigenstream.head_worker import HeadWorker
from eigenstream.runtime.local import LocalCoordinator
from eigenstream.runtime.ranks import ALONE, RankGroup
from eigenstream.runtime.server import ServerCoordinator
from eigenstream.store.results import Result
from eigenstream.worker.capture.hooks import Hooks, eagerly, recomputing
from eigenstream.worker.capture.layers import tensor_in
from eigenstream.worker.client.uplink import BRISK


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
            private=server is not None,
        )
        self._versions = _versions(backbone)
        self._coordinator = (
            ServerCoordinator(ALONE, server, job, BRISK) if server else LocalCoordinator()
        )
        self._worker: HeadWorker | None = None
        self._features: Tensor | None = None
        self._inputs: Tensor | None = None  # of the selected samples
        self._moving, self._steps = False, 0
        self._best: tuple[LiveHead, Adapter] | None = None
        self._placed: tuple[Excitation, Excitation] | None = None  # and its copy beside the layer
        self._hooks = Hooks()
        self._hooks.add(head, "input", eagerly(self._see))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(flush=kind is None)

    def close(self, *, flush: bool = True) -> None:
        self._hooks.remove()
        if self._worker:
            self._worker.stream.publish()
        self._coordinator.close(flush=flush)

    def step(self, targets: Tensor, inputs: Tensor | None = None) -> None:
        """`inputs`, the batch that went into the backbone, is needed only with `refresh`."""
        if (features := self._features) is None:
            raise InputError(
                "step() needs a forward of the head, with gradients on, since the last"
            )
        self._check_backbone()
        if self._refresh and (inputs is None or len(inputs) != len(features)):
            raise InputError("with refresh, step() needs inputs=, one for each row of features")
        batch, inputs = self._examples(features, targets.detach(), inputs)
        worker = self._worker = self._worker or self._open(batch)
        worker.observe(batch)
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
        if not self._worker or not (head := self._worker.answer()):
            raise IncompleteError("the memory has no rows yet")
        return Result({self._stream: head.to_cpu()})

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
    ) -> tuple[Batch, Tensor | None]:
        outputs = self._head.out_features
        if targets.is_floating_point():
            wanted = targets.reshape(-1, targets.shape[-1] if outputs > 1 and targets.ndim else 1)
            if wanted.shape[1] != outputs:
                raise InputError(
                    f"the targets have width {wanted.shape[1]}, but the head has {outputs}"
                )
            return Batch(features, wanted), inputs
        # One wait brings both the labels and the check of the features.
        index = to_device(targets.flatten().long(), features.device)
        index, finite = to_host((index, surely_finite(features)))
        if len(index) == len(features) and (index == IGNORED_LABEL).any():
            kept = (index != IGNORED_LABEL).nonzero()[:, 0]
            index, finite, features = index[kept], finite[kept], _rows(features, kept)
            inputs = None if inputs is None else _rows(inputs, kept)
        if outputs < 2 or ((index < 0) | (index >= outputs)).any():
            raise InputError(f"integer targets must be classes of a head with {outputs} outputs")
        classes = Classes(tuple(range(outputs)), index)
        return Batch(features, classes, finite=bool(finite.all())), inputs

    def _open(self, batch: Batch) -> HeadWorker:
        """The first batch settles whether this is a classifier, unless it is refused."""
        labelled = isinstance(batch.targets, Classes)
        softmax = labelled and self._settings.memory == "condensed"
        settings = replace(
            self._settings,
            outputs=0 if labelled else self._head.out_features,
            loss=self._loss or ("cross-entropy" if softmax else "squared"),
        )
        check_batch(batch, settings)
        return HeadWorker(self._coordinator, self._stream, settings)

    def _keep_inputs(self, worker: HeadWorker, memory: SelectedMemory, inputs: Tensor) -> None:
        known = inputs if self._inputs is None else torch.cat([self._inputs.to(inputs), inputs])
        self._inputs = _rows(known, memory.picked)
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
        layer, weight = self._head, self._head.weight.double()
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.to(weight)
        excitation = self._beside_the_layer(live.excitation)
        if self._adapter:
            self._correct_adapter(*self._adapter, weight, bias, live, excitation, gain)
            return
        weight, bias = corrected_layer(weight, bias, _beside(live.head, weight), excitation, gain)
        layer.weight.copy_(weight)
        if layer.bias is not None:
            layer.bias.copy_(bias)

    def _beside_the_layer(self, excitation: Excitation) -> Excitation:
        """A server's excitation arrives on the CPU. It is large, so it is copied only once."""
        known, placed = self._placed or (None, excitation)
        placed = _beside(placed if known is excitation else excitation, self._head.weight)
        self._placed = excitation, placed
        return placed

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
        known, best = self._best or (None, None)
        best = _beside(best, weight) if known and known.excitation is live.excitation else None
        if best is None or known is not live:
            logits = self._worker is not None and self._worker.settings.loss != "squared"
            rank, head = down.out_features, _beside(live.head, weight)
            best = best_adapter(weight, bias, head, excitation, rank, logits=logits, earlier=best)
        self._best, basis = (live, best), excitation.basis
        present = best.up.T @ up.weight.to(weight) @ down.weight.to(weight)
        down.weight.copy_(correct(present, basis, basis @ best.down.T / self._scale, gain))
        up.weight.copy_(best.up)


def _rows(values: Tensor, index: Tensor) -> Tensor:
    return values[to_device(index, values.device)]


def _beside[Value](value: Value, tensor: Tensor) -> Value:
    """The value with its tensors on another tensor's device."""
    placed: Value = mapped(value, partial(to_device, device=tensor.device))
    return placed


def _versions(backbone: nn.Module | None) -> list[int]:
    """torch counts the writes to each tensor, which shows cheaply that nothing has changed."""
    tensors = [*backbone.parameters(), *backbone.buffers()] if backbone else []
    return [tensor._version for tensor in tensors]


def _fingerprint(backbone: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in (*backbone.parameters(), *backbone.buffers()):
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
