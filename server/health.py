"""gRPC's health service. It has one answer for every name, so it reads no message."""

import threading
from collections.abc import Iterator

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

SERVICE = "grpc.health.v1.Health"


class Health:
    """Says that the server is serving, until it begins to stop."""

    def __init__(self) -> None:
        self._stopping = threading.Event()

    def announce_stop(self) -> None:
        self._stopping.set()

    def check(self, *_: object) -> bytes:
        stopping = self._stopping.is_set()
        status = HealthCheckResponse.NOT_SERVING if stopping else HealthCheckResponse.SERVING
        return bytes(HealthCheckResponse(status=status).SerializeToString())

    def watch(self, context: grpc.ServicerContext) -> Iterator[bytes]:
        yield self.check()
        while context.is_active():
            if self._stopping.wait(0.2):
                yield self.check()
                return
