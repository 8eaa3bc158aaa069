"""Multiway number partitioning: dealing items into bins so that the bins' loads come out even."""

from collections.abc import Sequence

_STATES = 20_000  # that the search visits over all items, which takes some tens of milliseconds

type _Choices = tuple[int, _Choices] | None  # the last item's bin, and those before it


def balance(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """A bin for each size, given what the bins already hold. Equal input gives equal output.

    It is a beam search that deals the largest item first, to one of the two lightest bins. For two
    bins and up to 11 items that tries every split. For very many items the beam narrows to one,
    which is the greedy rule, and leaves the loads within one item of each other.
    """
    order = sorted(range(len(sizes)), key=lambda item: -sizes[item])
    width = max(_STATES // max(len(sizes), 1), 1)
    beam: dict[tuple[int, ...], _Choices] = {tuple(loads): None}
    for item in order:
        grown: dict[tuple[int, ...], _Choices] = {}
        for state, choices in beam.items():
            for chosen in sorted(range(len(state)), key=state.__getitem__)[:2]:
                after = *state[:chosen], state[chosen] + sizes[item], *state[chosen + 1 :]
                grown.setdefault(after, (chosen, choices))
        evenest = sorted(grown, key=lambda state: sum(load * load for load in state))
        beam = {state: grown[state] for state in evenest[:width]}
    bins, choices = [0] * len(sizes), next(iter(beam.values()))
    while choices:
        bins[order.pop()], choices = choices
    return bins
