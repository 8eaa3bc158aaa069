"""`SubspaceCallback`: a model's subspaces in the logs of Hugging Face's `Trainer`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from eigenstream.core.errors import IncompleteError, InputError
from eigenstream.core.subspace.figures import figures
from eigenstream.store.results import Result
from eigenstream.tap import Tap
from eigenstream.worker.capture.layers import Layer

# These of `attach`'s options would make a log describe other rows than those of its own steps.
_FIXED = {"server", "job", "worker", "half_life", "max_age", "training_only"}


class SubspaceCallback(TrainerCallback):
    """Logs each layer's variance kept, effective rank and drift whenever the loss is logged.

        with es.SubspaceCallback(trainer, "layers.*.mlp", rank=16):
            trainer.train()

    Like the loss, the figures describe all ranks' training steps since the last log. The other
    arguments are `attach`'s. `result` holds the subspaces behind the latest figures.

    It takes the trainer and adds itself, since a callback is not told who the loggers are. Nor is
    it told that training has raised, which the `with` block is for.
    """

    def __init__(
        self,
        trainer: Trainer,
        layers: str | Layer | Sequence[str | Layer],
        rank: float | Mapping[str, float] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise InputError(f"SubspaceCallback takes the Trainer first, not {trainer!r:.40}")
        if fixed := _FIXED.intersection(options):
            raise InputError(f"a log describes its own steps, so {min(fixed)}= cannot be given")
        if trainer.args.n_gpu > 1:
            raise InputError("on several GPUs the Trainer uses nn.DataParallel; run it by torchrun")
        self.result: Result | None = None
        self._attach: Callable[..., Tap] = partial(
            Tap, layers=layers, rank=rank, training_only=True, **options
        )
        self._trainer, self._stepped = trainer, False
        self._tap: Tap | None = None
        trainer.add_callback(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Take the hooks off, and leave the trainer."""
        handler = self._trainer.callback_handler
        handler.callbacks = [other for other in handler.callbacks if other is not self]
        self._detach()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._detach()
        self.result, self._tap = None, self._attach(model=self._trainer.model)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._detach()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._stepped = False  # a log from within a step may come on one rank alone

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._stepped = True

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not (self._tap and self._stepped and "loss" in given["logs"]):
            return
        self._stepped = False
        try:
            result = self._tap.result()
        except IncompleteError as error:
            warnings.warn(f"{error}, so these steps join the next log", stacklevel=1)
            return
        before, self.result = self.result or Result({}), result
        self._tap.clear()
        logs = {
            f"{figure}/{name}": value
            for name in result
            for figure, value in figures(
                result.subspace(name), before.subspace(name) if name in before else None
            ).items()
        }
        state.log_history[-1].update(logs)
        # The loggers ahead of this callback have had the loss already, so all get a call of their
        # own. `Trainer.log` would also print the figures, and add an entry that has no loss.
        for other in self._trainer.callback_handler.callbacks:
            if not isinstance(other, SubspaceCallback | PrinterCallback | ProgressCallback):
                other.on_log(args, state, control, **given | {"logs": dict(logs)})

    def _detach(self) -> None:
        tap, self._tap = self._tap, None
        if tap:
            tap.close()
