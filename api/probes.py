"""`probe`: a linear head on each of a live model's layers, from one pass."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch import nn

from eigenstream.attachment import Attachment, Layers, layers_of
from eigenstream.core.checks import listed, one_of
from eigenstream.core.errors import InputError
from eigenstream.core.heads.class_weights import unknown_labels
from eigenstream.core.heads.method import HeadMethod
from eigenstream.core.heads.settings import HeadSettings, class_weight_of
from eigenstream.core.subspace.result import Subspace
from eigenstream.proto.streams import StreamSpec
from eigenstream.runtime.coordinator import Coordinator
from eigenstream.runtime.ranks import RankGroup
from eigenstream.store.results import Result
from eigenstream.worker.capture.examples import Examples, ExampleWatcher
from eigenstream.worker.capture.selection import Selection
from eigenstream.worker.capture.targets import TASKS, ForwardTargets
from eigenstream.worker.client.head_feeds import HeadFeeds
from eigenstream.worker.client.stream import WorkerStream


class Probes(Attachment):
    """Hooks on a model that learn a ridge head on each of some layers. `probe` is this class.

    Run each forward within `targets`. The hooks come off after a `with` block, or at `close()`.
    `result()` works before and after.

    Args:
        layers: Module names or globs, or `Layer`s for heads, fused outputs and other axes.
        pool: "mean", "first" or "last", for one row and one target a sample. By default there is
            a row for each position.
        task: "classify", "regress" or "multi-label". By default floats are regression targets,
            and integers, flags and strings are class labels.
        ridge: scikit-learn's `alpha`. By default cross-validation chooses it for each layer.
        class_weight: "balanced", or a weight by label.
        subspace: A result of `attach`, or a subspace by stream name. The features are then its
            codes. A stream that is mapped to None keeps all its channels.
        reveal_rare_rows: Send a server even statistics that give a row away, as those of a class
            with one row do. By default they wait for more rows, and `result()` is refused.

    The other arguments are as for `attach`.
    """

    _watcher: ExampleWatcher

    def __init__(
        self,
        model: nn.Module,
        layers: Layers,
        pool: str | None = None,
        *,
        task: str = "auto",
        ridge: float | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        subspace: Mapping[str, Any] | None = None,
        on: str = "output",
        skip_first: int = 0,
        skip_tokens: Sequence[int] = (),
        loss_only: bool = False,
        training_only: bool = False,
        mask: str | None = "attention_mask",
        half_life: float | None = None,
        max_age: float | None = None,
        server: str | None = None,
        job: str | None = None,
        worker: str | None = None,
        reveal_rare_rows: bool = False,
        pool_ranks: bool = True,
        timeout: float = 180.0,
    ) -> None:
        one_of("task", task, *TASKS)
        chosen = layers_of(layers, on)
        if any(layer.rank is not None for layer in chosen):
            raise InputError("a probe has no rank; fit a subspace with attach, and pass subspace=")
        self._task, self._subspaces = task, _subspaces_of(subspace)
        self._settings = HeadSettings(
            width=1,
            outputs=int(task in ("regress", "multi-label")),
            ridge=ridge,
            half_life=half_life,
            max_age=max_age,
            multilabel=task == "multi-label",
            class_weight=class_weight_of(class_weight),
            private=bool(server),
        )
        selection = Selection(skip_first, skip_tokens, loss_only, training_only, mask)
        forgets = half_life is not None or max_age is not None
        super().__init__(RankGroup(pool_ranks, timeout), server, job, worker, forgets=forgets)
        self._coordinator.identity.guarded = not reveal_rare_rows
        self._watcher = ExampleWatcher(model, chosen, self._feed, selection, pool, self._subspaces)

    def targets(
        self, labels: Any, sample_weight: Any = None, sequence: str | None = None
    ) -> AbstractContextManager[None]:
        """The targets of the one forward that this thread runs within the block.

        Args:
            labels: A tensor, array or list with an entry for each sample or, as batch×length, for
                each position. Several outputs take one more axis. An entry of −100 is skipped.
            sample_weight: A weight for each entry, or for each sample.
            sequence: In an encoder-decoder, which positions they are for: "source" or "target".
        """
        return self._watcher.targets(ForwardTargets.of(labels, self._task, sample_weight, sequence))

    def result(self) -> Result:
        """The heads of all rows so far: the whole job's, or else every rank's."""
        found, subspaces = super().result(), self._subspaces or {}
        heads = {name: replace(found.head(name), subspace=subspaces.get(name)) for name in found}
        return Result(heads, found.layers, found.lacking, found.idle)

    def _begin(self, coordinator: Coordinator) -> None:
        super()._begin(coordinator)
        self._feeds = HeadFeeds(self._open)

    def _notice_of(self, result: Result) -> str:
        """A weight's class may yet appear, so its absence is no error."""
        labels = {label for name in result for label in result.head(name).labels}
        unused: list[Any] = unknown_labels(self._settings.class_weight, labels)
        own = f"class_weight names {listed(unused)}, which no row has had" if unused else ""
        return "; ".join(filter(None, [result.notice, own]))

    def _settle(self) -> None:
        self._feeds.settle()

    def _restored(self, name: str, settings: object) -> HeadMethod:
        if not isinstance(settings, HeadSettings):
            raise InputError("this state holds the subspaces of attach, and not probes")
        if settings.source != self._source(name):
            raise InputError(f"the state's features for {name!r} came through another subspace=")
        return HeadMethod(replace(settings, private=self._settings.private))

    def _feed(self, forward: list[Examples]) -> None:
        self._feeds.feed(forward)

    def _open(self, examples: Examples) -> WorkerStream:
        name, width, outputs = examples.name, examples.width, examples.outputs
        settings = replace(self._settings, width=width, outputs=outputs, source=self._source(name))
        spec = StreamSpec(name, HeadMethod(settings), examples.site.describe())
        return self._open_stream(spec)

    def _source(self, name: str) -> str:
        subspace = (self._subspaces or {}).get(name)
        return subspace.fingerprint if subspace else ""


def _subspaces_of(given: Any) -> dict[str, Subspace | None] | None:
    if given is None:
        return None
    if isinstance(given, Mapping) and all(isinstance(x, Subspace | None) for x in given.values()):
        return dict(given)
    raise InputError("subspace= takes a result of attach, or a subspace by stream name")


probe = Probes
