"""PCA of a Dask array in one pass: fit each block of rows where it lies, and merge the fits.

    python examples/fit_dask_array.py ROWS.npy BASIS.safetensors

Only estimators travel between the processes. For a cluster of your own, pass its address to
`Client`, and make the array with `dask.array.from_zarr` or the like.
"""

import sys

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import eigenstream as es

RANK, BLOCK_ROWS, FAN_IN = 16, 10_000, 8


def fit_block(rows: np.ndarray) -> es.PCA:
    return es.PCA(RANK).partial_fit(rows)  # unlike `fit`, it reads the rows only once


def fit(array: da.Array) -> es.PCA:
    blocks = array.rechunk({1: -1}).to_delayed().ravel()  # each with all the columns
    fits = [dask.delayed(fit_block)(block) for block in blocks]
    while len(fits) > 1:  # in a tree, so that no process holds many of them
        fits = [dask.delayed(es.merge)(fits[i : i + FAN_IN]) for i in range(0, len(fits), FAN_IN)]
    return fits[0].compute()


def read_block(path: str, start: int) -> np.ndarray:
    return np.array(np.load(path, mmap_mode="r")[start : start + BLOCK_ROWS])


def open_array(path: str) -> da.Array:
    """Each worker reads its own blocks."""
    rows = np.load(path, mmap_mode="r")
    return da.concatenate(
        da.from_delayed(
            dask.delayed(read_block)(path, i), rows[i : i + BLOCK_ROWS].shape, rows.dtype
        )
        for i in range(0, len(rows), BLOCK_ROWS)
    )


if __name__ == "__main__":
    # Dask's workers run whatever they are sent, so nothing here listens beyond this machine.
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        pca = fit(open_array(sys.argv[1]))
    pca.result().save(sys.argv[2])
    print(f"{pca.n_samples_:,} rows; rank {RANK} keeps {pca.explained_variance_ratio_.sum():.2%}")
