"""Every data file under an input is read, or is refused by name."""

import json
import os
import re
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import eigenstream as es
from eigenstream.core.errors import InputError
from eigenstream.store.dataset import Dataset
from eigenstream.store.files import find_sources
from eigenstream.store.formats.base import Selection
from tests import truth
from tests.processes import call

ROWS = truth.decaying_rows(100, 8).numpy()
LABELS = np.array(["a b", "x/y%=", None, "é"] * 25)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(rows=slice(None), **columns):
    return pa.table({"e": list(ROWS[rows]), **{k: v[rows] for k, v in columns.items()}})


def save(name, rows=slice(None)):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.save(file, ROWS[rows]) if path.suffix == ".npy" else pq.write_table(table(rows), file)
    return path


def write(name, text="junk"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def read(*patterns, **options):
    dataset = Dataset.open([str(pattern) for pattern in patterns], **options)
    return np.concatenate([piece.rows.numpy().copy() for piece in dataset.pieces(32)])


def assert_rows(found, rows=slice(None)):
    """In any order, and each once."""
    assert sorted(found.tolist()) == sorted(ROWS[rows].tolist())


def refused(message, *patterns):
    with pytest.raises(InputError, match=message):
        read(*patterns)


@pytest.mark.parametrize("name", ["r.safetensors", "basis", "r.npy", "r.pca"])
def test_a_result_among_the_rows_is_never_data(name):
    save("emb/x.npy")
    for _ in range(2):
        call("fit", "emb", "--rank", 4, "--out", f"emb/{name}").succeeded()
    for rows in "emb", "emb/*":
        call("transform", f"emb/{name}", rows, "--out", "codes.npy").succeeded()
        expected = (ROWS - ROWS.mean(0)) @ truth.pca(ROWS, 4)[1].T
        np.testing.assert_allclose(abs(np.load("codes.npy")), abs(expected), atol=1e-4)


@pytest.mark.parametrize("codes", ["emb/codes.npy", "emb/codes.parquet"])
def test_an_earlier_transform_is_not_taken_for_more_rows(codes):
    save("emb/x.npy")
    call("fit", "emb", "--rank", 8, "--out", "r").succeeded()  # so the codes have the rows' width
    call("transform", "r", "emb", "--out", codes).succeeded()
    refused(f"^{codes} was written by transform, but emb/x.npy was not", "emb")
    assert read(codes).shape == ROWS.shape


def test_labels_among_the_rows_are_not_rows():
    save("emb/x.npy")
    np.save("emb/y.npy", 2 * ROWS)
    call("fit-head", "emb", "--targets", "emb/y.npy", "--ridge", 1e-9, "--out", "h").succeeded()
    head = es.load("h")["data"]
    assert head.count == 100
    np.testing.assert_allclose(head.weight, 2 * np.eye(8), atol=1e-4)
    write("emb/labels.csv", "label\ncat\ndog\n")
    refused("^emb/labels.csv has no column.*with a glob", "emb")
    assert_rows(read("emb/x*", without=[Path("emb/x.npy")]))


def test_a_part_of_the_rows_is_not_taken_for_the_other_parts_labels():
    Path("d").mkdir()
    label = (ROWS[:, 0] > np.median(ROWS[:, 0])).astype(int)
    for number, rows in enumerate([slice(50), slice(50, None)]):
        pq.write_table(table(rows, label=label), f"d/part-{number}.parquet")
    flags = "--target-column", "label", "--out", "h"
    call("fit-head", "d", "--targets", "d/part-0.parquet", *flags).refused(
        "d/part-0.parquet is given for its targets .* holds rows like"
    )
    pq.write_table(pa.table({"label": label}), "d/y.parquet")
    assert_rows(read("d", without=[Path("d/y.parquet")]))
    assert_rows(read("d/part-1*", without=[Path("d/part-0.parquet")]), slice(50, None))


def test_a_column_that_no_file_can_give_is_refused():
    save("d/a.npy", slice(50))
    call("fit", "d", "--column", "0:2", "--rank", 2, "--out", "r").refused(
        "d/a.npy is one array with no named columns, so --column 0:2 chooses nothing"
    )
    save("d/b.parquet", slice(50, None))
    np.testing.assert_array_equal(read("d", selection=Selection("e")), ROWS)


@pytest.mark.parametrize("twin", ["a.csv", "a.npy", "a.CSV.BZ2"])
def test_a_compressed_copy_is_a_copy(twin):
    save("d/a.npy")
    for name in "a.csv.gz", "a.csv", "a.CSV.bz2":
        np.savetxt(f"d/{name}", ROWS, delimiter=",")
    Path("d/a.CSV.bz2").rename("d/a.CSV.BZ2")
    refused("look like copies", f"d/{twin}", "d/a.csv.gz")
    Path("d/a.npy").rename("d/a.1.npy")
    assert len(read("d/a.1.npy", f"d/{twin.replace('npy', 'csv')}")) == 200


@pytest.mark.parametrize(
    ("names", "ordered"),
    [
        (["{0}", "{1}"], False),
        (["{0.hex}-0", "{1.hex}-0"], False),
        (["part-00000-{0}-c000", "part-00000-{1}-c000"], False),
        (["part-00000-{1}-c000", "part-00001-{0}-c000"], True),
        (["{0.hex}-0", "{0.hex}-1"], True),
        (["day=1/{1}", "day=2/{0}"], True),
    ],
)
def test_files_that_are_named_at_random_have_no_order(names, ordered):
    uuids = [uuid.uuid5(uuid.NAMESPACE_OID, seed) for seed in "ab"]
    halves = zip(names, [slice(50), slice(50, None)], strict=True)
    paths = [save(f"d/{name.format(*uuids)}.parquet", rows) for name, rows in halves]
    flags = "--rank", 2, "--half-life", 20, "--out", "r"
    outcome = call("fit", "d", *flags)
    if not ordered:
        outcome.refused("named at random, so their rows have no order; name the files one by one")
        outcome = call("fit", *paths, *flags)
    outcome.succeeded()
    np.testing.assert_array_equal(read(*(["d"] if ordered else paths)), ROWS)


def test_links_are_followed_and_nothing_counts_twice():
    save("link/a.npy", slice(50)), save("elsewhere/b.npy", slice(50, None))
    Path("link/more").symlink_to("../elsewhere")
    for pattern in "link", "link/*", "link/**", "link/**/*.npy", "l*/../link/":
        np.testing.assert_array_equal(read(pattern), ROWS)
    refused(r"^elsewhere/b.npy is given twice \(as link/more/b.npy too\)", "link", "elsewhere")
    for target, message in [
        (".", "link/z is the same folder as link,"),
        ("..", "is the same folder as"),
        ("more", "link/z is the same folder as link/more,"),
        ("unmounted", "^link/z is a broken link"),
        ("z", "^link/z is a broken link"),
    ]:
        Path("link/z").symlink_to(target)
        refused(message, "link"), refused(message, "link/**/*")
        Path("link/z").unlink()
    os.link("link/a.npy", "link/c.npy")
    refused(r"^link/c.npy is given twice \(as link/a.npy too\)", "link")


def test_an_empty_name_is_not_the_working_folder():
    save("a.npy")
    refused("empty name", "")


def test_a_pipe_is_refused_without_waiting_on_it():
    save("d/a.npy")
    os.mkfifo("d/b.npy")
    refused("^d/b.npy is a pipe or device", "d"), refused("pipe or device", "d/b.npy")


def test_any_spelling_of_parquet_is_read_and_copies_are_not():
    save("mixed/a.parquet", slice(50)), save("mixed/b.parq", slice(50, None))
    np.testing.assert_array_equal(read("mixed"), ROWS)
    save("mixed/a.npy", slice(50))
    refused("^mixed/a.npy and mixed/a.parquet look like copies", "mixed")


@pytest.mark.parametrize(
    "name",
    [
        "b.avro",
        "b.orc",
        "b.pkl",
        "b.jsonl",
        "b.zip",
        "b.bin",
        "b.npy.tmp",
        "000000_0",
        "sub/part-00000",
        "part-00001.json",
        "_b.npy",
        "_old/b.npy",
    ],
)
def test_a_file_that_may_hold_rows_is_refused_by_name(name):
    save("d/a.npy"), write(f"d/{name}")
    refused(f"^d/{re.escape(name)} .*with a glob", "d")
    np.testing.assert_array_equal(read("d/a*.npy"), ROWS)


def test_bookkeeping_is_skipped_in_folders_and_globs():
    pq.write_to_dataset(table(_label=LABELS), "hive", ["_label"])
    names = "README.md .a.crc _metadata _started_1 _temporary/0/a.parquet .git/a.npy notes.txt"
    for name in names.split():
        write(f"hive/{name}")
    for name in "_SUCCESS", "DONE", "part-00007-ab.csv":
        write(f"hive/{name}", "")
    pq.write_table(pa.table({"e": pa.nulls(0)}), "hive/empty.parquet")
    for patterns in ["hive"], ["hive/*"], ["hive/**"], Path("hive").glob("_*"):
        assert_rows(read(*patterns))
    write("hive/cut.parquet", "")
    refused("^hive/cut.parquet is empty", "hive")


def test_parts_that_databricks_replaced_or_never_committed_are_passed_over(caplog):
    old, new, failed = (f"t/day=1/part-00000-tid-{n}-c000.parquet" for n in (1, 2, 3))
    for number, name in enumerate([old, new, failed], 1):
        save(name), write(f"t/day=1/_started_{number}", "")
    write("t/day=1/_committed_1", json.dumps({"added": [Path(old).name], "removed": []}))
    commit = {"added": [Path(new).name], "removed": [Path(old).name]}
    write("t/day=1/_committed_2", json.dumps(commit))
    for pattern in "t", "t/*/*.parquet", old:
        assert_rows(read(pattern))
    assert old in caplog.text
    assert failed in caplog.text
    refused(f"^{old} was not committed by Spark, or since replaced", old, new)
    write("t/day=1/_committed_2", "{")
    refused("_committed_2, which lists Spark's parts, is damaged", "t")


def test_a_spark_stream_is_the_parts_in_its_log():
    def batch(name, *parts):
        lines = (json.dumps({"path": f"s3a://elsewhere/day=1/part-{n}.parquet"}) for n in parts)
        write(f"t/_spark_metadata/{name}", "\n".join(["v1", *lines]))

    for name, rows in ("a", slice(50)), ("b", slice(50, None)), ("orphan", slice(50)):
        save(f"t/day=1/part-{name}.parquet", rows)
    batch("8", "orphan"), batch("9.compact", "a"), batch("10", "b"), batch(".11.tmp", "orphan")
    for pattern in "t", "t/day=1", "t/*/*":
        assert_rows(read(pattern))


def test_a_write_that_spark_has_not_finished_is_refused():
    save("t/day=1/part-00000.parquet")
    Path("t/_temporary/0").mkdir(parents=True)
    assert_rows(read("t"))
    save("t/_temporary/0/task/day=2/part-00001.parquet")
    for pattern in "t", "t/day=1":
        refused("^t is not yet written in full", pattern)
    write("t/_SUCCESS", "")  # of the write before an append
    assert_rows(read("t"))


def test_hive_folders_give_their_values_however_they_are_reached():
    pq.write_to_dataset(table(_label=LABELS), "lr=0.1/hive", ["_label"])
    hive = Path("lr=0.1/hive")
    for patterns in [hive], [hive / "*/*.parquet"], hive.iterdir(), hive.glob("*/*"):
        sources = find_sources([str(pattern) for pattern in patterns])
        assert len(sources) == 4
        for source in sources:
            assert list(source.partitions) == ["_label"]
            assert_rows(read(source.path), source.partitions["_label"] == LABELS)


def test_a_delta_table_is_what_its_log_says():
    deltalake = pytest.importorskip("deltalake")
    whole = table(label=LABELS, id=np.arange(100))
    for mode in "error", "overwrite":
        deltalake.write_deltalake("lake/t", whole, partition_by=["label"], mode=mode)
    assert_rows(read("lake/t"))
    deltalake.DeltaTable("lake/t").create_checkpoint()
    deltalake.DeltaTable("lake/t").delete("id >= 60")
    Path("link").symlink_to("lake/t/label=a%20b")
    for pattern in "lake", "lake/t/*", "lake/t/**/*.parquet":
        assert_rows(read(pattern), slice(60))
    for pattern in "lake/t/label=a%20b", "link":
        assert_rows(read(pattern), slice(0, 60, 4))
    sources = find_sources(["lake/t"])
    assert {source.partitions["label"] for source in sources} == set(LABELS)
    refused("is not now part of its Delta table", *Path("lake/t").glob("label*/*"))
    sources[0].path.unlink()
    refused("is missing from its Delta table", "lake/t")
    write("lake/t/_delta_log/00000000000000000003.json", "{")
    refused("lake/t has a Delta log that cannot be read", "lake/t")


def test_a_delta_tables_schema_types_its_partitions_and_fills_older_files():
    deltalake = pytest.importorskip("deltalake")
    days = np.repeat(np.array(["2026-01-01", "2026-01-02"], "datetime64[D]"), 50)
    columns = {"id": np.arange(100), "zip": np.array(["10115", "20095"] * 50), "day": days}
    whole = table(**columns, w=np.ma.masked_less(np.arange(100.0), 50))
    for part in whole[:50].drop_columns("w"), whole[50:]:
        options = {"mode": "append", "schema_mode": "merge", "partition_by": ["day", "zip"]}
        deltalake.write_deltalake("t", part, **options)
    call("fit", "t", "--rank", 2, "--out", "r").succeeded()
    call("transform", "r", "t", "--out", "codes.parquet").succeeded()
    kept = pq.read_table("codes.parquet", columns=[*columns, "w"]).sort_by("id")
    assert kept.to_pydict() == whole.drop_columns("e").to_pydict()


@pytest.mark.parametrize("stored", ["i", "u"])
def test_deletion_vectors_are_refused_once_there_are_some(stored):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake("t", table())
    features = ["deletionVectors"]
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": features, "writerFeatures": features}
    write(f"t/_delta_log/{1:020}.json", json.dumps({"protocol": protocol}))
    assert_rows(read("t"))
    actions = map(json.loads, Path(f"t/_delta_log/{0:020}.json").read_text().splitlines())
    added = next(action["add"] for action in actions if "add" in action)
    vector = {"storageType": stored, "pathOrInlineDv": "0" * 20, "sizeInBytes": 16, "offset": 1}
    changes = [
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": added | {"deletionVector": vector | {"cardinality": 1}}},
    ]
    write(f"t/_delta_log/{2:020}.json", "\n".join(map(json.dumps, changes)))
    for pattern in "t", f"t/{added['path']}":
        refused(r"t is a Delta table whose files still hold deleted rows", pattern)


def test_column_mapping_is_refused():
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake("t", pa.table({"x": [1.0]}))
    log = Path(f"t/_delta_log/{0:020}.json")
    actions = {k: v for line in log.read_text().splitlines() for k, v in json.loads(line).items()}
    schema = json.loads(actions["metaData"]["schemaString"])
    names = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"}
    schema["fields"][0]["metadata"] = names
    mapping = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "1"}
    actions["metaData"] |= {"schemaString": json.dumps(schema), "configuration": mapping}
    actions["protocol"] = {"minReaderVersion": 2, "minWriterVersion": 5}
    log.write_text("\n".join(json.dumps({key: value}) for key, value in actions.items()))
    refused("t is a Delta table with column mapping", "t")


@pytest.mark.parametrize(
    ("kind", "mark"),
    [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")],
)
def test_other_table_formats_are_refused(kind, mark):
    save("t/data/day=1/a.parquet"), write(f"t/{mark}")
    for pattern in "t", "t/data", "t/**/*.parquet", "t/data/day=1/a.parquet":
        refused(f"t is an Apache {kind} table", pattern)


def test_a_saved_dataset_is_its_listed_shards_and_splits_are_not_blended():
    datasets = pytest.importorskip("datasets")
    train, test = datasets.Dataset(table(slice(70))), datasets.Dataset(table(slice(70, None)))
    for shards in 3, 2:  # the second leaves the first one's shards behind
        splits = datasets.DatasetDict(train=train, test=test)
        splits.save_to_disk("saved", num_shards={"train": shards, "test": 1})
    datasets.load_from_disk("saved/train").map(lambda row: row, new_fingerprint="abc")
    assert len(list(Path("saved/train").glob("*.arrow"))) == 6
    for pattern in "saved/train", "saved/train/*":
        np.testing.assert_array_equal(read(pattern), ROWS[:70])
    np.testing.assert_array_equal(read("saved/train", "saved/test"), ROWS)
    for pattern in "saved", "saved/*/*.arrow":
        refused("^saved holds the splits 'test', 'train'; .* saved/train", pattern)
    refused("is not one of its dataset's shards", *Path("saved/train").glob("*.arrow"))
    Path("saved/train/data-00001-of-00002.arrow").unlink()
    refused("data-00001-of-00002.arrow is missing", "saved/train")


def test_a_zarr_store_is_one_source():
    zarr = pytest.importorskip("zarr")
    zarr.create_array("d/a.zarr", data=ROWS[:50], chunks=(16, 8))
    zarr.create_array("d/b", data=ROWS[50:], chunks=(16, 8), zarr_format=2)
    for patterns in ["d"], ["d/*"], ["d/a.zarr", "d/b/"]:
        np.testing.assert_array_equal(read(*patterns), ROWS)
    call("fit", "d", "--rank", 2, "--out", "d/b/0.0").refused("both an input and the output")
    for name in "d/b/more.npy", "d/a.zarr/old/more.parquet":
        save(name)
        refused(f"^{name} is inside the Zarr store", "d")
        Path(name).unlink()
