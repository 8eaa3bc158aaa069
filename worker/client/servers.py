"""One server or several, called side by side. This needs no torch."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from eigenstream.core.errors import EigenstreamError, NotFoundError
from eigenstream.proto.access import Access, split_addresses
from eigenstream.worker.client.remote import Remote

type Outcome[T] = T | EigenstreamError


class Servers:
    """A link to each server in a list with commas, in the order of their addresses."""

    def __init__(self, addresses: str, access: Access | None = None) -> None:
        self.addresses = split_addresses(addresses)
        self.links = [Remote(address, access) for address in self.addresses]

    def close(self) -> None:
        for link in self.links:
            link.close()

    def ask[T](self, call: Callable[[Remote], T]) -> dict[str, Outcome[T]]:
        """Each server's reply or error, by address."""
        outcomes = side_by_side([partial(call, link) for link in self.links])
        return dict(zip(self.addresses, outcomes, strict=True))


def side_by_side[T](calls: Sequence[Callable[[], T]]) -> list[Outcome[T]]:
    """Make all the calls at once, and wait for their outcomes.

    An executor's threads would hold up Ctrl-C for as long as a dead server is being tried.
    """
    outcomes: dict[int, Outcome[T]] = {}
    bugs: list[Exception] = []

    def run(place: int) -> None:
        try:
            outcomes[place] = calls[place]()
        except EigenstreamError as error:
            outcomes[place] = error
        except Exception as error:
            bugs.append(error)

    places, name = range(len(calls)), "eigenstream-request"
    threads = [threading.Thread(target=run, args=[i], name=name, daemon=True) for i in places]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if bugs:
        raise bugs[0]
    return [outcomes[place] for place in places]


def replies_among[T](outcomes: Mapping[str, Outcome[T]]) -> dict[str, T]:
    """Of the servers that gave one. If none did, the most telling error is raised."""
    errors = {key: out for key, out in outcomes.items() if isinstance(out, EigenstreamError)}
    if len(errors) == len(outcomes):
        raise together(failures(errors) or errors)
    return {key: out for key, out in outcomes.items() if not isinstance(out, EigenstreamError)}


def failures(outcomes: Mapping[str, object]) -> dict[str, EigenstreamError]:
    """The errors but `NotFoundError`, since not every server need know a job."""
    errors = {key: out for key, out in outcomes.items() if isinstance(out, EigenstreamError)}
    return {key: error for key, error in errors.items() if not isinstance(error, NotFoundError)}


def together(errors: Mapping[str, EigenstreamError]) -> EigenstreamError:
    """One error of the first one's kind, that says each cause once."""
    first = next(iter(errors.values()))
    return type(first)("; ".join(dict.fromkeys(map(str, errors.values()))))
