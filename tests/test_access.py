import re
from contextlib import closing

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from eigenstream.core.errors import AccessError, UnavailableError
from eigenstream.launch.hosting import self_signed
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access
from eigenstream.proto.link import SERVICE
from eigenstream.worker.client.remote import Remote
from tests.processes import ServerProcess, call, hosted, status_of


def reach(address, **access):
    with closing(Remote(address, Access(**access))) as link:
        return status_of(link).memory_limit > 0


def test_every_call_but_the_health_check_needs_the_token():
    with (
        hosted(Access("secret"), health=True) as (_, address),
        grpc.insecure_channel(address) as channel,
    ):
        for method in pb.DESCRIPTOR.services_by_name["ParameterServer"].methods:
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(f"/{SERVICE}/{method.name}")(b"")
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        with pytest.raises(AccessError):
            reach(address, token="secreT")
        assert reach(address, token="secret")
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING


def test_tls_and_mutual_tls():
    (cert, key), (client_cert, client_key), (stranger, stranger_key) = map(
        self_signed, ["localhost", "w", "w"]
    )
    with hosted(Access(cert=cert, key=key)) as (_, address):
        assert reach(address, ca=cert, server_name="localhost")
        for access in (
            {},
            {"ca": stranger, "server_name": "localhost"},
            {"ca": cert, "server_name": "other"},
        ):
            with pytest.raises(UnavailableError):
                reach(address, **access)
    with hosted(Access(ca=client_cert, cert=cert, key=key)) as (_, address):
        trust = {"ca": cert, "server_name": "localhost"}
        assert reach(address, cert=client_cert, key=client_key, **trust)
        for access in ({}, {"cert": stranger, "key": stranger_key}):
            with pytest.raises(UnavailableError):
                reach(address, **access, **trust)


def test_listening_beyond_loopback_needs_a_token_and_tls(tmp_path, monkeypatch):
    flags = "serve", "--listen", "0.0.0.0:0", "--state", tmp_path / "state"
    call(*flags, "--plaintext").refused("needs EIGENSTREAM_TOKEN")
    monkeypatch.setenv("EIGENSTREAM_TOKEN", "secret")
    call(*flags).refused("--tls-cert and --tls-key, or --plaintext")


def test_a_token_from_a_file_stays_out_of_logs_and_errors(tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfhunter2\r\n")
    with ServerProcess(tmp_path / "state", "--token-file", tmp_path / "token") as server:
        call("status", "--server", server.address).refused("token is missing or wrong")
        call("status", "--server", server.address, "--token-file", tmp_path / "token").succeeded()
        assert reach(server.address, token="hunter2")
    assert "hunter2" not in server.log.read_text() + repr(Access("hunter2"))


def test_two_servers_share_neither_a_port_nor_a_folder(server, tmp_path):
    other = "--state", tmp_path / "other"
    call("serve", "--listen", server.address, *other).refused(re.escape(server.address))
    call("serve", "--listen", "127.0.0.1:0", "--metrics", server.metrics, *other).refused(
        server.metrics
    )
    call("serve", "--listen", "127.0.0.1:0", "--state", server.state).refused("is using")
