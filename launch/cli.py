"""The commands' flags. Each command imports its work only when it runs."""

import atexit
import gc
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from eigenstream.launch import fit_commands
from eigenstream.launch import options as o
from eigenstream.launch.console import report_failures, show_logs
from eigenstream.launch.options import option
from eigenstream.launch.row_flags import RowFlags
from eigenstream.launch.target_flags import TargetFlags
from eigenstream.proto.access import Access
from eigenstream.store.locations import locate

app = typer.Typer(
    help="Learn top-k subspaces and linear heads from rows, on many workers, with no barrier.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Rows = Annotated[list[str], typer.Argument(help=o.ROWS)]
Servers = Annotated[
    str, option("HOST:PORT, or several with commas between.", envvar="EIGENSTREAM_SERVER")
]
ResultFile = Annotated[
    Path, typer.Argument(help="A file from fit, fit-head or export.", parser=locate)
]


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


app.command()(fit_commands.fit)
app.command()(fit_commands.fit_head)
app.command()(fit_commands.merge)


@app.command()
@o.grouped
def transform(
    result: ResultFile,
    rows: Rows,
    out: Annotated[Path, o.location("A .npy or .parquet file to write.")],
    whiten: Annotated[bool, option("Give each code unit variance.", None, "--whiten")] = False,
    normalize: Annotated[
        bool, option("Give each row unit length.", None, "--normalize", "--normalise")
    ] = False,
    rank: Annotated[int | None, option("Use only this many components.")] = None,
    dtype: Annotated[o.OutputType | None, option("The type to write.")] = None,
    scores: Annotated[
        bool, option("Write a classifier's scores, not labels.", None, "--scores")
    ] = False,
    probabilities: Annotated[
        bool, option("Write each class's probability, not labels.", None, "--probabilities")
    ] = False,
    stream: o.StreamName = None,
    *,
    reading: RowFlags,
) -> None:
    """Write the rows' codes in a subspace, or a head's predictions for them."""
    from eigenstream.launch.transform import TransformOptions, transform_rows

    options = TransformOptions(whiten, normalize, rank, dtype, scores, probabilities)
    transform_rows(result, stream, rows, reading, options, out)


@app.command()
@o.grouped
def evaluate(
    head: ResultFile,
    rows: Rows,
    *,
    files: TargetFlags,
    stream: o.StreamName = None,
    reading: RowFlags,
    json: Annotated[bool, option("Print JSON, on one line.", None, "--json")] = False,
) -> None:
    """Score a head on row files and their targets."""
    from eigenstream.launch.evaluation import evaluate_head

    evaluate_head(head, stream, rows, reading, files, as_json=json)


@app.command()
def show(
    result: ResultFile,
    plot: Annotated[
        Path | None, option("Draw the spectrum, or the layers' scores, in this image file.")
    ] = None,
    stream: o.StreamName = None,
) -> None:
    """Describe a result or a summary."""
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
    server: Servers,
    job: Annotated[str, option("Show only this job.")] = "",
    watch: Annotated[bool, option("Refresh every second.", None, "--watch")] = False,
    json: Annotated[bool, option("Print JSON, one line each time.", None, "--json")] = False,
    *,
    access: Access,
) -> None:
    """Show the servers' jobs, streams and workers."""
    from eigenstream.launch.status import show_status

    show_status(server, access, job, watch=watch, as_json=json)


@app.command()
@o.grouped
def export(
    server: Servers,
    job: o.JobName,
    out: o.Out,
    partial: Annotated[
        bool,
        option(
            "Take an unfinished fit's rows so far, or the streams of the servers that answer.",
            None,
            "--partial",
        ),
    ] = False,
    basis: Annotated[Path | None, o.location("The --basis that its heads were fitted on.")] = None,
    *,
    access: Access,
) -> None:
    """Save a job's result."""
    from eigenstream.launch.exports import export_job

    export_job(server, access, job, out, partial, basis)


@app.command()
@o.grouped
def delete(
    server: Servers,
    job: o.JobName,
    site: Annotated[
        str | None, option("Remove only the rows of this site of a fit, or of this live worker.")
    ] = None,
    *,
    access: Access,
) -> None:
    """Remove a job and its checkpoints from its servers."""
    from eigenstream.launch.jobs import delete_job, delete_site

    if site is None:  # an empty name, as from a variable that is not set, must not take the job
        delete_job(server, access, job)
    else:
        delete_site(server, access, job, site)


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
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # saves, and cleans up
    with report_failures():
        app(prog_name="eigenstream")
