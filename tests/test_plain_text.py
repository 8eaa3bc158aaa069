"""Names and labels reach a terminal, a log or a figure only as text."""

import logging
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import pytest
import torch

import eigenstream as es
from eigenstream.launch.console import show_logs
from tests import head_commands as heads
from tests.processes import call

NAME = "[/x]\x1b[2J\x9b\r\n\u202e:smile:"
SPELT = r"[/x]\x1b[2J\x9b\r\n\u202e:smile:"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    heads.write_files()


def assert_plain(text):
    assert SPELT in text
    assert text.replace("\n", "").isprintable()


def printed(*arguments):
    outcome = call(*arguments).succeeded()
    return outcome.out + outcome.err


@pytest.mark.parametrize("names", [[NAME], [NAME, "other"]])
@pytest.mark.parametrize("kind", ["head", "subspace"])
def test_show_spells_out_a_streams_name(kind, names):
    if kind == "head":
        answer = heads.classifier(validation_score=0.5, shortfall=0.1)[0]
    else:
        printed("fit", "rows.npy", "--rank", 2, "--out", "basis")
        answer = es.load("basis")["data"]
    es.Result(dict.fromkeys(names, answer)).save("result")
    assert_plain(printed("show", "result", "--plot", "figure.svg"))
    ElementTree.parse("figure.svg")  # which a control character would break
    assert (SPELT in Path("figure.svg").read_text()) == (len(names) > 1)


def test_show_spells_out_what_a_result_lacks():
    es.Result({"data": heads.classifier()[0]}, lacking=f"worker {NAME}").save("result")
    assert f"A partial result: it lacks worker {SPELT}." in printed("show", "result")


def test_the_commands_spell_out_labels_and_file_names():
    np.save("names.npy", np.array([NAME, "b", "c"])[heads.LABELS])
    Path(NAME).parent.mkdir()
    assert_plain(printed("fit-head", "rows.npy", "--targets", "names.npy", "--out", NAME))
    assert_plain(printed("show", NAME))
    assert_plain(printed("evaluate", NAME, "rows.npy", "--targets", "names.npy"))
    assert_plain(printed("transform", NAME, "rows.npy", "--out", f"{NAME}.npy"))
    assert_plain(call("show", f"{NAME}.npy").err)


def test_status_spells_out_names(served):
    model = torch.nn.ModuleDict({"[/s]": torch.nn.Identity()})
    with es.attach(model, "*", 2, server=served[1], job="[/j]", worker="[/w]") as tap:
        model["[/s]"](torch.randn(20, 4))
    tap.result()
    shown = printed("status", "--server", served[1])
    assert all(name in shown for name in ("[/s]", "[/j]", "[/w]"))


@pytest.mark.parametrize("timed", [False, True])
def test_a_log_has_one_line_for_each_event(timed, capsys, monkeypatch):
    log = logging.getLogger("eigenstream")
    for setting in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, setting, getattr(log, setting))
    show_logs(timed=timed)
    log.warning("skipped %s", NAME)
    (line,) = capsys.readouterr().err.splitlines()
    assert_plain(line)
    log.error("%s failed", NAME, exc_info=ValueError(NAME))
    assert_plain(text := capsys.readouterr().err)
    assert [line.startswith("  ") for line in text.splitlines()] == [False, True, True]
