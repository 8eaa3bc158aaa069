"""The text that a fit's flags are hashed from, to name its job and to tell its data.

A rerun finds its checkpoints by those hashes, so this text is part of the checkpoint format, and
follows no name in the code. A new flag may appear in it only when it is not at its default.
"""

from collections.abc import Sequence

from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.subspace.settings import SubspaceOptions, SubspaceSettings
from eigenstream.worker.tasks.model import TextOptions

_RULE = "rule={0.rule!r}, step={0.step}, half_life={0.half_life}, max_age={0.max_age})"


class _Verbatim(str):
    """Text that stays unquoted within a `repr`."""

    __repr__ = str.__str__


def of_subspace(settings: SubspaceSettings) -> str:
    return (
        "SubspaceSettings(width={0.width}, rank={0.rank}, share={0.share}, method={0.method!r}, "
        "center={0.center}, float64={0.float64}, oversampling=2, " + _RULE
    ).format(settings)


def of_head(settings: HeadSettings) -> str:
    return (
        f"HeadSettings(width={settings.width}, outputs={settings.outputs}, loss={settings.loss!r}, "
        f"memory={settings.memory!r}, ridge={settings.ridge}, gain=1.0, intercept=True, "
        f"source={settings.source!r}, half_life=None, max_age=None)"
    )


def of_layers(options: SubspaceOptions, layers: Sequence[str], side: str) -> str:
    rank, most = (options.share, options.rank) if options.share else (float(options.rank), 256)
    text = "(Wish(rank={1}, max_rank={2}, method={0.method!r}, center={0.center}, " + _RULE
    return text.format(options, rank, most) + f", {list(layers)!r}, {side!r})"


def of_text(text: TextOptions) -> str:
    return _Verbatim(
        f"Reading(dtype={text.dtype!r}, seq_len={text.seq_len}, max_tokens={text.max_tokens}, "
        f"skip_first={text.skip_first}, field={text.field!r})"
    )
