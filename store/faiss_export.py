"""A subspace as one of faiss's own transforms, so that an index needs nothing from eigenstream."""

from typing import Any

import torch

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.result import Subspace


def faiss_transform(fitted: Any, *, whiten: bool | None = None) -> Any:
    """A trained `faiss.LinearTransform` that gives the codes of a `PCA` or of a `Subspace`.

    By default it whitens if the `PCA` does. Save it with `faiss.write_VectorTransform`.
    """
    faiss = _faiss()
    subspace = fitted.subspace_ if hasattr(fitted, "whiten") else fitted
    if not isinstance(subspace, Subspace):
        raise InputError(
            f"expected a PCA, or a subspace such as result['data'], not a {type(fitted).__name__}"
        )
    matrix = subspace.components.double().cpu()
    if getattr(fitted, "whiten", False) if whiten is None else whiten:
        matrix = matrix * subspace.whitening().cpu()[:, None]
    matrix = matrix.float()  # before the bias is made, so that the mean's code is zero
    bias = -(matrix.double() @ subspace.mean.double().cpu()).float()
    if not torch.cat([matrix.flatten(), bias]).isfinite().all():
        raise InputError("this subspace is beyond the range of float32, which faiss works in")
    transform = faiss.LinearTransform(subspace.width, len(matrix), True)
    faiss.copy_array_to_vector(matrix.flatten().numpy(), transform.A)
    faiss.copy_array_to_vector(bias.numpy(), transform.b)
    transform.is_trained = True
    transform.set_is_orthonormal()  # which lets an index reconstruct its vectors
    return transform


def faiss_index(
    fitted: Any, index: Any, *, whiten: bool | None = None, normalize: bool = False
) -> Any:
    """A `faiss.IndexPreTransform` that takes whole rows, and keeps their codes in `index`.

    With `normalize`, each row of codes has unit length. Save it with `faiss.write_index`.
    """
    faiss, transform = _faiss(), faiss_transform(fitted, whiten=whiten)
    if index.d != transform.d_out:
        raise InputError(f"the index has width {index.d}, and the codes have {transform.d_out}")
    chain = faiss.IndexPreTransform(index)
    if normalize:
        chain.prepend_transform(faiss.NormalizationTransform(index.d))
    chain.prepend_transform(transform)
    return chain


def _faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise InputError("this needs faiss: pip install 'eigenstream[faiss]'") from None
    return faiss
