"""The flags that several commands share. This file imports no torch, so that --help is quick."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from eigenstream.proto.access import Access


def option(text: str, panel: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


CLUSTER, ACCESS, MODEL, AGE = "Workers and server", "Access", "From a model", "Tracking"

Out = Annotated[Path, option("The file to write. It is replaced only once the new one is whole.")]
Column = Annotated[
    str | None, option("The Parquet column or safetensors tensor that holds the rows.")
]
StreamName = Annotated[str | None, option("Which of the result's streams to use.")]
Server = Annotated[str, option("The server, as HOST:PORT.", envvar="EIGENSTREAM_SERVER")]
JobName = Annotated[str, option("The job's name.")]


Method = Literal["auto", "sketch", "exact"]
Rule = Literal["summary", "plain"]
Loss = Literal["squared", "cross-entropy"]
MemoryKind = Literal["condensed", "selected"]
TaskKind = Literal["auto", "classify", "regress"]
Side = Literal["output", "input"]
ModelType = Literal["float32", "bfloat16", "float16"]
OutputType = Literal["float64", "float32", "float16"]


@dataclass(frozen=True)
class Launch:
    """Where a fit runs."""

    workers: Annotated[
        int | None,
        option(
            "Worker processes to start. By default, whatever is fastest.", CLUSTER, min=1, max=1024
        ),
    ] = None
    server: Annotated[
        str | None, option("Use this server, as HOST:PORT, and start none.", CLUSTER)
    ] = None
    job: Annotated[str | None, option("The job's name on that server.", CLUSTER)] = None
    site: Annotated[
        str | None, option("This site's name, in a job that several sites feed.", CLUSTER)
    ] = None
    expect: Annotated[int, option("How many sites feed the job.", CLUSTER, min=1, max=4096)] = 1
    patience: Annotated[
        float, option("Seconds to keep trying a server that is lost.", CLUSTER, min=0)
    ] = 180.0
    wait: Annotated[
        float, option("Seconds to wait for a missing site or shard.", CLUSTER, min=0)
    ] = 3600.0


def _access(
    token_file: Annotated[
        Path | None, option("A file with the token; or set EIGENSTREAM_TOKEN.", ACCESS)
    ] = None,
    tls_ca: Annotated[
        Path | None, option("The authority that signed the other end's certificate.", ACCESS)
    ] = None,
    tls_cert: Annotated[Path | None, option("This end's TLS certificate.", ACCESS)] = None,
    tls_key: Annotated[Path | None, option("This end's TLS key.", ACCESS)] = None,
    plaintext: Annotated[
        bool, option("Use no TLS, even beyond loopback.", ACCESS, "--plaintext")
    ] = False,
) -> Access:
    return Access.gather(token_file, tls_ca, tls_cert, tls_key, plaintext)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Spell a command's `launch` and `access` parameters out as the flags that make them."""
    own = inspect.signature(command).parameters
    makers: dict[str, Callable[..., object]] = {"launch": Launch, "access": _access}
    groups = {name: inspect.signature(makers[name]).parameters for name in own if name in makers}

    @wraps(command)
    def call(**given: Any) -> None:
        for name, flags in groups.items():
            given[name] = makers[name](**{flag: given.pop(flag) for flag in flags})
        command(**given)

    flags = [flag for name in own for flag in groups.get(name, {name: own[name]}).values()]
    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    vars(call)["__signature__"] = signature
    return call
