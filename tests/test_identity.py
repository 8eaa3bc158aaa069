"""A job knows its data by their contents, and notices when they change."""

import errno
import os
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import eigenstream as es
from eigenstream.core.errors import UnavailableError
from eigenstream.launch import hosting
from eigenstream.server import records
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.loops import running
from eigenstream.store.dataset import Dataset
from eigenstream.store.identity import Fingerprint, fingerprint
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.tasks.shards import Shard
from tests import truth
from tests.processes import call, hosted, run, torchrun
from tests.test_stored_states import FIXTURES, MODIFIED, PUSHED, ROWS

FIRST, SECOND = (truth.decaying_rows(40_000, 8, seed).numpy() + seed for seed in range(2))
FIT = "fit", "rows.npy", "--rank", 2, "--out", "out"


@pytest.fixture(autouse=True)
def _rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("rows.npy", FIRST)


def write(name, values):
    """In place, and always with one time."""
    with Path(name).open("r+b" if Path(name).exists() else "wb") as file:
        np.save(file, values)
    os.utime(name, (MODIFIED, MODIFIED))


@contextmanager
def after_the_first_piece(action):
    """Every piece is pushed, as those of a long fit are."""
    place, actions = Shard.place, [action]

    def placing(shard, position):
        place(shard, position)
        shard.uplink.flush()
        if actions:
            actions.pop()()

    with mock.patch.object(Shard, "place", placing):
        yield


def interrupt():
    raise UnavailableError("interrupted")


def assert_is_of(rows):
    found = es.load("out")["data"]
    assert found.count == len(rows)
    np.testing.assert_allclose(found.mean, truth.wide(rows).mean(0), atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda: write("rows.npy", SECOND),
        lambda: (np.save("new.npy", SECOND), Path("new.npy").replace("rows.npy")),
        lambda: os.truncate("rows.npy", 1000),
        lambda: Path("rows.npy").unlink(),
    ],
    ids=["overwritten", "replaced", "cut", "removed"],
)
@pytest.mark.parametrize("named", [False, True])
def test_rows_that_change_are_refused_and_leave_no_blend(change, named, served):
    flags = ("--server", served[1], "--job", "job") if named else ()
    with after_the_first_piece(change):
        call(*FIT, *flags).refused("rows.npy changed while it was being read")
    assert not Path("out").exists()
    write("rows.npy", FIRST)
    call(*FIT, *flags).succeeded()
    assert_is_of(FIRST)


def test_labels_that_change_are_refused():
    write("labels.npy", labels := np.arange(len(FIRST)) % 3)
    with after_the_first_piece(lambda: write("labels.npy", (labels + 1) % 3)):
        refusal = call("fit-head", "rows.npy", "--targets", "labels.npy", "--out", "out")
    refusal.refused("labels.npy changed")


def test_rows_that_change_as_they_are_opened_are_refused():
    def opening(*arguments, opener=Dataset.open, **options):
        dataset = opener(*arguments, **options)
        time.sleep(0.02)  # a file's times come from a coarse clock
        write("rows.npy", SECOND)
        return dataset

    with mock.patch.object(Dataset, "open", opening):
        call(*FIT).refused("rows.npy changed")


def test_a_new_mode_or_link_is_no_change():
    with after_the_first_piece(
        lambda: (Path("rows.npy").chmod(0o400), os.link("rows.npy", "link"))
    ):
        call(*FIT).succeeded()
    assert_is_of(FIRST)


def test_other_rows_of_one_name_size_and_time_get_their_own_result(served):
    server = "--server", served[1]
    with after_the_first_piece(interrupt):
        call(*FIT).refused("interrupted")
    call(*FIT, *server).succeeded()
    call(*FIT, *server, "--job", "named").succeeded()
    write("rows.npy", rows := np.vstack([FIRST[:9000], SECOND[9000:10_000], FIRST[10_000:]]))
    for flags in ((), server):
        call(*FIT, *flags).succeeded()
        assert_is_of(rows)
    call(*FIT, *server, "--job", "named").refused("already has other data")


def test_a_copy_resumes():
    with after_the_first_piece(interrupt):
        call(*FIT).refused("interrupted")
    Path(shutil.copy2("rows.npy", "copy")).replace("rows.npy")
    with mock.patch.object(Shard, "place", autospec=True, side_effect=Shard.place) as place:
        call(*FIT).succeeded()
    assert place.call_count == 2  # of three pieces
    assert_is_of(FIRST)


@pytest.mark.parametrize("named", [False, True])
def test_a_job_of_format_1_resumes_on_a_server(named, tmp_path):
    """The file's rows have all moved a little, so the mean shows how many were still to count."""
    Path("old").mkdir()
    write("old/rows.npy", ROWS + 1 / 64)
    checkpoints = Checkpoints(shutil.copytree(FIXTURES / "fit-state", tmp_path / "state"))
    with hosted(checkpoints=checkpoints) as (hub, address):
        flags = ("--job", *hub._jobs) if named else ()
        call(
            "fit", "old/rows.npy", "--rank", 3, "--out", "out", "--server", address, *flags
        ).succeeded()
    checkpoints.close()
    unread = (truth.wide(es.load("out")["data"].mean) - truth.wide(ROWS).mean(0)) * 64 * len(ROWS)
    assert unread == pytest.approx(len(ROWS) - 2 * PUSHED, abs=1)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("enough", [False, True])
def test_a_share_that_was_begun_with_the_former_cap_resumes(named, enough, served):
    rows = np.random.default_rng(0).standard_normal((1500, 300)).astype(np.float32)
    np.save("wide.npy", rows)
    share = 0.5 if enough else 0.99
    fit = "fit", "wide.npy", "--rank", share, "--out", "out"
    fit += ("--server", served[1], "--job", "job") * named
    former = mock.patch.object(Fingerprint, "digest", Fingerprint.former_digest)
    with former, after_the_first_piece(interrupt):
        call(*fit, "--max-rank", 256).refused("interrupted")
    with mock.patch.object(WorkerStream, "add", side_effect=AssertionError("it began again")):
        resumed = call(*fit)
    if not enough:
        resumed.refused("256 components hold only .* not 99%; the job was begun with that cap")
        resumed = call(*fit[:-1], "other") if named else call(*fit)
    resumed.succeeded()
    variances = truth.pca(rows, 300)[0]
    needed = int((variances.cumsum() / variances.sum() < share).sum()) + 1
    found = es.load("out")["data"].explained_variance
    np.testing.assert_allclose(found, variances[:needed], rtol=1e-4)


def test_sigterm_leaves_no_temporary_file():
    """The command is stopped while it writes its output."""
    call(*FIT).succeeded()
    script = (
        "import os, signal; from eigenstream.launch import cli; import eigenstream as es\n"
        "es.Subspace.transform = lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)\n"
        "cli.main()"
    )
    flags = "transform", "out", "rows.npy", "--out", "codes.npy"
    assert run(*flags, command=[sys.executable, "-c", script]).code == 128 + signal.SIGTERM
    assert sorted(path.name for path in Path().iterdir()) == ["out", "rows.npy"]


def test_no_two_sites_may_give_one_file(served):
    where = "--rank", 2, "--out", "out", "--server", served[1], "--job", "job", "--expect", 2
    call("fit", "rows.npy", *where, "--site", "north", "--wait", 0).refused("waited 0 s")
    shutil.copy("rows.npy", "copy.npy")
    np.save("second.npy", SECOND)
    for files in (["rows.npy"], ["second.npy", "copy.npy"]):
        refusal = call("fit", *files, *where, "--site", "North")
        refusal.refused("site 'North' has a file that site 'north' has already given")
    call("fit", "second.npy", *where, "--site", "south").succeeded()
    assert_is_of(np.vstack([FIRST, SECOND]))


def test_ranks_that_see_other_contents_are_refused():
    for rank, rows in enumerate([FIRST, SECOND]):
        Path(str(rank)).mkdir()
        write(f"{rank}/rows.npy", rows)
    script = (
        "import os; from eigenstream.launch import cli; os.chdir(os.environ['RANK']); cli.main()"
    )
    Path("apart.py").write_text(script)
    outcome = torchrun(2, "apart.py", *FIT)
    assert outcome.code
    assert "error: rank 1 sees other contents in rows.npy than rank 0 does" in outcome.err
    assert not Path("0/out").exists()


def test_copies_have_the_same_contents_whatever_their_times():
    copy = Path(shutil.copy("rows.npy", "copy.npy"))
    assert fingerprint([copy]).contents() == fingerprint([Path("rows.npy")]).contents()


@pytest.mark.parametrize("named", [False, True])
def test_a_full_disk_fails_at_once(named, tmp_path):
    checkpoints, began = Checkpoints(tmp_path / "state"), time.monotonic()
    with hosted(checkpoints=checkpoints) as (_, address):
        flags = ("--server", address) if named else ()
        with (
            mock.patch.object(records, "write", side_effect=OSError(errno.ENOSPC, "No space")),
            mock.patch.object(hosting, "running", partial(running, checkpoint_seconds=0.01)),
            after_the_first_piece(lambda: time.sleep(0.5)),
        ):
            refusal = call(*FIT, *flags)
        assert time.monotonic() - began < 30
        assert refusal.code == 1
        assert refusal.err.splitlines()[-1].endswith("state: No space")
        call(*FIT, *flags).succeeded()
    checkpoints.close()
    assert_is_of(FIRST)
