"""Tiny random models of many architectures, each with samples of unlike lengths to run it on."""

import inspect

import pytest
import torch
import transformers

needs_transformers_5 = pytest.mark.skipif(
    transformers.__version__.startswith("4."),
    reason="it relies on how Transformers 5 builds a model",
)
VOCABULARY, IMAGE_TOKEN, PATCHES = 40, 39, 4
# The names that configurations give to their sizes. Each takes those that it has.
_SIZES = {
    VOCABULARY: "vocab_size",
    16: "hidden_size d_model n_embd dim emb_dim embedding_size pooler_hidden_size projection_dim",
    24: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner",
    12: "moe_intermediate_size shared_expert_intermediate_size",
    8: "head_dim d_kv d_head patch_size",
    4: "num_experts num_local_experts n_routed_experts rotary_dim state_size",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads num_experts_per_tok "
    "encoder_attention_heads decoder_attention_heads num_hidden_layers n_layer n_layers num_layers "
    "encoder_layers decoder_layers num_decoder_layers eos_token_id",
    1: "bos_token_id decoder_start_token_id",
    0: "pad_token_id",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()} | {
    "image_size": 16
}


def tiny_config(kind, **more):
    made = transformers.CONFIG_MAPPING[kind]
    known = inspect.signature(made).parameters
    return made(**{name: size for name, size in SIZES.items() if name in known} | more)


def tiny(kind, head="AutoModel", **more):
    torch.manual_seed(0)
    return getattr(transformers, head).from_config(tiny_config(kind, **more)).eval()


def _ids(length):
    return torch.randint(3, IMAGE_TOKEN, (1, length))


def text(length, _):
    return {"input_ids": _ids(length), "attention_mask": torch.ones(1, length, dtype=torch.long)}


def _target(length):
    return {f"decoder_{name}": value for name, value in text(length, None).items()}


def translation(length, other):
    return text(length, None) | _target(other)


def labelled(length, other):
    return text(length, None) | {"labels": _ids(other)}


def image(*_):
    return {"pixel_values": torch.randn(1, 3, 16, 16)}


def caption(length, _):
    given = text(length, None) | image()
    given["input_ids"][0, -1] = VOCABULARY - 1  # CLIP sums a text up at its highest id
    return given


def image_in_text(length, _):
    given = text(length + PATCHES, None) | image()
    given["input_ids"][0, 1 : 1 + PATCHES] = IMAGE_TOKEN
    return given


def spectrogram(_, other):
    return {"input_features": torch.randn(1, 80, 24), "labels": _ids(other)}


def waveform(length, _):
    ones = torch.ones(1, 13 * length + 20, dtype=torch.long)
    return {"input_values": torch.randn(ones.shape), "attention_mask": ones}


def padded(samples, left=False, junk=False):
    """One batch. With `junk` the padding holds noise, and else zeros."""
    batch = {}
    for name in samples[0]:
        length, rows = max(sample[name].shape[1] for sample in samples), []
        for own in (sample[name] for sample in samples):
            fill = own.new_zeros(1, length - own.shape[1], *own.shape[2:])
            if name == "labels":
                fill -= 100
            elif junk and "mask" not in name:
                fill = fill.normal_() if fill.is_floating_point() else fill.random_(3, IMAGE_TOKEN)
            rows.append(torch.cat([fill, own] if left else [own, fill], 1))
        batch[name] = torch.cat(rows)
    return batch
