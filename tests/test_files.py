"""Row files in the forms that people save them, and result files."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import eigenstream as es
from eigenstream.core.errors import InputError
from eigenstream.store.dataset import Dataset
from eigenstream.store.formats.base import Selection

ROWS = np.random.default_rng(0).integers(0, 100, (210, 6)).astype(np.float32)


def read_all(*patterns, shards=1, shuffled=False, column=None):
    dataset = Dataset.open([str(pattern) for pattern in patterns], Selection(column))
    found, seen = np.zeros((dataset.count, dataset.width)), np.zeros(dataset.count, int)
    for shard in range(shards):
        for piece in dataset.pieces(40, shard, shards, shuffled=shuffled and dataset.seekable):
            found[piece.index()] = piece.rows
            seen[piece.index()] += 1
    assert (seen == 1).all()
    return found


def parquet(column, **options):
    return lambda path: pq.write_table(pa.table({"id": range(210), "v": column}), path, **options)


def npy(array):
    return lambda path: np.save(path, array)


def tensors(**named):
    return lambda path: safetensors.torch.save_file(named, path)


FORMS = {
    **{
        f"{kind}.npy": npy(ROWS.astype(kind))
        for kind in ["f2", "f4", "f8", "g", "i1", "u2", "u4", "i8", "u8", ">f4", ">i2"]
    },
    "fortran.npy": npy(np.asfortranarray(ROWS)),
    "fortran-big-endian.npy": npy(np.asfortranarray(ROWS.astype(">f8"))),
    "axes.npy": npy(ROWS.reshape(5, 6, 7, 6)),
    "fortran-axes.npy": npy(np.asfortranarray(ROWS.reshape(30, 7, 6))),
    "float32.safetensors": tensors(rows=torch.tensor(ROWS), labels=torch.arange(210)),
    "bfloat16.safetensors": tensors(rows=torch.tensor(ROWS).bfloat16().view(30, 7, 6)),
    "lists.parquet": parquet(ROWS.tolist()),
    "groups.parquet": parquet(ROWS.astype(int).tolist(), row_group_size=33),
    "large.parquet": parquet(pa.array(ROWS.tolist(), pa.large_list(pa.float32()))),
    "half.parquet": parquet(pa.FixedSizeListArray.from_arrays(ROWS.ravel().astype("f2"), 6)),
    "tensor.parquet": parquet(pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)),
    "pandas.PARQUET": lambda path: pd.DataFrame({"v": list(ROWS)}).to_parquet(path),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("shards", "shuffled"), [(1, False), (4, False), (3, True), (20, True)])
def test_every_form_gives_every_row_once(tmp_path, name, shards, shuffled):
    FORMS[name](tmp_path / name)
    np.testing.assert_array_equal(read_all(tmp_path / name, shards=shards, shuffled=shuffled), ROWS)


def test_folders_and_globs_go_in_natural_order_and_skip_bookkeeping(tmp_path):
    folder = tmp_path / "rows [1]"
    (folder / "_temporary").mkdir(parents=True)
    for number, part in zip((2, 3, 10, 11), np.split(ROWS, [7, 7, 100]), strict=True):
        np.save(folder / f"part-{number}.npy", part.astype("f8" if number == 10 else "f4"))
    for junk in ("._part-2.npy", "_temporary/part-1.npy", "README.md"):
        (folder / junk).write_text("junk")
    for pattern in (folder, tmp_path / "*" / "part-*.npy"):
        np.testing.assert_array_equal(read_all(pattern, shards=3, shuffled=True), ROWS)
    with pytest.raises(InputError, match="given twice"):
        read_all(folder, folder / "part-2.npy")


def test_two_candidates_need_a_name(tmp_path):
    tensors(a=torch.zeros(3, 2), b=torch.tensor(ROWS))(path := tmp_path / "two.safetensors")
    with pytest.raises(InputError, match="--column with one of a, b"):
        read_all(path)
    np.testing.assert_array_equal(read_all(path, column="b"), ROWS)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([1.0], "row 209 has 1 numbers, not 6"),
        (None, "row 209 has no vector"),
        ([None] * 6, "row 209 has a missing"),
    ],
)
def test_ragged_parquet_names_the_row(tmp_path, last, message):
    parquet([*ROWS[:-1].tolist(), last], row_group_size=50)(tmp_path / "rows.parquet")
    with pytest.raises(InputError, match=message):
        read_all(tmp_path / "rows.parquet")


def test_a_result_is_plain_safetensors_and_comes_back_whole(tmp_path):
    subspace = es.PCA(3).fit(ROWS).subspace_
    head = es.MemoryClassifier(subspace=subspace).fit(ROWS, ["a", "b", "c"] * 70).head_
    es.Result({"../odd\nname": subspace, "head": head}).save(path := tmp_path / "result")
    assert torch.equal(safetensors.torch.load_file(path)["head/weight"], head.weight)
    assert list(es.load(path)) == ["../odd\nname", "head"]
    np.testing.assert_array_equal(es.load(path)["head"].predict(ROWS), head.predict(ROWS))
    assert es.load(path)["../odd\nname"].fingerprint == subspace.fingerprint
    assert [found.name for found in tmp_path.iterdir()] == ["result"]
