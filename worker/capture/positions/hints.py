"""The signs of padding that a decoder shows when it is given no mask."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.heads.targets import IGNORED_LABEL
from eigenstream.worker.capture.positions.given import Given


def padding_hints(given: Given, config: Any) -> list[Callable[[], Tensor]]:
    """Each gives the flags of the real positions."""
    pad, end = (_token(config, f"{name}_token_id") for name in ("pad", "eos"))
    ids, labels = given.ids, given.labels
    if given.role == "target" and labels is not None:
        filler = IGNORED_LABEL if pad is None or pad == end else pad
        return [lambda: _before_last((labels != IGNORED_LABEL) & (labels != filler))]
    if given.role == "target" and ids is not None and pad is not None:
        return [partial(_before_padding, ids, pad, 1 + (pad == end))]
    pad = end if pad is None else pad
    if ids is None or labels is None or pad is None:
        return []
    return [partial(_between_padding, ids, labels, pad)]


def _token(config: Any, name: str) -> int | None:
    """A model with several parts keeps it in that of its text."""
    configs = config, getattr(config, "text_config", None), getattr(config, "decoder", None)
    ids = next((x for each in configs if (x := getattr(each, name, None)) is not None), None)
    return next(iter(ids), None) if isinstance(ids, list | tuple) else ids


def _before_last(flags: Tensor) -> Tensor:
    """True as far as each row's last true."""
    return flags.flip(1).cumsum(1).flip(1) > 0


def _before_padding(ids: Tensor, pad: int, extra: int) -> Tensor:
    """A decoder starts with a token that may be the pad, and so may its end token be."""
    places = torch.arange(ids.shape[1], device=ids.device)
    return places < torch.where(ids != pad, places + extra, 1).amax(1, keepdim=True)


def _between_padding(ids: Tensor, labels: Tensor, pad: int) -> Tensor:
    real = (ids != pad) | (labels != IGNORED_LABEL)
    return _before_last(real) & (real.cumsum(1) > 0)
