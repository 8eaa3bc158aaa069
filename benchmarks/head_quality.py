"""Heads with their defaults, against scikit-learn's cross-validated peers, on `head_data`'s sets.

A peer is fitted in float64 on raw and on standardised features, and each measure takes whichever
does better on the test rows. Their scores are kept under build/data, so a rerun fits only ours.
"""

import argparse
import json
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import sklearn
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegressionCV, RidgeClassifierCV, RidgeCV
from sklearn.metrics import accuracy_score, log_loss, r2_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import eigenstream as es
from benchmarks.data import CACHE
from benchmarks.head_data import SETS, DataSet, Split
from benchmarks.timing import duration, hardware, keep, table

ALPHAS, CS = np.logspace(-6, 8, 43), np.logspace(-5, 5, 21)
LIMITS = {"accuracy": 0.01, "R²": 0.01, "log-loss": 0.03}
_SMALL_HESSIAN = 400  # coefficients, up to which Newton's method is the quickest to converge


def logistic_peer(split: Split) -> Any:
    classes = len(np.unique(split.targets))
    coefficients = split.rows.shape[1] * (classes if classes > 2 else 1)
    solver = "newton-cholesky" if coefficients <= _SMALL_HESSIAN else "newton-cg"
    peer = LogisticRegressionCV(
        Cs=CS, scoring="neg_log_loss", solver=solver, tol=1e-6, max_iter=500
    )
    return OneVsRestClassifier(peer) if split.targets.ndim == 2 else peer


@dataclass(frozen=True)
class Contest:
    ours: Callable[[], Any]
    peer: Callable[[Split], Any]


CONTESTS = {
    "regressor": Contest(es.MemoryRegressor, lambda _: RidgeCV(ALPHAS, alpha_per_target=True)),
    "squared": Contest(es.MemoryClassifier, lambda _: RidgeClassifierCV(ALPHAS)),
    "cross-entropy": Contest(partial(es.MemoryClassifier, "cross-entropy"), logistic_peer),
}


@dataclass(frozen=True)
class Outcome:
    """One model's means over a set's splits."""

    scores: dict[str, list[float]]  # by measure. R² has one for each target.
    seconds: float
    validation: float | None
    converged: bool


@dataclass(frozen=True)
class Comparison:
    """One measure of one head. A head that refused the set has an infinite gap."""

    name: str
    head: str
    measure: str
    gap: float  # positive where ours is worse, and relative for log-loss
    cells: list[str]

    @property
    def share_of_limit(self) -> float:
        return self.gap / LIMITS[self.measure]


def heads_for(data_set: DataSet, split: Split) -> list[str]:
    if split.targets.dtype.kind == "f":
        return ["regressor"]
    return ["squared", "cross-entropy"] if data_set.logistic else ["squared"]


def scores_of(model: Any, rows: np.ndarray, targets: np.ndarray) -> dict[str, list[float]]:
    """With several labels to a row, accuracy asks for them all, and log-loss is their mean."""
    predicted = model.predict(rows)
    if targets.dtype.kind == "f":
        return {"R²": r2_score(targets, predicted, multioutput="raw_values").tolist()}
    scores = {"accuracy": [accuracy_score(targets, predicted)]}
    if hasattr(model, "predict_proba"):
        chances = np.asarray(model.predict_proba(rows), np.float64)
        if targets.ndim == 2:
            scores["log-loss"] = [log_loss(targets.ravel(), chances.ravel())]
        else:
            chances /= chances.sum(1, keepdims=True)
            scores["log-loss"] = [log_loss(targets, chances, labels=model.classes_)]
    return scores


def outcome(make: Callable[[Split], Any], splits: list[Split], dtype: Any = None) -> Outcome:
    scores, seconds, validations, converged = [], 0.0, [], True
    for split in splits:
        model, rows = make(split), np.asarray(split.rows, dtype)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            began = time.process_time()
            model.fit(rows, split.targets)
            head = getattr(model, "head_", None)
            seconds += time.process_time() - began
        warned = any(issubclass(warning.category, ConvergenceWarning) for warning in caught)
        converged &= head.converged if head else not warned
        validations.append(head and head.validation_score)
        scores.append(scores_of(model, np.asarray(split.test_rows, dtype), split.test_targets))
    means = {measure: np.mean([s[measure] for s in scores], 0).tolist() for measure in scores[0]}
    validation = None if None in validations else float(np.mean(validations))
    return Outcome(means, seconds / len(splits), validation, bool(converged))


def peer_outcomes(name: str, head: str, splits: list[Split], fresh: bool) -> list[Outcome]:
    """On raw and on standardised features. They are fitted again if the rows or the peer change."""
    peer = CONTESTS[head].peer
    checksum = zlib.crc32(repr(peer(splits[0])).encode())
    for array in (array for split in splits for array in vars(split).values()):
        checksum = zlib.crc32(np.ascontiguousarray(array), checksum)
    path = CACHE / f"head-peers-{sklearn.__version__}" / f"{name}-{head}-{checksum:08x}.json"
    if fresh or not path.exists():
        makers = peer, lambda split: make_pipeline(StandardScaler(), peer(split))
        found = [asdict(outcome(make, splits, np.float64)) for make in makers]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found))
    return [Outcome(**fields) for fields in json.loads(path.read_text())]


def compare(
    name: str, head: str, splits: list[Split], peers: list[Outcome]
) -> Iterator[Comparison]:
    """Of several regression targets, the one with the widest gap is judged."""
    try:
        ours = outcome(lambda _: CONTESTS[head].ours(), splits)
    except ValueError as error:
        for measure in peers[0].scores:
            yield Comparison(name, head, measure, np.inf, [f"refused: {error}"[:40], *[""] * 6])
        return
    for measure, own in ours.scores.items():
        theirs = np.array([peer.scores[measure] for peer in peers])
        best = theirs.min(0) if measure == "log-loss" else theirs.max(0)
        gaps = np.nan_to_num(own / best - 1 if measure == "log-loss" else best - own, nan=np.inf)
        worst, mean = int(gaps.argmax()), f" (mean {np.mean(own):.4f})" * (len(own) > 1)
        validated = ours.validation is not None and measure != "log-loss"
        cells = [
            f"{ours.validation:.4f}" if validated else "",
            f"{own[worst]:.4f}{mean}" + "*" * (not ours.converged),
            f"{best[worst]:.4f}" + "*" * (not all(peer.converged for peer in peers)),
            {"accuracy": "{0:+.2f} points", "R²": "{1:+.4f}", "log-loss": "{0:+.1f}%"}[
                measure
            ].format(100 * gaps[worst], gaps[worst]),
            "yes" if gaps[worst] <= LIMITS[measure] else "NO",
            duration(ours.seconds),
            duration(sum(peer.seconds for peer in peers)),
        ]
        yield Comparison(name, head, measure, float(gaps[worst]), cells)


def report(found: list[Comparison], shapes: dict[str, str]) -> None:
    headings = ["Set", "Rows × width", "Head", "Measure", "Our validation", "Ours", "Peer", "Gap"]
    headings += ["Within", "Our CPU time", "Both peers'"]
    worst = sorted(found, key=lambda one: -one.share_of_limit)[:8]
    title = "Test scores. A positive gap is against us, and * marks a fit that did not converge."
    for heading, part in ((title, found), ("The worst cases, for their limits", worst)):
        table(
            heading, headings, [[c.name, shapes[c.name], c.head, c.measure, *c.cells] for c in part]
        )
    within = sum(one.share_of_limit <= 1 for one in found)
    print(f"\n{within} of {len(found)} comparisons on {len(shapes)} sets are within their limits.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SETS, default=SETS, metavar="NAME")
    parser.add_argument("--heads", nargs="+", choices=CONTESTS, default=CONTESTS)
    parser.add_argument("--fresh", action="store_true", help="fit the peers again")
    parser.add_argument("--peers-only", action="store_true", help="only fill the peers' cache")
    arguments = parser.parse_args()
    print(f"{hardware()}; scikit-learn {sklearn.__version__}", flush=True)
    found, shapes = [], {}
    for name in arguments.only:
        splits = SETS[name].splits()
        for head in (head for head in heads_for(SETS[name], splits[0]) if head in arguments.heads):
            shapes[name] = "{:,} × {:,}".format(*splits[0].rows.shape)
            peers = peer_outcomes(name, head, splits, arguments.fresh)
            found += [] if arguments.peers_only else compare(name, head, splits, peers)
    if found:
        report(found, shapes)
        keep("head_quality", [asdict(one) for one in found])


if __name__ == "__main__":
    main()
