"""`result()` after torchrun has restarted its ranks. Under torchrun, this file is a rank."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import eigenstream as es
from eigenstream.runtime.ranks import fresh_store
from tests import truth
from tests.processes import torchrun

ROWS = truth.decaying_rows(100, 8), truth.decaying_rows(101, 8, seed=1)


def test_a_rank_dies_while_another_waits_for_the_result():
    done = torchrun(2, "--max-restarts", 1, "-m", "tests.test_restarts").succeeded()
    assert done.out.count("attempt 1 pooled 201 rows") == 2


@pytest.mark.parametrize("came", [[0], [2], [0, 1], [1, 2]])
@pytest.mark.parametrize("late", [0, 2])
def test_ranks_meet_whatever_an_earlier_meeting_has_left(came, late):
    kept = dist.HashStore()

    def meet(rank, seconds):
        time.sleep(0.05 * (rank == late))
        store = fresh_store(kept, rank, 3, timedelta(seconds=seconds))
        store.add("arrivals", 1)
        return store

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(meet, range(3), [30] * 3))
        failures = [each.exception() for each in [pool.submit(meet, rank, 0.1) for rank in came]]
        assert isinstance(failures[0], RuntimeError)
        stores = list(pool.map(meet, range(3), [30] * 3))
    assert [store.add("arrivals", 0) for store in stores] == [3, 3, 3]


def main(rank, attempt):
    model = torch.nn.Sequential(torch.nn.Identity())
    with es.attach(model, "0", 2, timeout=60) as tap:
        model(ROWS[rank])
    tap.result()
    if (rank, attempt) == (1, 0):
        time.sleep(1)  # rank 0 goes on, and waits
        os._exit(3)
    found = tap.result()["0"]
    assert truth.excess(found.components, torch.cat(ROWS)) < 1e-6
    sys.stdout.write(f"attempt {attempt} pooled {found.count} rows\n")


if __name__ == "__main__":
    main(int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
