"""The text that a fit's flags are hashed from, to name its job and to tell its data.

A rerun finds its checkpoints by those hashes, so this text is part of the checkpoint format, and
follows no name in the code. A new flag may appear in it only when it is not at its default.
"""

from collections.abc import Iterable, Sequence

import torch

from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.worker.capture.layers import Layer
from eigenstream.worker.tasks.batches import TextOptions

_RULE = "rule={0.rule!r}, step={0.step}, half_life={0.half_life}, max_age={0.max_age})"


class _Verbatim(str):
    """Text that stays unquoted within a `repr`."""

    __repr__ = str.__str__


def of_subspace(options: SubspaceOptions, width: int, dtype: torch.dtype) -> str:
    rank = min(options.rank, width) if options.share else options.rank
    return (
        "SubspaceSettings(width={1}, rank={2}, share={0.share}, method={0.method!r}, "
        "center={0.center}, float64={3}, oversampling=2, " + _RULE
    ).format(options, width, rank, dtype == torch.float64)


def of_head(settings: HeadSettings) -> str:
    later = _if_set(multilabel=settings.multilabel, class_weight=settings.class_weight)
    return (
        f"HeadSettings(width={settings.width}, outputs={settings.outputs}, loss={settings.loss!r}, "
        f"memory={settings.memory!r}, ridge={settings.ridge}, gain=1.0, intercept=True, "
        f"source={settings.source!r}, half_life=None, max_age=None{later})"
    )


def of_layers(options: SubspaceOptions, layers: Sequence[Layer]) -> str:
    rank, most = (options.share, options.rank) if options.share else (float(options.rank), 256)
    text = "(Wish(rank={1}, max_rank={2}, method={0.method!r}, center={0.center}, " + _RULE
    return f"{text.format(options, rank, most)}, {_watched(layers)})"


def of_probes(
    settings: HeadSettings, layers: Sequence[Layer], pool: str | None, bases: Iterable[Subspace]
) -> str:
    sources = [subspace.fingerprint for subspace in bases]
    return f"({of_head(settings)}, {_watched(layers)}, pool={pool!r}, bases={sources!r})"


def of_text(text: TextOptions) -> str:
    later = _if_set(
        skip_tokens=text.skip_tokens,
        target_field=text.target_field,
        prompt=text.prompt,
        lower_case=text.lower_case,
        label_field=text.labelling and text.labelling.label_field,
        weight_field=text.labelling and text.labelling.weight_field,
    )
    return _Verbatim(
        f"Reading(dtype={text.dtype!r}, seq_len={text.seq_len or 512}, "
        f"max_tokens={text.max_tokens}, skip_first={text.skip_first}, field={text.field!r}{later})"
    )


def _watched(layers: Sequence[Layer]) -> str:
    """The layers differ only in their patterns."""
    patterns, first = [layer.pattern for layer in layers], layers[0]
    later = _if_set(parts=first.parts, head_width=first.head_width, experts=first.experts)
    return f"{patterns!r}, {first.on!r}{later}"


def _if_set(**flags: object) -> str:
    return "".join(f", {name}={value!r}" for name, value in flags.items() if value)
