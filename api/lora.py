"""A result as the starting point of a PEFT LoRA adapter."""

import json
import os
import re
from pathlib import Path

import safetensors.torch
from torch import nn

from eigenstream.core.errors import InputError
from eigenstream.ranks import Ranks, truncated
from eigenstream.store.atomic import replacing
from eigenstream.store.results import Result
from eigenstream.worker.capture.layers import ActivationSite, find, named_modules


def export_lora(
    result: Result, model: nn.Module, folder: str | os.PathLike[str], *, rank: Ranks = None
) -> None:
    """Write an adapter whose A matrices are the subspaces of the linear layers' inputs.

    Its B matrices are zero, so it starts as the unchanged model, and its scale is 1. Load it with
    `PeftModel.from_pretrained(model, folder, is_trainable=True)`.
    """
    modules, tensors, ranks, transposed = named_modules(model), {}, {}, False
    for stream, subspace in truncated(result, rank, modules).items():
        site = ActivationSite.of(result.layers[stream]) if stream in result.layers else None
        if site is None or site.on != "input" or site.stop - site.start != site.width:
            raise InputError(f"{stream!r} is not a layer's whole input; learn it with on='input'")
        name, basis = find(site.module, modules), subspace.components
        module = modules[name]
        transposed |= (conv1d := hasattr(module, "nf"))  # GPT-2's linear layers
        if not (conv1d or isinstance(module, nn.Linear)):
            raise InputError(f"{name!r} is a {type(module).__name__}, not a linear layer")
        inputs, outputs = module.get_parameter("weight").shape[:: 1 if conv1d else -1]
        if inputs != site.width:
            raise InputError(f"{name!r} takes {inputs} channels, not {site.width} as fitted")
        tensors[f"base_model.model.{name}.lora_A.weight"] = basis.contiguous()
        tensors[f"base_model.model.{name}.lora_B.weight"] = basis.new_zeros(outputs, len(basis))
        ranks[re.escape(name)] = len(basis)
    usual = max(ranks.values())
    # PEFT matches these against the ends of names, so each is anchored at the start too.
    others = {f"^{name}": rank for name, rank in ranks.items() if rank != usual}
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": getattr(model, "name_or_path", None),
        "target_modules": "|".join(ranks),
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": others,
        "alpha_pattern": others,
        "fan_in_fan_out": transposed,
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    with replacing(Path(folder, "adapter_model.safetensors")) as file:
        file.write(safetensors.torch.save(tensors, {"format": "pt"}))
    with replacing(Path(folder, "adapter_config.json")) as file:
        file.write(json.dumps(config, indent=2).encode())
