"""`eigenstream.merge`: one estimator from several that were fitted on different rows."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from sklearn.base import clone

from eigenstream.core.errors import InputError
from eigenstream.core.merging import Part, check_mergeable, unlike_names
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.settings import MAX_EXACT_WIDTH, MAX_RANK
from eigenstream.core.subspace.weighted import Weighing
from eigenstream.estimators.base import MemoryEstimator
from eigenstream.pca import PCA
from eigenstream.store.provenance import Ledger

# Those that decide the answer, and that no difference between two parts' settings would show.
_PARAMETERS = ("n_components", "max_components", "whiten", "ridge", "class_weight")
_NAMES = {"feature_names_in_": "its columns' names", "_target_names": "its targets' names"}


def merge[Estimator: PCA | MemoryEstimator](
    estimators: Iterable[Estimator], *, force: bool = False
) -> Estimator:
    """A new estimator, fitted on the rows of all of these, which stay as they are.

    They are all `PCA`, or all `MemoryClassifier` or `MemoryRegressor` under squared loss. The new
    one can be merged again, or given more rows by `partial_fit`. Rows that two of them were both
    fitted on are refused, unless `force` says that they only look alike. Where any was a sketch,
    the variances are unbiased estimates.
    """
    given: list[Any] = list(estimators) if isinstance(estimators, Iterable) else []
    if not given:
        raise InputError("merge takes a list of one or more fitted estimators")
    parts = [_part(place, each) for place, each in enumerate(given)]
    merged, ledger = clone(first := given[0]), Ledger(force, "force=True")
    merged.n_features_in_ = first.n_features_in_
    for place, (each, part) in enumerate(zip(given, parts, strict=True)):
        if words := _difference(first, each, parts[0], part):
            raise InputError(f"estimators 0 and {place} differ in {words}")
        for name, words in _NAMES.items():
            own = getattr(each, name, ())
            if how := unlike_names(list(getattr(merged, name, ())), list(own)):
                raise InputError(f"estimator {place} differs from those before in {words}: {how}")
            if len(own):
                setattr(merged, name, own)
        ledger.add(f"estimator {place}", each._provenance.including(part))
    merged._provenance = ledger.total
    if isinstance(merged, PCA):
        merged._fitted = _fitted(given, parts)
        if merged._fitted.request.share:
            merged.subspace_  # noqa: B018  (a share that falls short is refused here, and not later)
    else:
        merged._hold(_total(parts), given)
    found: Estimator = merged
    return found


def _part(place: int, estimator: object) -> Part:
    if not isinstance(estimator, PCA | MemoryEstimator):
        kinds = "a PCA, a MemoryClassifier or a MemoryRegressor"
        raise InputError(f"estimator {place} is of type {type(estimator).__name__}, not {kinds}")
    if not estimator.__sklearn_is_fitted__():
        raise InputError(f"estimator {place} is not fitted")
    if isinstance(estimator, PCA):
        fitted = estimator._fitted
        # With the method that was asked for, and not one that suited this part's few rows.
        settings = replace(fitted.method.settings, method=fitted.request.method)
        part = Part(settings, fitted.accumulator.glance())
    else:
        part = estimator._part()
    check_mergeable(part.settings)
    return part


def _difference(first: Any, other: Any, own: Part, theirs: Part) -> str:
    if type(first) is not type(other):
        return f"type: {type(first).__name__} and {type(other).__name__}"
    for name in _PARAMETERS:
        if (value := getattr(first, name, None)) != getattr(other, name, None):
            return f"{name}: {value!r} and {getattr(other, name)!r}"
    balanced = getattr(first, "class_weight", None) == "balanced"
    if balanced and own.settings.class_weight != theirs.settings.class_weight:
        return "class weights: fit balances its own rows only, so use partial_fit for each"
    return own.difference(theirs)


def _fitted(estimators: Sequence[PCA], parts: Sequence[Part]) -> Any:
    fits = [estimator._fitted for estimator in estimators]
    tally = sum((fit.weighed for fit in fits), Weighing())
    request, width = fits[0].request, parts[0].settings.width
    if request.components in (None, "mle") or (request.share and request.uncapped(width)):
        # Each part's rank followed from its own rows. Only a sketch bounds that of the whole.
        count = max(sum(part.summary.count for part in parts), int(tally.total))
        most = width if request.share else min(count, width)
        if width > MAX_EXACT_WIDTH:  # where only a sketch that is tall enough can hold them all
            most = min(most, count + len(parts), MAX_RANK)
        rank = min([most, *(part.settings.rank for part in parts if part.estimated)])
        parts = [_at_rank(part, rank) for part in parts]
    total = _total(parts)
    accumulator = (method := SummaryRule(total.settings)).accumulator(request.seed)
    accumulator.restore(total.statistics)
    weighed = tally if any(fit.tally for fit in fits) else None
    return replace(fits[0], method=method, accumulator=accumulator, measured=None, tally=weighed)


def _at_rank(part: Part, rank: int) -> Part:
    """A sketch that has lost nothing is as good as exact, at any rank."""
    settings = part.settings
    if settings.width > MAX_EXACT_WIDTH:
        return replace(
            part, settings=replace(settings, rank=rank, height=max(settings.height, rank))
        )
    exact = settings.exact or rank > settings.rank
    return replace(part, settings=replace(settings, rank=rank, exact=exact))


def _total(parts: Sequence[Part]) -> Part:
    return reduce(Part.joined, parts).compact()
