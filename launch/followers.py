"""The link of a rank other than 0, which rank 0 does not wait for at the end."""

from collections.abc import Callable

from eigenstream.core.errors import EigenstreamError, UnavailableError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access
from eigenstream.worker.client.remote import Remote


class JobDoneError(EigenstreamError):
    """The server has gone, but only because the job is done."""


class FollowerLink(Remote):
    """Asks whether the job is done before it lets a worker wait for a server that has gone."""

    def __init__(self, address: str, access: Access, is_done: Callable[[], bool]) -> None:
        super().__init__(address, access)
        self._is_done = is_done

    def open(self, request: pb.OpenRequest) -> pb.OpenReply:
        return self._unless_done(super().open, request)

    def lease(self, request: pb.LeaseRequest) -> pb.LeaseReply:
        return self._unless_done(super().lease, request)

    def claim(self, request: pb.ClaimRequest) -> pb.ClaimReply:
        return self._unless_done(super().claim, request)

    def push(self, request: pb.PushRequest) -> pb.PushReply:
        return self._unless_done(super().push, request)

    def _unless_done[Request, Reply](
        self, call: Callable[[Request], Reply], request: Request
    ) -> Reply:
        try:
            return call(request)
        except UnavailableError:
            if self._is_done():
                raise JobDoneError from None
            raise
