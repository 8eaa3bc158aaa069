"""What format 1 left for its reader to work out. These rules are part of it: never tune them."""

from collections.abc import Mapping
from typing import Any


def resolved(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`exact` and `height`, for a subspace's settings that have only `oversampling`."""
    width, rank, method = settings["width"], settings["rank"], settings["method"]
    height = min(width, max(settings["oversampling"] * rank, rank + 24))
    cheap = width <= min(max(4 * height, 128), 16_384)
    summarised = settings["rule"] == "summary"
    exact = summarised and (method == "exact" or (method == "auto" and cheap))
    return {"exact": exact, "height": height if summarised and not exact else 0}
