"""The same rows, in every form that people save them in."""

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch
import zarr

from eigenstream.store.dataset import Dataset
from eigenstream.store.formats.base import Selection

# Quarters are exact in every float type, and in decimals.
WHOLE = np.random.default_rng(0).integers(0, 100, (210, 6)) * (np.arange(1260) % 5 > 0).reshape(
    -1, 6
)
ROWS = (WHOLE / 4).astype(np.float32)
LABELS = np.array(["cat", "dog", "dog"] * 70)
FRAME = pd.DataFrame({"id": np.arange(5000, 5210), "label": LABELS, "v": list(ROWS)})
WIDE = pd.DataFrame(ROWS).add_prefix("e")
TENSOR, IS_CAT = torch.tensor(ROWS), torch.tensor(LABELS == "cat")


def read_all(*patterns, shards=1, shuffled=False, **selection):
    dataset = Dataset.open([str(pattern) for pattern in patterns], Selection(**selection))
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


def pt(saved):
    return lambda path: torch.save(saved, path)


def hdf5(array, **options):
    def save(path):
        with h5py.File(path, "w", userblock_size=512) as file:
            file.create_dataset("group/rows", data=array, **options)
            file["label"] = LABELS.tolist()

    return save


def zarr_array(array, **options):
    return lambda path: zarr.create_array(path, data=array, **options)


def zarr_group(path):
    group = zarr.open_group(path, mode="w")
    group.create_array("inner/rows", data=ROWS, chunks=(50, 4))
    group.create_array("label", shape=(210,), dtype=str)[:] = LABELS


def arrow_stream(path, compression=None):
    """Each batch has a dictionary of its own."""
    frames = [FRAME[n : n + 33].astype({"label": "category"}) for n in range(0, 210, 33)]
    frames[1] = frames[1].assign(label=frames[1].label.cat.reorder_categories(["dog", "cat"]))
    batches = [pa.RecordBatch.from_pandas(frame, preserve_index=False) for frame in frames]
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(path, batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)


def spark(path):
    """Every other vector is sparse."""
    fields = {"type": pa.int8(), "size": pa.int32()}
    fields |= {"indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    cells = [
        (1, None, None, row) if number % 2 else (0, 6, row.nonzero()[0], row[row != 0])
        for number, row in enumerate(ROWS.astype(float))
    ]
    parquet(pa.array(cells, pa.struct(fields)), row_group_size=64)(path)


def fvecs(path):
    np.c_[np.full(210, 6, "<i4").view("<f4"), ROWS].tofile(path)


def written(before=b"", **options):
    options = {"index": False} | options
    return lambda path: path.write_bytes(before + WIDE.to_csv(**options).encode())


LISTS = FRAME.assign(v=ROWS.tolist())
NOTES = WIDE.assign(text=[f'say "{n}",\n\nthen; stop' if n > 150 else "-" for n in range(210)])
FORMS = {
    "plain.npy": npy(ROWS),
    **{f"{kind}.npy": npy(ROWS.astype(kind)) for kind in ["f2", "f8", "g", ">f4"]},
    "fortran.npy": npy(np.asfortranarray(ROWS)),
    "fortran-big-endian.npy": npy(np.asfortranarray(ROWS.astype(">f8"))),
    "axes.npy": npy(ROWS.reshape(5, 6, 7, 6)),
    "fortran-axes.npy": npy(np.asfortranarray(ROWS.reshape(30, 7, 6))),
    "plain.npz": lambda path: np.savez(path, label=LABELS, rows=ROWS, ids=WHOLE),
    "plain.packed.npz": lambda path: np.savez_compressed(path, label=LABELS, rows=ROWS),
    "fortran.npz": lambda path: np.savez_compressed(
        path, np.asfortranarray(ROWS.reshape(7, 30, 6))
    ),
    "plain.safetensors": tensors(rows=TENSOR, label=IS_CAT),
    "bfloat16.safetensors": tensors(rows=TENSOR.bfloat16().view(30, 7, 6)),
    "plain.pt": pt({"label": IS_CAT, "rows": TENSOR, "model": "name"}),
    "parameter.pth": pt(torch.nn.Parameter(TENSOR.bfloat16())),
    "first-token.pt": pt((torch.stack([TENSOR * 2, TENSOR], 1).bfloat16()[:, 1], IS_CAT)),
    "transposed.pt": pt(TENSOR.T.contiguous().T),
    "plain.parquet": lambda path: FRAME.to_parquet(path, row_group_size=33),
    "large.parq": parquet(pa.array(ROWS.tolist(), pa.large_list(pa.float32()))),
    "half.pq": parquet(pa.FixedSizeListArray.from_arrays(ROWS.ravel().astype("f2"), 6)),
    "tensor.PARQUET": parquet(pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)),
    "wide.parquet": lambda path: (
        WIDE.set_axis(FRAME.id[::-1] / 2).rename_axis("e6").to_parquet(path)
    ),
    "spark.snappy.parquet": spark,
    "plain.arrow": arrow_stream,
    "zstd.arrows": lambda path: arrow_stream(path, "zstd"),
    "plain.feather": lambda path: FRAME.astype({"label": "category"}).to_feather(
        path, chunksize=50
    ),
    "wide.feather": lambda path: WIDE.to_feather(path, compression="uncompressed"),
    "plain.h5": hdf5(ROWS),
    "big-endian.h5": hdf5(ROWS.astype(">f8")),
    "chunks.hdf5": hdf5(ROWS, chunks=(32, 2), compression="gzip"),
    "axes.h5": hdf5(ROWS.reshape(2, 15, 7, 6), chunks=(1, 4, 3, 6), compression="lzf"),
    "plain.zarr": zarr_group,
    "two.zarr": zarr_array(ROWS, chunks=(64, 6), zarr_format=2),
    "shards": zarr_array(ROWS.reshape(30, 7, 6), chunks=(4, 7, 6), shards=(16, 7, 6)),
    "plain.fvecs": fvecs,
    "plain.csv": lambda path: WIDE.assign(label=LABELS).to_csv(path),
    "plain.csv.gz": lambda path: LISTS.to_csv(path, index=False),
    "lists.tsv": lambda path: LISTS.to_csv(path, sep="\t", header=False),
    "printed.tsv.bz2": lambda path: FRAME.to_csv(path, sep="\t"),
    "numbered.csv.xz": lambda path: pd.DataFrame(ROWS).to_csv(path, index=False),
    "numbered-index.csv": lambda path: pd.DataFrame(ROWS).to_csv(path),
    "savetxt.csv": lambda path: np.savetxt(path, ROWS, delimiter=",", fmt="%g"),
    "remark.csv": lambda path: np.savetxt(path, ROWS, delimiter=",", header=",".join(WIDE)),
    "words.tsv": lambda path: WIDE.set_axis(LABELS).to_csv(path, sep="\t", header=False),
    "r.csv": lambda path: WIDE.set_axis(LABELS).to_csv(path, index_label=False),
    "semicolons.csv": written(b"\xef\xbb\xbf", sep=";", lineterminator="\r\n"),
    "scalars.csv": lambda path: FRAME.assign(v=[[*row] for row in ROWS]).to_csv(path),
    "saved-twice.csv": lambda path: WIDE.assign(**{"Unnamed: 0": 1}).to_csv(path),
    "year.csv": written(b"Survey, 2024\n"),
    "padded-year.csv": written(b"Survey,2024,,,,\n"),
    "mac.csv": written(lineterminator="\r"),
    "blank-lines.csv": written(b"\n", lineterminator="\n\n  \n"),
    "title.csv": written(b"Embeddings of 2024\n\n"),
    "spreadsheet.csv": written(b"Embeddings,,,,,\n,,,,,\n"),
    "excel.csv": written(b"sep=;\n", sep=";"),
    "notes.csv": lambda path: NOTES.to_csv(path, index=False),
}
