"""The flags that several commands share. This file imports no torch, so that --help is quick."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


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

Workers = Annotated[
    int | None,
    option("Worker processes to start. By default, whatever is fastest.", CLUSTER, min=1, max=1024),
]
OtherServer = Annotated[
    str | None, option("Use this server, as HOST:PORT, and start none.", CLUSTER)
]
OtherJob = Annotated[str | None, option("The job's name on that server.", CLUSTER)]
Site = Annotated[str | None, option("This site's name, in a job that several sites feed.", CLUSTER)]
Expect = Annotated[int, option("How many sites feed the job.", CLUSTER, min=1, max=4096)]
Patience = Annotated[float, option("Seconds to keep trying a server that is lost.", CLUSTER, min=0)]
Wait = Annotated[float, option("Seconds to wait for a missing site or shard.", CLUSTER, min=0)]

TokenFile = Annotated[
    Path | None, option("A file with the token; or set EIGENSTREAM_TOKEN.", ACCESS)
]
TlsCa = Annotated[
    Path | None, option("The authority that signed the other end's certificate.", ACCESS)
]
TlsCert = Annotated[Path | None, option("This end's TLS certificate.", ACCESS)]
TlsKey = Annotated[Path | None, option("This end's TLS key.", ACCESS)]
Plaintext = Annotated[bool, option("Use no TLS, even beyond loopback.", ACCESS, "--plaintext")]


class Method(StrEnum):
    auto = "auto"
    sketch = "sketch"
    exact = "exact"


class Rule(StrEnum):
    summary = "summary"
    plain = "plain"


class Loss(StrEnum):
    squared = "squared"
    cross_entropy = "cross-entropy"


class MemoryKind(StrEnum):
    condensed = "condensed"
    selected = "selected"


class TaskKind(StrEnum):
    auto = "auto"
    classify = "classify"
    regress = "regress"


class Side(StrEnum):
    output = "output"
    input = "input"


class ModelType(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class OutputType(StrEnum):
    float64 = "float64"
    float32 = "float32"
    float16 = "float16"


@dataclass(frozen=True)
class Launch:
    """Where a fit runs."""

    out: Path
    workers: int | None = None
    server: str | None = None
    job: str | None = None
    site: str | None = None
    expect: int = 1
    patience: float = 180.0
    wait: float = 3600.0
