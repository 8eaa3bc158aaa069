"""Figures of a subspace that need only its own components and the total variance."""

from eigenstream.core.subspace.result import Subspace


def figures(subspace: Subspace, before: Subspace | None = None) -> dict[str, float]:
    """Those that are defined: none for rows that do not vary, and drift only after a `before`.

    The effective rank is trace(C) / ‖C‖, the total variance over the largest. The one from the
    spectrum's entropy would need every eigenvalue, and a sketch has only the leading ones.
    """
    if not subspace.rank:
        return {}
    shares = subspace.explained_variance_ratio
    found = {
        "variance_kept": min(float(shares.sum()), 1.0),
        "effective_rank": max(1 / float(shares[0]), 1.0),
    }
    return found | ({"drift": drift(subspace, before)} if before and before.rank else {})


def drift(subspace: Subspace, before: Subspace) -> float:
    """The share of the variance kept that lies outside the earlier subspace.

    It is the components' mean squared sine to that subspace, weighed by variance. Unweighed, it
    would mostly count the last components, which change places with the next ones by chance.
    """
    earlier = before.components[: before.rank].double().cpu()
    inside = (subspace.components.double().cpu() @ earlier.T).square().sum(1)
    variances = subspace.explained_variance.cpu()
    return float((1 - inside).clamp_min(0) @ variances / variances.sum())
