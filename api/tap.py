"""`attach`: the subspaces of a live model's layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real

import torch
from torch import nn

from eigenstream.attachment import Attachment, Layers, layers_of
from eigenstream.core.errors import InputError
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.settings import SubspaceOptions, SubspaceSettings
from eigenstream.proto.streams import StreamSpec
from eigenstream.runtime.coordinator import Coordinator
from eigenstream.runtime.ranks import RankGroup
from eigenstream.worker.capture.layers import ActivationSite, Layer
from eigenstream.worker.capture.modules import matches
from eigenstream.worker.capture.selection import Selection
from eigenstream.worker.capture.watcher import RowSink, Sites, Watcher
from eigenstream.worker.client.feeds import Feeds

# One pass cannot know how many components a share will take, so it keeps the whole covariance.
_WIDEST_UNCAPPED = 4096


class Tap(Attachment):
    """Hooks on a model that learn its layers' subspaces. `attach` is this class.

    The hooks come off after a `with` block, or at `close()`. `result()` works before and after.

    Args:
        layers: Module names or globs, or `Layer`s for heads, fused outputs and other axes.
        rank: One for all, or a rank for each glob. A `Layer`'s own rank comes first. Below 1 it is
            a share of the variance, and takes the fewest components that hold it.
        max_rank: The most that a share may take. Layers wider than 4,096 need it.
        on: "output" or "input", for layers given by name.
        skip_first: Leave out this many tokens at the start of each sequence or packed document.
        skip_tokens: Leave out the tokens with these ids.
        loss_only: Count only the tokens whose `labels` are not −100.
        training_only: Count only forwards in training mode, with gradients on.
        mask: The model's argument that marks padding, or None to count every position.
        half_life: The rows after which a row counts half. None counts all alike for ever.
        max_age: With a server, the rows after which a silent worker stops counting.
        server: HOST:PORT. Without one, everything stays in this process.
        job: The name that this run's workers share on the server.
        worker: This worker's name there. By default it is new, or the one in a loaded state. If
            another run has the name, this one gets a suffix.
        pool_ranks: Whether `result()` is a collective call over all ranks, where there are any.
        timeout: Seconds that `result()` waits for the server or the other ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Layers,
        rank: float | Mapping[str, float] | None = None,
        *,
        max_rank: int | None = None,
        on: str = "output",
        skip_first: int = 0,
        skip_tokens: Sequence[int] = (),
        loss_only: bool = False,
        training_only: bool = False,
        mask: str | None = "attention_mask",
        center: bool = True,
        method: str = "auto",
        half_life: float | None = None,
        max_age: float | None = None,
        server: str | None = None,
        job: str | None = None,
        worker: str | None = None,
        pool_ranks: bool = True,
        timeout: float = 180.0,
    ) -> None:
        chosen = layers_of(layers, on)
        if rank is None and any(layer.rank is None for layer in chosen):
            raise InputError("attach needs rank=, or a rank in every Layer")
        every = [*(rank.values() if isinstance(rank, Mapping) else [rank]), max_rank]
        for each in [*every, *(layer.rank for layer in chosen)]:
            _check_rank(each)
        selection = Selection(skip_first, skip_tokens, loss_only, training_only, mask)
        self._rank, self._max_rank = rank, max_rank
        self._options = SubspaceOptions(
            1, None, method, center, half_life=half_life, max_age=max_age
        )
        forgets = half_life is not None or max_age is not None
        super().__init__(RankGroup(pool_ranks, timeout), server, job, worker, forgets=forgets)
        self._watcher = Watcher(model, chosen, self._open, selection)

    def _begin(self, coordinator: Coordinator) -> None:
        super()._begin(coordinator)
        self._feeds = Feeds()

    def _settle(self) -> None:
        self._feeds.settle()

    def _restored(self, name: str, settings: object) -> SummaryRule:
        if not isinstance(settings, SubspaceSettings):
            raise InputError("this state holds probes, and not the subspaces of attach")
        return SummaryRule(settings)

    def _open(self, sites: Sites, layer: Layer, dtype: torch.dtype) -> RowSink:
        specs = [self._spec(name, site, layer, dtype) for name, site in sites.items()]
        return self._feeds.sink([self._open_stream(spec) for spec in specs])

    def _spec(
        self, name: str, site: ActivationSite, layer: Layer, dtype: torch.dtype
    ) -> StreamSpec:
        try:
            options = self._options_for(self._rank_of(site, layer), width := site.stop - site.start)
            method = SummaryRule(options.resolve(width, dtype))
        except InputError as error:
            raise type(error)(f"{name!r}: {error}") from None
        return StreamSpec(name, method, site.describe())

    def _options_for(self, rank: float, width: int) -> SubspaceOptions:
        if rank >= 1:
            return replace(self._options, rank=int(rank))
        if self._max_rank is None and width > _WIDEST_UNCAPPED:
            raise InputError(f"at width {width}, a share of the variance needs max_rank=")
        return replace(self._options, rank=int(self._max_rank or width), share=float(rank))

    def _rank_of(self, site: ActivationSite, layer: Layer) -> float:
        rank = self._rank if layer.rank is None else layer.rank
        if isinstance(rank, Mapping):
            modules = self._watcher.modules
            fitting = (k for glob, k in rank.items() if matches(glob, site.module, modules))
            rank = next(fitting, None)
        if rank is None:
            raise InputError("no glob in rank= matches it")
        return rank


def _check_rank(rank: object) -> None:
    usable = isinstance(rank, Real) and (0 < (k := float(rank)) < 1 or (k > 0 and k.is_integer()))
    if rank is not None and not usable:
        raise InputError(f"a rank is a whole number or a share below 1, not {rank!r}")


attach = Tap
