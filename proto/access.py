"""The token and certificates that one end of a connection holds."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from eigenstream.core.checks import at_most
from eigenstream.core.errors import InputError

MAX_SERVERS = 64  # for one live job


@dataclass(frozen=True)
class Access:
    """A shared token, and PEM certificates for TLS. All are optional on loopback."""

    token: str = field(default="", repr=False)
    ca: bytes | None = None  # signs the server's certificate or, on a server, the clients'
    cert: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    plaintext: bool = False  # no TLS, even beyond loopback
    server_name: str | None = None  # the name in the server's certificate, if not its address

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[!-~]*", self.token):
            raise InputError("the token must be printable ASCII, without spaces")
        if (self.cert is None) != (self.key is None):
            raise InputError("a TLS certificate and its key must be given together")
        if self.plaintext and (self.ca or self.cert):
            raise InputError("plaintext was asked for together with TLS certificates")

    @classmethod
    def gather(
        cls,
        token_file: Path | None = None,
        tls_ca: Path | None = None,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        plaintext: bool = False,
    ) -> Access:
        """From these files or, for those not given, from the EIGENSTREAM_* variables."""

        def read(path: Path | None, variable: str) -> bytes | None:
            if not (name := path or os.environ.get(f"EIGENSTREAM_{variable}")):
                return None
            if not (content := Path(name).read_bytes()).strip():
                raise InputError(f"{name} is empty")
            return content

        stored = read(token_file, "TOKEN_FILE")
        token = (
            stored.decode("utf-8-sig", "replace") if stored else os.getenv("EIGENSTREAM_TOKEN", "")
        )
        return cls(
            token=token.strip(),
            ca=read(tls_ca, "TLS_CA"),
            cert=read(tls_cert, "TLS_CERT"),
            key=read(tls_key, "TLS_KEY"),
            plaintext=plaintext or os.environ.get("EIGENSTREAM_PLAINTEXT") == "1",
        )


def split_addresses(addresses: str) -> tuple[str, ...]:
    """The servers in a list with commas, spelt one way and sorted, as its order means nothing."""
    if not isinstance(addresses, str):
        raise InputError(f"give servers as one string, such as 'a:7750,b:7750', not {addresses!r}")
    at_most("the number of servers", addresses.count(",") + 1, MAX_SERVERS)
    pairs = sorted(split_address(each.strip().lower()) for each in addresses.split(","))
    found = tuple(f"{host}:{port}" for host, port in pairs)
    if twice := [first for first, second in pairwise(found) if first == second]:
        raise InputError(f"the list of servers names {twice[0]} twice")
    return found


def split_address(address: str) -> tuple[str, int]:
    if "," in address:
        raise InputError(f"give one HOST:PORT, not {address!r}; only a live job can use several")
    found = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})", address)
    if found is None or int(found[2]) > 65535:
        raise InputError(f"{address!r} is not HOST:PORT")
    return found[1], int(found[2])


def is_loopback(address: str) -> bool:
    host = split_address(address)[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
