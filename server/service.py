"""The gRPC face of a hub: access, parsing, statuses and the health service."""

import hmac
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message

from eigenstream.core.checks import at_most
from eigenstream.core.errors import (
    AccessError,
    BusyError,
    EigenstreamError,
    InputError,
    NotFoundError,
    UnavailableError,
)
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access, is_loopback, split_address
from eigenstream.proto.link import (
    CAUSE,
    CAUSES,
    KEEPALIVE,
    MAX_MESSAGE_BYTES,
    PIECE_BYTES,
    SERVICE,
    STATUSES,
)
from eigenstream.proto.streams import MAX_SLOT_BYTES
from eigenstream.server.calls import SEATS, SILENCE_SECONDS, THREADS, Call, Calls
from eigenstream.server.hub import Hub

log = logging.getLogger("eigenstream.server")
_DRAIN_SECONDS = 5.0  # leaves most of Kubernetes' thirty for the last checkpoint
_OPTIONS = [
    *KEEPALIVE,
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES + 1024),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.server_handshake_timeout_ms", int(1000 * SILENCE_SECONDS)),
]
Handler = Callable[[Call], Message]


@contextmanager
def listening(
    hub: Hub, address: str, access: Access, *, health: bool = False, drain: float = _DRAIN_SECONDS
) -> Iterator[str]:
    """Serve the hub, and yield the address with its port. On exit, calls get `drain` seconds.

    `health` adds gRPC's health service, which a fit's own server has no use for.
    """
    check_exposure(address, access)
    service, options = _Service(hub, access.token), [*_OPTIONS, *_flow_control(hub.budget.ram)]
    with (
        service.calls.keeping_time(),
        ThreadPoolExecutor(THREADS, "eigenstream-call") as pool,
        ExitStack() as stack,
    ):
        server = grpc.server(pool, handlers=[service.handlers()], options=options)
        port = _bind(server, address, access)
        stack.callback(lambda: server.stop(drain).wait())
        if health:
            stack.callback(service.add_health(server))
        server.start()
        yield f"{split_address(address)[0]}:{port}"


def _flow_control(budget: int) -> list[tuple[str, int]]:
    """A fixed window, in place of one that gRPC widens at will, for what it takes in unasked.

    A wide one keeps a distant link full. All the pushes that wait may fill an eighth of the budget.
    """
    window = min(max(budget // 8 // SEATS["pushes"], 64 << 10), 16 << 20)
    return [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", window)]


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


class _Service:
    """Takes every request as a stream, for gRPC would otherwise read it before any check."""

    def __init__(self, hub: Hub, token: str) -> None:
        self.calls, self._hub, self._token = Calls(hub), hub, token

    def handlers(self) -> grpc.GenericRpcHandler:
        hub = self._hub
        handlers = {
            "Open": _plain(hub.open, pb.OpenRequest),
            "Place": _plain(hub.place, pb.PlaceRequest),
            "Lease": _plain(hub.lease, pb.LeaseRequest),
            "Claim": _plain(hub.claim, pb.ClaimRequest, seat="pushes"),
            "Push": self._push,
            "PushInPieces": self._push_in_pieces,
            "Export": self._export,
            "Status": _plain(hub.status, pb.StatusRequest),
            "Delete": _plain(hub.delete, pb.DeleteRequest, seat="exports"),
            "DeleteSite": _plain(hub.delete_site, pb.DeleteRequest, seat="exports"),
        }
        guarded = {name: self._guarded(each, name) for name, each in handlers.items()}
        return grpc.method_handlers_generic_handler(SERVICE, guarded)

    def add_health(self, server: grpc.Server) -> Callable[[], None]:
        """Returns the call that announces the shutdown. A probe's check needs no token."""
        from eigenstream.server import health

        state = health.Health()

        def watch(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            with Call(self.calls, messages, context) as call:
                try:
                    self._check_token(context)
                    call.take_seat("watches")
                except EigenstreamError as error:
                    _refuse(context, error)
                yield from state.watch(context)

        handlers: dict[str, Any] = {
            "Check": grpc.stream_unary_rpc_method_handler(state.check),
            "Watch": grpc.stream_stream_rpc_method_handler(watch),
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(health.SERVICE, handlers)]
        )
        return state.announce_stop

    def _check_token(self, context: grpc.ServicerContext) -> None:
        if self._token:
            given = str(dict(context.invocation_metadata()).get("authorization", ""))
            if not hmac.compare_digest(given.encode(), f"Bearer {self._token}".encode()):
                raise AccessError("the token is missing or wrong")

    def _guarded(self, handler: Handler, name: str) -> Any:
        def handle(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            call, reply = Call(self.calls, messages, context), b""
            try:
                self._check_token(context)
                with call, self._hub.budget.space.lending_to(call.loan):
                    reply = handler(call).SerializeToString()
            except Exception as error:
                refusal = _as_refusal(error)
            else:
                return reply
            finally:
                call.loan.repay(keeping=2 * len(reply))  # it and gRPC's copy, until that is sent
                if not context.add_callback(call.loan.repay):
                    call.loan.repay()
            # These two are the protocol at work: the client opens the job again, or tries again.
            routine = isinstance(refusal, NotFoundError | UnavailableError)
            if "Push" in name and ((busy := isinstance(refusal, BusyError)) or not routine):
                self._hub.count_refusal(passing=busy)
            _refuse(context, refusal)

        return grpc.stream_unary_rpc_method_handler(handle)

    def _export(self, call: Call) -> pb.ExportReply:
        request = pb.ExportRequest.FromString(call.receive())
        call.wait_to_export()
        return self._hub.export(request)

    def _push(self, call: Call) -> pb.PushReply:
        return self._pushed(call, [call.receive(push=True)])

    def _push_in_pieces(self, call: Call) -> pb.PushReply:
        return self._pushed(call, [_assembled(call)])

    def _pushed(self, call: Call, raw: list[Any]) -> pb.PushReply:
        """`raw` is emptied, so that each copy of the message goes as soon as the next is made."""
        size, request = len(raw[0]), pb.PushRequest.FromString(raw.pop())
        if request.wait or request.durable or request.wants or request.progress.collected:
            call.take_seat("pushes")
        answer = self._hub.receive(request, {}, size)
        del request
        call.loan.repay()
        return answer()


def _plain(answer: Callable[[Any], Message], kind: type[Message], seat: str = "") -> Handler:
    def handle(call: Call) -> Message:
        request = kind.FromString(call.receive())
        if seat:
            call.take_seat(seat)
        return answer(request)

    return handle


def _assembled(call: Call) -> memoryview:
    first = pb.Piece.FromString(call.receive(push=True))
    at_most("a push's length in bytes", first.total, MAX_SLOT_BYTES + MAX_MESSAGE_BYTES)
    call.make_room(first.total)
    whole = bytearray(first.data)
    while len(whole) < first.total and (raw := call.next_message(PIECE_BYTES)):
        whole += pb.Piece.FromString(raw).data
    if len(whole) != first.total:
        raise InputError(f"a push of {first.total:,} bytes came as {len(whole):,}")
    return memoryview(whole)


def _as_refusal(error: Exception) -> EigenstreamError:
    """One with no traceback, which would keep the call's message in memory."""
    if isinstance(error, DecodeError):
        return InputError("the request is not a valid message")
    if isinstance(error, grpc.RpcError):
        return UnavailableError("the client went away")
    if isinstance(error, EigenstreamError):
        error.__context__ = error.__cause__ = None
        return error.with_traceback(None)
    log.error("a call failed", exc_info=error)
    return EigenstreamError(f"the server failed: {error!r}")


def _refuse(context: grpc.ServicerContext, refusal: EigenstreamError) -> NoReturn:
    causes = tuple((CAUSE, name) for name, kind in CAUSES.items() if isinstance(refusal, kind))
    context.set_trailing_metadata(causes)
    status = next(name for kind, name in STATUSES.items() if isinstance(refusal, kind))
    context.abort(grpc.StatusCode[status], str(refusal))
