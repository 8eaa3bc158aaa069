"""A result as the starting point of a PEFT LoRA adapter."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from torch import nn

from eigenstream.core.errors import InputError
from eigenstream.peft_models import bare_copy, lora_layers, task_heads, with_adapter
from eigenstream.ranks import Ranks, truncated
from eigenstream.store.atomic import replacing
from eigenstream.store.results import Result
from eigenstream.worker.capture.layers import ActivationSite
from eigenstream.worker.capture.modules import find, named_modules

if TYPE_CHECKING:
    from peft import LoraConfig

# The options that leave A to us and the model's weights alone. PEFT's other variants, such as
# PiSSA, choose an A of their own or rewrite the weights, so one that is not listed is refused.
_OPTIONS = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("task_type", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("lora_dropout", "bias", "lora_bias", "fan_in_fan_out", "alora_invocation_tokens"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
    *("inference_mode", "runtime_config"),
}


def export_lora(
    result: Result,
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    rank: Ranks = None,
    config: LoraConfig | None = None,
) -> None:
    """Write an adapter whose A matrices are the subspaces of the linear layers' inputs.

    Its B matrices are zero, so it starts as the unchanged model. Load it with
    `PeftModel.from_pretrained(model, folder, is_trainable=True)`. This call needs peft, and changes
    neither the model nor the config.

    Args:
        rank: A count, a share of variance, or a mapping from streams or globs to those. By default
            it is the config's, or with no config the rank that was fitted.
        config: Every layer keeps the scale that it has in this, whatever its rank. With no config
            the scale is 1. Unless it sets `modules_to_save`, a task's head is trained and saved.
    """
    from peft import LoraConfig

    modules = named_modules(bare := bare_copy(model))
    streams = {_linear_layer(stream, result, modules): stream for stream in result}
    subspaces = truncated(result, rank, modules)
    if not subspaces:
        raise InputError("the result has no streams")
    configured = config is not None and rank is None
    if config is None:
        largest = max(len(subspace.components) for subspace in subspaces.values())
        config = LoraConfig(r=largest, lora_alpha=largest)
    config = _completed(config, bare, {name: modules[name] for name in streams})

    # PEFT itself says which layers the config picks, and at what rank and scale.
    layers = lora_layers(adapted := with_adapter(model, config))
    if unknown := [name for name in layers if name not in streams]:
        raise InputError(f"the config targets {unknown[0]!r}, whose input is not in the result")
    if configured:
        own = {streams[name]: layer.r["default"] for name, layer in layers.items()}
        subspaces = truncated(result, dict.fromkeys(result) | own, modules)
    bases = {name: subspaces[streams[name]].components.cpu() for name in layers}
    ranks = {name: len(basis) for name, basis in bases.items()}
    if any(layer.r["default"] != ranks[name] for name, layer in layers.items()):
        layers = lora_layers(adapted := with_adapter(model, _reranked(config, layers, ranks)))
    for name, layer in layers.items():
        zeros = bases[name].new_zeros(layer.out_features, ranks[name])
        layer.lora_A["default"].weight = nn.Parameter(bases[name].clone())
        layer.lora_B["default"].weight = nn.Parameter(zeros)
    adapted.peft_config["default"].target_modules = config.target_modules  # PEFT shortens them
    _save(adapted, Path(folder))


def _linear_layer(stream: str, result: Result, modules: Mapping[str, nn.Module]) -> str:
    """The name of the layer whose input this stream is."""
    site = ActivationSite.of(result.layers[stream]) if stream in result.layers else None
    if site is not None and site.expert is not None:
        raise InputError(f"{stream!r} is a fused expert, which has no linear layer of its own")
    if site is None or site.on != "input" or site.stop - site.start != site.width:
        raise InputError(f"{stream!r} is not a layer's whole input; learn it with on='input'")
    module = modules[name := find(site.module, modules)]
    # A quantised weight is packed, so its shape says nothing. `nx` is that of GPT-2's Conv1D.
    widths = (getattr(module, key, None) for key in ("in_features", "infeatures", "nx"))
    if (width := next(filter(None, widths), None)) is None:
        raise InputError(f"{name!r} is a {type(module).__name__}, not a linear layer")
    if width != site.width:
        raise InputError(f"{name!r} takes {width} channels, not {site.width} as fitted")
    return name


def _completed(config: object, model: nn.Module, layers: Mapping[str, nn.Module]) -> LoraConfig:
    """A checked copy, with the targets and the head where it names none."""
    from peft import LoraConfig

    if type(config) is not LoraConfig:
        raise InputError(f"config must be a peft.LoraConfig, not a {type(config).__name__}")
    config, plain = copy.deepcopy(config), LoraConfig()
    for option in (field.name for field in fields(config) if field.name not in _OPTIONS):
        if (value := getattr(config, option)) not in (getattr(plain, option), "gaussian"):
            raise InputError(f"an adapter with {option}={value!r} cannot start from a subspace")
    if config.target_modules is None:
        if config.layers_to_transform is not None:
            raise InputError("layers_to_transform needs target_modules beside it")
        # PEFT takes a listed name for any that ends in it, and on a mixture of experts takes a
        # pattern for every layer of the same kind. So a list is used wherever it is exact.
        ends = tuple(f".{name}" for name in layers)
        exact = not any(name.endswith(ends) for name in named_modules(model))
        config.target_modules = list(layers) if exact else "|".join(map(re.escape, layers))
    if config.modules_to_save is None:
        config.modules_to_save = task_heads(model) or None
    config.fan_in_fan_out |= any(hasattr(layer, "nx") for layer in layers.values())
    return config


def _reranked(
    config: LoraConfig, layers: Mapping[str, Any], ranks: Mapping[str, int]
) -> LoraConfig:
    """The config with these ranks, and with the alphas that keep each layer's scale."""
    power, rank_pattern, alpha_pattern = 0.5 if config.use_rslora else 1, {}, {}
    for name, layer in layers.items():
        key = f"^{re.escape(name)}"  # PEFT would match it against the ends of longer names too
        alpha = layer.lora_alpha["default"] * ranks[name] ** power / layer.r["default"] ** power
        rank_pattern[key], alpha_pattern[key] = ranks[name], alpha
    # Equal ranks then need no patterns, which not every reader of adapters follows.
    largest = max(rank_pattern, key=rank_pattern.__getitem__)
    r, alpha = rank_pattern[largest], alpha_pattern[largest]
    return replace(
        config,
        r=r,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        rank_pattern={key: own for key, own in rank_pattern.items() if own != r},
        alpha_pattern={key: own for key, own in alpha_pattern.items() if own != alpha},
    )


def _save(adapted: Any, folder: Path) -> None:
    """The adapter's two files, each whole or not at all. PEFT would rewrite a README too."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as staging:
        adapted.save_pretrained(staging, save_embedding_layers=False)
        for name in ("adapter_model.safetensors", "adapter_config.json"):
            with replacing(folder / name) as file:
                file.write(Path(staging, name).read_bytes())
