"""A method that the source knows nothing of runs in process, on ranks and through a server.

It learns each channel's range, as calibrating a quantiser does. Run as a module, this file is the
command line with that method added or, under torchrun, a rank.
"""

import json
import signal
import sys
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pytest
import torch

import eigenstream as es
from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.method import Contribution, Method
from eigenstream.launch import cli
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto import tensors
from eigenstream.proto.encoding import Encoding
from eigenstream.proto.streams import ENCODINGS, StreamSpec
from eigenstream.runtime.local import GroupCoordinator, LocalCoordinator
from eigenstream.runtime.ranks import ALONE, RankGroup
from eigenstream.runtime.server import ServerCoordinator
from eigenstream.store.results import LAYOUTS, Layout
from eigenstream.worker.client.uplink import BRISK
from tests import truth
from tests.processes import ServerProcess, call, torchrun, until


@dataclass(frozen=True)
class RangeSettings:
    width: int
    half_life: None = None
    max_age: None = None


@dataclass(frozen=True)
class Ranges:
    """The statistics, the live model and the answer, all in one."""

    bounds: torch.Tensor  # each channel's least value, above its greatest
    count: int
    version: int = 0

    @property
    def weight(self):
        return self.count

    def __or__(self, other):
        both = torch.cat([self.bounds, other.bounds])
        return Ranges(torch.stack(both.aminmax(dim=0)), self.count + other.count)


class RangeAccumulator(Accumulator):
    ranges = None

    def _add(self, batch, live):
        new = Ranges(torch.stack(batch.rows.aminmax(dim=0)), len(batch.rows))
        self.restore(self.ranges | new if self.ranges else new)

    def fade(self, rows):
        pass

    def snapshot(self):
        return self.ranges

    def restore(self, statistics):
        self.ranges, self.count = statistics, statistics.count


class RangeMethod(Method):
    kind = "ranges"

    def accumulator(self):
        return RangeAccumulator()

    def step(self, contributions, live):
        return replace(self.solve(contributions, live), version=live.version + 1 if live else 1)

    def solve(self, contributions, live):
        return reduce(Ranges.__or__, (part.statistics for part in contributions.values()))

    @property
    def nbytes(self):
        return 8 * self.settings.width


class RangeEncoding(Encoding):
    def write_settings(self, message, settings):
        message.custom.kind, message.custom.data = "ranges", json.dumps(settings.width).encode()

    def read_method(self, message):
        return RangeMethod(RangeSettings(json.loads(message.custom.data)))

    def write_contribution(self, message, contribution):
        self.write_model(message, contribution.statistics, None)

    def read_contribution(self, message, settings):
        return Contribution(self._read(message.custom, settings), message.clock)

    def write_model(self, message, live, want):
        tensors.write((packed := pb.Summary(count=live.count)).matrix, live.bounds)
        message.custom = packed.SerializeToString()

    def read_model(self, message, settings, earlier):
        return replace(self._read(message.custom, settings), version=message.version)

    def _read(self, data, settings):
        packed = pb.Summary.FromString(data)
        return Ranges(tensors.read(packed.matrix, "the bounds", 2, settings.width), packed.count)


ENCODINGS["ranges"] = RangeEncoding()
LAYOUTS["ranges"] = Layout(Ranges, tensors=("bounds",), values=("count",))

ROWS = truth.decaying_rows(1000, 7)
SPEC = StreamSpec("layer", RangeMethod(RangeSettings(7)))
THIS = [sys.executable, "-m", "tests.test_third_method"]


def feed(coordinator, rows, spec=SPEC):
    stream = coordinator.open(spec)
    stream.pulls = True
    for batch in rows.split(100):
        stream.add(Batch(batch))
        stream.publish()


def assert_whole(found):
    assert found.count == len(ROWS)
    np.testing.assert_array_equal(found.bounds, [ROWS.numpy().min(0), ROWS.numpy().max(0)])


def test_in_process(tmp_path):
    coordinator = LocalCoordinator()
    for version, half in enumerate(ROWS.chunk(2), 1):
        feed(coordinator, half)
        live = coordinator.latest("layer")
        assert live.version == version
        assert coordinator.latest("layer") is None
    assert_whole(live)
    coordinator.result().save(tmp_path / "result")
    assert_whole(es.load(tmp_path / "result")["layer"])


def test_an_iterative_method_is_stepped_before_it_is_solved():
    class Iterative(RangeMethod):
        iterative = True

        def step(self, contributions, live):
            return super().solve(contributions, live)

        def solve(self, contributions, live):
            return live

    feed(coordinator := LocalCoordinator(), ROWS, replace(SPEC, method=Iterative(RangeSettings(7))))
    assert_whole(coordinator.result()["layer"])


def test_on_two_ranks():
    torchrun(2, *THIS[1:], "rank").succeeded()


def test_through_a_server_and_its_restart(tmp_path):
    with ServerProcess(tmp_path / "state", command=THIS) as server:
        workers = [ServerCoordinator(ALONE, server.address, "job", BRISK) for _ in range(2)]
        for worker, half in zip(workers, ROWS.chunk(2), strict=True):
            feed(worker, half)
        until(lambda: (live := workers[0].latest("layer")) and live.count == len(ROWS))
        assert_whole(workers[1].result()["layer"])
        for worker in workers:
            worker.close()
        assert server.stop(signal.SIGTERM) == 0
        where = "--server", server.start().address, "--job", "job"
        assert "1,000" in call("status", *where).succeeded().out
        call("export", *where, "--out", tmp_path / "result").succeeded()
    assert_whole(es.load(tmp_path / "result")["layer"])


def test_a_server_without_the_method_refuses_it(server):
    feed(worker := ServerCoordinator(ALONE, server.address, "job", BRISK), ROWS)
    with pytest.raises(ValueError, match="no settings of a known kind"):
        worker.result()
    worker.close(flush=False)


def as_a_rank():
    coordinator = GroupCoordinator(ranks := RankGroup(pooled=True, timeout=60))
    feed(coordinator, ROWS.chunk(2)[ranks.place[0]])
    assert_whole(coordinator.latest("layer"))
    assert_whole(coordinator.result()["layer"])


if __name__ == "__main__":
    as_a_rank() if sys.argv[1] == "rank" else cli.main()
