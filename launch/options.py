"""The flags that several commands share. This file imports no torch, so that --help is quick."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from eigenstream.core.errors import InputError
from eigenstream.proto.access import Access
from eigenstream.store.locations import locate


def option(text: str, panel: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


CLUSTER, ACCESS, MODEL, AGE = "Workers and server", "Access", "From a model", "Tracking"


def location(text: str, panel: str | None = None, *names: str) -> Any:
    """A flag that takes a path or a URL."""
    return option(text, panel, *names, parser=locate, metavar="PATH")


Out = Annotated[Path, location("The file to write. It is replaced only once the new one is whole.")]
StreamName = Annotated[str | None, option("Which of the result's streams to use.")]
Server = Annotated[str, option("The server, as HOST:PORT.", envvar="EIGENSTREAM_SERVER")]
JobName = Annotated[str, option("The job's name.")]
ROWS = "Row files, folders, globs or URLs."


Method = Literal["auto", "sketch", "exact"]
Rule = Literal["summary", "plain"]
Loss = Literal["squared", "cross-entropy"]
MemoryKind = Literal["condensed", "selected"]
TaskKind = Literal["auto", "classify", "regress", "multi-label"]
Pool = Literal["mean", "first", "last"]
Side = Literal["output", "input"]
ModelType = Literal["float32", "bfloat16", "float16"]
OutputType = Literal["float64", "float32", "float16"]


@dataclass(frozen=True)
class Launch:
    """Where a fit runs, and whose rows may join its own."""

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
    lease: Annotated[
        float,
        option("Seconds of silence after which a worker's shards move.", CLUSTER, min=0.1, max=1e6),
    ] = 10.0
    shards: Annotated[
        int | None,
        option(
            "Parts to cut the rows into. By default, up to three a worker.",
            CLUSTER,
            min=1,
            max=4096,
        ),
    ] = None
    reveal_rare_rows: Annotated[
        bool,
        option(
            "Let that server learn a row that is alone in its class.", CLUSTER, "--reveal-rare-rows"
        ),
    ] = False
    summary: Annotated[Path | None, location("Also write the summary that merge takes.")] = None

    @property
    def alone(self) -> bool:
        """Whether these are all the rows: none will join them from a site, or in a merge."""
        return self.expect == 1 and self.summary is None


@dataclass(frozen=True)
class ModelFlags:
    """The model that a fit watches, where it does so, and the text that the model reads."""

    model: Annotated[str | None, option("A Hugging Face model's name or folder.", MODEL)] = None
    text: Annotated[
        list[str] | None, option("Text, JSON, Parquet or Arrow files, folders or globs.", MODEL)
    ] = None
    layers: Annotated[list[str] | None, option("Module names or globs.", MODEL)] = None
    on: Annotated[Side, option("The side of each module to watch.", MODEL)] = "output"
    parts: Annotated[
        str | None, option("Split a fused layer: q,k,v or _,k,v or k=64:96,v=96:128.", MODEL)
    ] = None
    head_width: Annotated[
        int | None, option("Fit each attention head of this width apart.", MODEL, min=1)
    ] = None
    dtype: Annotated[ModelType, option("The type that the model runs in.", MODEL)] = "float32"
    seq_len: Annotated[
        int | None,
        option("The most tokens in a sequence. By default 512, or the model's own.", MODEL, min=2),
    ] = None
    max_tokens: Annotated[int | None, option("Stop after this many tokens.", MODEL, min=1)] = None
    skip_first: Annotated[int, option("Leave out each sequence's first tokens.", MODEL, min=0)] = 0
    skip_token: Annotated[
        list[str] | None, option("Leave out a token: its id, its text, or 'special'.", MODEL)
    ] = None
    field: Annotated[str, option("The field or column of the text or messages.", MODEL)] = "text"
    prompt: Annotated[str | None, option("Text to begin each sequence with.", MODEL)] = None
    prompt_name: Annotated[
        str | None, option("One of a sentence-transformers model's prompts.", MODEL)
    ] = None

    @property
    def given(self) -> bool:
        return bool(self.model or self.text or self.layers)


@dataclass(frozen=True)
class HeadFlags:
    """What a head is to learn, whether from row files or from a model."""

    loss: Annotated[Loss, option("squared gives ridge regression.")] = "squared"
    task: Annotated[TaskKind, option("auto regresses on floats, and classifies the rest.")] = "auto"
    ridge: Annotated[float | None, option("The penalty. By default it is cross-validated.")] = None
    memory: Annotated[
        MemoryKind,
        option("What a worker keeps. selected keeps rows, and sends them to any server."),
    ] = "condensed"
    class_weight: Annotated[
        list[str] | None, option("'balanced', or LABEL=WEIGHT once for each class to weigh.")
    ] = None
    basis: Annotated[
        Path | None, location("A result whose subspace goes in front of the head.")
    ] = None
    stream: StreamName = None


@dataclass(frozen=True)
class LabelFlags:
    """The fields that give each record of a corpus its label and its weight."""

    label_field: Annotated[str, option("The field or column of the labels.", MODEL)] = "label"
    weight_field: Annotated[str | None, option("The field or column of the weights.", MODEL)] = None
    pool: Annotated[
        Pool | None, option("How a document's tokens make one row. By default, mean.", MODEL)
    ] = None


def refuse_given(cause: str, *groups: Any, **flags: object) -> None:
    """Refuse a flag of these groups that is not at its default, or one of these that is set."""
    changed = [f.name for g in groups for f in fields(g) if getattr(g, f.name) != f.default]
    if given := [*changed, *(name for name, value in flags.items() if value is not None)]:
        raise InputError(f"--{given[0].replace('_', '-')} {cause}")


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
    """Spell each parameter that is a dataclass, or an `Access`, out as the flags that make it."""
    own = inspect.signature(command).parameters
    kinds = {name: flag.annotation for name, flag in own.items() if is_dataclass(flag.annotation)}
    makers: dict[str, Any] = {n: _access if kind is Access else kind for n, kind in kinds.items()}
    groups = {name: inspect.signature(maker).parameters for name, maker in makers.items()}

    @wraps(command)
    def call(**given: Any) -> None:
        for name, flags in groups.items():
            given[name] = makers[name](**{flag: given.pop(flag) for flag in flags})
        command(**given)

    flags = [flag for name in own for flag in groups.get(name, {name: own[name]}).values()]
    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    vars(call)["__signature__"] = signature
    return call
