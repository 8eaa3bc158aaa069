"""`PCA` on sparse matrices and on arrays that can only be sliced."""

import tracemalloc

import dask.array
import h5py
import numpy as np
import pytest
import zarr
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import eigenstream as es
from tests import processes, truth
from tests.test_pca import jacobi_variances

ROWS = truth.decaying_rows(3000, 200).numpy()
PIECE = 300  # rows


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    cores = (f"core.subspace.{name}" for name in ("pieces", "sparse", "lanczos"))
    for module in ("arrays", "store.sliced", *cores):
        monkeypatch.setattr(f"eigenstream.{module}.PIECE_VALUES", PIECE * 200)


class Watched:
    """An array that can only be sliced, and notes each slice's place and size."""

    def __init__(self, array, chunks=None):
        self._array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.reads = []

    def __len__(self):
        return len(self._array)

    def __getitem__(self, key):
        self.reads.append((key, (part := self._array[key]).size))
        return part


def stored(kind, rows, folder):
    if kind == "hdf5":
        return h5py.File(folder / "rows.h5", "w").create_dataset("x", data=rows, chunks=(70, 50))
    if kind == "zarr":
        return zarr.create_array(folder / "rows.zarr", data=rows, chunks=(700, 200))
    if kind == "dask":
        return dask.array.from_array(rows, chunks=((1000, 1, 999, 1000), 120))
    np.save(path := folder / "rows.npy", rows.astype(">f4", order=kind))
    return np.load(path, mmap_mode="r")


def assert_is_pca_of(pca, rows, tolerance):
    values = truth.pca(rows, pca.n_components_, pca.center)[0]
    np.testing.assert_allclose(pca.explained_variance_, values, tolerance)
    assert truth.excess(pca.components_, rows, pca.center) < tolerance / 10
    total = np.trace(truth.covariance(rows, pca.center))
    np.testing.assert_allclose(pca.subspace_.total_variance, total, tolerance)


@pytest.mark.parametrize("kind", ["hdf5", "zarr", "dask", "C", "F"])
def test_stored_arrays_give_what_arrays_in_memory_do(kind, tmp_path):
    given, pca = stored(kind, ROWS, tmp_path), es.PCA(5, method="exact", whiten=True)
    codes = pca.fit_transform(given)
    assert_is_pca_of(pca, ROWS, 1e-10)
    np.testing.assert_allclose(codes, pca.transform(ROWS), atol=1e-5)
    np.testing.assert_allclose(pca.score_samples(given), pca.score_samples(ROWS), 1e-6)
    assert_is_pca_of(es.PCA(5).partial_fit(given), ROWS, 5e-3)


def test_a_fit_reads_each_piece_once_and_still_knows_its_rows():
    pca = es.PCA(5, method="exact").fit(given := Watched(ROWS[:, :100]))
    assert sum(size for _, size in given.reads) == ROWS[:, :100].size
    twin = es.PCA(5, method="exact").fit(ROWS[:, :100]).partial_fit(ROWS[:9, 100:])
    with pytest.raises(ValueError, match="same rows"):
        es.merge([pca, twin])


def test_a_flat_spectrum_takes_the_covariance_or_a_warning(tmp_path, caplog):
    rows = np.random.default_rng(0).standard_normal((3000, 200)).astype(np.float32)
    assert_is_pca_of(es.PCA(5).fit(Watched(rows)), rows, 1e-4)
    for given, flat in ((ROWS, False), (rows, True)):
        np.save(path := tmp_path / "rows.npy", given)
        processes.call("fit", path, "--rank", 5, "--out", tmp_path / "out").succeeded()
        assert ("--method exact" in caplog.text) == flat


@pytest.mark.parametrize("shape", [(3000, 200), (30, 100, 200), (2, 3, 500, 200)])
@pytest.mark.parametrize("method", ["exact", "sketch"])
def test_nothing_reads_more_than_a_piece(shape, method):
    given, pca = Watched(ROWS.reshape(shape)), es.PCA(5, method=method)
    codes = pca.fit_transform(given)
    assert_is_pca_of(pca, ROWS, 1e-3)
    assert codes.shape == (*shape[:-1], 5)
    np.testing.assert_allclose(codes.reshape(-1, 5), pca.transform(ROWS), atol=1e-5)
    np.testing.assert_array_equal(pca.transform(given), codes)
    assert pca.score(given) == pytest.approx(pca.score(ROWS), rel=1e-12)
    assert pca.partial_fit(given).n_samples_ == 6000
    assert max(size for _, size in given.reads) <= PIECE * 200


def test_a_pass_reads_each_chunk_once():
    es.PCA(5).fit(ROWS).transform(given := Watched(ROWS, chunks=(700, 50)))
    assert [key[0].start for key, _ in given.reads] == [0, 700, 1400, 2100, 2800]


@pytest.mark.parametrize("rank", [4, 16])
def test_sorted_topics_are_sketched_as_well_as_in_memory(rank):
    rows = np.concatenate([np.roll(part, i, 1) + i / 9 for i, part in enumerate(np.split(ROWS, 6))])
    pca = es.PCA(rank, method="sketch").fit(Watched(rows))
    assert truth.excess(pca.components_, rows) < 5e-4
    np.testing.assert_allclose(
        pca.explained_variance_, truth.variances_along(pca.components_, rows), 1e-4
    )


def counts(count, width, dtype=np.float64):
    """Words by Zipf's law, from eight topics."""
    chance, length = np.random.default_rng(0), 12
    words = (chance.zipf(1.3, (count, length)) + 37 * chance.integers(0, 8, (count, 1))) % width
    starts = np.arange(count + 1) * length
    # A word that comes twice is stored twice, and a row's words are in no order.
    return sparse.csr_array((np.ones(words.size, dtype), words.ravel(), starts), (count, width))


@pytest.mark.parametrize(
    ("shape", "method"),
    [((1500, 300), "auto"), ((200, 400), "sketch"), ((50, 400), "auto"), ((1500, 40), "auto")],
)
@pytest.mark.parametrize("center", [True, False])
def test_sparse_rows_give_exact_components(shape, method, center):
    given = counts(*shape)
    rows, before = given.toarray(), given.indices.copy()
    pca = es.PCA(6, method=method, center=center, whiten=True)
    codes = pca.fit_transform(given)
    assert_is_pca_of(pca, rows, 1e-9)
    np.testing.assert_allclose(codes, pca.transform(rows), atol=1e-10)
    np.testing.assert_array_equal(given.indices, before)


@pytest.mark.parametrize("form", ["csr_matrix", "csc_array", "coo_matrix", "lil_array"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
def test_every_sparse_form_and_type(form, dtype):
    given = getattr(sparse, form)(counts(1500, 300, dtype))
    pca = es.PCA(6).fit(given)
    assert_is_pca_of(pca, given.toarray(), 1e-5)
    codes, expected = pca.transform(given), pca.transform(given.toarray())
    assert codes.dtype == expected.dtype
    np.testing.assert_allclose(codes, expected, atol=1e-5)


def test_a_wide_vocabulary_is_never_made_dense():
    narrow = counts(3000, 300)
    given = sparse.csr_array((narrow.data, narrow.indices * 233, narrow.indptr), (3000, 70_000))
    tracemalloc.start()
    pca = es.PCA(3).fit(given)
    codes, score, peak = pca.transform(given), pca.score(given), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.15 * 3000 * 70_000 * 8
    values, vectors = truth.pca(rows := narrow.toarray(), 3)
    np.testing.assert_allclose(pca.explained_variance_, values, 1e-10)
    np.testing.assert_allclose(abs(codes), abs((rows - rows.mean(0)) @ vectors.T), atol=1e-9)
    np.testing.assert_allclose(pca.score_samples(given[:9]), pca.score_samples(given[:9].toarray()))
    assert score == pytest.approx(pca.score_samples(given).mean())


@pytest.mark.parametrize("cuts", [[500, 1000, 2000], [3, 10, 1500, 1510]])
def test_sparse_batches_mix_with_dense_ones(cuts):
    given, pca = counts(3000, 300), es.PCA(6)
    for place, (start, stop) in enumerate(zip([0, *cuts], [*cuts, 3000], strict=True)):
        pca.partial_fit(given[start:stop].toarray() if place == 1 else given[start:stop])
    assert_is_pca_of(pca, given.toarray(), 1e-2)
    assert_is_pca_of(pca.fit(given[:1500]).partial_fit(given[1500:]), given.toarray(), 1e-2)


def test_sparse_rows_of_low_rank_with_equal_variances_or_a_large_mean():
    labels = np.arange(3000)[:, None] % 150
    pca = make_pipeline(OneHotEncoder(), es.PCA(6)).fit(labels)[-1]
    np.testing.assert_allclose(pca.explained_variance_, 3000 / 2999 / 150)
    assert es.PCA(6).fit(counts(3, 300)[np.arange(3000) % 3]).rank_ == 2
    assert es.PCA(6).fit(counts(1, 300)[np.zeros(3000, int)]).rank_ == 0
    assert es.PCA(6).fit(sparse.csr_array((3000, 300))).rank_ == 0
    rows = counts(1500, 300).toarray()
    rows[:, 7] += 1e6
    assert_is_pca_of(es.PCA(6).fit(sparse.csr_array(rows)), rows, 1e-7)
    rows[:, 7] = 1.7e12 + 2e7 * np.arange(1500)  # a timestamp
    found = es.PCA(6).fit(sparse.csr_array(rows)).explained_variance_
    np.testing.assert_allclose(found, jacobi_variances(rows)[:6], 5e-3)
    tiny = counts(1500, 300) * 1e-30
    assert_is_pca_of(es.PCA(6).fit(tiny), tiny.toarray(), 1e-9)


@pytest.mark.parametrize("wrap", [sparse.csr_array, Watched])
@pytest.mark.parametrize("method", ["exact", "sketch"])
def test_weights_and_bad_rows(wrap, method):
    rows, weights = counts(1500, 200).toarray(), np.arange(1500) % 3
    pca, kept = es.PCA(4, method=method), rows.repeat(weights, 0)
    rows[1200, 5] = np.nan
    assert_is_pca_of(pca.fit(wrap(rows), sample_weight=weights), kept, 5e-3)
    for call in (pca.fit, pca.partial_fit, pca.transform, pca.score):
        with pytest.raises(ValueError, match="row 1200 holds NaN"):
            call(wrap(rows))
    assert_is_pca_of(pca.partial_fit(wrap(rows), sample_weight=0), kept, 5e-3)
    assert pca.n_samples_ == weights.sum()


def test_what_cannot_be_read_is_named():
    lazy = dask.array.from_array(ROWS)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        es.PCA(2).fit(lazy[lazy[:, 0] > 0])
    with pytest.raises(ValueError, match="masked values"):
        es.PCA(2).fit(Watched(np.ma.masked_greater(ROWS, 0.9)))


def test_sparse_rows_form_few_dense_ones_at_a_time():
    rows = sparse.random_array((300, 1 << 16), density=1e-3, format="csr", rng=0)
    tracemalloc.start()
    pca = es.PCA(3).fit(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 24 * rows.shape[1]
    centred = np.eye(300) - 1 / 300
    values = np.linalg.eigvalsh(centred @ (rows @ rows.T).toarray() @ centred)[:-4:-1] / 299
    np.testing.assert_allclose(pca.explained_variance_, values, rtol=1e-10)
