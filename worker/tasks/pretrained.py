"""A Hugging Face model that reads text, with its tokenizer."""

import inspect
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.errors import EigenstreamError, InputError, first_line
from eigenstream.core.heads.targets import IGNORED_LABEL
from eigenstream.core.transfers import to_device
from eigenstream.worker.tasks.batches import USUAL_LENGTH, Sample, TextOptions


class Pretrained:
    """`body` is the model without its head. `faults` says why some weights were not loaded."""

    def __init__(self, name: str, options: TextOptions, device: torch.device) -> None:
        import transformers as hf

        hf.logging.set_verbosity_error()
        hf.logging.disable_progress_bar()
        self.name, self._device = name, device
        with reporting(f"cannot load the model {name!r}"):
            base = _adapted(name, options)
            self.model, self.faults = _load(name, options, getattr(torch, options.dtype), base)
            if base:  # those were the adapter's faults alone
                self.faults |= _load(base, options, "auto", None)[1]
            if (reads := self.model.main_input_name) != "input_ids":
                raise InputError(f"{name!r} reads {reads}, not text; use eigenstream.attach on it")
            self.tokenizer: Any = hf.AutoTokenizer.from_pretrained(name, **_source(options))
        # Where its files are missing, Transformers makes a tokenizer of markers and a space.
        if len(self.tokenizer) <= len(self._special_ids()) + 1:
            raise InputError(f"{name!r} has no tokenizer files; save its tokenizer beside it")
        self.model.to(device).eval()
        self._embeddings = _embeddings(self.model)
        self.body = self.model.base_model if options.target_field else self.model
        decodes = "decoder_input_ids" in inspect.signature(self.model.forward).parameters
        self.lacks_target = decodes and not options.target_field

    def length(self, asked: int | None) -> int:
        """The most tokens in a sequence."""
        positions = getattr(self.model.config, "max_position_embeddings", None)
        limit: int = min(n for n in (positions, self.tokenizer.model_max_length) if n and n > 0)
        if asked and asked > limit:
            raise InputError(f"{self.name!r} takes at most {limit} tokens; lower --seq-len")
        return asked or min(limit, USUAL_LENGTH)

    def token_ids(self, tokens: Sequence[str]) -> tuple[int, ...]:
        """What `--skip-token` names."""
        ids, vocabulary = set[int](), self.tokenizer.get_vocab() if tokens else {}
        for token in tokens:
            if token == "special":
                ids |= self._special_ids()
            elif token.isdecimal() and int(token) in vocabulary.values():
                ids.add(int(token))
            elif token in vocabulary and not token.isdecimal():
                ids.add(vocabulary[token])
            else:
                raise InputError(f"--skip-token: {self.name!r} has no token {token!r}")
        return tuple(ids)

    @torch.inference_mode()
    def run(self, batch: Sequence[Sample]) -> None:
        if (top := max(max(sample.ids) for sample in batch)) >= self._embeddings:
            raise InputError(f"{self.name!r} has no embedding for its tokenizer's token {top}")
        ids, mask = self._padded([sample.ids for sample in batch], 0)
        if batch[0].target:
            labels, real = self._padded([sample.target for sample in batch], IGNORED_LABEL)
            self.model(ids, attention_mask=mask, labels=labels, decoder_attention_mask=real)
        else:
            model = self.model.get_encoder() if self.lacks_target else self.model
            model(input_ids=ids, attention_mask=mask)

    def _padded(self, rows: Sequence[Sequence[int]], filler: int) -> tuple[Tensor, Tensor]:
        tensors = [torch.tensor(row) for row in rows]
        ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        return to_device(ids, self._device), to_device(mask.long(), self._device)

    def _special_ids(self) -> set[int]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {}).items()
        return {*self.tokenizer.all_special_ids, *(id_ for id_, token in added if token.special)}


def _source(options: TextOptions) -> dict[str, Any]:
    return {"subfolder": options.subfolder, "trust_remote_code": False}


def _adapted(name: str, options: TextOptions) -> str | None:
    """The base of a PEFT adapter, if this is one."""
    from transformers.utils.peft_utils import find_adapter_config_file

    file = find_adapter_config_file(name, subfolder=options.subfolder)
    return json.loads(Path(file).read_bytes())["base_model_name_or_path"] if file else None


def _load(
    name: str, options: TextOptions, dtype: torch.dtype | str, base: str | None
) -> tuple[Any, dict[str, str]]:
    """The model, and what is wrong with each weight that Transformers has left random."""
    import transformers as hf

    source = _source(options)
    if (
        options.target_field
        and not hf.AutoConfig.from_pretrained(name, **source).is_encoder_decoder
    ):
        raise InputError(f"--target-field is for encoder-decoders, unlike {name!r}")
    # Only the model with its head knows how a target becomes the decoder's input.
    auto: Any = hf.AutoModelForSeq2SeqLM if options.target_field else hf.AutoModel
    if headed := not options.target_field and base and _has_causal_head(name, options):
        auto = hf.AutoModelForCausalLM  # the adapter's names begin as that model's do
    model, report = auto.from_pretrained(
        name, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **source
    )
    faults = {}
    for key in report["missing_keys"]:
        saved = next((other for other in report["unexpected_keys"] if other.endswith(key)), None)
        faults[key] = f"is missing from {name!r}" + (f", which has {saved!r}" if saved else "")
    for entry in report["mismatched_keys"]:  # with its shapes from Transformers 5 on
        faults[entry if isinstance(entry, str) else entry[0]] = f"has the wrong shape in {name!r}"
    if headed:
        prefix = f"{model.base_model_prefix}."
        return model.base_model, {key.removeprefix(prefix): why for key, why in faults.items()}
    return model, faults


def _has_causal_head(name: str, options: TextOptions) -> bool:
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(name, subfolder=options.subfolder or None)
    made_for = (config.auto_mapping or {}).get("base_model_class", "")
    return config.task_type == "CAUSAL_LM" or made_for.endswith(("ForCausalLM", "LMHeadModel"))


def _embeddings(model: Any) -> float:
    """How many token ids the model can take, if it says."""
    try:
        return int(model.get_input_embeddings().num_embeddings)
    except (AttributeError, NotImplementedError):
        return math.inf


@contextmanager
def reporting(failure: str) -> Iterator[None]:
    """Transformers raises errors of every kind for a bad file or a model that wants other input."""
    try:
        yield
    except (EigenstreamError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"{failure}: {first_line(error)}") from error
