"""The operators for which the host waits on a card, to read a value, a size or an error code.

Most others that wait are made of these: `linalg.solve`, `inv` and `cholesky` end by checking
errors, and `eigvalsh`, `svdvals` and `matrix_rank` factorise. `linalg.qr`, `solve_triangular` and
the `_ex` forms do not wait. `copies.py` has the rule for copies.
"""

import torch

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_VALUES = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "linalg_matrix_exp"}
_SIZES = {"nonzero", "masked_select", "bincount"}
_SIZES |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}
_ERRORS = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "_linalg_eigvals"}
_ERRORS |= {"linalg_pinv", "linalg_lstsq", "cholesky", "cholesky_inverse"}
_ALWAYS = _VALUES | _SIZES | _ERRORS
_FILLS = {"masked_fill", "masked_fill_", "index_fill", "index_fill_"}  # these read their value


def cause(name, args, kwargs):
    """Why a call waits, if it does."""
    if name in INDEXING:
        return _cause_in_indexing(*args[1:])
    waits = (
        name in _ALWAYS
        or (name == "repeat_interleave" and kwargs.get("output_size") is None)
        or (name in _FILLS and isinstance(args[-1], torch.Tensor) and args[-1].is_cuda)
        or (name == "histc" and not any(args[2:]))  # it finds its own range
        or (name in ("linalg_cholesky_ex", "linalg_inv_ex") and kwargs.get("check_errors"))
        or (name == "_linalg_solve_ex" and kwargs.get("check_errors"))
    )
    return name.lstrip("_") if waits else None


def _cause_in_indexing(indices, value=None, accumulate=False, *_):
    indices = [index for index in indices if index is not None]
    masks = [index for index in indices if index.dtype == torch.bool]
    number = value is not None and not value.is_cuda
    if not all(index.is_cuda for index in indices):
        return "to_device"
    if number and len(indices) == len(masks) == 1 and not accumulate:
        return None  # torch calls `masked_fill_`
    if masks:
        return "mask"
    return "to_device" if number else None
