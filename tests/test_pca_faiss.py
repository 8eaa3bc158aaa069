"""A subspace within faiss, saved and loaded by faiss itself."""

import sys

import faiss
import numpy as np
import pytest

import eigenstream as es
from tests import truth

ROWS = truth.decaying_rows(600, 40).numpy()


def right_codes(pca, normalize=False):
    values, vectors = truth.pca(ROWS, 6, pca.center)
    vectors = vectors * np.sign((vectors * pca.components_).sum(1, keepdims=True))
    codes = (ROWS - pca.center * truth.wide(ROWS).mean(0)) @ vectors.T
    codes = codes / np.sqrt(values) if pca.whiten else codes
    return codes / np.linalg.norm(codes, axis=1, keepdims=True) if normalize else codes


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("whiten", [True, False])
def test_a_saved_transform_gives_the_codes(center, whiten, tmp_path):
    pca, path = es.PCA(6, center=center, whiten=whiten).fit(ROWS), str(tmp_path / "pca.faiss")
    pca.result().save(tmp_path / "basis.safetensors")
    stored = es.load(tmp_path / "basis.safetensors")["data"]
    for transform in (es.faiss_transform(pca), es.faiss_transform(stored, whiten=whiten)):
        faiss.write_VectorTransform(transform, path)
        codes = faiss.read_VectorTransform(path).apply(ROWS)
        np.testing.assert_allclose(codes, pca.transform(ROWS), atol=1e-5)
        np.testing.assert_allclose(codes, right_codes(pca), atol=1e-5)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("kind", ["Flat", "IVF4,Flat"])
def test_a_saved_index_finds_the_nearest_codes(normalize, kind, tmp_path):
    pca, path = es.PCA(6, whiten=True).fit(ROWS), str(tmp_path / "index.faiss")
    index = es.faiss_index(pca, faiss.index_factory(6, kind), normalize=normalize)
    index.train(ROWS[20:])  # which must leave the transform alone
    index.add(ROWS[20:])
    faiss.write_index(index, path)
    if ivf := faiss.try_extract_index_ivf(index := faiss.read_index(path)):
        ivf.nprobe = 4
    codes = right_codes(pca, normalize)
    distances = ((codes[:20, None] - codes[20:]) ** 2).sum(-1)
    found, nearest = index.search(ROWS[:20], 3)
    np.testing.assert_array_equal(nearest, distances.argsort()[:, :3])
    np.testing.assert_allclose(found, np.sort(distances)[:, :3], atol=1e-4)


def test_an_index_reconstructs_its_rows():
    index = es.faiss_index(pca := es.PCA(6).fit(ROWS), faiss.IndexFlatL2(6))
    index.add(ROWS)
    expected = pca.inverse_transform(pca.transform(ROWS))
    np.testing.assert_allclose(index.reconstruct_n(0, 600), expected, atol=1e-5)


def test_mistakes_are_named(monkeypatch):
    pca = es.PCA(6).fit(ROWS)
    with pytest.raises(ValueError, match="the index has width 40, and the codes have 6"):
        es.faiss_index(pca, faiss.IndexFlatL2(40))
    with pytest.raises(ValueError, match="not a Result"):
        es.faiss_transform(pca.result())
    with pytest.raises(ValueError, match="beyond the range of float32"):
        es.faiss_transform(es.PCA(6).fit(truth.wide(ROWS) * 1e60))
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(es.EigenstreamError, match=r"eigenstream\[faiss\]"):
        es.faiss_transform(pca)
