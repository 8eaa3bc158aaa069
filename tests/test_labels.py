"""Labels, targets and weights as people save them: each gives the clean head, or is refused."""

import gzip
import json
import tempfile
import tracemalloc
from itertools import permutations
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
import zarr
from sklearn.linear_model import LogisticRegression, RidgeClassifier

import eigenstream as es
from eigenstream.launch.row_flags import RowFlags
from eigenstream.launch.target_files import LabelledRows
from eigenstream.launch.target_flags import TargetFlags
from eigenstream.store.formats.tabular import BatchTable
from eigenstream.store.targets.survey import Reading
from tests.head_commands import assert_fitted, with_class_label
from tests.labelled import (
    FRAME,
    GAPS,
    IDS,
    NUMBERS,
    ORDER,
    RANDOM,
    ROWS,
    VALUES,
    WEIGHTS,
    WORDS,
    fit,
    fits,
    parts,
    text,
)
from tests.processes import call
from tests.slow import place as place_and_push


@pytest.fixture(autouse=True)
def _rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", ROWS)


SPELLINGS = {
    "header": lambda name, values: text(name, values, "label\n"),
    "any header": lambda name, values: text(name, values, "species\n"),
    "title": lambda name, values: text(name, values, "Labels of March, final\n\nlabel\n"),
    "exported title": lambda name, values: text(name, values, 'Report\n""\nkind\n'),
    "windows": lambda name, values: text(name, values, "\ufefflabel\r\n", "\r\n", "\r\n\r\n"),
    "old mac": lambda name, values: text(name, values, end="\r"),
    "spaces": lambda name, values: text(name, [f" {value}\t" for value in values], "\ufeff"),
    "quotes": lambda name, values: text(name, [f'"{value}"' for value in values], '"x"\n'),
    "double spaced": lambda name, values: text(name, values, "\n", "\n\n"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("name", "targets"), [("y.txt", WORDS), ("y.txt", VALUES), ("y.csv", NUMBERS)]
)
def test_one_value_a_line(spelling, name, targets):
    fits(f"x.npy --targets {SPELLINGS[spelling](name, targets)}", targets)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([f"{n:.18e}" for n in NUMBERS], NUMBERS),
        (np.array(["-1", "+1", "+2"])[NUMBERS], np.array([-1, 1, 2])[NUMBERS]),
        (np.where(GAPS, NUMBERS.astype(float).astype(str), NUMBERS.astype(str)), NUMBERS),
    ],
)
def test_whole_floats_in_text_are_classes_only_if_there_are_two(values, labels):
    flags = f"x.npy --targets {text('y.txt', values)}"
    fit(flags).refused("y.txt holds floats, yet all are whole; pass --task regress or classify")
    assert "labels from y.txt" in fits(f"{flags} --task classify", labels)
    two = NUMBERS < 2
    text("y.txt", np.where(two, values, "NA"))
    fit(f"{flags} --skip-missing").succeeded()
    assert es.load("head")["data"].labels == tuple(np.unique(labels[two]))


def test_padded_numbers_are_names():
    padded = np.array(["007", "7", "070"])[NUMBERS]
    assert "classify, 3 classes" in fits(f"x.npy --targets {text('y.txt', padded)}", padded)


def test_one_and_one_point_zero_are_one_class_among_words():
    labels = np.array(["1", "b", "c"])[NUMBERS]
    FRAME.assign(label=np.where(GAPS & (labels == "1"), "1.0", labels)).to_parquet("all.parquet")
    fits("all.parquet --target-column label", labels)


def test_whole_floats_that_could_be_either_need_a_task():
    np.save("y.npy", NUMBERS.astype(np.float32))
    np.savetxt("ages.txt", ages := np.array([23.0, 41.0, 67.0])[NUMBERS])
    for name in ("y.npy", "ages.txt"):
        fit(f"x.npy --targets {name}").refused(f"{name} holds floats, yet all are whole")
    fits("x.npy --targets y.npy --task classify", NUMBERS)
    fits("x.npy --targets ages.txt --task regress", ages)
    np.savetxt("prices.txt", prices := (1000 * VALUES).round())
    np.save("ages.npy", ages)
    fits("x.npy --targets prices.txt", prices)
    fits("x.npy --targets ages.npy", ages)


@pytest.mark.parametrize(
    ("values", "above", "message"),
    [
        (
            WORDS[1:],
            "label\n",
            "120 rows but 119 targets in y.txt .*'label' was taken for a header",
        ),
        (WORDS[1:], "species\n", "'species' was taken for a header"),
        (NUMBERS[1:], "kind\n", "'kind' was taken for a header"),
        (NUMBERS, "0\n", "121 targets in y.txt .*if '0' is a header, pass it to --target-column"),
        (np.where(GAPS & (WORDS == "cat"), "Cat", WORDS), "", "both '[cC]at' and '[cC]at'"),
        ([f"{n},{word}" for n, word in enumerate(WORDS)], "", "a number before each label"),
        ([f"{n}\t{v}" for n, v in enumerate(VALUES)], "", "a number before each label"),
        ([f"img{n}.jpg" for n in IDS], "", "nearly every row a class of its own"),
        ([str(v).replace(".", ",") for v in VALUES], "", "decimal comma"),
        ([*NUMBERS[:9], "other", *NUMBERS[10:]], "", "mixes numbers with 'other'"),
        ([*VALUES[:9], "high", *VALUES[10:]], "", r"row 9 \(line 10\) has 'high'"),
        ([*VALUES[:9], "inf", *VALUES[10:]], "y\n", r"row 9 \(line 11\) has inf"),
        (["rare", "odd", *WORDS[2:60], "", "one", *WORDS[61:]], "", "with or without a header"),
        ([], " \n", "y.txt holds no targets"),
    ],
)
def test_text_that_could_be_misread_is_refused(values, above, message):
    fit(f"x.npy --targets {text('y.txt', values, above)}").refused(message)


def test_the_remedies_for_text_work():
    pd.Series(NUMBERS).to_csv("zero.txt", index=False)
    fits("x.npy --targets zero.txt --target-column 0", NUMBERS)
    pd.Series(WORDS).to_csv("index.txt", header=False)
    fits("x.npy --targets index.txt --target-column 1")
    cased = np.where(GAPS & (WORDS == "cat"), "Cat", WORDS)
    fits(f"x.npy --targets {text('y.txt', cased)} --task classify", cased)
    rare = np.array(["rare", *WORDS[1:]])
    fit(f"x.npy --targets {text('y.txt', rare)}").refused("'rare' .* pass it to --keep-label")
    fits("x.npy --targets y.txt --keep-label rare", rare)


def test_a_file_with_no_names_has_any_column():
    np.save("y.npy", WORDS)
    fits("x.npy --targets y.npy --target-column label")
    fits(f"x.npy --targets {text('y.txt', WORDS)} --target-column label")
    text("y.txt", WORDS, "kind\n")
    fit("x.npy --targets y.txt --target-column label").refused("leave out --target-column")
    np.save("y.npy", np.c_[VALUES, WEIGHTS])
    fit("x.npy --targets y.npy --target-column 1").refused("leave out --target-column")


@pytest.mark.parametrize("header", [True, False])
def test_a_first_line_that_may_be_a_header_or_a_row(header):
    labels = np.array([1, *NUMBERS[1:]])
    pd.DataFrame(np.c_[:120, labels]).to_csv("y.csv", header=header, index=False)
    fits("x.npy --targets y.csv --target-column 1", labels)
    FRAME[["v"]].assign(id=range(120)).to_parquet("x.parquet")
    flags = "x.parquet --targets y.csv --target-column 1 --id-column id=0"
    fit(flags).refused("repeats the id 0") if header else fits(flags, labels)


@pytest.mark.parametrize("gap", ["", '""', "NA", "None", "nan"])
@pytest.mark.parametrize("targets", [WORDS, VALUES])
def test_missing_values_in_text(gap, targets):
    flags = f"x.npy --targets {text('y.txt', np.where(GAPS, gap, targets), 'y' + chr(10))}"
    fit(flags).refused(r"y.txt: row 3 \(line 5\) has no (label|target); pass --skip-missing")
    assert "skipped 12 rows with no" in fits(f"{flags} --skip-missing", targets, ~GAPS)


def test_a_header_and_a_blank_line_do_not_cancel():
    name = text("y.txt", [*WORDS[:97], "", *WORDS[98:]], "label\n")
    fit(f"x.npy --targets {name}").refused("row 97 .* has no label")
    fits(f"x.npy --targets {name} --skip-missing", kept=np.arange(120) != 97)


def test_a_class_may_be_called_none():
    labels = np.array(["None", "Mild", "Severe"])[NUMBERS]
    flags = f"x.npy --targets {text('y.txt', labels)}"
    fit(flags).refused("--keep-label None if that is a class")
    fits(f"{flags} --keep-label None", labels)
    assert '"rows": 120' in call("evaluate", "head", *flags.split(), "--json").succeeded().out


def arrays(name):
    """The rows, their labels and their weights in one file."""
    named = {"v": ROWS, "label": NUMBERS, "w": WEIGHTS}
    wide = pd.DataFrame(ROWS).add_prefix("e").assign(label=NUMBERS, w=WEIGHTS)
    match Path(name).suffix:
        case ".npz":
            np.savez(name, **named)
        case ".safetensors":
            safetensors.numpy.save_file(named, name)
        case ".pt":
            torch.save({key: torch.from_numpy(array) for key, array in named.items()}, name)
        case ".h5":
            with h5py.File(name, "w") as file:
                file.update(named)
        case ".zarr":
            zarr.save_group(name, **named)
        case ".arrow":
            FRAME.assign(label=NUMBERS).to_feather(name)
        case ".parquet":
            wide.set_index("label").to_parquet(name)
        case ".csv":
            wide.to_csv(name, index=False, sep=";")
    return name


@pytest.mark.parametrize(
    "suffix", ["npz", "safetensors", "pt", "h5", "zarr", "arrow", "parquet", "csv"]
)
def test_columns_beside_the_rows_or_in_a_file_of_their_own(suffix):
    name, columns = arrays(f"all.{suffix}"), "--target-column label --weight-column w"
    said = fits(f"{name} {columns}", NUMBERS, weights=WEIGHTS)
    assert "labels from column 'label' beside the rows, weights from column 'w' beside" in said
    said = fits(f"x.npy --targets {name} {columns}", NUMBERS, weights=WEIGHTS)
    assert f"labels from column 'label' of {name}" in said


def test_a_partition_labels_every_row_of_an_array():
    for label in range(3):
        Path(f"hive/label={label}").mkdir(parents=True)
        np.save(f"hive/label={label}/x.npy", ROWS[label == NUMBERS].reshape(-1, 4, 5))
    fits("hive --target-column label", NUMBERS)


def test_the_limit_on_expansion_may_be_raised_for_labels(monkeypatch):
    monkeypatch.setattr("eigenstream.store.formats.limits.FREE_BYTES", 0)
    labels = FRAME[["label"]].assign(note="a" * 100).to_csv(index=False)
    Path("y.csv.gz").write_bytes(gzip.compress(labels.encode()))
    flags = "x.npy --targets y.csv.gz --target-column label --max-expansion"
    fit(f"{flags} 2").refused("y.csv.gz expands")
    fits(f"{flags} 1000")


def test_a_partition_column_is_the_target():
    FRAME.assign(label=NUMBERS).to_parquet("hive", partition_cols=["label"])
    fits("hive --target-column label", NUMBERS)
    fit(f"hive --targets {text('y.txt', WORDS)}").refused("y.txt may not follow the order")
    fit("hive --target-column kind").refused("no column 'kind'; .* one of .*label")


def test_tables_of_labels():
    pd.Series(WORDS, name="kind").to_csv("index.csv")
    assert "column 'kind' of index.csv" in fits("x.npy --targets index.csv")
    pd.DataFrame({"file": [f"{n}.jpg" for n in IDS], "y": WORDS}).to_csv(
        "bare.tsv", sep="\t", header=False, index=False
    )
    fits("x.npy --targets bare.tsv --target-column 1")
    FRAME[["id", "label"]].astype({"label": "category"}).to_parquet("y.parquet")
    fits("x.npy --targets y.parquet")
    Path("y.txt.gz").write_bytes(gzip.compress("\n".join(WORDS).encode()))
    fits("x.npy --targets y.txt.gz")


def test_several_columns_are_several_targets():
    flags = pd.DataFrame({"odd": NUMBERS % 2, "big": 1 * (np.median(VALUES) < VALUES)})
    flags.assign(id=IDS).to_csv("y.csv", index=False)
    values = flags.to_numpy(float)
    fits("x.npy --targets y.csv --target-column odd --target-column big --task regress", values)
    fit("x.npy --targets y.csv --task multi-label").succeeded()
    assert es.load("head")["data"].labels == ("odd", "big")
    flags[["big", "odd"]].to_parquet("swapped.parquet")
    shown = [
        call("evaluate", "head", "x.npy", "--targets", y) for y in ("y.csv", "swapped.parquet")
    ]
    assert shown[0].succeeded().out == shown[1].succeeded().out


@pytest.mark.parametrize("task", ["regress", "multi-label"])
def test_evaluate_finds_each_output_by_its_name(task):
    table = pd.DataFrame({"odd": NUMBERS % 2, "big": VALUES > 0})
    table.astype(int).assign(v=list(ROWS)).to_parquet("all.parquet")
    fit(f"all.parquet --target-column odd --target-column big --task {task}").succeeded()
    head = es.load("head")["data"]
    right = head.predict(ROWS)[:, 0] - table.odd.to_numpy()

    def first(flags):
        found = json.loads(call("evaluate", "head", *flags.split(), "--json").succeeded().out)
        return (found.get("targets") or found["labels"])[0]

    table.assign(extra=1)[["extra", "big", "odd"]].to_csv("y.csv", index=False)
    for flags in ("all.parquet --target-column big --target-column odd", "x.npy --targets y.csv"):
        found = first(flags)
        assert found.get("target", found.get("label")) == "odd"
        error = found["rmse"] ** 2 if task == "regress" else 1 - found["accuracy"]
        assert error == pytest.approx(np.mean(right**2))
    table.rename(columns={"big": "Big"}).to_csv("y.csv", index=False)
    call("evaluate", "head", "x.npy", "--targets", "y.csv").refused(
        "one has 'Big', and the other 'big'"
    )


def test_evaluate_and_a_basis_find_each_feature_by_its_name():
    table = pd.DataFrame(ROWS, columns=[*"abcde"]).assign(label=WORDS)
    table.to_parquet("all.parquet"), table.iloc[:, ::-1].to_parquet("other.parquet")
    call("fit", "all.parquet", "--column", "a:e", "--rank", 3, "--out", "basis").succeeded()
    fit("other.parquet --target-column label --basis basis").succeeded()
    codes = es.load("basis")["data"].transform(torch.from_numpy(ROWS)).numpy()
    assert_fitted(judge := RidgeClassifier(3).fit(codes, WORDS), tolerance=1e-6)
    fit(f"x.npy --targets {text('y.txt', WORDS)} --basis basis").succeeded()
    scored = call("evaluate", "head", "other.parquet", "--target-column", "label", "--json")
    assert json.loads(scored.succeeded().out)["accuracy"] == judge.score(codes, WORDS)
    flags = "all.parquet --target-column label --basis basis --out basis"
    call("fit-head", *flags.split()).refused("basis")
    assert isinstance(es.load("basis")["data"], es.Subspace)


def test_many_flags_come_from_one_reader(monkeypatch):
    flags = pd.DataFrame(RANDOM.integers(2, size=(120, 50))).add_prefix("tag")
    flags.to_parquet("y.parquet")
    readers, batches = [], BatchTable.batches
    monkeypatch.setattr(BatchTable, "batches", lambda *a: readers.append(a) or batches(*a))
    rows = LabelledRows(["x.npy"], RowFlags(), TargetFlags(["y.parquet"]))
    assert (rows.read(Reading("multi-label"))[0].values.read(0, 120) == flags).all(axis=None)
    assert 0 < len(readers) < 10


def test_lists_of_names_are_refused_with_a_conversion():
    table = pd.DataFrame({"tags": [["a", "b"][:n] for n in NUMBERS]})
    table.to_parquet("y.parquet"), table.to_csv("y.csv", index=False)
    for name in ("y.parquet", "y.csv"):
        fit(f"x.npy --targets {name} --task multi-label").refused("MultiLabelBinarizer")


def test_a_target_is_never_a_feature():
    pd.DataFrame(ROWS, columns=[*"abcde"]).assign(price=VALUES).to_parquet("x.parquet")
    flags = f"x.parquet --column * --targets {text('y.csv', VALUES, 'price' + chr(10))}"
    fit(flags).refused("'price' gives the targets in y.csv, and is a feature in x.parquet")
    fits(f"{flags} --target-column price", VALUES)
    fit("x.parquet --column * --target-column price --id-column ID").refused("no column 'ID'")


def test_vectors_may_be_targets_under_the_rows_name():
    FRAME[["id", "v"]].to_parquet("x.parquet")
    FRAME[["id"]].assign(v=list(targets := np.c_[VALUES, WEIGHTS])).to_parquet("y.parquet")
    fits("x.parquet --targets y.parquet --target-column v", targets)


def test_booleans_are_the_same_in_every_format():
    table = FRAME[["v"]].assign(label=NUMBERS == 1)
    table.to_parquet("y.parquet"), table[["label"]].to_csv("y.csv", index=False)
    accuracy = RidgeClassifier(3).fit(ROWS, table.label).score(ROWS, table.label)
    for fitted, scored in permutations(["y.parquet", "y.csv"]):
        fit(f"x.npy --targets {fitted} --target-column label").succeeded()
        flags = f"x.npy --targets {scored} --target-column label --json"
        assert f'"accuracy": {accuracy},' in call("evaluate", "head", *flags.split()).out
    table[:60].to_parquet("a.parquet"), table[60:][["label"]].to_csv("b.csv", index=False)
    fit("x.npy --targets a.parquet --targets b.csv --target-column label").succeeded()
    assert es.load("head")["data"].labels == (0, 1)


def test_class_labels_are_matched_by_their_names():
    train = {"v": list(ROWS), "label": np.where(GAPS, -1, NUMBERS)}
    test = {"v": list(ROWS[tested := NUMBERS > 0]), "label": NUMBERS[tested] - 1}
    with_class_label("train.parquet", train, ["cat", "dog", "été"])
    with_class_label("test.parquet", test, ["dog", "été"])
    fit("train.parquet --target-column label").refused("row 3 has no label")
    both = "train.parquet test.parquet --target-column label --task regress"
    fit(both).refused("numbers its classes")
    accuracy = RidgeClassifier(3).fit(ROWS[~GAPS], NUMBERS[~GAPS]).score
    scoring = "evaluate", "head", "test.parquet", "--target-column", "label", "--json"
    text("y.txt", np.where(GAPS, "NA", WORDS))
    for flags, labels in [("--target-column label", NUMBERS), ("--targets y.txt", WORDS)]:
        fits(f"train.parquet {flags} --skip-missing", labels, ~GAPS)
        assert f'"accuracy": {accuracy(ROWS[tested], NUMBERS[tested])},' in call(*scoring).out


def test_targets_in_another_shape_than_the_rows_are_refused():
    np.save("y.npy", NUMBERS.reshape(60, 2))
    fit("x.npy --targets y.npy").refused(r"out as \(60, 2\), but the rows are \(120,\)")
    np.save("x.npy", ROWS.reshape(20, 6, 5))
    np.save("y.npy", NUMBERS.reshape(20, 6).T)
    fit("x.npy --targets y.npy").refused(r"out as \(6, 20\), but the rows are \(20, 6\)")
    np.save("y.npy", NUMBERS.reshape(2, 60))
    parts("0 1", "0 1")
    fits("F --targets y.npy", NUMBERS)


def test_targets_lose_their_leading_axes():
    np.save("x.npy", ROWS.reshape(20, 6, 5))
    np.save("y.npy", NUMBERS.reshape(20, 6))
    fits("x.npy --targets y.npy", NUMBERS)
    np.save("y.npy", (targets := np.c_[VALUES, WEIGHTS]).reshape(20, 6, 2))
    fits("x.npy --targets y.npy", targets)


def test_files_that_hold_no_labels():
    np.save("y.npy", np.zeros((120, 0)))
    fit("x.npy --targets y.npy").refused("y.npy has no value in a row")
    torch.save(WORDS.tolist(), "y.pt")
    fits("x.npy --targets y.pt")
    torch.save({"note": "none yet"}, "y.pt")
    fit("x.npy --targets y.pt").refused("y.pt holds no array")
    pd.DataFrame({"y": VALUES}).to_csv("y.csv", sep=";", decimal=",", index=False)
    fit("x.npy --targets y.csv").refused("decimal")
    fit("x.npy --targets y.csv --target-column y").refused("decimal")


def test_pickled_labels_are_never_loaded():
    np.save("y.npy", WORDS.astype(object))
    fit("x.npy --targets y.npy").refused(r"y.npy .* Python objects.*astype\(")


def with_nulls():
    """Some rows lack a label, a weight or a vector, and one class has no vector at all."""
    labels, no_vector = np.where(np.arange(120) == 7, "lost", WORDS), np.arange(120) % 9 == 7
    vectors = [None if gone else row for gone, row in zip(no_vector, ROWS, strict=True)]
    weights = np.where(np.arange(120) == 0, np.nan, WEIGHTS)
    FRAME.assign(label=np.where(GAPS, None, labels), v=vectors, w=weights).to_parquet("all.parquet")
    return ~GAPS & ~no_vector


def test_rows_with_a_null_are_skipped_and_counted():
    kept, flags = with_nulls(), "all.parquet --target-column label"
    fit(flags).refused("all.parquet: row 3 has no label")
    flags += " --skip-missing"
    said = fits(f"{flags} --class-weight balanced", kept=kept, class_weight="balanced")
    assert "skipped 12 rows with no label; skipped 12 rows with no vector" in said
    scored = call("evaluate", "head", *flags.split(), "--json").succeeded()
    right = es.load("head")["data"].predict(ROWS[kept]) == WORDS[kept]
    assert f'"rows": 96, "accuracy": {right.mean()}' in scored.out
    assert "skipped 12 rows with no label; skipped 12 rows with no vector" in scored.err
    fits(f"{flags} --weight-column w", kept=kept & (np.arange(120) > 0), weights=WEIGHTS)
    fit(f"all.parquet --targets {text('y.txt', WORDS)}").refused("row 7 has no vector")


def test_cross_entropy_skips_nulls_in_every_round(monkeypatch):
    monkeypatch.setattr("eigenstream.worker.tasks.head._KEPT_BYTES", 0)
    monkeypatch.setattr("eigenstream.worker.tasks.head.HeadTask._piece_rows", lambda _: 32)
    kept = with_nulls()
    fit("all.parquet --target-column label --skip-missing --loss cross-entropy").succeeded()
    head, peer = es.load("head")["data"], LogisticRegression(C=1 / 3, tol=1e-10)
    expected = peer.fit(ROWS[kept], WORDS[kept]).predict_proba(ROWS)
    found = head.probabilities(head.scores(torch.from_numpy(ROWS)))
    np.testing.assert_allclose(found, expected, atol=0.005)


def test_the_flags_that_select_labels_name_the_job(served):
    FRAME.assign(other=NUMBERS).to_parquet("x.parquet")
    FRAME.iloc[ORDER][["id", "label"]].to_parquet("y.parquet", index=False)
    flags = f"x.parquet --server {served[1]}"
    fits(f"{flags} --target-column label")
    fits(f"{flags} --target-column other", NUMBERS)
    fits(f"{flags} --target-column other --weight-column w", NUMBERS, weights=WEIGHTS)
    fits(f"{flags} --targets y.parquet --id-column id")
    fits(f"{flags} --targets y.parquet --id-column ''", WORDS[ORDER])


def test_a_fit_resumes_with_each_rows_own_label(monkeypatch):
    """It stops after two pieces, and workers of their own then finish it."""
    FRAME[["id", "v"]].to_parquet("x.parquet")
    FRAME.iloc[ORDER][~GAPS[ORDER]].drop(columns="v").to_parquet("y.parquet", index=False)
    flags = "x.parquet --targets y.parquet --id-column id --weight-column w --skip-missing"

    def place(shard, position):
        place_and_push(shard, position)
        if position == 4:
            raise OSError("the power failed")

    with monkeypatch.context() as patch:
        patch.setattr("eigenstream.worker.tasks.head.HeadTask._piece_rows", lambda _: 32)
        patch.setattr("eigenstream.worker.tasks.shards.Shard.place", place)
        fit(flags).refused("the power failed")
    assert list(Path().rglob("slot-*"))
    fits(f"{flags} --workers 1", kept=~GAPS, weights=WEIGHTS)


def test_labels_that_change_during_a_fit_are_refused(monkeypatch):
    def place(shard, position):
        text("y.txt", WORDS[::-1])
        place_and_push(shard, position)

    monkeypatch.setattr("eigenstream.worker.tasks.shards.Shard.place", place)
    fit(f"x.npy --targets {text('y.txt', WORDS)}").refused("y.txt changed")
    assert not Path("head").exists()


def test_memory_does_not_grow_with_the_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(spools := tmp_path / "spools"))
    spools.mkdir()

    def peak(count):
        np.save("x.npy", np.zeros((count, 1), np.float16))
        np.save("y.npy", np.arange(count) % 3)
        flags = TargetFlags(["y.npy"], sample_weight=["y.npy"])
        tracemalloc.start()
        found, _ = LabelledRows(["x.npy"], RowFlags(), flags).read(Reading())
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert found.class_weight == (count / 3, 2 * count / 3)
        return most

    assert peak(9_000_000) < 1.1 * peak(3_000_000)
    assert not list(spools.iterdir())
