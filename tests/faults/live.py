"""Three workers watch one model for a live job. A killed one resumes from its last saved state."""

import itertools
import time
from contextlib import nullcontext

import numpy as np
import torch
from torch import nn

import eigenstream as es
from eigenstream.proto import service_pb2 as pb
from eigenstream.store.atomic import replacing
from tests import truth
from tests.faults.scenario import Scenario, keep_up
from tests.processes import call, until

WORKERS, BATCHES, BATCH = ("w0", "w1", "w2"), 8, 96
LABELS = np.arange(len(WORKERS) * BATCHES * BATCH) % 3
ROWS = truth.decaying_rows(len(LABELS), 16) + torch.eye(16)[LABELS]
WATCHERS = {"attach": es.attach, "probe": es.probe}
LAYERS = ["1", "3", "5", "7"]


def network():
    torch.manual_seed(0)
    pairs = itertools.pairwise([16, 24, 12, 20, 16])
    return nn.Sequential(*(each for pair in pairs for each in (nn.Linear(*pair), nn.Tanh())))


@torch.no_grad()
def watch(kind, name, addresses, folder):
    """What a user's script would do. Its state is a few batches behind its pushes."""
    model, path, first = network(), folder / f"{name}.pt", WORKERS.index(name) * BATCHES
    job = {"server": addresses, "job": "job"}
    options = {"rank": 3, "method": "exact"} if kind == "attach" else {"ridge": 1.0}
    with WATCHERS[kind](model, LAYERS, **job, **options) as tap:
        done = 0
        if path.exists():
            state, done = torch.load(path)
            tap.load_state_dict(state)
        for batch in range(done, BATCHES):
            own = slice((first + batch) * BATCH, (first + batch + 1) * BATCH)
            with tap.targets(LABELS[own]) if kind == "probe" else nullcontext():
                model(ROWS[own])
            if batch % 3 == 2:
                with replacing(path) as file:
                    torch.save((tap.state_dict(), batch + 1), file)
            if batch > done:
                _keep_up(tap._coordinator._uplinks.all)
        until((folder / "leave").exists)
    tap.result()  # which pushes whatever `close` could not
    with replacing(folder / f"{name}.left") as file:
        file.write(tap._coordinator.identity.name.encode())
    until(lambda: len(list(folder.glob("*.left"))) == len(WORKERS))
    # A worker that is killed now goes back to its state, and the result must say so meanwhile.
    while _lacks_rows(result := tap.result(), folder):
        time.sleep(0.1)
    result.save(folder / name)


def _lacks_rows(result, folder):
    """A run that died with no push and no state stays named, as nothing shows who redid it."""
    return any(path.read_text() in result.lacking for path in folder.glob("*.left"))


def _keep_up(uplinks):
    until(lambda: any(each.streams for each in uplinks))
    keep_up(uplinks)


class Live(Scenario):
    early = "place", "open", "claim", "push"

    def __init__(self, kind, servers):
        super().__init__()
        self.kind, self.servers = kind, servers
        self.phases = "open", "claim", "claim", *["push"] * 7, "leave", "leave", "export"
        self.phases += ("place",) * 2 * (servers > 1) + ("score",) * 2 * (kind == "probe")

    def orders(self, addresses):
        return {name: (watch, self.kind, name, addresses, self.folder) for name in WORKERS}

    def meanwhile(self):
        if not any(phase in self.early for phase, _ in self.due):
            (self.folder / "leave").touch()

    def phase_of(self, worker, method, raw):
        if method == "Push":
            push = pb.PushRequest.FromString(raw)
            if push.wait or push.durable:
                return "leave" if push.durable else "score"
            return "push" if push.caches else None
        return method.lower() if worker else None

    def check(self, addresses):
        call(
            "export", "--server", addresses, "--job", "job", "--out", self.folder / "all"
        ).succeeded()
        for name in *WORKERS, "all":
            found = es.load(self.folder / name)
            assert (list(found), found.idle, _lacks_rows(found, self.folder)) == (LAYERS, (), False)
            for layer in LAYERS:
                _check(self.kind, found[layer], network()[: int(layer) + 1](ROWS).detach())


def _check(kind, found, rows):
    assert found.count == len(rows)
    if kind == "probe":
        weight, bias = truth.ridge(rows, np.eye(3)[LABELS], 1)
        np.testing.assert_allclose(found.affine(), np.c_[weight, bias], atol=1e-5, rtol=0)
    else:
        variances, components = truth.pca(rows, 3)
        assert truth.distance(found.components, components) < 1e-5
        np.testing.assert_allclose(found.explained_variance, variances, rtol=1e-5)
