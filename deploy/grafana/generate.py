"""Writes the two dashboards, with Grafana's Foundation SDK: python deploy/grafana/generate.py."""

from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import ScaleDistribution
from grafana_foundation_sdk.models.dashboard import DataSourceRef, Threshold, VariableRefresh

FOLDER = Path(__file__).parent / "dashboards"
SOURCE = DataSourceRef(type_val="prometheus", uid="prometheus")
# Grafana escapes a variable for a regular expression only if it may hold several values.
JOB = '{job_name=~"$job"}'
STREAM = '{job_name=~"$job", stream=~"$stream"}'
WORKER, OF_STREAM = "{{job_name}} {{worker}}", "{{job_name}} {{stream}}"


def rate(series):
    """It ends when the series does. A bare rate would outlive a dead server by its whole window."""
    return f"(rate(eigenstream_{series}[$__rate_interval]) and eigenstream_{series})"


def by_worker(operator, expression):
    """One series for each worker, which has a slot on each of its job's servers."""
    return f"{operator} by (job_name, worker) ({expression})"


def panel(kind, title, unit, queries, *, instant=False):
    made = kind.title(title).datasource(SOURCE).unit(unit)
    for letter, (legend, expression) in zip("ABC", queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).expr(expression).legend_format(legend)
        made.with_target(query.instant() if instant else query)
    return made


def graph(title, unit, queries, *, log=False):
    made = panel(timeseries.Panel(), title, unit, queries).span(8).height(8)
    made.legend(common.VizLegendOptions().show_legend(True))
    scale = common.ScaleDistributionConfig().type(ScaleDistribution.LOG).log(10)
    return made.scale_distribution(scale) if log else made


def figure(title, unit, expression, *, red_from=None):
    """A figure for this moment alone: the last value in a range might be a dead server's."""
    steps = [Threshold(color="text"), Threshold(0, "green")]  # "No data" takes the first colour
    steps += [Threshold(red_from, "red")] * (red_from is not None)
    made = panel(stat.Panel(), title, unit, {title: expression}, instant=True).span(3).height(4)
    made.reduce_options(common.ReduceDataOptions().calcs(["last"]))
    return made.thresholds(dashboard.ThresholdsConfig().steps(steps))


def variable(name, query):
    made = dashboard.QueryVariable(name).datasource(SOURCE).query(query)
    return made.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED).multi(True).include_all(True)


def board(title, uid, rows, *variables):
    made = (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags(["eigenstream"])
        .refresh("5s")
        .time("now-15m", "now")
    )
    for each in (variable("job", "label_values(eigenstream_live_workers, job_name)"), *variables):
        made.with_variable(each)
    for heading, panels in rows.items():
        made.with_row(dashboard.Row(heading))
        for each in panels:
            made.with_panel(each)
    return made


def cluster():
    def workers(title, unit, operator, expression):
        return graph(title, unit, {WORKER: by_worker(operator, expression)})

    def count(expression):
        """Zero only while a server answers."""
        return f"count({expression}) or 0 * count(eigenstream_memory_limit_bytes)"

    live = f"eigenstream_worker_live{JOB}"
    silence = f"time() - min(eigenstream_worker_last_seen_timestamp_seconds{JOB})"
    saved = "time() - min(eigenstream_last_checkpoint_timestamp_seconds)"
    used = "max(eigenstream_memory_used_bytes / eigenstream_memory_limit_bytes)"
    firing = 'count(ALERTS{alertname=~"Eigenstream.*", alertstate="firing"}) or vector(0)'
    updates = [rate(f"update_duration_seconds_{part}{JOB}") for part in ("sum", "count")]
    troubles = {
        f"{WORKER} {word}": by_worker("sum", f"eigenstream_worker_{name}_total{JOB}")
        for word, name in {"dropped": "dropped_rows", "reconnects": "reconnects"}.items()
    }
    memory = {word: f"sum(eigenstream_memory_{word}_bytes)" for word in ("used", "limit")}
    rows = {
        "At a glance": [
            figure("Servers down", "none", 'sum(1 - up{job="eigenstream"})', red_from=1),
            figure("Live workers", "none", count(f"{by_worker('max', live)} == 1")),
            figure("Silent workers", "none", count(f"{by_worker('min', live)} == 0"), red_from=1),
            figure("Longest silence", "s", silence, red_from=30),
            figure("Largest basis drift", "sci", f"max(eigenstream_subspace_basis_drift{JOB})"),
            figure("Oldest checkpoint", "s", saved, red_from=300),
            figure("Fullest memory budget", "percentunit", used, red_from=0.9),
            figure("Alerts firing", "none", firing, red_from=1),
        ],
        # Every server sees a worker's rows, but each knows only its own streams' times and drops.
        "Workers": [
            workers("Rows a second", "rowsps", "max", rate(f"worker_rows_total{JOB}")),
            workers("Cache age, in rows", "short", "max", f"eigenstream_cache_age_rows{JOB}"),
            workers(
                "Share of the weight", "percentunit", "avg", f"eigenstream_cache_weight_ratio{JOB}"
            ),
            workers(
                "Time computing", "percentunit", "sum", rate(f"worker_compute_seconds_total{JOB}")
            ),
            workers(
                "Time on the network",
                "percentunit",
                "sum",
                rate(f"worker_network_seconds_total{JOB}"),
            ),
            graph("Dropped rows and reconnects", "short", troubles),
        ],
        "Servers": [
            graph("Pushes", "reqps", {"{{outcome}}": f"sum by (outcome) {rate('pushes_total')}"}),
            graph(
                "Received",
                "Bps",
                {"{{job_name}}": f"sum by (job_name) {rate(f'received_bytes_total{JOB}')}"},
            ),
            graph("Time for an update", "s", {OF_STREAM: " / ".join(updates)}),
            graph(
                "Shards moved",
                "short",
                {"{{job_name}}": f"sum by (job_name) (eigenstream_moved_shards_total{JOB})"},
            ),
            graph("Memory", "decbytes", memory),
            graph(
                "Memory by server", "decbytes", {"{{instance}}": "eigenstream_memory_used_bytes"}
            ),
        ],
    }
    return board("eigenstream: cluster", "eigenstream-cluster", rows)


def learning():
    def gauge(title, unit, name, **options):
        return graph(title, unit, {OF_STREAM: f"eigenstream_{name}{STREAM}"}, **options)

    moved = f"eigenstream_stream_last_update_timestamp_seconds{STREAM}"
    rows = {
        "Stream": [
            graph("Rows a second", "rowsps", {OF_STREAM: rate(f"stream_rows_total{STREAM}")}),
            graph("Updates", "ops", {OF_STREAM: rate(f"update_duration_seconds_count{STREAM}")}),
            graph(
                "Since the model moved",
                "s",
                {OF_STREAM: f"time() - ({moved} > 0)"},
            ),
        ],
        "Subspace": [
            gauge("Captured variance", "percentunit", "subspace_captured_variance_ratio").span(6),
            gauge("Reconstruction error", "short", "subspace_reconstruction_error").span(6),
            gauge("Basis drift", "sci", "subspace_basis_drift", log=True).span(6),
            gauge("Orthogonality defect", "sci", "subspace_orthogonality_defect", log=True).span(6),
        ],
        "Head": [
            gauge("Loss", "short", "head_loss"),
            gauge("Excited rank", "none", "head_excited_rank"),
            gauge("Smallest singular value", "sci", "head_smallest_singular_value", log=True),
        ],
    }
    streams = variable("stream", f"label_values(eigenstream_stream_rows_total{JOB}, stream)")
    return board("eigenstream: learning", "eigenstream-learning", rows, streams)


def dashboards():
    encoder = JSONEncoder(sort_keys=True, indent=1)
    return {
        f"{make.__name__}.json": encoder.encode(make().build()) + "\n"
        for make in (cluster, learning)
    }


if __name__ == "__main__":
    for name, text in dashboards().items():
        (FOLDER / name).write_text(text)
