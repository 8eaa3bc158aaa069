"""The gRPC face of a hub: access, parsing, statuses and the health service."""

import hmac
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import grpc
from google.protobuf.message import DecodeError, Message

from eigenstream.core.checks import at_most
from eigenstream.core.errors import (
    AccessError,
    EigenstreamError,
    InputError,
    NotFoundError,
    UnavailableError,
)
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access, is_loopback, split_address
from eigenstream.proto.link import (
    DISK_FULL,
    KEEPALIVE,
    MAX_MESSAGE_BYTES,
    SERVICE,
    STATUSES,
    DiskFullError,
)
from eigenstream.proto.streams import MAX_SLOT_BYTES
from eigenstream.server.hub import Hub

log = logging.getLogger("eigenstream.server")
_THREADS = 32  # calls are short and mostly hold the GIL, so more would only queue for it
_DRAIN_SECONDS = 5.0  # leaves most of Kubernetes' thirty for the last checkpoint
_OPTIONS = [
    *KEEPALIVE,
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES + 1024),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
]


@contextmanager
def listening(hub: Hub, address: str, access: Access, *, health: bool = False) -> Iterator[str]:
    """Serve the hub, and yield the address with its port. On exit, calls in flight finish.

    `health` adds gRPC's health service, which a fit's own server has no use for.
    """
    check_exposure(address, access)
    with ThreadPoolExecutor(_THREADS, "eigenstream-call") as pool, ExitStack() as stack:
        server = grpc.server(pool, handlers=[_handlers(hub, access.token)], options=_OPTIONS)
        port = _bind(server, address, access)
        stack.callback(lambda: server.stop(_DRAIN_SECONDS).wait())
        if health:
            stack.callback(_add_health_service(server))
        server.start()
        yield f"{split_address(address)[0]}:{port}"


def _add_health_service(server: grpc.Server) -> Callable[[], None]:
    """Returns the call that announces the shutdown."""
    from grpc_health.v1 import health, health_pb2, health_pb2_grpc

    servicer = health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    servicer.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    return cast(Callable[[], None], servicer.enter_graceful_shutdown)


def check_exposure(address: str, access: Access) -> None:
    if access.ca and not access.cert:
        raise InputError("checking clients' certificates needs --tls-cert and --tls-key too")
    if is_loopback(address):
        return
    if not access.token:
        raise InputError(f"listening on {address} needs EIGENSTREAM_TOKEN or --token-file")
    if not access.cert and not access.plaintext:
        raise InputError(f"listening on {address} needs --tls-cert and --tls-key, or --plaintext")


def _bind(server: grpc.Server, address: str, access: Access) -> int:
    try:
        if access.key is None or access.cert is None:
            return server.add_insecure_port(address)
        pair = [(access.key, access.cert)]
        credentials = grpc.ssl_server_credentials(pair, access.ca, access.ca is not None)
        return server.add_secure_port(address, credentials)
    except RuntimeError as error:
        causes = "the port is taken, or the address is not this machine's"
        causes += ", or the certificate and key do not match" if access.cert else ""
        raise UnavailableError(f"cannot listen on {address}: {causes}") from error


def _handlers(hub: Hub, token: str) -> grpc.GenericRpcHandler:
    expected = f"Bearer {token}".encode()

    def guarded(call: Callable[[Any], Message], *, pushing: bool = False) -> Callable[..., bytes]:
        """Nothing is parsed before the token is checked."""

        def handle(request: Any, context: grpc.ServicerContext) -> bytes:
            try:
                if token:
                    given = dict(context.invocation_metadata()).get("authorization", "")
                    if not hmac.compare_digest(str(given).encode(), expected):
                        raise AccessError("the token is missing or wrong")
                return call(request).SerializeToString()
            except DecodeError:
                refusal: EigenstreamError = InputError("the request is not a valid message")
            except EigenstreamError as error:
                refusal = error
            except grpc.RpcError:
                refusal = UnavailableError("the client went away")
            except Exception as error:
                log.exception("a call failed")
                refusal = EigenstreamError(f"the server failed: {error!r}")
            # These two are the protocol at work: the client opens the job again, or tries again.
            if pushing and not isinstance(refusal, NotFoundError | UnavailableError):
                hub.count_refusal()
            if isinstance(refusal, DiskFullError):
                context.set_trailing_metadata((DISK_FULL,))
            status = next(name for kind, name in STATUSES.items() if isinstance(refusal, kind))
            return context.abort(grpc.StatusCode[status], str(refusal))

        return handle

    def unary(call: Callable[[Any], Message], kind: type[Message]) -> Any:
        return grpc.unary_unary_rpc_method_handler(guarded(lambda raw: call(kind.FromString(raw))))

    def push(raw: bytes) -> pb.PushReply:
        return hub.push(pb.PushRequest.FromString(raw), len(raw))

    def push_in_pieces(pieces: Iterator[bytes]) -> pb.PushReply:
        first = pb.Piece.FromString(next(pieces, b""))
        at_most("a push's length in bytes", first.total, MAX_SLOT_BYTES + MAX_MESSAGE_BYTES)
        hub.reserve(2 * first.total)
        try:
            parts, length = [first.data], len(first.data)
            while length < first.total and (raw := next(pieces, None)):
                parts.append(pb.Piece.FromString(raw).data)
                length += len(parts[-1])
            if length != first.total:
                raise InputError(f"a push of {first.total:,} bytes came as {length:,}")
            whole, parts = b"".join(parts), []
            return push(whole)
        finally:
            hub.reserve(-2 * first.total)

    handlers = {
        "Open": unary(hub.open, pb.OpenRequest),
        "Place": unary(hub.place, pb.PlaceRequest),
        "Lease": unary(hub.lease, pb.LeaseRequest),
        "Claim": unary(hub.claim, pb.ClaimRequest),
        "Push": grpc.unary_unary_rpc_method_handler(guarded(push, pushing=True)),
        "PushInPieces": grpc.stream_unary_rpc_method_handler(guarded(push_in_pieces, pushing=True)),
        "Export": unary(hub.export, pb.ExportRequest),
        "Status": unary(hub.status, pb.StatusRequest),
        "Delete": unary(hub.delete, pb.DeleteRequest),
    }
    return grpc.method_handlers_generic_handler(SERVICE, handlers)
