"""A server at the other end of a gRPC channel."""

import os
from collections.abc import Iterator
from typing import Any

# gRPC's fork handlers can hang or crash a DataLoader's forked workers, which never use gRPC.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # every failure is raised, with its cause

import grpc
from google.protobuf.message import Message

from eigenstream.core.errors import EigenstreamError, InputError, UnavailableError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access, is_loopback
from eigenstream.proto.link import (
    CAUSE,
    CAUSES,
    KEEPALIVE,
    LENGTH,
    MAX_MESSAGE_BYTES,
    PIECE_BYTES,
    SERVICE,
    STATUSES,
)

_CALL_SECONDS = 30.0  # and a second for each megabyte; keepalive finds a dead link much sooner
_SOLVE_SECONDS = 3600.0  # for a call that waits behind the largest eigensolves
_ERRORS = {name: kind for kind, name in STATUSES.items()}
_OPTIONS: list[tuple[str, int | str]] = [
    *KEEPALIVE,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # despite its name, the time allowed to connect
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.use_local_subchannel_pool", 1),
]


class Remote:
    """Offers the same calls as the hub, and raises the same errors."""

    def __init__(self, address: str, access: Access | None = None) -> None:
        access = access or Access.gather()
        self.address = address
        self._metadata = (("authorization", f"Bearer {access.token}"),) if access.token else ()
        self._secure = not is_loopback(address) or bool(access.ca or access.cert)
        self._secure &= not access.plaintext
        self._access = access
        self._channels = [self._dial()]

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def redial(self) -> None:
        """Have the next call try to connect, which gRPC does not while it rests after a failure."""
        self._channels.append(self._dial())

    def _dial(self) -> grpc.Channel:
        access, target = self._access, f"dns:///{self.address}"
        if not self._secure:
            return grpc.insecure_channel(target, _OPTIONS)
        credentials = grpc.ssl_channel_credentials(access.ca, access.key, access.cert)
        name = access.server_name
        override = [("grpc.ssl_target_name_override", name)] if name else []
        return grpc.secure_channel(target, credentials, [*_OPTIONS, *override])

    def open(self, request: pb.OpenRequest) -> pb.OpenReply:
        return self._call("Open", request.SerializeToString(), pb.OpenReply)

    def place(self, request: pb.PlaceRequest) -> pb.Spread:
        return self._call("Place", request.SerializeToString(), pb.Spread)

    def lease(self, request: pb.LeaseRequest) -> pb.LeaseReply:
        return self._call("Lease", request.SerializeToString(), pb.LeaseReply)

    def claim(self, request: pb.ClaimRequest) -> pb.ClaimReply:
        return self._call("Claim", request.SerializeToString(), pb.ClaimReply, _SOLVE_SECONDS)

    def push(self, request: pb.PushRequest) -> pb.PushReply:
        raw = request.SerializeToString()
        # A push with no caches may still bring back a large draft or basis.
        large_reply = request.wants or request.progress.collected
        seconds = _CALL_SECONDS * (10 if large_reply else 1) + len(raw) / 1e6
        method = "Push" if len(raw) <= MAX_MESSAGE_BYTES else "PushInPieces"
        return self._call(method, raw, pb.PushReply, seconds)

    def export(self, request: pb.ExportRequest) -> pb.ExportReply:
        return self._call("Export", request.SerializeToString(), pb.ExportReply, _SOLVE_SECONDS)

    def status(self, request: pb.StatusRequest) -> pb.StatusReply:
        return self._call("Status", request.SerializeToString(), pb.StatusReply)

    def delete(self, request: pb.DeleteRequest) -> pb.DeleteReply:
        return self._call("Delete", request.SerializeToString(), pb.DeleteReply)

    def delete_site(self, request: pb.DeleteRequest) -> pb.DeleteReply:
        return self._call("DeleteSite", request.SerializeToString(), pb.DeleteReply)

    def _call[Reply: Message](
        self, method: str, request: bytes, reply: type[Reply], seconds: float = _CALL_SECONDS
    ) -> Reply:
        channel: Any = self._channels[-1]
        path, metadata = f"/{SERVICE}/{method}", (*self._metadata, (LENGTH, str(len(request))))
        pieces = _pieces(request) if method == "PushInPieces" else None
        send = channel.stream_unary(path) if pieces else channel.unary_unary(path)
        try:
            return reply.FromString(send(pieces or request, seconds, metadata))
        except grpc.RpcError as error:
            trailers: Any = error.trailing_metadata() or ()
            if kind := CAUSES.get(dict(trailers).get(CAUSE, "")):
                raise kind(error.details()) from None
            raise self._translate(error.code().name, error.details() or "") from None

    def _translate(self, status: str, details: str) -> EigenstreamError:
        if status in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"):
            cause = details.rpartition("last error: ")[2]
            how = " over TLS" if self._secure else ""
            return UnavailableError(f"the server at {self.address} is unavailable{how}: {cause}")
        if status == "UNIMPLEMENTED":
            return InputError(f"{self.address} is not an eigenstream server of this version")
        return _ERRORS.get(status, EigenstreamError)(details)


def _pieces(raw: bytes) -> Iterator[bytes]:
    for start in range(0, len(raw), PIECE_BYTES):
        yield pb.Piece(total=len(raw), data=raw[start : start + PIECE_BYTES]).SerializeToString()
