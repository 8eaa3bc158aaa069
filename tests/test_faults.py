"""Real processes that die, pause or lose the network still count every row once."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest

import eigenstream as es
from tests import truth
from tests.faults.scenario import FAULTS
from tests.processes import TORCHRUN, call, finish, free_port, run, start, until
from tests.slow import PIECE

SLOW = [sys.executable, "-m", "tests.slow"]
PIECES = 100
ROWS = truth.decaying_rows(PIECES * PIECE, 20).numpy()


@pytest.fixture
def fit(tmp_path, monkeypatch):
    np.save(tmp_path / "rows.npy", ROWS)
    monkeypatch.setenv("PIECES", str(tmp_path / "pieces"))
    (tmp_path / "pieces").touch()
    return "fit", tmp_path / "rows.npy", "--rank", 3, "--method", "exact", "--out", tmp_path / "out"


def pieces_read():
    return [line.split() for line in Path(os.environ["PIECES"]).read_text().splitlines()]


def assert_whole(folder):
    found = es.load(folder / "out")["data"]
    assert found.count == len(ROWS)
    assert truth.distance(found.components, truth.pca(ROWS, 3)[1]) < 1e-6
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize(
    ("job", "total", "phases"),
    [
        ("softmax", 14, "lease claim collect final round measure export"),
        ("probe on two", 17, "place open claim push score leave export"),
    ],
)
def test_seeded_faults(job, total, phases):
    said = run(total, 0, job, command=[sys.executable, "-m", "tests.faults"]).succeeded().out
    assert all(repr(name) in said for name in (*FAULTS, *phases.split()))
    assert f"{total} faults fired" in said


def test_dead_workers_are_named_and_other_workers_resume(fit, tmp_path):
    process = start(*fit, "--workers", 2, command=SLOW, PIECE_SECONDS="0.1")
    until(lambda: len(pieces_read()) > 60 and len({pid for _, pid in pieces_read()}) == 2)
    family = psutil.Process(process.pid).children(recursive=True)
    for pid in {pid for _, pid in pieces_read()}:
        os.kill(int(pid), signal.SIGKILL)
    outcome = finish(process)
    assert outcome.code == 1
    assert "was killed by SIGKILL, and then every other" in outcome.err
    until(lambda: all(not p.is_running() or p.status() == "zombie" for p in family))
    assert not (tmp_path / "out").exists()
    call(*fit, "--rank", 99).refused("above the rows' width")  # a slip loses nothing
    before = len(pieces_read())
    run(*fit, "--workers", 2, command=SLOW).succeeded()
    assert_whole(tmp_path)
    assert len(pieces_read()) - before < PIECES - 15


def test_workers_leave_with_a_killed_command_and_a_rerun_resumes(fit, tmp_path):
    process = start(*fit, "--workers", 1, command=SLOW, PIECE_SECONDS="0.2")
    until(
        lambda: any(path.stat().st_size > 1000 for path in tmp_path.glob(".*/*/slot-*.checkpoint"))
    )
    process.kill()
    finish(process)  # returns only when every child has let go of the pipes
    before = len(pieces_read())
    run(*fit, command=SLOW).succeeded()
    assert_whole(tmp_path)
    assert len(pieces_read()) - before < PIECES


def test_torchrun_restarts_resume(fit, tmp_path):
    flags = "--master-addr", "127.0.0.1", "--master-port", free_port(), "--max-restarts", 1
    pace = {"PIECE_SECONDS": "0.06", "CRASH_AFTER": "70"}
    run(
        *flags, "--nproc-per-node", 2, "-m", "tests.slow", *fit, command=TORCHRUN, **pace
    ).succeeded()
    assert_whole(tmp_path)
    assert len({pid for _, pid in pieces_read()}) == 4
    assert len(pieces_read()) < PIECES + 60


def test_a_missing_site_is_counted_and_a_late_one_completes_the_job(fit, tmp_path, served):
    job = "--server", served[1], "--job", "job", "--expect", 2
    np.save(tmp_path / "rows.npy", ROWS[:5000])
    np.save(late := tmp_path / "late.npy", ROWS[5000:])
    call(*fit, *job, "--site", "early", "--wait", 0.2).refused("1 of 2 sites")
    assert not (tmp_path / "out").exists()
    call("fit", late, *fit[2:], *job, "--site", "late").succeeded()
    assert_whole(tmp_path)


@pytest.mark.skipif(
    os.geteuid() or not (shutil.which("ip") and shutil.which("nft")),
    reason="needs root, iproute2 and nftables",
)
def test_two_nodes_ride_out_a_partition_of_thirty_seconds(fit, tmp_path):
    nodes = [f"eigenstream-{os.getpid()}-{node}" for node in range(2)]

    def inside(node, *command):
        subprocess.run(["ip", "netns", "exec", node, *command], check=True)

    with ExitStack() as stack:
        for node in nodes:
            subprocess.run(["ip", "netns", "add", node], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", node])
        inside(
            nodes[0], "ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", nodes[1]
        )
        launched = []
        for rank, node in enumerate(nodes):
            inside(node, "ip", "address", "add", f"10.77.0.{rank + 1}/24", "dev", "wire")
            for link in ("lo", "wire"):
                inside(node, "ip", "link", "set", link, "up")
            flags = "--nnodes", 2, "--node-rank", rank, "--master-addr", "10.77.0.1"
            command = ["ip", "netns", "exec", node, *TORCHRUN]
            slow = "-m", "tests.slow", *fit, "--shards", 2, "--lease", 1000
            launched.append(start(*flags, *slow, command=command, PIECE_SECONDS="0.1"))
            stack.callback(launched[-1].terminate)
        until(lambda: sum(shard == "1" for shard, _ in pieces_read()) > 15)
        inside(
            nodes[1],
            "nft",
            "add table inet cut; add chain inet cut in { type filter hook input priority 0; }",
        )
        inside(nodes[1], "nft", "add rule inet cut in iifname wire drop")
        inside(nodes[1], "nft", "add chain inet cut out { type filter hook output priority 0; }")
        inside(nodes[1], "nft", "add rule inet cut out oifname wire drop")
        time.sleep(30)
        assert not (tmp_path / "out").exists()
        inside(nodes[1], "nft", "delete table inet cut")
        said = [finish(process).succeeded().err for process in launched]
    assert "waiting for shard 'main/1'" in said[0]
    assert_whole(tmp_path)
    assert len(pieces_read()) == PIECES
