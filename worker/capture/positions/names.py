"""The names that Transformers and torch give to a model's inputs and to their masks."""

from __future__ import annotations

import re
from typing import NamedTuple

from eigenstream.worker.capture.selection import USUAL_MASK

NOT_TOKENS = re.compile(r"pixel|entity|image|video|visual|audio|features|values|coder_|memory|tgt")
# These have a value for each token. Any other argument of that shape may be another input.
PER_TOKEN = re.compile(r"labels|position|type_ids|mask")
# A mask under a name of the model's own may mark padding, unless it is one of these.
NOT_PADDING = re.compile(r"^(src|tgt|memory|attn)_mask|causal|loss|label|head|special|global")
TEXT = re.compile(r"_ids$|inputs_embeds$|encoder_outputs")
_AUDIO = ("input_features", "input_values")


class Side(NamedTuple):
    """The arguments that may hold one sequence, and those that may hold its mask."""

    role: str
    inputs: tuple[str, ...]
    masks: tuple[str, ...]
    prefix: str | None = None  # of its other arguments, if it has any


MAIN = Side(
    "",
    ("input_ids", "inputs_embeds", "encoder_outputs", *_AUDIO, "hidden_states", "src", "key"),
    (USUAL_MASK, "src_key_padding_mask", "key_padding_mask"),
    "",
)
TARGET = Side(
    "target",
    ("decoder_input_ids", "decoder_inputs_embeds", "tgt"),
    ("decoder_attention_mask", "tgt_key_padding_mask"),
    "decoder_",
)
SOURCE = Side(
    "source",
    ("encoder_hidden_states", "memory"),
    ("encoder_attention_mask", "memory_key_padding_mask"),
)
# These have no positions to leave out unless their masks are given.
MEDIA = (
    Side("media", _AUDIO, ("input_features_mask", "feature_attention_mask", "padding_mask")),
    Side(
        "media", ("pixel_values",), ("pixel_mask", "pixel_attention_mask", "patch_attention_mask")
    ),
    Side("media", ("visual_embeds", "visual_feats", "visual_pos"), ("visual_attention_mask",)),
)


def mask_names(own: str | None) -> set[str]:
    """The arguments by which any module may be told of padding."""
    usual = {name for side in (MAIN, TARGET, SOURCE) for name in side.masks}
    return usual | {own} if own else set()
