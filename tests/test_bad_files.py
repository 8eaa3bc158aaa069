"""Damaged, ambiguous and exploding files. Each gives one line that names it."""

import gzip
import os
import pickle
import struct
import subprocess
import sys

import h5py
import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zarr

import eigenstream as es
from eigenstream.core.errors import InputError, LimitError
from eigenstream.store.formats import open_rows
from eigenstream.store.formats.base import Selection, Source
from tests.forms import FORMS, ROWS, TENSOR, WIDE, parquet, pt
from tests.processes import run

BINARY = [n for n in FORMS if n.startswith("plain") and not n.endswith((".csv", ".zarr"))]


def read(path, **selection):
    file = open_rows(Source(path), Selection(**selection))
    file.read([(0, file.count)], out := torch.empty(file.count, file.width))
    return out


def refusal(path):
    with pytest.raises(InputError) as caught:
        read(path)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", BINARY)
def test_a_file_cut_anywhere_is_refused(tmp_path, name):
    FORMS[name](path := tmp_path / name)
    whole = path.read_bytes()
    for size in (3, 9, 100, len(whole) // 2 + 1, len(whole) - 8, len(whole) - 1):
        path.write_bytes(whole[:size])
        refusal(path)


@pytest.mark.parametrize("name", [name for name in BINARY if name != "plain.h5"])
def test_a_changed_byte_gives_rows_or_one_line(tmp_path, name):
    """Where a format has a checksum, the rows are the true ones."""
    FORMS[name](path := tmp_path / name)
    whole, refused = path.read_bytes(), 0
    for place in [*range(0, 24, 3), *np.linspace(24, len(whole) - 1, 24).astype(int)]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            rows = read(path)
        except InputError:
            refused += bool(refusal(path))
        else:
            assert torch.equal(rows, TENSOR) or not name.endswith((".npz", ".gz"))
    assert refused


def appended(path):
    with path.open("wb") as file:
        np.save(file, ROWS[:50]), np.save(file, ROWS[50:])


def twice(name):
    def save(path):
        FORMS[name](path)
        path.write_bytes(path.read_bytes() * 2)

    return save


def text(content):
    return lambda path: path.write_bytes(content)


def virtual(path):
    layout = h5py.VirtualLayout(ROWS.shape, "f4")
    layout[:] = h5py.VirtualSource("gone.h5", "rows", ROWS.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("rows", layout)


def linked(path):
    with h5py.File(path, "w") as file:
        file["rows"], file["umap"] = h5py.ExternalLink("other.h5", "rows"), ROWS[:, :2]


def pandas_store(path):
    with h5py.File(path, "w") as file:
        file["frame/block0_values"] = ROWS
        file["frame"].attrs["pandas_type"] = "frame"


def broken_chunk(path):
    FORMS["two.zarr"](path)
    (path / "1.0").write_bytes(b"not zstd")


def result(path):
    es.PCA(3).fit(ROWS).result().save(path)


def shortened(path):
    pd.DataFrame({"v": [np.arange(2000) / 7] * 3}).to_csv(path, index=False)


LONG = WIDE.to_csv(index=False).encode() + b"1.5,2,3,4,5,6\n" * 2000
BLOCKS = pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS.reshape(-1, 2, 3))
BAD = {
    "appended.npy": (appended, "bytes after its array"),
    "appended.arrow": (twice("plain.arrow"), "more follows the end of its stream"),
    "objects.npz": (lambda path: np.savez(path, np.array([[{}]])), "never unpickled"),
    "result.safetensors": (result, "eigenstream result"),
    "result.npy": (result, "eigenstream result"),
    "sparse.pt": (pt(TENSOR.to_sparse()), "sparse"),
    "list.pt": (pt([row.clone() for row in TENSOR]), "no tensor with two or more axes"),
    "old.pt": (text(pickle.dumps([1], 2)), "plain pickle"),
    "virtual.h5": (virtual, "lies in other files"),
    "pandas.h5": (pandas_store, "pandas store"),
    "chunk.zarr": (broken_chunk, "damaged"),
    "ragged.fvecs": (text(struct.pack("<iffiif", 2, 1, 1, 0, 1, 1)), "not all of width 2"),
    "rows.npy.gz": (text(gzip.compress(b"")), "unpack it"),
    "utf16.csv": (text(WIDE.to_csv().encode("utf-16")), "save it as UTF-8"),
    "latin.csv": (text("é,e0,e1\na,1.5,2.5\n".encode("latin-1")), "save it as UTF-8"),
    "short.csv": (text(b"e0,e1,e2\n1.5,2,3\n4,5\n7,8,9\n1,2,3\n"), "'4,5' has 2 cells, not 3"),
    "short-first.csv": (text(b"1.5,2.5\n1.5,2,3.5\n4,5,6\n7,8,9\n"), "cells"),
    "short-last.csv": (text(LONG + b"1,2"), "row 2210 has 2 cells, not 6"),
    "word.csv": (text(LONG + b"1,2,?,4,5,6\n"), "row 2210 has '?' in column 'e2'"),
    "joined.csv": (text(LONG * 2), "has its header again"),
    "numbers-again.csv": (text(b"0,1,2\n1.5,2,0\n" * 2), "has its header again"),
    "total.csv": (text(b"name,e0,e1\na,1.5,2\nb,2.5,1\nTotal,4,3\n"), "named 'Total'"),
    "points.csv": (text(b"e0;e1\n1.965;873\n850;2.004\n"), "no mark for thousands"),
    "late-comma.csv": (text(LONG + b'1,2,"3,5",4,5,6\n'), "row 2210 has '3,5'; pass --decimal"),
    "link.h5": (linked, "more than one dataset; pass --column with one of rows, umap"),
    "batches.pt": (pt(list(TENSOR.split(70))), "torch.cat"),
    "tensors.parquet": (parquet(BLOCKS), "tensors of shape (2, 3)"),
    "thousands.tsv": (text(b"e0\te1\n1,234\t5\n2,000\t6\n"), "no mark for thousands"),
    "shown.tsv": (text(b"e0\te1\te2\n1,234.5\t5\t1\n2,000.5\t6\t1\n"), "no mark for thousands"),
    "years.csv": (text(b"2019,2020,2021\n1.5,2.5,3.5\n4.5,5.5,6.5\n"), "a header or a row"),
    "index.csv": (lambda path: WIDE.to_csv(path, header=False), "column 0 holds whole numbers"),
    "shortened.csv": (shortened, "shortened with '...'"),
    "bare-lists.csv": (text(b"[1.5, 2.5, 3.5, 4.5]\n" * 3), "has '[1.5' in column"),
    "ragged.csv": (text(b'v\n"[1.5, 2]"\n"[3]"\n'), "row 1 has 1 numbers, not 2"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name):
    save, cause = BAD[name]
    save(tmp_path / name)
    assert cause in refusal(tmp_path / name)


def unfinished_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("rows", ROWS.shape, "f4", chunks=(50, 6))[:100] = ROWS[:100]


def unfinished_zarr(path, **options):
    array = zarr.create_array(path, shape=ROWS.shape, dtype="f4", chunks=(50, 6), **options)
    array[:100] = ROWS[:100]


UNFINISHED = {
    "rows.h5": unfinished_hdf5,
    "rows.zarr": unfinished_zarr,
    "two.zarr": lambda path: unfinished_zarr(path, zarr_format=2),
    "shards.zarr": lambda path: unfinished_zarr(path, shards=(100, 6)),
}


@pytest.mark.parametrize("name", UNFINISHED)
def test_absent_chunks_are_filled_only_on_request(tmp_path, name):
    UNFINISHED[name](path := tmp_path / name)
    assert "interrupted write" in refusal(path)
    np.testing.assert_array_equal(read(path, fill_absent=True), np.r_[ROWS[:100], 0 * ROWS[100:]])


def test_absent_chunks_of_nan_are_missing_rows(tmp_path):
    unfinished_zarr(path := tmp_path / "rows.zarr", fill_value=np.nan)
    assert read(path).isnan().all(1).tolist() == [False] * 100 + [True] * 110


def test_an_arrow_file_that_is_cut_while_it_is_read(tmp_path):
    FORMS["plain.arrow"](path := tmp_path / "rows.arrow")
    file, out = open_rows(Source(path), Selection()), torch.empty(210, 6)
    file.read([(0, 10)], out[:10])
    os.truncate(path, 0)
    with pytest.raises(InputError, match=r"rows\.arrow was cut short"):
        file.read([(10, 210)], out[10:])


CUT_ONCE_MAPPED = """
import os, sys
import numpy as np, pyarrow as pa
from eigenstream.launch.cli import main
from eigenstream.store.dataset import Dataset
from eigenstream.store.formats import arrow

def cutting(mapper):
    def mapped(*arguments):
        found = mapper(*arguments)
        os.truncate(sys.argv[2], 0)
        return found
    return mapped

def pieces(*arguments, usual=Dataset.pieces, **options):
    arrow._HELD, pa.memory_map, np.memmap = 100, cutting(pa.memory_map), cutting(np.memmap)
    return usual(*arguments, **options)

Dataset.pieces = pieces
if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("rows.arrow", (), "was cut short"),
        ("rows.npy", (), "was cut short"),
        ("rows.npy", ("--workers", 1), "changed"),
    ],
)
def test_a_file_that_is_cut_once_it_is_mapped(tmp_path, name, flags, cause):
    path, script = tmp_path / name, tmp_path / "cutting.py"
    np.save(path, np.asfortranarray(ROWS)) if name == "rows.npy" else FORMS["plain.arrow"](path)
    script.write_text(CUT_ONCE_MAPPED)
    fit = "fit", path, "--rank", 3, "--out", tmp_path / "out", *flags
    run(*fit, command=(sys.executable, script)).refused(f"{name} {cause}")


def test_the_first_bad_row_of_a_csv_file_is_the_one_named(tmp_path, monkeypatch):
    """Blocks are parsed side by side."""
    monkeypatch.setattr("eigenstream.store.formats.csv._BLOCK", 1500)
    (path := tmp_path / "rows.csv").write_text("x0,x1\n" + "1.5,2.5\n" * 3000 + "1.5,?!\n" * 900)
    assert "row 3000 has '?!'" in refusal(path)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_is_never_run(tmp_path):
    torch.save({"rows": TENSOR, "extra": Touch(tmp_path / "ran")}, tmp_path / "rows.pt")
    assert "never run" in refusal(tmp_path / "rows.pt")
    store = tmp_path / "rows.zarr"
    zarr.create_array(store, data=ROWS, zarr_format=2, compressors=numcodecs.Pickle())
    (store / "0.0").write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    refusal(store)
    assert not (tmp_path / "ran").exists()


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "eigenstream.store.formats.hdf5", raising=False)
    assert "[hdf5] extra" in refusal(tmp_path / "rows.h5")


ZEROS = np.zeros((1 << 15, 64), "f4")
VECTORS = pa.table({"v": pa.FixedSizeListArray.from_arrays(ZEROS.ravel(), 64)})


def zeros_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("rows", data=ZEROS, chunks=(8192, 64), compression="gzip")


def zeros_arrow(path):
    with pa.ipc.new_file(
        path, VECTORS.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as file:
        file.write_table(VECTORS)


LONG_VECTORS = pa.table({"v": list(ZEROS.reshape(-1, 4096))})
CONSTANT = {
    "zeros.npz": lambda path: np.savez_compressed(path, ZEROS),
    "zeros.csv.gz": text(gzip.compress((b"0.000," * 63 + b"0.000\n") * len(ZEROS), 6)),
    "zeros.parquet": lambda path: pq.write_table(LONG_VECTORS, path, compression="zstd"),
    "zeros.feather": zeros_arrow,
    "zeros.h5": zeros_hdf5,
    "zeros.zarr": lambda path: zarr.create_array(
        path, data=ZEROS, config={"write_empty_chunks": True}
    ),
}


@pytest.mark.parametrize("name", CONSTANT)
def test_constant_rows_are_read_up_to_the_limit(tmp_path, monkeypatch, name):
    CONSTANT[name](path := tmp_path / name)
    column = "*" if "csv" in name else None
    assert read(path, column=column).numel() == ZEROS.size
    monkeypatch.setattr("eigenstream.store.formats.limits.FREE_BYTES", 1 << 20)
    with pytest.raises(LimitError, match=f"{name} expands .* 200 times.*--max-expansion"):
        read(path, column=column)
    assert not read(path, column=column, max_expansion=1e6).any()


@pytest.mark.parametrize("name", ["zeros.feather", "zeros.h5", "zeros.zarr"])
def test_a_piece_that_is_decoded_whole_has_a_limit(tmp_path, monkeypatch, name):
    CONSTANT[name](path := tmp_path / name)
    monkeypatch.setattr("eigenstream.store.formats.limits.MAX_PIECE", 1 << 16)
    with pytest.raises(LimitError, match=f"{name} has a (chunk|record batch) of"):
        read(path)


CAPPED = """
import resource, sys
import duckdb, h5py, pyarrow.parquet, zarr
from eigenstream.core.errors import LimitError
from tests.forms import read_all

for path in sys.argv[1:]:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        read_all(path, column="*")
    except LimitError:
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
"""


def test_files_of_gigabytes_in_kilobytes_are_refused_in_little_memory(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("rows", (1 << 30, 64), "f4", chunks=True, compression="gzip")
    zarr.create_array(tmp_path / "a.zarr", shape=(1 << 30, 64), dtype="f4")
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress((b"0.0," * 63 + b"0\n") * (1 << 16)) * 600)
    (tmp_path / "line.csv.gz").write_bytes(gzip.compress(b"0" * (1 << 24)) * 600)
    zeros_arrow(path := tmp_path / "a.arrow")
    path.write_bytes(
        path.read_bytes().replace(
            *(struct.pack("<q", n) + b"\x28\xb5" for n in (ZEROS.nbytes, 1 << 34))
        )
    )
    kind = pa.struct(
        {"type": pa.int8(), "size": pa.int32()}
        | dict.fromkeys(["indices", "values"], pa.list_(pa.int32()))
    )
    pq.write_table(pa.table({"v": pa.array([(0, 1 << 30, [], [])], kind)}), tmp_path / "a.parquet")
    paths = sorted(tmp_path.iterdir())
    done = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    megabytes = list(map(int, done.stdout.split()))
    assert len(megabytes) == len(paths), done.stderr
    assert max(megabytes) < 200
