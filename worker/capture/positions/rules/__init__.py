"""How each of torch's operators moves positions.

A rule takes an `Operation`, and gives the origin of its output, or a list with one for each output.
Most apply the operator itself to the labels' indices, which have no channels and so are small.
"""

from functools import cache
from typing import Any

import torch

from eigenstream.worker.capture.positions.rules import picking, reshaping, staying, summing
from eigenstream.worker.capture.positions.rules.operation import RULES, Operation, Rule

__all__ = ["Operation", "picking", "reshaping", "rule_for", "staying", "summing"]


@cache
def rule_for(operator: Any) -> Rule | None:
    if getattr(operator, "namespace", None) != "aten":
        return None
    name = operator.overloadpacket.__name__.removesuffix("_")
    if torch.Tag.pointwise in operator.tags:
        return staying.elementwise
    if name.startswith("_scaled_dot_product") and "math" not in name:
        return summing.attention
    return RULES.get(name)
