"""State on disk, and the stored formats that every release must open."""

import errno
import shutil
import signal
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import eigenstream as es
from eigenstream.core.errors import IncompleteError, InputError, UnavailableError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.server import records
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.hub import Hub
from eigenstream.store import result_files
from eigenstream.worker.client.remote import Remote
from tests import truth
from tests.messages import claiming, exported, opening, pushing
from tests.processes import call, status_of

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
ROWS = truth.decaying_rows(12, 12)
FINAL = {"progress": pb.Progress(position=1, collected=True), "durable": True}


@contextmanager
def hub_in(folder):
    with closing(Checkpoints(folder)) as checkpoints:
        yield Hub(checkpoints)


def test_sigterm_saves_and_a_final_push_survives_sigkill(server):
    with closing(Remote(server.address)) as link:
        link.open(opening("../live"))
        link.push(pushing(ROWS, job="../live"))
    assert server.stop(signal.SIGTERM) == 0
    with closing(Remote(server.start().address)) as link:
        link.open(opening(sites=1, site="s", shards=2))
        link.push(pushing(ROWS[:5], "s/0", **FINAL))
    server.stop(signal.SIGKILL)
    with closing(Remote(server.start().address)) as link:
        assert exported(link, "../live")["data"].count == 12
        held = link.claim(claiming("s/0"))
        assert (held.progress, held.caches[0].summary.count) == (FINAL["progress"], 5)
    assert not (server.state.parent / "live").exists()


def test_a_finished_job_shrinks_to_its_result_and_can_be_deleted(tmp_path):
    with hub_in(tmp_path) as hub:
        hub.open(opening(sites=1, site="s", shards=1))
        hub.push(pushing(ROWS, "s/0", **FINAL))
        hub.update()
        hub.save()
    assert not list(tmp_path.glob("*/slot-*"))
    with hub_in(tmp_path) as hub:
        assert exported(hub)["data"].count == 12
        hub.delete(pb.DeleteRequest(protocol=PROTOCOL, job="job"))
    assert {path.name for path in tmp_path.iterdir()} == {"lock", "deletions.checkpoint"}


def test_a_full_disk_is_reported_and_destroys_nothing(tmp_path):
    with hub_in(tmp_path) as hub:
        hub.open(opening(sites=1, site="s", shards=2))
        hub.push(pushing(ROWS[:5], "s/0", **FINAL))
        before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
        final = pushing(ROWS[5:], "s/1", **FINAL)
        with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
            for _ in range(2):  # the repeat is not acknowledged either
                with pytest.raises(UnavailableError, match="No space left"):
                    hub.push(final)
        assert "No space left" in status_of(hub).checkpoint_error
        assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before
        hub.push(final)
    with hub_in(tmp_path) as hub:
        hub.update()
        assert exported(hub)["data"].count == 12


def flip(content, bit):
    spoilt = bytearray(content)
    spoilt[bit // 8] ^= 1 << bit % 8
    return bytes(spoilt)


def test_a_damaged_slot_falls_back_and_its_gap_is_named(tmp_path, caplog):
    with hub_in(tmp_path) as hub:
        hub.open(opening(sites=1, site="s", shards=1))
        hub.push(pushing(ROWS[:5], "s/0", durable=True))
        hub.push(pushing(ROWS, "s/0", sequence=2, **FINAL))
    (path,) = tmp_path.glob("*/slot-*.checkpoint")
    path.write_bytes(flip(path.read_bytes(), 4000))
    with hub_in(tmp_path) as hub:
        assert f"{path} is damaged" in caplog.text
        assert exported(hub, partial=True)["data"].count == 5
        with pytest.raises(IncompleteError, match="shard 's/0'"):
            exported(hub)


def test_a_result_of_format_1_opens():
    rows, labels = np.load(FIXTURES / "rows.npy"), np.arange(40) % 3
    result = es.load(FIXTURES / "result.safetensors")
    assert result.layers["layer"]["module"] == "layer"
    assert result["layer"].count == 40
    np.testing.assert_allclose(result["layer"].explained_variance, truth.pca(rows, 3)[0])
    assert truth.distance(result["layer"].components, truth.pca(rows, 3)[1]) < 1e-12
    codes = result["head"].subspace.transform(torch.tensor(rows))
    np.testing.assert_allclose(result["head"].weight, truth.ridge(codes, np.eye(3)[labels], 1)[0])
    assert result["head"].labels == ("a", "b", "c")


def test_a_checkpoint_of_format_1_opens(tmp_path):
    rows = np.load(FIXTURES / "rows.npy")
    with hub_in(shutil.copytree(FIXTURES / "state", tmp_path / "state")) as hub:
        phases = {job.name: job.phase for job in status_of(hub).jobs}
        assert phases == {
            "live": pb.PHASE_LIVE,
            "head": pb.PHASE_LIVE,
            "collecting": pb.PHASE_COLLECT,
            "refining": pb.PHASE_REFINE,
            "done": pb.PHASE_DONE,
        }
        for job in ("live", "collecting", "refining", "done"):
            found = exported(hub, job, partial=True)["data"]
            assert found.count == 40
            np.testing.assert_allclose(found.explained_variance, truth.pca(rows, 3)[0])
        expected = truth.ridge(rows, np.eye(3)[np.arange(40) % 3], 1)[0]
        np.testing.assert_allclose(exported(hub, "head")["data"].weight, expected)
        assert hub.claim(claiming("s/0", "collecting")).progress.position == 7


@pytest.mark.parametrize(
    "spoil", [lambda b: b[:-1], lambda b: b[:20], lambda b: flip(b, 8 * len(b) - 99)]
)
def test_damaged_fixtures_are_named(tmp_path, spoil):
    (tmp_path / "result").write_bytes(spoil((FIXTURES / "result.safetensors").read_bytes()))
    call("show", tmp_path / "result").refused("result is damaged")
    state = shutil.copytree(FIXTURES / "state", tmp_path / "state")
    for path in state.glob("*/job.*"):
        path.write_bytes(spoil(path.read_bytes()))
    call("serve", "--state", state).refused(r"job\.\w+ is damaged")


def test_a_newer_format_asks_for_a_newer_release(tmp_path):
    result = es.MemoryRegressor().fit(ROWS, ROWS[:, 0]).result().named((), ["y"])
    with mock.patch.object(result_files, "FORMAT", 9), mock.patch.object(records, "FORMAT", 9):
        result.save(tmp_path / "result")
        records.write(tmp_path / "record", pb.JobRecord())
    for read, name in ((es.load, "result"), (records.read, "record")):
        with pytest.raises(InputError, match="format 9, which needs a newer"):
            read(tmp_path / name)
