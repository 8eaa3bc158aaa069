"""A subspace as one of faiss's own transforms, so that an index needs nothing from eigenstream."""

from typing import Any

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.result import Subspace


def faiss_transform(fitted: Any, *, whiten: bool | None = None) -> Any:
    """A trained `faiss.LinearTransform` that gives the codes of a `PCA` or of a `Subspace`.

    By default it whitens if the `PCA` does. Save it with `faiss.write_VectorTransform`.
    """
    return _linear(*_parts(fitted, whiten))


def faiss_index(
    fitted: Any, index: Any, *, whiten: bool | None = None, normalize: bool = False
) -> Any:
    """A `faiss.IndexPreTransform` that takes whole rows, and keeps their codes in `index`.

    With `normalize`, each row of codes has unit length. Save it with `faiss.write_index`.
    """
    faiss, (matrix, mean) = _faiss(), _parts(fitted, whiten)
    if index.d != len(matrix):
        raise InputError(f"the index has width {index.d}, and the codes have {len(matrix)}")
    chain = faiss.IndexPreTransform(index)
    if normalize:
        chain.prepend_transform(faiss.NormalizationTransform(index.d))
    chain.prepend_transform(_linear(matrix, torch.zeros_like(mean)))
    if mean.any():  # a step of its own, since a bias could not give the whole mean back
        centring = faiss.CenteringTransform(len(mean))
        faiss.copy_array_to_vector(_array(mean), centring.mean)
        centring.is_trained = True
        chain.prepend_transform(centring)
    return chain


def _parts(fitted: Any, whiten: bool | None) -> tuple[Tensor, Tensor]:
    """The matrix, as faiss will round it, and the mean. Both are in float64."""
    subspace = fitted.subspace_ if hasattr(fitted, "whiten") else fitted
    if not isinstance(subspace, Subspace):
        raise InputError(
            f"expected a PCA, or a subspace such as result['data'], not a {type(fitted).__name__}"
        )
    matrix = subspace.components.double().cpu()
    if getattr(fitted, "whiten", False) if whiten is None else whiten:
        matrix = matrix * subspace.whitening().cpu()[:, None]
    return matrix.float().double(), subspace.mean.double().cpu()


def _linear(matrix: Tensor, mean: Tensor) -> Any:
    transform = (faiss := _faiss()).LinearTransform(len(mean), len(matrix), True)
    faiss.copy_array_to_vector(_array(matrix), transform.A)
    faiss.copy_array_to_vector(_array(-matrix @ mean), transform.b)
    transform.is_trained = True
    transform.set_is_orthonormal()  # which lets an index reconstruct its rows
    return transform


def _array(values: Tensor) -> Any:
    if not (narrow := values.float().flatten()).isfinite().all():
        raise InputError("this subspace is beyond the range of float32, which faiss works in")
    return narrow.numpy()


def _faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise InputError("this needs faiss: pip install 'eigenstream[faiss]'") from None
    return faiss
