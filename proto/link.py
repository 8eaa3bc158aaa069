"""The calls of the service, as the server itself and its gRPC client both offer them."""

from typing import Protocol

from eigenstream.core import errors
from eigenstream.proto import service_pb2 as pb

PROTOCOL = 1
MAX_MESSAGE_BYTES = 32 << 20  # a longer push travels in pieces
PIECE_BYTES = 16 << 20  # large, since each costs a few round trips
SERVICE = pb.DESCRIPTOR.services_by_name["ParameterServer"].full_name

# The gRPC status of each error, the narrower kinds first.
STATUSES: dict[type[errors.EigenstreamError], str] = {
    errors.LimitError: "RESOURCE_EXHAUSTED",
    errors.InputError: "INVALID_ARGUMENT",
    errors.DamagedError: "DATA_LOSS",
    errors.NotFoundError: "NOT_FOUND",
    errors.ConflictError: "ALREADY_EXISTS",
    errors.SupersededError: "ABORTED",
    errors.IncompleteError: "FAILED_PRECONDITION",
    errors.AccessError: "UNAUTHENTICATED",
    errors.UnavailableError: "UNAVAILABLE",
    errors.EigenstreamError: "INTERNAL",
}

LENGTH = "eigenstream-length"  # in a call's metadata: its request's, in bytes
CAUSE = "eigenstream-cause"  # in a refusal's trailing metadata: one of `CAUSES`


class DiskFullError(errors.UnavailableError):
    """The server has no room for its checkpoints."""


# Errors that a client treats otherwise than the rest of their status.
CAUSES: dict[str, type[errors.EigenstreamError]] = {
    "disk-full": DiskFullError,
    "busy": errors.BusyError,
    "no-room": errors.NoRoomError,
}


# A silent link is noticed in about eight seconds, by both ends.
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 2_000),
    ("grpc.keepalive_timeout_ms", 6_000),
    ("grpc.http2.ping_timeout_ms", 6_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]


def without_caches(request: pb.PushRequest) -> pb.PushRequest:
    """A copy, since any part of a message keeps all of it in memory."""
    parts = {field.name: value for field, value in request.ListFields() if field.name != "caches"}
    return pb.PushRequest(**parts)


class Link(Protocol):
    """A hub in this process, or a `Remote` one."""

    def open(self, request: pb.OpenRequest) -> pb.OpenReply: ...
    def place(self, request: pb.PlaceRequest) -> pb.Spread: ...
    def lease(self, request: pb.LeaseRequest) -> pb.LeaseReply: ...
    def claim(self, request: pb.ClaimRequest) -> pb.ClaimReply: ...
    def push(self, request: pb.PushRequest) -> pb.PushReply: ...
    def export(self, request: pb.ExportRequest) -> pb.ExportReply: ...
    def status(self, request: pb.StatusRequest) -> pb.StatusReply: ...
    def delete(self, request: pb.DeleteRequest) -> pb.DeleteReply: ...
    def delete_site(self, request: pb.DeleteRequest) -> pb.DeleteReply: ...
