"""Object storage, on an S3-compatible server on loopback."""

import io
import logging
import os
import pickle
import re
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from werkzeug import Response
from werkzeug.utils import redirect, send_file

import eigenstream as es
from eigenstream.core.errors import InputError
from eigenstream.store import read_ahead
from eigenstream.store.atomic import Revision, replacing
from eigenstream.store.corpus import find_corpus
from eigenstream.store.dataset import Dataset
from eigenstream.store.documents import documents
from eigenstream.store.locations import filesystem, locate
from eigenstream.worker.tasks.shards import Shard
from tests import buckets, slow, truth
from tests.processes import call, hosted, run, torchrun

ROWS = truth.decaying_rows(1200, 12).numpy()


@pytest.fixture(scope="module")
def moto():
    with buckets.serving(storage := buckets.Storage()) as endpoint:
        yield storage, endpoint


@pytest.fixture
def s3(moto, tmp_path, monkeypatch):
    """The server, with an empty bucket named `data`."""
    storage, endpoint = moto
    monkeypatch.chdir(tmp_path)
    with buckets.pointed_at(endpoint):
        os.environ["XDG_STATE_HOME"] = str(tmp_path / "state")
        storage.fs = filesystem(locate("s3://data"))[0]
        storage.fs.mkdir("data")
        yield storage
        storage.before = lambda method, path: None
        storage.fs.rm("data", recursive=True)


def put(s3, name, rows):
    file = io.BytesIO()
    np.save(file, rows) if name.endswith(".npy") else pq.write_table(vectors(rows), file)
    s3.fs.pipe_file(f"data/{name}", file.getvalue())
    return f"s3://data/{name}"


def vectors(rows):
    return pa.table({"e": list(rows)})


def read(*patterns):
    return np.concatenate([p.rows.numpy().copy() for p in Dataset.open(patterns).pieces(4096)])


def assert_fits(url, rows=ROWS):
    found = es.load(url)["data"]
    assert found.count == len(rows)
    assert truth.excess(found.components, rows) < 1e-6


def test_every_command_takes_urls(s3):
    put(s3, "in/part-2 #1%.npy", ROWS[:500]), put(s3, "in/z//part-10.parquet", ROWS[500:])
    s3.fs.pipe({"data/in/_SUCCESS": b"", "data/in/README.md": b"a", "data/inside.npy": b"junk"})
    labels = np.where(ROWS[:, 0] > 0.5, "up", "down")
    s3.fs.pipe_file("data/labels.txt", "\n".join(labels).encode())
    for rows in "s3://data/in/", "s3://data/i?/*":
        call("fit", rows, "--rank", 3, "--out", basis := "s3://data/in/basis").succeeded()
        assert_fits(basis)
    call("transform", basis, rows, "--out", "s3://data/codes.npy").succeeded()
    expected = (ROWS - ROWS.mean(0)) @ truth.pca(ROWS, 3)[1].T
    np.testing.assert_allclose(abs(read("s3://data/codes.npy")), abs(expected), atol=1e-4)
    assert "1,200" in call("show", basis).succeeded().out
    targets = "--targets", "s3://data/labels.txt", "--id-column", ""
    head = "s3://data/head.safetensors"
    call("fit-head", rows, *targets, "--basis", basis, "--out", head).succeeded()
    assert "accuracy" in call("evaluate", head, rows, *targets).succeeded().out
    es.load(basis).save("s3://data/copy")
    assert_fits("s3://data/copy")
    call("transform", basis, rows, "--out", "s3://data/in/z//part-10.parquet").refused(
        "both an input"
    )
    assert sorted(path.name for path in Path().rglob("*")) == ["eigenstream", "state"]


def test_summaries_and_exports_go_to_urls(s3):
    for month, rows in enumerate(np.split(ROWS, 2)):
        outputs = "--summary", f"s3://data/kept/{month}.summary", "--out", f"s3://data/kept/{month}"
        call("fit", put(s3, f"{month}.npy", rows), "--rank", 3, *outputs).succeeded()
    call("merge", "s3://data/kept", "--out", "s3://data/merged").succeeded()
    assert_fits("s3://data/merged")
    with hosted() as (_, address):
        job = "--server", address, "--job", "year"
        call("fit", "s3://data", "--rank", 3, *job, "--out", "out").succeeded()
        call("export", *job, "--out", "s3://data/exported").succeeded()
    assert_fits("s3://data/exported")


def test_a_web_server_must_send_ranges(tmp_path):
    def app(request, respond):
        path, ranges = request["PATH_INFO"], "whole" not in request["PATH_INFO"]
        if path[1:4].isdigit():
            return Response(status=int(path[1:4]))(request, respond)
        return send_file(tmp_path / "rows.npy", request, conditional=ranges)(request, respond)

    np.save(tmp_path / "rows.npy", rows := np.tile(ROWS, (4, 1)))
    flags = "--rank", 3, "--out", tmp_path / "out"
    with buckets.serving(app) as site, buckets.pointed_at(site):
        call("fit", f"{site}/a%20b.npy", *flags).succeeded()
        assert_fits(tmp_path / "out", rows)
        call("fit", f"{site}/whole.npy", *flags).refused("cannot send part of a file")
        call("fit", f"{site}/404.npy", *flags).refused("404.npy: no such file")
        call("fit", f"{site}/403.npy", *flags).refused("403.npy: access is denied")
        filesystem(locate(site))[0].retry_wait = 0
        call("fit", f"{site}/503.npy", *flags).refused("503.npy cannot be reached")


@pytest.mark.parametrize("dated", [True, False])
def test_a_page_with_no_etag_is_seen_to_change(tmp_path, monkeypatch, dated):
    def app(request, respond):
        response = send_file(tmp_path / "rows.npy", request, etag=False)
        if not dated:
            del response.headers["Last-Modified"]
        return response(request, respond)

    def place(shard, position):
        slow.place(shard, position)
        np.save(tmp_path / "rows.npy", 2 * ROWS)
        os.utime(tmp_path / "rows.npy", (0, 1e9))

    np.save(tmp_path / "rows.npy", ROWS)
    with buckets.serving(app) as site, buckets.pointed_at(site):
        fit = "fit", f"{site}/rows.npy", "--rank", 3, "--out", tmp_path / "out"
        call(*fit).succeeded()
        assert_fits(tmp_path / "out")
        monkeypatch.setattr(Shard, "place", place)
        call(*fit).refused("rows.npy changed")


def test_a_retry_prints_nothing_of_a_signed_address(tmp_path, monkeypatch):
    refusals = [503]

    def app(request, respond):
        if not request["QUERY_STRING"]:
            return redirect("/rows.npy?signature=hunter2")(request, respond)
        if "HTTP_RANGE" in request and refusals:
            return Response(status=refusals.pop())(request, respond)
        return send_file(tmp_path / "rows.npy", request)(request, respond)

    np.save(tmp_path / "rows.npy", ROWS)
    monkeypatch.setattr(logging.root, "handlers", [])  # as outside pytest
    with buckets.serving(app) as site, buckets.pointed_at(site):
        filesystem(locate(site))[0].retry_wait = 0
        outcome = call("fit", f"{site}/rows.npy", "--rank", 3, "--out", tmp_path / "out")
    assert not refusals
    assert "hunter2" not in outcome.err


def test_an_object_and_a_folder_may_share_a_name_only_as_its_marker(s3):
    put(s3, "u/a.npy", ROWS[:500]), put(s3, "u/v/b.npy", ROWS[500:])
    s3.fs.pipe({"data/u": b"", "data/u/v": b""})
    for pattern in "u", "u/", "*", "u/*":
        np.testing.assert_array_equal(read(f"s3://data/{pattern}"), ROWS)
    put(s3, "u/a.npy/c.npy", ROWS[:9])
    for pattern in "u", "u/*":
        with pytest.raises(InputError, match=r"u/a\.npy is both a file and a folder"):
            read(f"s3://data/{pattern}")
    np.testing.assert_array_equal(read("s3://data/u/a.npy"), ROWS[:500])
    np.testing.assert_array_equal(read("s3://data/u/a.npy/"), ROWS[:9])
    s3.fs.rm_file("data/u"), s3.fs.rm_file("data/u/v")


@pytest.mark.parametrize("held", [None, b"old"])
def test_a_writer_loses_to_one_that_comes_just_before_its_upload(s3, held):
    def overtake(method, path):
        if method == "PUT":
            s3.before = lambda method, path: None
            s3.fs.pipe_file("data/total", b"theirs")

    if held:
        s3.fs.pipe_file("data/total", held)
    s3.before, url = overtake, locate("s3://data/total")
    late = pytest.raises(InputError, match="was changed by another command")
    with late, replacing(url, revision=Revision.of(url)) as file:
        file.write(b"ours")
    assert s3.fs.cat_file("data/total") == b"theirs"
    with replacing(url, revision=Revision.of(url)) as file:
        file.write(b"both")
    assert s3.fs.cat_file("data/total") == b"both"


def test_tables_stores_and_corpora_are_found_as_on_a_disk(s3):
    deltalake, zarr = pytest.importorskip("deltalake"), pytest.importorskip("zarr")
    for mode in "error", "overwrite":
        whole = vectors(ROWS).append_column("p", [["a b"] * 600 + ["c"] * 600])
        deltalake.write_deltalake("up/t", whole, mode=mode, partition_by=["p"])
    zarr.create_array("up/z", data=ROWS, chunks=(500, 12))
    np.savetxt("up/x.csv", ROWS, delimiter=",")
    Path("up/c.jsonl").write_text('"one"\n"two"')
    s3.fs.put("up/", "data/", recursive=True)
    for name in "t", "t/*/*.parquet", "z", "x.csv":
        np.testing.assert_array_equal(read(f"s3://data/{name}").astype("f4"), ROWS)
    np.testing.assert_array_equal(read("s3://data/t/p=c"), ROWS[600:])
    (corpus,) = find_corpus(["s3://data/*.jsonl"])
    assert [document.content for document in documents(corpus, "text")] == ["one", "two"]


@pytest.mark.parametrize("name", ["rows.npy", "rows.parquet"])
def test_a_large_file_is_fetched_once_in_large_ranges(s3, name):
    rows = np.random.default_rng(0).standard_normal((20_000, 256), np.float32)
    url = put(s3, name, rows)
    s3.requests.clear()
    call("fit", url, "--rank", 4, "--method", "sketch", "--out", "out").succeeded()
    ranges = [re.findall(r"\d+", asked) for _, _, asked in s3.requests if asked]
    assert len(ranges) < 40  # in sixteens of rows it would be 1,250
    assert sum(int(last) + 1 - int(first) for first, last in ranges) <= s3.fs.size(url)
    found = es.load("out")["data"]
    along = truth.variances_along(found.components, rows)
    np.testing.assert_allclose(found.explained_variance, along, rtol=1e-4)


def test_small_files_are_opened_and_read_many_at_a_time(s3, monkeypatch):
    for number, part in enumerate(np.split(ROWS, 24)):
        put(s3, f"many/{number}.npy", part)
    together = threading.Barrier(23, timeout=20)

    def meet(method, path):  # no file but the first is sent until all the others are asked for
        if re.search(r"/[1-9]\d*\.npy", path):
            together.wait()

    read_ahead._cache.start()
    s3.requests.clear()
    s3.before = meet
    dataset = pickle.loads(pickle.dumps(Dataset.open(["s3://data/many"])))
    read_ahead._cache.start()  # as in a worker
    np.testing.assert_array_equal(next(dataset.pieces(4096)).rows, ROWS)
    assert not together.broken
    assert [method for method, path, _ in s3.requests if path.endswith(".npy")] == ["GET"] * 48
    read_ahead._cache.start()
    for file, part in zip(dataset.each_file(), np.split(ROWS, 24), strict=True):
        np.testing.assert_array_equal(next(Dataset([file]).pieces(4096)).rows, part)


def spark(rows):
    forms = [{"type": 1, "size": None, "indices": None, "values": row} for row in rows]
    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32())}
    return pa.table({"e": pa.array(forms, pa.struct(fields | {"values": pa.list_(pa.float32())}))})


def put_table(s3, name, table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    s3.fs.pipe_file(f"data/{name}", file.getvalue())
    return f"s3://data/{name}"


@pytest.mark.parametrize("form", [vectors, spark])
def test_a_parquet_file_is_opened_by_its_footer_alone(s3, form):
    rows = np.random.default_rng(0).standard_normal((160, 768), np.float32)
    size = s3.fs.size(put_table(s3, "in/a.parquet", form(rows)))
    s3.requests.clear()
    dataset = Dataset.open(["s3://data/in"])
    assert [asked for _, _, asked in s3.requests if asked] == [f"bytes={size - 65536}-{size - 1}"]
    np.testing.assert_array_equal(next(dataset.pieces(4096)).rows, rows)


def test_a_footer_is_not_taken_at_its_word_for_uneven_vectors(s3):
    sparse = {"type": 0, "size": 12, "indices": [1, 5], "values": [2, 3]}
    table = pa.table({"e": pa.array([sparse] * 4, spark(ROWS[:1])["e"].type)})
    assert read(put_table(s3, "sparse.parquet", table))[3].tolist() == [0, 2, 0, 0, 0, 3] + [0] * 6
    with pytest.raises(InputError, match="row 1 has no vector"):
        read(put_table(s3, "null.parquet", vectors([ROWS[0, :11], None])))
    with pytest.raises(InputError, match=r"ragged\.parquet: row 0 has 3 numbers"):
        read(put_table(s3, "ragged.parquet", vectors([ROWS[0, :3], ROWS[1, :5]])))
    bare = put_table(s3, "bare.parquet", vectors(ROWS), write_statistics=False)
    np.testing.assert_array_equal(read(bare), ROWS)


def test_workers_and_ranks_read_and_write_urls(s3):
    url = put(s3, "rows.npy", ROWS)
    run("fit", url, "--rank", 3, "--workers", 2, "--out", "s3://data/a").succeeded()
    torchrun(2, "-m", "eigenstream", "fit", url, "--rank", 3, "--out", "s3://data/b").succeeded()
    assert_fits("s3://data/a"), assert_fits("s3://data/b")


def test_a_failed_upload_leaves_the_old_result_and_a_rerun_reads_no_rows(s3, monkeypatch):
    fit = "fit", put(s3, "rows.npy", ROWS), "--rank", 3, "--out", "s3://data/out"
    s3.fs.pipe_file("data/out", b"old")
    s3.before = lambda method, path: "403 Forbidden" if method == "PUT" else None
    call(*fit).refused("^error: s3://data/out: access is denied")
    s3.before = lambda method, path: None
    with pytest.raises(ZeroDivisionError), replacing(locate("s3://data/out")) as file:
        file.write(b"half" * (1 // 0))
    assert s3.fs.cat_file("data/out") == b"old"
    (state,) = Path("state/eigenstream").iterdir()
    assert state.stat().st_mode & 0o777 == 0o700
    kept = b"".join(path.read_bytes() for path in state.rglob("*") if path.is_file())
    assert buckets.SECRET.encode() not in kept + pickle.dumps(Dataset.open([fit[1]]))
    monkeypatch.setattr(Dataset, "pieces", None)
    call(*fit).succeeded()
    assert_fits("s3://data/out")
    assert not state.exists()


def test_an_object_replaced_during_a_fit_is_refused(s3, monkeypatch):
    def place(shard, position):
        slow.place(shard, position)
        put(s3, "rows.npy", 2 * ROWS)

    monkeypatch.setattr(Shard, "place", place)
    call("fit", put(s3, "rows.npy", ROWS), "--rank", 3, "--out", "out").refused("rows.npy changed")
    assert not Path("out").exists()


def test_failures_are_one_line_and_come_before_the_work(s3, monkeypatch):
    def fit(rows, out="out"):
        return call("fit", rows, "--rank", 3, "--out", out)

    url = put(s3, "rows.npy", ROWS)
    monkeypatch.setattr(Dataset, "pieces", None)
    fit("s3://other/rows.npy").refused("s3://other/rows.npy: no such bucket")
    fit("s3://data/row").refused("s3://data/row: no such file")
    fit("s3://data/*.csv").refused(r"s3://data/\*.csv: no such file")
    fit(url, "s3://other/out").refused("s3://other/out: no such bucket")
    fit(url, "s3://data").refused("is a folder")
    fit(url, "s3://data/new/").refused("is a folder")
    fit("zz://data/rows.npy").refused("not a URL that fsspec knows")
    call("show", "s3://data/none").refused("s3://data/none: no such file")
    s3.before = lambda method, path: "403 Forbidden" if method in ("POST", "PUT") else None
    fit(url, "s3://data/out").refused("s3://data/out: access is denied")
    s3.before = lambda method, path: "403 Forbidden"
    fit(url).refused("s3://data/rows.npy: access is denied")
    deaf = socket.socket()
    deaf.bind(("127.0.0.1", 0))
    with deaf, buckets.pointed_at(f"http://127.0.0.1:{deaf.getsockname()[1]}"):
        began = time.monotonic()
        fit(url).refused("s3://data/rows.npy cannot be reached")
        assert time.monotonic() - began < 30
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fsspec", None)
        fit(url).refused(r"needs eigenstream's \[s3\] extra")


def test_keys_are_not_looked_for_at_a_metadata_service(moto):
    with buckets.pointed_at(moto[1]):
        session = filesystem(locate("s3://data"))[0].session
        methods = [each.METHOD for each in session.get_component("credential_provider").providers]
        assert "env" in methods
        assert "iam-role" not in methods
        del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        call("show", "s3://data/out").refused("no credentials were found; set AWS_ACCESS_KEY_ID")


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@data/x.npy",
        "s3://key:1/hunter2@data/x.npy",
        "s3://data/x.npy?X-Amz-Signature=hunter2",
        "http://hunter2@SERVER/x.npy",
        "simplecache::s3://key:hunter2@data/x.npy",
    ],
)
def test_credentials_in_a_url_are_never_repeated(s3, url):
    np.save("x.npy", ROWS)
    url = url.replace("SERVER", os.environ["AWS_ENDPOINT_URL"].removeprefix("http://"))
    fit = "fit", "--rank", 3
    for command in [(*fit, url, "--out", "out"), (*fit, "x.npy", "--out", url), ("show", url)]:
        (outcome := call(*command)).refused("has a password or a query")
        assert "hunter2" not in outcome.err + outcome.out
