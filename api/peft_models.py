"""Letting PEFT adapt a model without changing it. PEFT works in place, so it is given a copy."""

from __future__ import annotations

import copy
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from eigenstream.core.errors import InputError, first_line
from eigenstream.worker.capture.modules import named_modules

if TYPE_CHECKING:
    from peft import LoraConfig

_USUAL_HEADS = ("classifier", "score", "qa_outputs", "projector")


def bare_copy(model: nn.Module) -> Any:
    """New modules around the same weights, without wrappers, adapters or hooks."""
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    @cache  # a module with two parents stays one
    def copied(module: Any) -> Any:
        if isinstance(module, PeftModel):
            return copied(module.get_base_model())
        if isinstance(module, BaseTunerLayer):
            return copied(module.get_base_layer())
        if isinstance(module, AuxiliaryTrainingWrapper):
            return copied(module.original_module)
        if (inner := named_modules(module)[""]) is not module:
            return copied(inner)
        twin = object.__new__(type(module))
        vars(twin).update(vars(module) | vars(nn.Module()))
        vars(twin).pop("peft_config", None)
        twin._parameters.update(module._parameters)
        twin._buffers.update(module._buffers)
        twin._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
        twin._modules.update({k: m if m is None else copied(m) for k, m in module._modules.items()})
        return twin

    bare = copied(model)
    if "config" in vars(bare):
        bare.config = copy.copy(bare.config)
    return bare


def with_adapter(model: nn.Module, config: LoraConfig) -> Any:
    """A `PeftModel` of a bare copy. The weights' flags and the random state stay as they were."""
    from peft import get_peft_model

    flags = {weight: weight.requires_grad for weight in model.parameters()}
    try:
        with torch.random.fork_rng(devices=[]):
            return get_peft_model(bare_copy(model), copy.deepcopy(config))
    except ValueError as error:
        raise InputError(f"PEFT refuses the config: {first_line(error)}") from error
    finally:
        for weight, flag in flags.items():
            weight.requires_grad_(flag)


def lora_layers(adapted: Any) -> dict[str, Any]:
    """The layers that have an adapter, by their names in the base model."""
    from peft.tuners.lora.layer import LoraLayer

    found = adapted.get_base_model().named_modules()
    return {name: layer for name, layer in found if isinstance(layer, LoraLayer)}


def task_heads(model: Any) -> list[str]:
    """The modules that a Hugging Face model puts on its backbone, unless they predict tokens.

    Any of them may be newly drawn, and is then lost unless the adapter holds it. PEFT's task types
    cover only the usual names, and so miss the likes of DeBERTa's `pooler`.
    """
    if not hasattr(model, "base_model_prefix") or model.can_generate():
        return []
    if model.main_input_name == "input_ids" and model.get_output_embeddings() is not None:
        return []
    weighted = {name: child for name, child in model.named_children() if [*child.parameters()]}
    if model.base_model is model:
        return [name for name in weighted if name in _USUAL_HEADS]
    return [name for name, child in weighted.items() if child is not model.base_model]
