"""No row reaches a named server or a PCA's pickle, even where few rows are their own summary."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch

import eigenstream as es
from eigenstream.proto import service_pb2 as pb
from eigenstream.server.hub import Hub
from tests import truth
from tests.models import Masked
from tests.processes import call, status_of
from tests.test_identity import after_the_first_piece

WIDTH = 200
ROWS = np.random.default_rng(0).standard_normal((300, WIDTH)).astype(np.float32)
LABELS = np.r_[[0] * 60, [1] * 240]


def matrices(message):
    """Every matrix in a message."""
    if isinstance(message, pb.Tensor):
        types = {1: torch.float32, 2: torch.float64, 3: torch.bfloat16}
        if len(message.shape) == 2 and message.data:
            values = torch.frombuffer(bytearray(message.data), dtype=types[message.type])
            yield values.view(*message.shape).double().numpy()
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in value if field.is_repeated else [value]:
                yield from matrices(each)


@pytest.fixture
def pushed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found, receive = [], Hub.receive

    def spy(hub, request, *more):
        found.extend(x[:, :WIDTH] for x in matrices(request) if x.shape[1] >= WIDTH)
        return receive(hub, request, *more)

    with mock.patch.object(Hub, "receive", spy):
        yield found


def assert_shows_none(vectors, rows):
    """A row, as it is or centred, would have a cosine of one with itself."""
    vectors, rows = np.vstack(vectors), np.vstack([rows, rows - rows.mean(0)])
    vectors = vectors[(lengths := np.linalg.norm(vectors, axis=1)) > 1e-6 * lengths.max()]
    assert len(vectors) >= 20
    units = [x / np.linalg.norm(x, axis=1, keepdims=True) for x in (vectors, rows)]
    assert np.abs(units[0] @ units[1].T).max() < 0.7


@pytest.mark.parametrize(
    ("count", "flags"),
    [
        (60, ("fit", "--rank", 4)),
        (60, ("fit", "--rank", 40, "--method", "sketch")),
        (80, ("fit", "--rank", 4, "--method", "sketch")),
        (120, ("fit-head",)),
        (120, ("fit-head", "--loss", "cross-entropy")),
        (300, ("fit-head", "--class-weight", "balanced", "--summary", "summary")),
    ],
)
def test_a_command_pushes_no_row(count, flags, pushed, served):
    np.save("rows.npy", ROWS[:count])
    np.save("labels.npy", LABELS[:count])
    targets = ("--targets", "labels.npy") * (flags[0] == "fit-head")
    call(*flags, "rows.npy", *targets, "--out", "out", "--server", served[1]).succeeded()
    assert_shows_none(pushed, ROWS[: 60 if "balanced" in flags else count])


@pytest.mark.parametrize(
    ("labels", "flags", "words"),
    [
        (np.r_[LABELS[1:], 2], (), "one row of class 2"),
        (np.r_[LABELS[2:], 2, 2], ("--class-weight", "balanced", "--summary", "s"), "two rows of"),
        (np.c_[LABELS, np.arange(300) == 7], ("--task", "multi-label"), "one row with some flag"),
        (np.arange(2), (), "only one or two rows"),
    ],
)
def test_rows_that_their_statistics_would_show_need_consent(labels, flags, words, pushed, served):
    np.save("rows.npy", ROWS[: len(labels)])
    np.save("labels.npy", labels)
    fit = "fit-head", "rows.npy", "--targets", "labels.npy", "--task", "classify", "--out", "out"
    call(*fit, *flags).succeeded()
    pushed.clear()
    fit += (*flags, "--server", served[1], "--job", "job")
    with after_the_first_piece(tuple):
        call(*fit).refused(f"{words}.* --reveal-rare-rows")
    assert not pushed
    assert not status_of(served[0], "job").jobs[0].streams[0].rows
    call(*fit, "--reveal-rare-rows").succeeded()
    assert es.load("out")["data"].count == len(labels)


def test_live_workers_push_no_row(pushed, served):
    model, where = Masked(), {"server": served[1], "job": "job"}
    with es.attach(model, "layer", 4, method="exact", **where) as tap:
        model(torch.from_numpy(ROWS[:120]))
        assert truth.excess(tap.result()["layer"].components, ROWS[:120]) < 1e-6
    with es.probe(model, "layer", **where | {"job": "probes"}) as probes:
        with probes.targets(LABELS[:120]):
            model(torch.from_numpy(ROWS[:120]))
        assert probes.result()["layer"].count == 120
    assert_shows_none(pushed, ROWS[:120])


@pytest.mark.parametrize("method", ["exact", "sketch"])
def test_a_pickled_pca_holds_no_row(method):
    pca = es.PCA(4, method=method).partial_fit(ROWS[:60])
    assert not any(row.tobytes() in pickle.dumps(pca) for row in ROWS[:60])
    loaded = pickle.loads(pickle.dumps(pca))
    assert_shows_none([loaded._fitted.accumulator.glance().matrix.numpy()], ROWS[:60])
    np.testing.assert_array_equal(loaded.transform(ROWS), pca.transform(ROWS))
    rows = np.vstack([ROWS[:60], more := 5 * np.tile(ROWS[60:64], (15, 1))])
    assert truth.excess(loaded.partial_fit(more).components_, rows) < 1e-3
