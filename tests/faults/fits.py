"""Two sites fit one job. A second process joins one of them, and shares its shards by lease."""

import numpy as np
import torch

import eigenstream as es
from eigenstream.proto import service_pb2 as pb
from eigenstream.store.dataset import Dataset
from eigenstream.worker.tasks.shards import Shard
from tests import truth
from tests.faults.scenario import LEASE, Scenario, command, keep_up

LABELS = np.arange(4096) // 1024
ROWS = truth.decaying_rows(4096, 40).numpy() + np.eye(40, dtype=np.float32)[LABELS]
SITES = {"a": slice(0, 2900), "b": slice(2900, None)}
WORKERS = "a1", "a2", "b1"
COMMANDS = {
    "exact": ["fit", "--rank", "3", "--method", "exact"],
    "sketch": ["fit", "--rank", "3", "--method", "sketch"],
    "head": ["fit-head", "--ridge", "1"],
    "softmax": ["fit-head", "--ridge", "1", "--loss", "cross-entropy"],
}
_PHASES = "lease", "claim", "claim", *["collect"] * 4, "final", "final", "export"
_SECOND_PASS = {"exact": (), "softmax": ("round", "round", "round", "measure")}


def fit(*arguments):
    """The command, with small pieces, each of which the background thread is given time to push."""
    pieces, place = Dataset.pieces, Shard.place

    def paced(shard, position):
        keep_up([shard.uplink])
        place(shard, position)

    Dataset.pieces = lambda self, _, *args, **kwargs: pieces(self, 128, *args, **kwargs)
    Shard.place = paced
    command(*arguments)


class Fit(Scenario):
    early = "lease", "claim", "collect", "round"

    def __init__(self, kind):
        super().__init__()
        self.kind, self.phases = kind, (*_PHASES, *_SECOND_PASS.get(kind, ["measure"]))
        self._holders = {}

    def orders(self, addresses):
        for site, own in SITES.items():
            np.save(self.folder / f"{site}.npy", ROWS[own])
            np.save(self.folder / f"{site}-labels.npy", LABELS[own])
        return {name: (fit, *self._command(name, name[0], addresses)) for name in WORKERS}

    def _command(self, name, site, address):
        words = [*COMMANDS[self.kind], self.folder / f"{site}.npy", "--out", self.folder / name]
        words += ["--server", address, "--job", "job", "--site", site, "--expect", len(SITES)]
        words += ["--shards", 3 if site == "a" else 1, "--lease", LEASE]
        return words + ["--targets", self.folder / f"{site}-labels.npy"] * (words[0] == "fit-head")

    def phase_of(self, worker, method, raw):
        if method == "Claim":
            slot = pb.ClaimRequest.FromString(raw).slot
            self.seen["shards moved"] += self._holders.get(slot, worker) != worker
            self._holders[slot] = worker
        if method == "Push":
            push = pb.PushRequest.FromString(raw)
            if not push.durable and any(cache.findings.report.trial for cache in push.caches):
                return "round"
            if not push.durable:
                return "collect" if push.caches and not push.progress.collected else None
            return "measure" if push.progress.refined else "final"
        if method == "Lease":
            return "lease" if pb.LeaseRequest.FromString(raw).held else None
        return {"Claim": "claim", "Export": "export"}.get(method)

    def check(self, addresses):
        for name in WORKERS:
            found = es.load(self.folder / name)
            assert not found.lacking
            _check(self.kind, found["data"])


def _check(kind, found):
    assert found.count == len(ROWS)
    if kind == "head":
        weight, bias = truth.ridge(ROWS, np.eye(4)[LABELS], 1)
        np.testing.assert_allclose(found.affine(), np.c_[weight, bias], atol=1e-6, rtol=0)
        assert abs(found.validation_score - (found.predict(ROWS) == LABELS).mean()) < 0.01
    elif kind == "softmax":
        from sklearn.linear_model import LogisticRegression  # which every child would load

        peer = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(truth.wide(ROWS), LABELS)
        chances = found.probabilities(found.scores(torch.from_numpy(ROWS)))
        np.testing.assert_allclose(chances, peer.predict_proba(ROWS), atol=0.01)
    elif kind == "exact":
        assert truth.distance(found.components, truth.pca(ROWS, 3)[1]) < 1e-6
        np.testing.assert_allclose(found.explained_variance, truth.pca(ROWS, 3)[0], rtol=1e-6)
    else:
        along = truth.variances_along(found.components, ROWS)
        np.testing.assert_allclose(found.explained_variance, along, rtol=1e-5)
        assert truth.excess(found.components, ROWS) < 5e-4
