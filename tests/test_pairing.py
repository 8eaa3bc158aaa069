"""Labels meet their own rows, by file, by id or by place, or else are refused."""

import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.linear_model import RidgeClassifier

from tests.head_commands import assert_fitted
from tests.labelled import (
    ALL,
    FRAME,
    GAPS,
    IDS,
    NUMBERS,
    ORDER,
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


@pytest.fixture(autouse=True)
def _rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", ROWS)


@pytest.mark.parametrize(
    ("rows", "labels"),
    [("train val", "train val"), ("x_02 x_10", "y-2 y-10"), ("b_rows a_rows", "B.labels A.labels")],
)
def test_files_are_paired_by_name(rows, labels):
    parts(rows, labels)
    fits("F --targets L")
    (one, other), (first, second) = rows.split(), labels.split()
    fits(f"F/{one}.npy F/{other}.npy --targets L/{first}.txt --targets L/{second}.txt")
    fits(f"F/{other}.npy F/{one}.npy --targets L")
    crossed = f"F/{one}.npy F/{other}.npy --targets L/{second}.txt --targets L/{first}.txt"
    fit(crossed).refused("in another order than their namesakes")
    fits(f"{crossed} --id-column ''", np.roll(WORDS, 60))


def test_files_with_other_names_are_paired_only_as_the_user_orders_them():
    parts("train val", "train dev")
    fit("F --targets L").refused("F/val.npy has no namesake")
    fit("F --targets L/dev.txt --targets L/train.txt").refused("in another order")
    fits("F --targets L/train.txt --targets L/dev.txt")


def test_files_of_unlike_lengths_need_no_namesakes():
    parts("0 1", "jan may", (50, 70))
    fits("F --targets L")


def test_each_pair_of_files_must_agree_in_length():
    parts("a b", "a b")
    text("L/a.txt", WORDS[:61]), text("L/b.txt", WORDS[61:])
    fit("F --targets L").refused("60 rows in F/a.npy but 61 targets in L/a.txt.*--id-column ''")
    fits("F --targets L --id-column ''")


@pytest.mark.parametrize(
    "names",
    [
        "jan feb",
        "1f0e3dad-9990-4345-b743-9f8ffabdffc4 09f13708-2101-44c4-b568-7be6106a3b84",
        "part-00000-98f13708 part-00000-3c59dc04",
    ],
)
def test_one_file_cannot_label_files_whose_names_have_no_order(names):
    parts(names, "0 1")
    given, labels = [f"F/{name}.npy" for name in names.split()], text("y.txt", WORDS)
    for rows in ("F", " ".join(sorted(given))):
        fit(f"{rows} --targets {labels}").refused("y.txt may not follow the order")
    fits(f"{' '.join(given)} --targets y.txt")


def test_a_shell_may_have_sorted_numbered_files_as_text():
    parts("x_1 x_2 x_10", "0 1 2", (40, 40, 40))
    flags = f"--targets {text('y.txt', WORDS)}"
    fit(f"F/x_1.npy F/x_10.npy F/x_2.npy {flags}").refused("x_10.npy is read before F/x_2.npy")
    fits(f"F/x_*.npy {flags}")


def test_one_file_labels_a_folder_unless_its_order_is_in_doubt():
    parts("train test", "0 1")
    fit(f"F --targets {text('y.txt', WORDS)}").refused("F/test.npy is read before F/train.npy")
    fits("F/train.npy F/test.npy --targets y.txt")
    fits("x.npy --targets L")
    Path("F/train.npy").rename("F/part-9.npy"), Path("F/test.npy").rename("F/part-10.npy")
    FRAME[["id", "label"]].to_csv("F/labels.csv", index=False)
    fits("F --targets F/labels.csv")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("id", "id"), ("file name", "file name"), ("doc_id", "ID"), ("filename", "path")],
)
def test_labels_in_another_order_are_never_scrambled(ours, theirs):
    FRAME[["id", "v"]].rename(columns={"id": ours}).to_parquet("x.parquet")
    labels = FRAME[["id", "label"]].rename(columns={"id": theirs})
    flags = "fit-head", "x.parquet", "--targets", "y.csv", "--target-column", "label"
    flags += "--ridge", 3, "--out", "head"
    key = ours if ours == theirs else f"{ours}={theirs}"
    for order, given in [(ALL, ()), (ORDER, ("--id-column", key))]:
        labels.iloc[order].to_csv("y.csv", index=False)
        call(*flags, *given).succeeded()
        assert_fitted(RidgeClassifier(3).fit(ROWS, WORDS))
    call(*flags).refused(f"y.csv is not in the order of x.parquet: .* --id-column '?{key}'? to")
    call(*flags, "--id-column", "").succeeded()
    assert_fitted(RidgeClassifier(3).fit(ROWS, WORDS[ORDER]))


def test_any_shared_column_may_show_disorder():
    same = {f"k{n}": "a" for n in range(6)}
    FRAME[["v"]].assign(**same, path=IDS.astype(str), old=WORDS).to_parquet("x.parquet")
    labels, flags = FRAME[["label"]].assign(**same), "--targets y.csv --target-column label"
    labels.assign(path=IDS + 1).to_csv("y.csv", index=False)
    fit(f"x.parquet {flags}").refused("'path' is 7001 in row 0, not 7000")
    labels.assign(path=IDS, old=np.where(GAPS, "cat", WORDS)).to_csv("y.csv", index=False)
    fits(f"x.parquet {flags}")
    FRAME[["w"]].assign(path=IDS).iloc[ORDER].to_parquet("w.parquet", index=False)
    fit(f"x.npy {flags} --sample-weight w.parquet --weight-column w").refused(
        "w.parquet is not in the order of y.csv"
    )


DAYS, FILES = pd.date_range("2026", periods=120), [f"img{n}.jpg" for n in IDS]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (FILES, ["other", *FILES[1:]]),
        ([f"data/{name}" for name in FILES], FILES),
        (DAYS, DAYS.strftime("%m/%d/%Y")),
        ((VALUES - VALUES.mean()) / VALUES.std(), VALUES.round(1)),
        (NUMBERS == 1, np.where(NUMBERS == 1, 1, 0)),
        (WORDS, np.where(GAPS, "cat", np.char.upper(WORDS))),
    ],
)
def test_a_shared_column_shows_disorder_however_it_is_spelled(ours, theirs):
    FRAME[["v"]].assign(about=ours, origin="a").to_parquet("x.parquet")
    labels = FRAME[["label"]].assign(About=theirs, origin="b")
    labels.to_csv("y.csv", index=False)
    fits(flags := "x.parquet --targets y.csv --target-column label")
    labels.iloc[ORDER].to_csv("y.csv", index=False)
    fit(flags).refused("not in the order of x.parquet: 'About' .* --id-column about=About")


def test_ids_that_agree_outweigh_a_column_that_does_not():
    FRAME[["v", "id"]].assign(score=VALUES).to_parquet("x.parquet")
    FRAME[["label", "id"]].assign(score=WEIGHTS).to_csv("y.csv", index=False)
    fits("x.parquet --targets y.csv --target-column label")


def test_an_index_that_only_counts_the_labels_pairs_them():
    FRAME[["v"]].set_axis(ORDER).to_parquet("x.parquet")
    pd.DataFrame({"label": WORDS[np.argsort(ORDER)]}).to_parquet("y.parquet")
    flags, key = "x.parquet --targets y.parquet", "--id-column __index_level_0__"
    fit(flags).refused(f"not in the order .* {key} to")
    fits(f"{flags} {key}")
    FRAME[["v"]].set_axis(3 * ORDER).to_parquet("x.parquet")  # a sample, whose labels were reset
    FRAME[["label"]].to_parquet("y.parquet")
    fits(flags)


def test_ids_in_lists_and_objects_are_not_passed_over():
    FRAME[["label"]].assign(name=FILES).iloc[ORDER].to_csv("y.csv", index=False)
    lists = {"name": FILES, "n": NUMBERS.tolist(), "value": VALUES.tolist()}
    torch.save({"v": torch.tensor(ROWS), **lists}, "x.pt")
    np.savez("x.npz", v=ROWS, name=np.array(FILES, object))
    flags = "--targets y.csv --target-column label"
    fit(f"x.pt {flags}").refused("not in the order .* --id-column name")
    fit(f"x.npz {flags}").refused("'name' may show .* Python objects")
    fits(f"x.pt {flags} --id-column name")
    fits("x.pt --target-column n", NUMBERS)
    fits("x.pt --target-column value", VALUES)


def test_the_closing_line_names_a_numbered_column_and_text_that_is_left_out():
    np.savetxt("x.csv", np.c_[ROWS, VALUES], delimiter=",")
    assert "from column '5' beside" in fits("x.csv --target-column 5", VALUES)
    frame = pd.DataFrame(ROWS, columns=list("abcde")).assign(zip=IDS.astype(str), t=VALUES)
    frame.to_parquet("x.parquet")
    flags = "x.parquet --column * --target-column t"
    assert "without 'zip'" in fits(flags, VALUES)
    frame.astype({"c": str}).to_parquet("x.parquet")
    fit(flags).refused("column 'c' holds numbers as text")


@pytest.mark.parametrize("first", [0, 1])
def test_labels_that_number_their_rows_in_another_order_are_refused(first):
    FRAME[["v"]].to_parquet("x.parquet")
    labels = FRAME[["label"]].set_axis(range(first, 120 + first))
    labels.to_csv("sorted.csv"), labels.iloc[ORDER].to_parquet("y.parquet")
    labels.iloc[ORDER].to_csv("y.csv", index_label="id")
    fits("x.npy --targets sorted.csv")
    for flags in ("x.parquet --targets y.parquet", "x.npy --targets y.csv"):
        fit(flags).refused("numbers its rows in another order; sort them by it")
    FRAME[["v", "id"]].to_parquet("x.parquet")
    FRAME[["label", "id"]].set_axis(ORDER + first).to_parquet("y.parquet")
    fits("x.parquet --targets y.parquet")  # their ids agree


@pytest.mark.parametrize(
    "ids",
    [
        pd.date_range("2024", periods=120),
        pd.date_range("2024", periods=120, freq="100ns", tz="Europe/Paris"),
        [uuid.UUID(int=int(n) * 99991) for n in IDS],
    ],
)
def test_times_and_uuids_are_ids_by_their_values(ids):
    pq.write_table(pa.table({"id": pa.array(ids), "v": list(ROWS)}), "x.parquet")
    labels = pd.DataFrame({"id": ids, "label": WORDS})
    labels.to_csv("y.csv", index=False)
    fits("x.parquet --targets y.csv")
    labels.iloc[ORDER].to_csv("y.csv", index=False)
    fit("x.parquet --targets y.csv").refused("not in the order")
    fits("x.parquet --targets y.csv --id-column id")


def test_a_key_of_several_columns():
    table = FRAME.assign(user_id=IDS // 10, item_id=IDS % 10)
    table[["user_id", "item_id", "v"]].to_parquet("x.parquet")
    table[["user_id", "item_id", "label"]].iloc[ORDER].to_csv("y.csv", index=False)
    flags, key = "x.parquet --targets y.csv", "--id-column user_id --id-column item_id"
    fit(flags).refused(f"pass {key} to")
    fit(f"{flags} --id-column user_id").refused("repeats the id .* repeat --id-column")
    assert "paired by 'user_id', 'item_id'" in fits(f"{flags} {key}")


@pytest.mark.timeout(30)
def test_ids_that_repeat_on_both_sides_are_refused_quickly():
    table = pd.DataFrame({"id": np.arange(50_000) % 4, "label": 1, "e0": 0.5, "e1": 0.5})
    table.to_parquet("x.parquet"), table[["id", "label"]].to_parquet("y.parquet")
    fit("x.parquet --targets y.parquet --id-column id").refused("repeats the id 0")


def test_a_pandas_index_shows_the_order_and_pairs_the_rows():
    FRAME.set_index("id")[["v"]].to_parquet("x.parquet")
    FRAME.iloc[ORDER].set_index("id")[["label"]].to_parquet("y.parquet")
    fit("x.parquet --targets y.parquet").refused("not in the order")
    assert "paired by 'id'" in fits("x.parquet --targets y.parquet --id-column id")


@pytest.mark.parametrize("kind", [np.int64, np.uint64, np.float64, str])
def test_ids_of_unlike_types_pair_labels_and_weights(kind):
    FRAME[["id", "v"]].to_parquet("x.parquet")
    others = pd.DataFrame({"id": [1, 2], "label": ["unused", None], "w": 1.0})
    labels = pd.concat([others, FRAME.iloc[ORDER].drop(columns="v")]).astype({"id": kind})
    labels.to_parquet("y.parquet", index=False)
    fits("x.parquet --targets y.parquet --id-column id --weight-column w", weights=WEIGHTS)


def test_ids_of_64_bits_stay_exact():
    ids = np.uint64(2**63 - 60) + np.arange(120, dtype=np.uint64)
    FRAME[["v"]].assign(id=ids).to_parquet("x.parquet")
    FRAME[["label"]].assign(id=ids).iloc[ORDER].to_csv("y.csv", index=False)
    fits("x.parquet --targets y.csv --id-column id")


def test_ids_that_repeat_or_are_missing():
    flags, labels = "x.parquet --targets y.parquet --id-column id", FRAME[["id", "label"]]
    FRAME[["v"]].assign(id=NUMBERS).to_parquet("x.parquet")
    pd.DataFrame({"id": [2, 0, 1], "label": ["été", "cat", "dog"]}).to_parquet("y.parquet")
    fits(flags)  # the rows of one document may share its label
    FRAME[["id", "v"]].to_parquet("x.parquet")
    labels[~GAPS].to_parquet("y.parquet")
    fit(flags).refused("x.parquet: row 3, whose id is not in y.parquet, has no label")
    fits(f"{flags} --skip-missing", kept=~GAPS)
    labels.iloc[[*range(120), 5]].to_parquet("y.parquet")
    fit(flags).refused("y.parquet: row 120 repeats the id 7005 of y.parquet: row 5")
    labels.assign(id=[f"{n:06}" for n in IDS]).to_parquet("y.parquet")
    fit(f"{flags} --skip-missing").refused("no id is in both: .*7000.*'007000'")
    labels.assign(id=IDS + 2.0**53).to_parquet("y.parquet")
    fit(flags).refused("too large for a float")
    np.save("y.npy", NUMBERS)
    fit("x.parquet --targets y.npy --id-column id").refused("y.npy has no column 'id'")
