"""What is deleted stays deleted, and its workers are told."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

import eigenstream as es
from eigenstream.core.errors import ConflictError, NotFoundError, UnavailableError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.server import deletions
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.hub import Hub
from tests.live_jobs import ROWS, assert_holds, run, stored_server
from tests.messages import claiming, exported, opening, pushing
from tests.models import Masked, assert_is_pca
from tests.processes import call, finish, free_port, start, status_of, until

FEW = ROWS[:12, :12].double()
FINAL = {"progress": pb.Progress(collected=True), "durable": True}


def deleting(site="", job="job"):
    return pb.DeleteRequest(protocol=PROTOCOL, job=job, site=site)


class Restartable:
    """A hub on a state folder, whose clock moves only when it is told to."""

    def __init__(self, folder):
        self.folder, self.now, self.state = folder, 1e9, None

    def boot(self):
        if self.state:
            self.state.close()
        self.state = Checkpoints(self.folder)
        return Hub(self.state, clock=lambda: self.now)


@pytest.fixture
def server(tmp_path):
    yield (server := Restartable(tmp_path))
    server.state.close()


def test_a_site_that_waits_is_told_and_does_not_bring_its_job_back(served, tmp_path):
    hub, address = served
    np.save(rows := tmp_path / "rows.npy", ROWS)
    where = "--server", address, "--job", "job"
    flags = "--rank", 2, "--out", tmp_path / "out", "--workers", 1, *where
    site = start("fit", rows, *flags, "--site", "north", "--expect", 2)
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(finish, site)
        until(lambda: [s.rows for j in status_of(hub).jobs for s in j.streams] == [8000], 150)
        until(lambda: call("delete", *where).code == 0)
    assert outcome.result().code == 1
    assert "job 'job' was deleted" in outcome.result().err.splitlines()[-1]
    assert not status_of(hub).jobs
    call("fit", rows, *flags).succeeded()
    assert_is_pca(es.load(tmp_path / "out")["data"], ROWS)


@pytest.mark.parametrize("reused", [False, True])
def test_a_deleted_job_refuses_its_workers_after_a_restart(server, reused):
    hub = server.boot()
    joined, epoch = hub.open(opening()).joined, hub.claim(claiming("old")).epoch
    hub.push(pushing(FEW, "old", epoch, **FINAL))
    hub.delete(deleting())
    server.now -= 100  # the clock is put back, too
    hub = server.boot()
    if reused:
        hub.open(opening(joined=hub.open(opening()).joined))
        hub.push(pushing(FEW[:5], "new", hub.claim(claiming("new")).epoch))
    with pytest.raises(ConflictError, match="'job' was deleted"):
        hub.push(pushing(FEW, "old", epoch, 2))  # which is all that an older worker sends
    with pytest.raises(ConflictError, match="'job' was deleted"):
        hub.open(opening(joined=joined))
    assert [job.streams[0].rows for job in status_of(hub).jobs] == [5] * reused


def test_a_deleted_live_worker_is_told_and_stays_out_but_a_lost_disk_is_refilled(tmp_path, caplog):
    address, models = f"127.0.0.1:{free_port()}", {"good": Masked(), "bad": Masked()}
    options = {"server": address, "job": "job"}
    taps = {name: es.attach(m, "layer", 2, worker=name, **options) for name, m in models.items()}
    with stored_server(tmp_path / "state", address) as (hub, _):
        for name, rows in zip(models, ROWS.split(4000), strict=True):
            models[name](rows)
            taps[name].result()
        hub.save()
        with pytest.raises(NotFoundError, match="no worker 'ugly'"):
            hub.delete_site(deleting("ugly"))
        hub.delete_site(deleting("bad"))
        until(lambda: "'bad' was deleted from job 'job'" in caplog.text)
        with pytest.raises(ConflictError, match="'bad' was deleted"):
            taps["bad"].result()
    for disk in ("kept", "lost"):
        if disk == "lost":
            shutil.rmtree(tmp_path / "state")
        with stored_server(tmp_path / "state", address) as (hub, _):
            assert_is_pca(taps["good"].result()["layer"], ROWS[:4000])
    with stored_server(tmp_path / "state", address) as (hub, _):
        taps["good"].close()
        taps["good"].result()
        run(address, ROWS[4000:], worker="bad")  # on purpose
        assert_holds(hub, ROWS)


def test_a_deleted_site_leaves_no_rows_and_its_place_can_be_filled(server):
    hub = server.boot()

    def site(name, rows, data=""):
        joined = hub.open(opening(sites=3, site=name, shards=1, data=data)).joined
        epoch = hub.claim(claiming(f"{name}/0")).epoch
        hub.push(pushing(rows, f"{name}/0", epoch, **FINAL))
        return joined, epoch

    site("good", FEW[:4])
    joined, epoch = site("bad", FEW[4:] * 100)
    hub.delete_site(deleting("bad"))
    for path in server.folder.glob("job-*/job.checkpoint"):
        path.write_bytes(b"damaged")  # the one before it must lack the site too
    hub = server.boot()
    assert len(list(server.folder.glob("job-*/slot-*.checkpoint"))) == 1
    assert exported(hub, partial=True)["data"].count == 4
    with pytest.raises(ConflictError, match="'bad' was deleted"):
        hub.open(opening(sites=3, site="bad", shards=1, joined=joined))
    server.now += 1
    site("bad", FEW[4:8], data="mended")
    with pytest.raises(ConflictError, match="'bad' was deleted"):
        hub.push(pushing(FEW, "bad/0", epoch, 2))
    site("last", FEW[8:])
    hub.update()
    assert_is_pca(exported(hub)["data"], FEW)
    with pytest.raises(ConflictError, match="only be deleted whole"):
        hub.delete_site(deleting("bad"))


def test_a_fit_goes_with_its_only_site(server):
    hub = server.boot()
    hub.open(opening(sites=2, site="s", shards=1))
    hub.save()
    hub.delete_site(deleting("s"))
    assert not status_of(hub).jobs
    assert not status_of(server.boot()).jobs


def test_a_deletion_that_cannot_be_written_is_reported_and_written_later(server):
    hub = server.boot()
    joined = hub.open(opening()).joined
    full = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(UnavailableError, match="No space left"):
        hub.delete(deleting())
    hub.save()
    with pytest.raises(ConflictError, match="was deleted"):
        server.boot().open(opening(joined=joined))


def test_only_the_latest_deletions_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(deletions, "MOST_DELETIONS", 2)
    with closing(Checkpoints(tmp_path)) as state:
        hub = Hub(state)
        for job in "abac":
            hub.open(opening(job))
            hub.delete(deleting(job=job))
        assert [entry.job for entry in state.load_deletions().record().entries] == ["a", "c"]
