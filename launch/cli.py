"""The commands' flags. Each command imports its work only when it runs."""

import atexit
import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from eigenstream.launch import options as o
from eigenstream.launch.console import report_failures, show_logs
from eigenstream.launch.options import AGE, MODEL, Launch, option
from eigenstream.proto.access import Access

app = typer.Typer(
    help="Learn top-k subspaces and linear heads from rows, on many workers, with no barrier.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_ROWS = ".npy, .safetensors or Parquet files, folders or globs."
Rows = Annotated[list[str], typer.Argument(help=_ROWS)]
ResultFile = Annotated[Path, typer.Argument(help="A file from fit, fit-head or export.")]


@app.command()
def demo(
    workers: Annotated[int, option("Worker processes.", min=1, max=64)] = 3,
    server: Annotated[
        str | None, option("Instead, be a worker of this server until stopped.")
    ] = None,
) -> None:
    """Fit real data on a real server and workers, and compare with exact PCA."""
    from eigenstream.launch.demo import feed_server, run_demo

    if server:
        feed_server(server)
    else:
        run_demo(workers)


@app.command()
@o.grouped
def fit(
    rank: Annotated[float, option("How many components; or, below 1, a share of the variance.")],
    out: o.Out,
    rows: Annotated[list[str] | None, typer.Argument(help=_ROWS)] = None,
    max_rank: Annotated[int, option("The most components that a share may take.", min=1)] = 256,
    method: Annotated[o.Method, option("exact keeps d×d numbers, sketch about 2k×d.")] = "auto",
    center: Annotated[bool, option("Take the mean off the rows.")] = True,
    column: o.Column = None,
    model: Annotated[str | None, option("A Hugging Face model's name or folder.", MODEL)] = None,
    text: Annotated[
        list[str] | None, option("Text, JSON, Parquet or Arrow files, folders or globs.", MODEL)
    ] = None,
    layers: Annotated[list[str] | None, option("Module names or globs.", MODEL)] = None,
    on: Annotated[o.Side, option("The side of each module to watch.", MODEL)] = "output",
    parts: Annotated[
        str | None, option("Split a fused layer: q,k,v or _,k,v or k=64:96,v=96:128.", MODEL)
    ] = None,
    head_width: Annotated[
        int | None, option("Give each head of this width a subspace.", MODEL, min=1)
    ] = None,
    experts: Annotated[
        bool, option("Give each expert of a fused module a subspace.", MODEL, "--experts")
    ] = False,
    dtype: Annotated[o.ModelType, option("The type that the model runs in.", MODEL)] = "float32",
    seq_len: Annotated[
        int | None,
        option("The most tokens in a sequence. By default 512, or the model's own.", MODEL, min=2),
    ] = None,
    max_tokens: Annotated[int | None, option("Stop after this many tokens.", MODEL, min=1)] = None,
    skip_first: Annotated[int, option("Leave out each sequence's first tokens.", MODEL, min=0)] = 0,
    skip_token: Annotated[
        list[str] | None, option("Leave out a token: its id, its text, or 'special'.", MODEL)
    ] = None,
    field: Annotated[str, option("The field or column of the text or messages.", MODEL)] = "text",
    target_field: Annotated[
        str | None, option("The field or column that a decoder reads.", MODEL)
    ] = None,
    prompt: Annotated[str | None, option("Text to begin each sequence with.", MODEL)] = None,
    prompt_name: Annotated[
        str | None, option("One of a sentence-transformers model's prompts.", MODEL)
    ] = None,
    half_life: Annotated[float | None, option("Rows after which a row counts half.", AGE)] = None,
    max_age: Annotated[
        float | None, option("Rows after which a cache stops counting.", AGE)
    ] = None,
    rule: Annotated[o.Rule, option("How the server moves the basis.", AGE)] = "summary",
    step: Annotated[float | None, option("The rule's step size.", AGE)] = None,
    *,
    launch: Launch,
    access: Access,
) -> None:
    """Find the top-k subspace of row files, or of a model's layers."""
    from eigenstream.core.subspace.settings import SubspaceOptions
    from eigenstream.launch import cluster, fitting
    from eigenstream.worker.tasks.batches import TextOptions
    from eigenstream.worker.tasks.sentence_models import with_model_defaults

    most, share = fitting.rank_and_share(rank, max_rank)
    options = SubspaceOptions(most, share, method, center, rule, step, half_life, max_age)
    if model or text or layers:
        skipped = tuple(skip_token or ())
        reading = TextOptions(
            dtype, seq_len, max_tokens, skip_first, field, skipped, target_field, prompt
        )
        reading = with_model_defaults(reading, model, prompt_name) if model else reading
        split = fitting.SplitOptions(parts, head_width, experts)
        plan = fitting.plan_model(rows, model, text, layers, on, reading, options, out, split)
    else:
        plan = fitting.plan_rows(rows, column, options, out)
    cluster.run(plan, launch, access)


@app.command()
@o.grouped
def fit_head(
    rows: Rows,
    targets: Annotated[list[str], option("One target a row: .npy, Parquet or .txt files.")],
    out: o.Out,
    loss: Annotated[o.Loss, option("squared gives ridge regression.")] = "squared",
    task: Annotated[
        o.TaskKind, option("auto regresses on floats, and classifies the rest.")
    ] = "auto",
    ridge: Annotated[float | None, option("The penalty. By default it is cross-validated.")] = None,
    memory: Annotated[o.MemoryKind, option("What a worker keeps.")] = "condensed",
    passes: Annotated[int | None, option("Passes over the rows, for cross-entropy.", min=1)] = None,
    basis: Annotated[
        Path | None, option("A result whose subspace goes in front of the head.")
    ] = None,
    stream: o.StreamName = None,
    column: o.Column = None,
    target_column: Annotated[str | None, option("The Parquet column of the targets.")] = None,
    *,
    launch: Launch,
    access: Access,
) -> None:
    """Fit a linear classifier or regressor to row files."""
    from eigenstream.launch import cluster, fitting, results

    subspace = results.open_subspace(basis, stream) if basis else None
    options = fitting.HeadOptions(loss, task, ridge, memory, passes, subspace)
    plan = fitting.plan_head(rows, column, targets, target_column, options, out)
    cluster.run(plan, launch, access)


@app.command()
def transform(
    result: ResultFile,
    rows: Rows,
    out: Annotated[Path, option("A .npy or .parquet file to write.")],
    whiten: Annotated[bool, option("Give each code unit variance.", None, "--whiten")] = False,
    normalize: Annotated[
        bool, option("Give each row unit length.", None, "--normalize", "--normalise")
    ] = False,
    rank: Annotated[int | None, option("Use only this many components.")] = None,
    dtype: Annotated[o.OutputType | None, option("The type to write.")] = None,
    scores: Annotated[
        bool, option("Write a classifier's scores, not labels.", None, "--scores")
    ] = False,
    stream: o.StreamName = None,
    column: o.Column = None,
) -> None:
    """Write the rows' codes in a subspace, or a head's predictions for them."""
    from eigenstream.launch import results

    options = results.TransformOptions(whiten, normalize, rank, dtype, scores)
    results.transform(result, stream, rows, column, options, out)


@app.command()
def show(
    result: ResultFile,
    plot: Annotated[Path | None, option("Draw the spectrum in this image file.")] = None,
    stream: o.StreamName = None,
) -> None:
    """Describe a result."""
    from eigenstream.launch.show import show_result

    show_result(result, stream, plot)


@app.command()
@o.grouped
def serve(
    listen: Annotated[str, option("HOST:PORT to serve gRPC on.")] = "127.0.0.1:7750",
    metrics: Annotated[
        str, option("HOST:PORT to serve Prometheus on, or 'off'.")
    ] = "127.0.0.1:7751",
    state: Annotated[Path, option("The folder for checkpoints.")] = Path("eigenstream-state"),
    device: Annotated[
        str | None, option("cpu, cuda or cuda:N. By default, the first GPU if there is one.")
    ] = None,
    memory: Annotated[
        float | None,
        option(
            "The budget in GB. By default, half the RAM, or half of a GPU's free memory.", min=1e-3
        ),
    ] = None,
    checkpoint_seconds: Annotated[float, option("How often to save slots.", min=0.01)] = 5.0,
    *,
    access: Access,
) -> None:
    """Run a parameter server until SIGTERM or Ctrl-C."""
    from eigenstream.launch.hosting import named_device, serve_until_stopped

    show_logs(timed=True)
    chosen = named_device(device)
    serve_until_stopped(listen, metrics, state, chosen, memory, checkpoint_seconds, access)


@app.command()
@o.grouped
def status(
    server: o.Server,
    job: Annotated[str, option("Show only this job.")] = "",
    watch: Annotated[bool, option("Refresh every second.", None, "--watch")] = False,
    json: Annotated[bool, option("Print JSON, one line each time.", None, "--json")] = False,
    *,
    access: Access,
) -> None:
    """Show a server's jobs, streams and workers."""
    from eigenstream.launch.status import show_status

    show_status(server, access, job, watch=watch, as_json=json)


@app.command()
@o.grouped
def export(
    server: o.Server,
    job: o.JobName,
    out: o.Out,
    partial: Annotated[
        bool, option("Take an unfinished fit's rows so far.", None, "--partial")
    ] = False,
    *,
    access: Access,
) -> None:
    """Save a job's result."""
    from eigenstream.launch.jobs import export_job

    export_job(server, access, job, out, partial)


@app.command()
@o.grouped
def delete(
    server: o.Server,
    job: o.JobName,
    access: Access,
) -> None:
    """Remove a job and its checkpoints from a server."""
    from eigenstream.launch.jobs import delete_job

    delete_job(server, access, job)


def main() -> None:
    # Searching torch's many objects for garbage, at import and at exit, slows a short run.
    gc.set_threshold(200_000)
    atexit.register(_skip_last_collection)
    show_logs(timed=False)
    run()


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # its bindings report whatever is left as a leak
        gc.freeze()


def run() -> None:
    with report_failures():
        app(prog_name="eigenstream")
