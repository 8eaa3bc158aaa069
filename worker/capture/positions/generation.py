"""Following Transformers' `generate`, which goes on feeding a sample after its end."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from eigenstream.worker.capture.hooks import Hooks, Method
from eigenstream.worker.capture.selection import USUAL_MASK


@dataclass
class Generation:
    """One call of `generate`."""

    translates: bool
    mask: Tensor | None  # of the prompts or the sources, which some models do not pass on
    ended: Tensor | None = None  # for each sample, once there has been a step
    length: int = 0  # of the samples, with their newest tokens

    def mask_for(self, batch: int) -> Tensor | None:
        """With a row for each beam."""
        mask = self.mask
        if mask is None or (beams := batch // len(mask)) <= 1:
            return mask
        return mask[:, None].expand(-1, beams, -1).flatten(0, 1)

    def judged(self, tokens: Tensor, done: Tensor) -> None:
        """Beam search judges more candidates than it runs, so its verdicts fit no forward."""
        earlier = self.ended if self.ended is not None and len(self.ended) == len(done) else False
        self.ended, self.length = done | earlier, tokens.shape[1]


class Generations(threading.local):
    """Each thread's generation, if it is in one."""

    current: Generation | None = None

    def follow(self, hooks: Hooks, model: nn.Module) -> None:
        if hasattr(type(model), "_get_stopping_criteria"):
            hooks.around(model, partial(self._generate, model), "generate")
            hooks.around(model, self._criteria, "_get_stopping_criteria")

    def _generate(
        self, model: Any, method: Method, _: Any, kwargs: dict[str, Any]
    ) -> tuple[Method, Method]:
        translates = bool(getattr(model.config, "is_encoder_decoder", False))
        before, self.current = self.current, Generation(translates, kwargs.get(USUAL_MASK))
        return method, partial(setattr, self, "current", before)

    def _criteria(self, method: Method, *_: Any) -> tuple[Method, None]:
        """The verdicts of the stopping criteria are what `generate` itself pads by."""
        if (generation := self.current) is None:
            return method, None

        def noted(*args: Any, **kwargs: Any) -> Any:
            criteria = method(*args, **kwargs)

            def judge(own: Any, tokens: Tensor, *more: Any, **options: Any) -> Any:
                done = type(criteria).__call__(own, tokens, *more, **options)
                generation.judged(tokens, done)
                return done

            generation.ended, generation.length = None, 0
            return type(type(criteria).__name__, (type(criteria),), {"__call__": judge})(criteria)

        return noted, None
