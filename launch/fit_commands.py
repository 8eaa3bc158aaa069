"""The flags of `fit`, `fit-head` and `merge`. Each imports its work only when it runs."""

import time
from pathlib import Path
from typing import Annotated

import typer

from eigenstream.core.errors import InputError
from eigenstream.launch import options as o
from eigenstream.launch.options import AGE, MODEL, Launch, option
from eigenstream.launch.row_flags import RowFlags
from eigenstream.launch.target_flags import TargetFlags
from eigenstream.proto.access import Access
from eigenstream.store.locations import is_local

Rows = Annotated[list[str] | None, typer.Argument(help=o.ROWS)]
Out = Annotated[Path | None, o.location("The result to write. With --summary it may be left out.")]


def _first_output(out: Path | None, summary: Path | None) -> Path:
    """The file that a plan is for: the result, or else the summary."""
    places = {str(path.resolve() if is_local(path) else path) for path in (out, summary) if path}
    if out and summary and len(places) == 1:
        raise InputError(f"--out and --summary both name {out}; give each its own file")
    if first := out or summary:
        return first
    raise InputError("give --out for the result, --summary for its summary, or both")


@o.grouped
def fit(
    rank: Annotated[float, option("How many components; or, below 1, a share of the variance.")],
    out: Out = None,
    rows: Rows = None,
    max_rank: Annotated[
        int | None,
        option("The most components that a share may take. By default, all it needs.", min=1),
    ] = None,
    method: Annotated[o.Method, option("exact keeps d×d numbers, sketch about 2k×d.")] = "auto",
    center: Annotated[bool, option("Take the mean off the rows.")] = True,
    *,
    reading: RowFlags,
    source: o.ModelFlags,
    experts: Annotated[
        bool, option("Give each expert of a fused module a subspace.", MODEL, "--experts")
    ] = False,
    target_field: Annotated[
        str | None, option("The field or column that a decoder reads.", MODEL)
    ] = None,
    half_life: Annotated[float | None, option("Rows after which a row counts half.", AGE)] = None,
    max_age: Annotated[
        float | None, option("Rows after which a cache stops counting.", AGE)
    ] = None,
    rule: Annotated[o.Rule, option("How the server moves the basis.", AGE)] = "summary",
    step: Annotated[float | None, option("The rule's step size.", AGE)] = None,
    launch: Launch,
    access: Access,
) -> None:
    """Find the top-k subspace of row files, or of a model's layers."""
    from eigenstream.core.subspace.settings import SubspaceOptions
    from eigenstream.launch import cluster, fitting

    began, out = time.time_ns(), _first_output(out, launch.summary)
    most, share = fitting.rank_and_share(rank, max_rank)
    options = SubspaceOptions(most, share, method, center, rule, step, half_life, max_age)
    if source.given:
        text = fitting.text_options(source, target_field)
        split = fitting.SplitOptions(source.parts, source.head_width, experts)
        plan = fitting.plan_model(
            rows, source.model, source.text, source.layers, source.on, text, options, out, split
        )
    else:
        plan = fitting.plan_rows(rows, reading, options, out)
    cluster.run(plan, launch, access, began)


@o.grouped
def fit_head(
    out: Out = None,
    rows: Rows = None,
    *,
    files: TargetFlags,
    head: o.HeadFlags,
    passes: Annotated[int | None, option("Passes over the rows, for cross-entropy.", min=1)] = None,
    reading: RowFlags,
    source: o.ModelFlags,
    labels: o.LabelFlags,
    launch: Launch,
    access: Access,
) -> None:
    """Fit a linear classifier or regressor to row files, or to each of a model's layers."""
    from eigenstream.launch import cluster, head_fitting

    began, out = time.time_ns(), _first_output(out, launch.summary)
    if source.given:
        o.refuse_given("is for row files", files, reading, passes=passes, stream=head.stream)
        plan = head_fitting.plan_probes(rows, source, labels, head, launch, out)
    else:
        o.refuse_given("goes with --model", source, labels)
        plan = head_fitting.plan_head(rows, reading, files, head, passes, launch, out)
    cluster.run(plan, launch, access, began)


def merge(
    summaries: Annotated[
        list[str], typer.Argument(help="Files from --summary, or folders, globs or URLs of them.")
    ],
    out: Out = None,
    summary: Annotated[
        Path | None, o.location("The merged summary to write. It may be one of the inputs.")
    ] = None,
    rank: Annotated[
        float | None,
        option("Fewer components in the result; or, below 1, a share of the variance."),
    ] = None,
    ridge: Annotated[float | None, option("A head's penalty, in place of the fits' own.")] = None,
    force: Annotated[
        bool,
        option(
            "Merge rows that look repeated, or labels and text read otherwise.", None, "--force"
        ),
    ] = False,
) -> None:
    """Make one result of fits on different rows, without reading those again."""
    from eigenstream.launch.fitting import rank_and_share
    from eigenstream.launch.summaries import Choices, merge_files

    _first_output(out, summary)
    wanted = None if rank is None else rank_and_share(rank, None)
    merge_files(summaries, out, summary, Choices(wanted, ridge, force))
