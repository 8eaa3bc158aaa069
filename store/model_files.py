"""A Hugging Face model's own files, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

from eigenstream.core.errors import InputError, first_line
from eigenstream.store.formats import is_own
from eigenstream.store.locations import is_local

# Transformers would load a new file of one of these names in place of the real weights.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors")


def read_json(model: str, name: str) -> Any:
    """The contents of one of the model's files, or None if it has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        path = Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))
        return json.loads(path.read_bytes())
    except (FileNotFoundError, errors.EntryNotFoundError):
        return None
    except errors.HFValidationError as error:
        raise InputError(f"cannot load the model {model!r}: there is no such folder") from error
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {model!r}: {name}: {first_line(error)}") from error


def check_spares_model(out: Path, model: str) -> None:
    """Refuse an output that is one of the model's files, by any name. An earlier result is not."""
    from huggingface_hub.constants import HF_HUB_CACHE

    if not is_local(out) or (out.is_file() and is_own(out)):
        return
    cache, folders = Path(HF_HUB_CACHE).resolve(), [Path(model)]
    if Path(model).is_dir() and (adapter := read_json(model, "adapter_config.json")):
        folders.append(Path(adapter.get("base_model_name_or_path") or model))
    folders += [cache / "--".join(["models", *folder.parts]) for folder in folders]
    if out.exists():
        files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
        own = out.resolve().is_relative_to(cache) or any(map(out.samefile, files))
    else:
        homes = (out.parent.resolve().is_relative_to(folder.resolve()) for folder in folders)
        own = out.name in _WEIGHTS and any(homes)
    if own:
        raise InputError(f"{out} is one of the model's own files; write the output elsewhere")
