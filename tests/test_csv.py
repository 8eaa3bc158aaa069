"""A CSV file that leaves a doubt is refused, with flags that then give the right rows."""

import csv
import shlex

import numpy as np
import pandas as pd
import pytest

import eigenstream as es
from tests.forms import LISTS, ROWS, WHOLE, WIDE, read_all, written
from tests.processes import call

EUROPEAN = {"sep": ";", "decimal": ","}


def under(names, rows=ROWS):
    return lambda path: pd.DataFrame(rows, columns=names).to_csv(path, index=False)


def noted(notes):
    """With no quoting, as many writers of TSV have it."""
    frame = WIDE.set_axis([notes.get(row, "word") for row in range(210)]).rename_axis("text")
    return lambda path: frame.to_csv(path, sep="\t", quoting=csv.QUOTE_NONE)


DOUBTS = {
    "european.csv": (written(b"\xef\xbb\xbf", **EUROPEAN), "--separator ';' --decimal ,"),
    "titled.csv": (written(b"Report;;;;;\n;;;;;\n", **EUROPEAN), "--separator ';' --decimal ,"),
    "bare.csv": (written(header=False, **EUROPEAN), "--separator ';' --decimal ,"),
    "bare.tsv": (written(sep="\t", decimal=",", header=False), "--decimal ,"),
    "quoted.csv": (written(decimal=",", quoting=csv.QUOTE_ALL), "--decimal ,"),
    "lists.csv": (lambda path: LISTS.to_csv(path, sep=";"), "--separator ';'"),
    "spaces.csv": (lambda path: np.savetxt(path, ROWS), "--separator space"),
    "spectra.csv": (under(400 + np.arange(6) ** 2), "--header"),
    "reordered.csv": (
        lambda path: pd.DataFrame(ROWS)[[2, 0, 1, 5, 4, 3]].to_csv(path, index=False),
        "--header",
    ),
    "title-only.csv": (written(b"Report\n", header=False), "--no-header"),
    "early-quotes.tsv": (noted({2: '"Hello', 7: 'there"'}), "--quote ''"),
    "late-quotes.tsv": (noted({150: '"Hello', 190: '"there'}), "--quote ''"),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_the_flags_that_a_refusal_gives_work(tmp_path, name):
    save, flags = DOUBTS[name]
    save(path := tmp_path / name)
    command = "fit", path, "--rank", 2, "--out", tmp_path / "basis"
    call(*command).refused(f"{name}.* pass {flags}")
    assert call(*command, *shlex.split(flags)).code == 0
    found = es.load(tmp_path / "basis")["data"]
    assert found.count == 210
    np.testing.assert_allclose(found.mean, ROWS.mean(0, float), 1e-6)


@pytest.mark.parametrize(
    "years", [[2019, 2020], [2019, 2020, 2021], [2020, 2010, 1995], [400.5, 401, 403]]
)
def test_years_above_counts_are_in_doubt(tmp_path, years):
    under(years, WHOLE[:, : len(years)])(path := tmp_path / "years.csv")
    command = "fit", path, "--column", "*", "--rank", 1, "--out", tmp_path / "basis"
    call(*command).refused("may be a header or a row")
    for flag, count in (("--header", 210), ("--no-header", 211)):
        assert call(*command, flag).code == 0
        assert es.load(tmp_path / "basis")["data"].count == count


def test_column_numbers_are_in_doubt_unless_the_rows_look_the_same(tmp_path):
    command = (
        "fit",
        (path := tmp_path / "rows.csv"),
        "--column",
        "*",
        "--rank",
        1,
        "--out",
        tmp_path / "basis",
    )
    for names, rows in (([7, 2, 30, 4, 19, 11], ROWS), ([2, 0, 1, 5, 4, 3], WHOLE)):
        under(names, rows)(path)
        call(*command).refused("may be a header or a row")
    under([2, 0, 1, 5, 4, 3], ROWS.argsort(1))(path)
    call(*command).succeeded()
    assert es.load(tmp_path / "basis")["data"].count == 211


def test_an_apostrophe_is_no_quote(tmp_path):
    noted({2: "'s", 7: "dogs'"})(path := tmp_path / "words.tsv")
    np.testing.assert_array_equal(read_all(path), ROWS)


def test_a_separator_is_one_character(tmp_path):
    written()(path := tmp_path / "rows.csv")
    outcome = call("fit", path, "--separator", "||", "--rank", 1, "--out", tmp_path / "basis")
    outcome.refused("--separator takes one ASCII character")
