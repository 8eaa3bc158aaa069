"""Following Transformers' `generate`, which goes on feeding a sample after its end."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from eigenstream.worker.capture.hooks import Around, Hooks, Method
from eigenstream.worker.capture.positions.scopes import is_pretrained
from eigenstream.worker.capture.selection import USUAL_MASK


@dataclass
class Generation:
    """One call of `generate`."""

    translates: bool
    mask: Tensor | None  # of the prompts or the sources, which some models do not pass on
    whole_mask: Tensor | None  # of a long recording, while `mask` is of one window
    ended: Tensor | None = None  # for each sample, once there has been a step
    searched: Tensor | None = None  # whether beam search is over, for each sample
    length: int = 0  # of the samples, with their newest tokens

    def over(self, batch: int) -> Tensor | None:
        """For each of a forward's rows. One alone is never padded, and its drafts get verdicts."""
        if self.searched is not None:
            return _for_beams(self.searched, batch)
        return self.ended if self.ended is not None and len(self.ended) == batch > 1 else None

    def mask_for(self, batch: int) -> Tensor | None:
        return None if self.mask is None else _for_beams(self.mask, batch)

    def judged(self, tokens: Tensor, done: Tensor) -> None:
        earlier = self.ended if self.ended is not None and len(self.ended) == len(done) else False
        self.ended, self.length = done | earlier, tokens.shape[1]


class Generations(threading.local):
    """Each thread's generation, if it is in one."""

    current: Generation | None = None

    def follow(self, hooks: Hooks, model: nn.Module) -> None:
        steps: dict[str, Around] = {
            "generate": partial(self._generate, model),
            "_get_stopping_criteria": self._criteria,
            "_beam_search_has_unfinished_sequences": self._search,
            "_get_input_segment": self._window,
        }
        for name, hook in steps.items() if is_pretrained(model) else ():
            if hasattr(type(model), name):
                hooks.around(model, hook, name)

    def _generate(
        self, model: Any, method: Method, _: Any, kwargs: dict[str, Any]
    ) -> tuple[Method, Method]:
        translates = bool(getattr(model.config, "is_encoder_decoder", False))
        mask = kwargs.get(USUAL_MASK)
        before, self.current = self.current, Generation(translates, mask, mask)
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

            generation.ended, generation.searched, generation.length = None, None, 0
            return type(type(criteria).__name__, (type(criteria),), {"__call__": judge})(criteria)

        return noted, None

    def _search(self, method: Method, args: tuple[Any, ...], _: Any) -> tuple[Method, None]:
        """Beam search runs every sample until the last is over. Its test is put to each alone."""
        if generation := self.current:
            samples = range(len(args[0]))
            alone = ([x[at, None] if isinstance(x, Tensor) else x for x in args] for at in samples)
            over, earlier = ~torch.stack([method(*each) for each in alone]), generation.searched
            generation.searched = over if earlier is None else over | earlier
        return method, None

    def _window(self, method: Method, _: Any, kwargs: dict[str, Any]) -> tuple[Method, None]:
        """Whisper cuts a window out of each recording that is left, and so must its mask be cut."""
        if (generation := self.current) and (audio := kwargs.get("input_features")) is not None:
            whole = generation.whole_mask
            rows = torch.ones_like(audio[:, 0]) if whole is None else whole[kwargs["batch_idx_map"]]
            generation.mask = method(**kwargs | {"input_features": rows[:, None]})[:, 0]
        return method, None


def _for_beams(values: Tensor, batch: int) -> Tensor:
    beams = max(batch // len(values), 1)
    return values[:, None].expand(-1, beams, *values.shape[1:]).flatten(0, 1)
