"""Disks: rewriting files, running out of room, network mounts, and reading ahead."""

import errno
import os
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import eigenstream as es
from eigenstream.core.errors import InputError
from eigenstream.store import mounts, read_ahead
from eigenstream.store.atomic import Revision, replacing
from eigenstream.store.dataset import Dataset
from eigenstream.store.formats.base import RowFile
from eigenstream.store.read_ahead import FarFile, Reader
from eigenstream.worker.tasks.shards import Shard
from tests import slow, truth
from tests.processes import call

ROWS = truth.decaying_rows(3000, 160).numpy()
FIT = "fit", "rows.npy", "--rank", 3, "--out", "out"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)


def assert_fits(rows, tolerance=1e-3):
    found = es.load("out")["data"]
    assert found.count == len(rows)
    np.testing.assert_allclose(found.mean, rows.mean(0, np.float64), atol=1e-5)
    along = truth.variances_along(found.components, rows)
    np.testing.assert_allclose(found.explained_variance, along, rtol=1e-4)
    assert truth.excess(found.components, rows) < tolerance


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_rewritten_result_keeps_its_mode(mode):
    call(*FIT).succeeded()
    Path("out").chmod(mode)
    call(*FIT).succeeded()
    assert Path("out").stat().st_mode & 0o777 == mode
    with replacing(Path("out")) as file:  # nor is it more open meanwhile
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode


def test_of_two_writers_that_read_one_revision_only_one_replaces_it(monkeypatch):
    check = Revision.check

    def slowly(revision, path):
        check(revision, path)
        time.sleep(0.05)

    def write(text):
        with replacing(Path("total"), revision=held) as file:
            file.write(text)

    monkeypatch.setattr(Revision, "check", slowly)
    for texts in [b"a", b"b"], [b"c", b"d"]:  # first with no file there
        held = Revision.of(Path("total"))
        with ThreadPoolExecutor(2) as pool:
            errors = [each.exception() for each in [pool.submit(write, text) for text in texts]]
        assert {type(error) for error in errors} == {InputError, type(None)}
        assert Path("total").read_bytes() == texts[errors.index(None)]
    assert not list(Path().glob(".*"))


def test_a_link_is_written_through_unless_it_leads_into_a_cache():
    Path("real").mkdir()
    Path("out").symlink_to("real/result")
    for _ in range(2):
        call(*FIT).succeeded()
        assert Path("out").is_symlink()
        assert es.load("real/result")["data"].count == len(ROWS)
    Path("real/result").write_text("cached")
    Path("real/result").chmod(0o444)
    call(*FIT).succeeded()
    assert Path("real/result").read_text() == "cached"
    assert_fits(ROWS)
    Path("rows").symlink_to("rows.npy")
    call(*FIT[:-1], "rows").refused("both an input and the output")


def test_a_full_disk_fails_at_once_and_keeps_the_old_result(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    call(*FIT).succeeded()
    old, began = Path("out").read_bytes(), time.monotonic()
    monkeypatch.setattr(os, "fsync", full)
    call(*FIT).refused("No space left on device")
    call("transform", "out", "rows.npy", "--out", "z.npy").refused("z.npy: No space left")
    assert time.monotonic() - began < 20
    assert Path("out").read_bytes() == old
    assert not list(Path().rglob("*.partial"))
    with pytest.raises(ValueError, match=r"^out needs .* bytes, but .* has only"):
        replacing(Path("out"), size=1 << 62)


def mount(monkeypatch, kind):
    """Have the table of mounts say what kind of disk the working folder is on."""
    device = Path().stat().st_dev
    own = f"9 1 {os.major(device)}:{os.minor(device)} / /a\\040b rw shared:1 - {kind} host:/x rw"
    Path("mounts").write_text(f"8 1 999:1 / /other rw - nfs host:/y rw\n{own}\n")
    monkeypatch.setattr(mounts, "_MOUNTS", Path("mounts"))
    monkeypatch.setattr(mounts, "_is_network", cache(mounts._is_network.__wrapped__))


@pytest.mark.parametrize(
    ("kind", "far"), [("nfs4", True), ("fuse.gcsfuse", True), ("ext4", False), ("fuseblk", False)]
)
def test_a_network_disk_is_known_by_its_mount(monkeypatch, kind, far):
    mount(monkeypatch, kind)
    dataset = Dataset.open(["rows.npy"])
    assert (dataset.far, dataset.seekable) == (far, not far)
    np.testing.assert_array_equal(next(dataset.pieces(4096)).rows, ROWS)


@pytest.mark.parametrize("far", [False, True])
def test_far_rows_go_in_order_and_a_resumed_fit_keeps_the_order_it_began_with(monkeypatch, far):
    pieces, runs = Dataset.pieces, []

    def small(self, size, *arguments, **options):
        for piece in pieces(self, 512, *arguments, **options):
            runs.append(piece.runs)
            yield piece

    def place(shard, position):
        slow.place(shard, position)
        if len(runs) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Dataset, "pieces", small)
    monkeypatch.setattr(Shard, "place", place)
    monkeypatch.setattr("eigenstream.store.dataset.is_far", lambda path: far)
    assert call(*FIT).code
    monkeypatch.setattr("eigenstream.store.dataset.is_far", lambda path: not far)
    call(*FIT).succeeded()
    assert_fits(ROWS)
    assert len(runs) == 12  # two passes, and no piece again
    assert [len(own) for own in runs[:5]] == [1 if far else 32] * 5


@pytest.mark.parametrize("method", ["exact", "sketch"])
def test_missing_rows_are_left_out_of_both_passes(monkeypatch, method):
    pieces = Dataset.pieces
    monkeypatch.setattr(Dataset, "pieces", lambda self, _, *a, **k: pieces(self, 256, *a, **k))
    missing = (np.arange(3000) % 7 == 0) | (np.arange(3000) < 600)  # some pieces hold nothing
    vectors = [None if null else row for row, null in zip(ROWS, missing, strict=True)]
    pq.write_table(pa.table({"e": vectors}), "rows.parquet")
    np.save("rows.npy", holed := np.where(missing[:, None], np.nan, ROWS))
    flags = *FIT[2:], "--method", method, "--skip-missing"
    for name in "rows.parquet", "rows.npy":
        assert f"{missing.sum()}" in call("fit", name, *flags).succeeded().err
        assert_fits(ROWS[~missing])
    holed[1000, 3] = np.inf
    np.save("rows.npy", holed)
    call("fit", "rows.npy", *flags).refused("rows.npy: row 1000 holds NaN or infinity")
    np.save("rows.npy", holed[:600])
    call("fit", "rows.npy", *flags).refused("every row is missing")


def test_few_wide_rows_are_fitted():
    rows = np.random.default_rng(0).standard_normal((500, 16_384), np.float32)
    np.save("rows.npy", rows := rows / np.arange(1, 501, dtype="f4")[:, None] ** 0.5)
    call(*FIT, "--rank", 8).succeeded()
    centred = rows - rows.mean(0, np.float64)
    variances = np.linalg.eigvalsh(centred @ centred.T)[::-1][:8] / 499
    np.testing.assert_allclose(es.load("out")["data"].explained_variance, variances, rtol=1e-4)


def test_the_next_piece_is_read_while_this_one_is_used(monkeypatch):
    read, reads = RowFile.read, threading.Semaphore(0)

    def counted(self, runs, out):
        read(self, runs, out)
        reads.release()

    monkeypatch.setattr(RowFile, "read", counted)
    for number, piece in enumerate(Dataset.open(["rows.npy"]).pieces(1024)):
        assert all(reads.acquire(timeout=20) for _ in range(2 - number))
        np.testing.assert_array_equal(piece.rows, ROWS[number * 1024 :][:1024])


def test_a_far_file_reads_as_any_other_in_bounded_memory(monkeypatch):
    sizes = {"WINDOW": 4096, "_KEPT": 8192, "_LEAST": 64, "_MOST": 512, "_SCAN": 256}
    for name, size in sizes.items():
        monkeypatch.setattr(read_ahead, name, size)
    monkeypatch.setattr(read_ahead, "_cache", read_ahead._Cache())
    random, asked = np.random.default_rng(0), []
    data = random.bytes(300_000)

    def fetch(start, stop):
        asked.append(stop - start)
        return data[start:stop]

    file = Reader(FarFile("scanned", len(data), fetch))
    tracemalloc.start()
    assert all(file.read(100) == data[at : at + 100] for at in range(0, len(data), 100))
    held, _ = tracemalloc.get_traced_memory(), tracemalloc.stop()
    assert held[0] < len(data) / 2
    assert sum(asked) == len(data)
    assert len(asked) < 1.1 * len(data) / 512
    for size in 1, 100, 129, 20_000:
        file = Reader(FarFile(size, size, fetch))
        for start, length in random.integers(0, size + 9, (200, 2)) // [1, random.choice([1, 50])]:
            file.seek(int(start))
            assert file.read(int(length)) == data[:size][start : start + length]
