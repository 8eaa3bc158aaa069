"""TF32: a card may round the factors of a float32 product to 10 bits of mantissa."""

import torch

# Where each product has its two factors. A term that is only added keeps its precision.
_FACTORS = dict.fromkeys(["mm", "bmm", "mv"], (0, 1))
_FACTORS |= dict.fromkeys(["addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"], (1, 2))
_DROPPED_BITS = 13


def factors_to_round(operator):
    """Places among an operator's arguments. torch's older flags set this same setting."""
    places = _FACTORS.get(operator.removesuffix("_"), ())
    return places if places and torch.backends.cuda.matmul.fp32_precision == "tf32" else ()


def rounded(values):
    if values.dtype != torch.float32:
        return values
    bits = (values.view(torch.int32) + (1 << _DROPPED_BITS - 1)) & -(1 << _DROPPED_BITS)
    return bits.view(torch.float32).where(values.isfinite(), values)
