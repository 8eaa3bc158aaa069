"""Runs scikit-learn's own tests of its PCA, from the installed package, on `eigenstream.PCA`.

The options that choose and tune scikit-learn's solvers are dropped, and nothing else is changed.
Arguments other than --small go to pytest: try `--tb=line`, or `-k sparse`.
"""

import sys
from collections import Counter
from unittest.mock import patch

import pytest
import sklearn.decomposition

import eigenstream as es

SUITE = "sklearn.decomposition.tests.test_pca"
SOLVER_OPTIONS = {
    "svd_solver",
    "tol",
    "iterated_power",
    "n_oversamples",
    "power_iteration_normalizer",
}


class Tally:
    """A pytest plugin that counts each case once, by the worst of its phases."""

    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}

    def pytest_runtest_logreport(self, report) -> None:
        if self.outcomes.get(report.nodeid, "passed") == "passed":
            self.outcomes[report.nodeid] = report.outcome


def substitute(*arguments, **options):
    return es.PCA(*arguments, **{k: v for k, v in options.items() if k not in SOLVER_OPTIONS})


def run(arguments: list[str]) -> dict[str, str]:
    """Each case's outcome."""
    with patch.object(sklearn.decomposition, "PCA", substitute):
        quiet = ["-q", "--tb=no", "-rN", "--disable-warnings", "-p", "no:cacheprovider"]
        alone = ["-c", "/dev/null", "--rootdir", sklearn.__path__[0]]
        pytest.main([*quiet, *alone, "--pyargs", SUITE, *arguments], plugins=[tally := Tally()])
    if not tally.outcomes or sys.modules[SUITE].PCA is not substitute:
        sys.exit("the suite did not run on eigenstream's PCA")
    return tally.outcomes


def main() -> None:
    arguments = [each for each in sys.argv[1:] if each != "--small"]
    outcomes = run([*arguments, "-k", "not sparse"] if "--small" in sys.argv else arguments)
    names = (case.split("::")[1].split("[")[0] for case in outcomes)
    failed = Counter(n for n, o in zip(names, outcomes.values(), strict=True) if o == "failed")
    for name, count in failed.most_common():
        print(f"{count:4} failed in {name}")
    counts = Counter(outcomes.values())
    passed, ran = counts["passed"], counts["passed"] + counts["failed"]
    print(
        f"scikit-learn {sklearn.__version__}: {passed} passed, {counts['failed']} failed and "
        f"{counts['skipped']} skipped. That is {passed / max(ran, 1):.1%} of the cases that ran, "
        f"and {passed / len(outcomes):.1%} of all."
    )


if __name__ == "__main__":
    main()
