"""What older formats left for their reader to work out. These rules are part of them."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch


def resolved(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`exact` and `height`, for a subspace's settings that have only `oversampling`."""
    width, rank, method = settings["width"], settings["rank"], settings["method"]
    height = min(width, max(settings["oversampling"] * rank, rank + 24))
    cheap = width <= min(max(4 * height, 128), 16_384)
    summarised = settings["rule"] == "summary"
    exact = summarised and (method == "exact" or (method == "auto" and cheap))
    return {"exact": exact, "height": height if summarised and not exact else 0}


def unrecorded(summary: Mapping[str, Any], exact: bool) -> dict[str, Any]:
    """What a state's summary lacks before format 3. Its sketch kept no record of what it lost."""
    variance = torch.tensor(summary["variance"], dtype=torch.float64, device="cpu")
    return {"variance": variance, "lost": None, "lower_bounds": not exact and summary["count"] > 0}


def run_of(state: Mapping[str, Any]) -> str:
    """The run's id for a state before format 6: none if a server knows it by name, or its rows'."""
    if state["worker"]:
        return ""
    digest = hashlib.sha256(str(state["rank"]).encode())
    for name, saved in sorted(state["streams"].items()):
        summary = saved["summary"]
        digest.update(repr((name, summary["count"], summary["mean"].tolist())).encode())
    return digest.hexdigest()[:16]
