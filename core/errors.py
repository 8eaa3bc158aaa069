"""The errors that eigenstream raises on purpose. Each message is one line that names the cause."""


class EigenstreamError(Exception):
    """The base of every error below."""


class InputError(EigenstreamError, ValueError):
    """Rows, settings or a message that cannot be used."""


class NonFiniteRowError(InputError):
    """A row holds NaN or infinity."""

    def __init__(self, row: int) -> None:
        super().__init__(f"row {row} holds NaN or infinity")
        self.row = row


class LimitError(InputError):
    """A request past one of the stated limits."""


class NoRoomError(LimitError):
    """The server's memory budget cannot bear this, unless someone frees or raises it."""


class DamagedError(EigenstreamError):
    """A stored file fails its checks."""


class NotFoundError(EigenstreamError):
    """The server knows no such job or stream."""


class ConflictError(EigenstreamError):
    """The name is taken by other settings or other data."""


class SupersededError(EigenstreamError):
    """A newer process has taken this slot over."""


class IncompleteError(EigenstreamError):
    """A result would lack some of the job's rows."""


class OneClassError(InputError, IncompleteError):
    """A classifier's rows are all of one class, as an expert's few may be."""


class AccessError(EigenstreamError):
    """The token is missing or wrong."""


class UnavailableError(EigenstreamError):
    """The server cannot be reached, or cannot serve just now. Trying again may help."""


class BusyError(UnavailableError):
    """The server is short of memory or threads, until work that is under way has ended."""


def first_line(error: BaseException) -> str:
    """Of a library's error, for a message of one line."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
