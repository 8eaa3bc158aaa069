"""What each file format adds to a fit's time, against its library, and the fit's private memory.

Usage: python -m benchmarks.formats [--memory] [--small] [--sketch] [--cpu] [--rows N] [--only NAME]

The time added is a fit's, less that of the same fit on a .npy file just before it. The library
reads the same file in pieces, as often as the fit passes over the rows. Each figure is a median of
three to five rounds. Each run is a fresh fork, with the libraries imported and the file in the page
cache. `--cpu` counts processor time, for a busy machine. `--only` can be repeated.

`--memory` measures memory instead, at 163,840 rows, which fill every buffer, and at ten times that.
It is slow, and needs 6 GB in TMPDIR and 10 GB of memory to write its files.
"""

import argparse
import gzip
import io
import multiprocessing
import os
import re
import tempfile
import time
from contextlib import redirect_stderr, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import h5py
import numpy as np
import pandas  # noqa: F401
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet as pq
import torch
import zarr

import eigenstream.launch.fitting  # noqa: F401
from benchmarks.timing import duration, hardware, keep, table
from eigenstream.launch.cli import app
from eigenstream.store import formats

WIDTH, STEP = 256, 8192
ROUNDS_SECONDS = 8  # for one format, past which three rounds will do


def vectors(rows):
    return pa.table({"v": pa.FixedSizeListArray.from_arrays(rows.ravel(), WIDTH)})


def wide(rows):
    return pa.table({f"e{n}": column for n, column in enumerate(np.ascontiguousarray(rows.T))})


def save_stream(path, rows):
    with pa.ipc.new_stream(path, vectors(rows[:1]).schema) as writer:
        writer.write_table(vectors(rows), 1000)  # as `datasets` does


def save_feather(path, rows):
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with pa.ipc.new_file(path, vectors(rows[:1]).schema, options=options) as writer:
        writer.write_table(vectors(rows), STEP)


def save_spark(path, rows):
    count, values = len(rows), vectors(rows)["v"].chunk(0).cast(pa.list_(pa.float64()))
    fields = {"type": np.ones(count, "i1"), "size": pa.nulls(count, pa.int32())}
    fields |= {"indices": pa.nulls(count, pa.list_(pa.int32())), "values": values}
    column = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    pq.write_table(pa.table({"v": column}), path, STEP)


def save_csv(path, rows):
    """Text is slow to write, so the first rows are repeated."""
    part, body = rows[:2048], io.BytesIO()
    if "cells" in path.name:
        head, cells = "v", ('"[' + ", ".join(map(str, row)) + ']"\n' for row in part)
        body.write("".join(cells).encode())
    else:
        head = ",".join(wide(part).column_names)
        pyarrow.csv.write_csv(wide(part), body, pyarrow.csv.WriteOptions(include_header=False))
    pack = (lambda data: gzip.compress(data, 1)) if path.suffix == ".gz" else bytes
    with path.open("wb") as file:
        file.writelines(
            [pack(f"{head}\n".encode()), *[pack(body.getvalue())] * (len(rows) // len(part))]
        )


def save_hdf5(path, rows):
    with h5py.File(path, "w") as file:
        options = {"chunks": True, "compression": "lzf"} if "lzf" in path.name else {}
        file.create_dataset("rows", data=rows, **options)


def save_npz(path, rows):
    (np.savez_compressed if "deflated" in path.name else np.savez)(path, rows=rows)


def save_fvecs(path, rows):
    np.c_[np.full(len(rows), WIDTH, "<i4").view("<f4"), rows].tofile(path)


def read_sliced(array):
    chunks = getattr(array, "chunks", None) or (1,)
    step = -(-STEP // chunks[0]) * chunks[0]
    for start in range(0, array.shape[0], step):
        np.ascontiguousarray(array[start : start + step])


def read_batches(batches):
    """To matrices, as a fit needs them."""
    for batch in batches:
        column = batch.column(0)
        if batch.num_columns > 1:
            batch.to_tensor(row_major=True)
            continue
        if pa.types.is_string(column.type):
            words = pa.compute.split_pattern(pa.compute.ascii_trim(column, "[]"), ", ")
            column = words.cast(pa.list_(pa.float64()))
        column = column.field("values") if pa.types.is_struct(column.type) else column
        column.flatten().to_numpy()


def read_parquet(path):
    read_batches(pq.ParquetFile(path).iter_batches(STEP))


def read_feather(path):
    file = pa.ipc.open_file(path)
    read_batches(map(file.get_batch, range(file.num_record_batches)))


def read_csv(path):
    read_batches(pyarrow.csv.open_csv(path, pyarrow.csv.ReadOptions(block_size=1 << 23)))


# Each one's writer, its library's reader, and its share of the rows, where it is slow.
FORMATS = {
    "rows.npy": (np.save, None, 1),
    "stored.npz": (save_npz, lambda path: np.load(path)["rows"], 1),
    "deflated.npz": (save_npz, lambda path: np.load(path)["rows"], 1 / 2),
    "rows.pt": (lambda path, rows: torch.save(torch.from_numpy(rows), path), torch.load, 1),
    "rows.fvecs": (save_fvecs, lambda path: np.fromfile(path, "<f4"), 1),
    "plain.h5": (save_hdf5, lambda path: read_sliced(h5py.File(path)["rows"]), 1),
    "lzf.h5": (save_hdf5, lambda path: read_sliced(h5py.File(path)["rows"]), 1),
    "rows.zarr": (
        lambda path, rows: zarr.create_array(path, data=rows, chunks=(4096, WIDTH)),
        lambda path: read_sliced(zarr.open(path, mode="r")),
        1,
    ),
    "stream.arrow": (
        save_stream,
        lambda path: read_batches(pa.ipc.open_stream(pa.OSFile(str(path)))),
        1,
    ),
    "lz4.feather": (save_feather, read_feather, 1),
    "vectors.parquet": (lambda path, rows: pq.write_table(vectors(rows), path), read_parquet, 1),
    "wide.parquet": (
        lambda path, rows: pq.write_table(wide(rows), path, 3 * STEP),
        read_parquet,
        1,
    ),
    "one-group.parquet": (lambda path, rows: pq.write_table(wide(rows), path), read_parquet, 1),
    "spark.parquet": (save_spark, read_parquet, 1 / 2),
    "wide.csv": (save_csv, read_csv, 1 / 4),
    "wide.csv.gz": (save_csv, read_csv, 1 / 4),
    "cells.csv": (save_csv, read_csv, 1 / 4),
}


def forked(call, clock=time.perf_counter):
    """The call's seconds, and the most private memory that it added."""

    def private():
        found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text())
        return int(found[1]) << 10 if found else 0

    def run():
        began = clock()
        call()
        seconds.value = clock() - began

    context = multiprocessing.get_context("fork")
    seconds, child = context.Value("d"), context.Process(target=run)
    child.start()
    peak = before = private()
    while child.is_alive():
        with suppress(OSError):
            peak = max(peak, private())
        time.sleep(0.01)
    assert child.exitcode == 0
    return seconds.value, peak - before


def write(path, count):
    def save():
        rows = np.random.default_rng(0).standard_normal((count, WIDTH), "f4")
        FORMATS[path.name][0](path, rows / np.arange(1, WIDTH + 1, dtype="f4"))

    forked(save)
    return path


def fit(path, method):
    flags = ["--rank", "16", "--method", method, "--out", f"{path.parent}/basis"]
    with redirect_stderr(io.StringIO()):
        app(["fit", str(path), *flags], standalone_mode=False)


def times(name, count, method, clock, *, once):
    """Each round's seconds for the fit on .npy, for the fit on this format, and for its library."""
    with tempfile.TemporaryDirectory() as folder:
        plain, path = (write(Path(folder, own), count) for own in ("rows.npy", name))
        os.sync()  # or else the first rounds would share the machine with the writing
        calls = [partial(fit, own, method) for own in (plain, path)]
        calls.append(partial(FORMATS[name][1], path))
        rounds = []
        while len(rounds) < (1 if once else 3 if np.sum(rounds) > ROUNDS_SECONDS else 5):
            rounds.append([forked(call, clock)[0] for call in calls])
    return rounds


def time_table(names, most, method, clock, *, once):
    lines, results = [], {}
    for name in (name for name in names if FORMATS[name][1]):
        count = int(most * FORMATS[name][2])
        results[name] = times(name, count, method, clock, once=once)
        plain, own, reads = np.transpose(results[name])
        added, library = own - plain, np.median(reads) * (2 if method == "sketch" else 1)
        spread = f"{np.median(added):.2f} s ({added.min():.2f} to {added.max():.2f})"
        fits = duration(np.median(plain)), duration(np.median(own))
        ratio = f"{np.median(added) / library:.2f}"
        lines.append([name, f"{count:,}", *fits, spread, f"{library:.2f} s", ratio])
    keep("formats", results)
    return ["File", "Rows", "Fit on .npy", "Fit", "Added", "Library", "Added ÷ library"], lines


def memory_table(names, most, method):
    torch.set_num_threads(1)  # with more, a large fit starts workers, whose memory is not counted

    def peak(name, count):
        with tempfile.TemporaryDirectory() as folder:
            return forked(partial(fit, write(Path(folder, name), count), method))[1] >> 20

    counts = most // 10, most
    results = {name: [peak(name, count) for count in counts] for name in names}
    keep("formats-memory", results)
    headings = ["File", *(f"MiB at {count:,} rows" for count in counts)]
    return headings, [[name, *peaks] for name, peaks in results.items()]


def main():
    parser = argparse.ArgumentParser()
    for flag in ("--memory", "--small", "--sketch", "--cpu"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--only", action="append", choices=FORMATS)
    parser.add_argument("--rows", type=int)
    flags = parser.parse_args()
    for known in formats.FORMATS:
        import_module(f"{formats.__name__}.{known.opener.partition(':')[0]}")
    most = flags.rows or STEP * (10 if flags.small else 200 if flags.memory else 40)
    names, method = flags.only or FORMATS, "sketch" if flags.sketch else "exact"
    if flags.memory:
        headings, lines = memory_table(names, most, method)
    else:
        clock = time.process_time if flags.cpu else time.perf_counter
        headings, lines = time_table(names, most, method, clock, once=flags.small)
    table(f"Width {WIDTH}, rank 16, --method {method}, on {hardware()}", headings, lines)


if __name__ == "__main__":
    main()
