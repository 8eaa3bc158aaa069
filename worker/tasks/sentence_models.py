"""What a sentence-transformers model does to text before its transformer reads it."""

from dataclasses import replace
from pathlib import PurePosixPath

from eigenstream.core.errors import InputError
from eigenstream.store.model_files import read_json
from eigenstream.worker.tasks.batches import USUAL_LENGTH, TextOptions

# Settings that only sentence-transformers itself can follow.
_FOREIGN = (
    *("model_args", "model_kwargs", "config_args", "config_kwargs"),
    *("tokenizer_args", "processor_kwargs", "processing_kwargs", "query_expansion"),
)


def with_model_defaults(text: TextOptions, model: str, prompt_name: str | None) -> TextOptions:
    """The options, with the prompt, length and case that `encode` would use for those not given."""
    if prompt_name is not None and text.prompt is not None:
        raise InputError("give --prompt or --prompt-name, not both")
    modules = read_json(model, "modules.json")
    shared = (modules and read_json(model, "config_sentence_transformers.json")) or {}
    prompts = shared.get("prompts") or {}
    if prompt_name is not None and prompt_name not in prompts:
        known = ", ".join(prompts) or "none"
        raise InputError(f"{model!r} has no prompt named {prompt_name!r}; it has {known}")
    if not modules:
        return text
    kind, subfolder = modules[0]["type"], modules[0]["path"]
    if not (kind.startswith("sentence_transformers.") and kind.endswith("Transformer")):
        raise _needs_encode(model, f"begins with a {kind}")
    own = read_json(model, str(PurePosixPath(subfolder, "sentence_bert_config.json"))) or {}
    if setting := next((name for name in _FOREIGN if own.get(name)), None):
        raise _needs_encode(model, f"sets {setting}")
    if "message" in own.get("modality_config", ()):
        raise _needs_encode(model, "turns text into messages")
    prompt = prompts.get(prompt_name or shared.get("default_prompt_name"))
    length = own.get("max_seq_length") or USUAL_LENGTH
    return replace(
        text,
        seq_len=text.seq_len or (length if length < USUAL_LENGTH else None),
        prompt=prompt if text.prompt is None else text.prompt,
        lower_case=bool(own.get("do_lower_case")),
        subfolder=subfolder,
    )


def _needs_encode(model: str, cause: str) -> InputError:
    return InputError(
        f"{model!r} {cause}, which fit cannot follow; use eigenstream.attach around its encode"
    )
