"""The compose file's services as local processes, installed by the Dockerfile, under Prometheus."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch
import yaml

import eigenstream as es
from eigenstream.launch.demo import digit_rows
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.server.hub import Hub
from tests import truth
from tests.processes import free_port, until

pytestmark = pytest.mark.timeout(1200)
fetch = build_opener(ProxyHandler({})).open
DOCKERFILE = Path("docker/Dockerfile").read_text().replace("\\\n", "")
OUTCOMES = Hub().status(pb.StatusRequest(protocol=PROTOCOL)).pushes
HUGE_ROW = """
import os, torch, eigenstream as es

model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity())
servers = os.environ["EIGENSTREAM_SERVER"]
for worker, scale in {"sound": 1, "huge": 1e30}.items():
    (rows := torch.randn(500, 16))[7] *= scale
    with es.attach(model, "*", 4, server=servers, job="blown", worker=worker):
        model(rows)
"""


def install(folder):
    """The Dockerfile's steps that install, on the files that .dockerignore lets through.

    torch is gigabytes, so it is linked from this environment, and pip finds it there.
    """
    for kept in re.findall(r"^!(.+)", Path(".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if Path(kept).is_dir() else shutil.copy)(kept, folder / kept)
    assert f"torch=={torch.__version__.split('+')[0]}\n" in DOCKERFILE  # or pip would replace it
    ours = Path(torch.__file__).parents[1]
    (theirs := folder / "venv" / ours.relative_to(sys.prefix)).mkdir(parents=True)
    for name in ("torch", "functorch", "triton", "nvidia", "cuda"):
        for path in ours.glob(f"{name}*"):
            (theirs / path.name).symlink_to(path)
    arguments = {"DEVICE": "cpu", "CPU_INDEX": "", "VENV": str(folder / "venv")}
    arguments["PIP_COMPILE"] = "0"  # most of what is installed is never imported
    for step in re.findall(r"^RUN (.+pip.+)", DOCKERFILE, re.MULTILINE):
        subprocess.run(["sh", "-c", step], cwd=folder, env=os.environ | arguments, check=True)
    return folder / "venv" / "bin"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    programs, root = install(tmp_path_factory.mktemp("build")), tmp_path_factory.mktemp("root")
    addresses, web = defaultdict(lambda: f"127.0.0.1:{free_port()}"), f"127.0.0.1:{free_port()}"
    services = yaml.safe_load(Path("docker/compose.yaml").read_text())["services"]

    def local(text, service=""):
        """What containers would keep apart: addresses and folders."""
        text = re.sub(r"(0\.0\.0\.0|127\.0\.0\.1)(?=:775[01]\b)", service, text)
        text = re.sub(r"server(-1)?:775[01]", lambda match: addresses[match[0]], text)
        text = text.replace("/var/lib/eigenstream", str(root / service))
        return text.replace("/etc/eigenstream", str(root))

    def launch(service, command=None):
        given = services[service].get("environment", {})
        environment = {name: local(value) for name, value in given.items()}
        environment["PATH"] = f"{programs}:/usr/bin:/bin"
        words = [local(word, service) for word in command or services[service]["command"]]
        return subprocess.Popen(words, env=environment, cwd=root)

    with ExitStack() as stack:

        def keep(process):
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        assert launch("token").wait() == 0
        servers = {name: keep(launch(name)) for name in ("server", "server-1")}
        health = json.loads(re.search(r"^HEALTHCHECK .* CMD (.+)", DOCKERFILE, re.MULTILINE)[1])
        until(lambda: all(launch(name, health).wait() == 0 for name in servers))
        workers = [keep(launch("worker")) for _ in range(3)]
        assert launch("worker", health).wait() == 0

        folder = shutil.copytree("deploy/prometheus", root / "prometheus")
        settings = local((folder / "prometheus.yml").read_text())
        (folder / "prometheus.yml").write_text(settings.replace("interval: 5s", "interval: 2s"))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        keep(subprocess.Popen(["prometheus", *flags, f"--web.listen-address={web}"], cwd=folder))

        def query(expression):
            try:
                with fetch(
                    f"http://{web}/api/v1/query?{urlencode({'query': expression})}"
                ) as reply:
                    return json.load(reply)["data"]["result"]
            except URLError as error:
                if getattr(error, "code", 503) == 503:  # still starting
                    return []
                raise

        # Each worker has a slot on both servers for its subspaces, and on one for its head.
        until(lambda: len(query("rate(eigenstream_worker_rows_total[20s]) > 0")) == 9, 120)
        until(lambda: len(query("rate(eigenstream_update_duration_seconds_count[1m]) > 0")) == 3)
        until(lambda: query("eigenstream_head_loss"))
        yield SimpleNamespace(
            root=root,
            addresses=addresses,
            servers=servers,
            workers=workers,
            query=query,
            launch=launch,
        )


def board(name):
    text = Path(f"deploy/grafana/dashboards/{name}.json").read_text()
    text = text.replace("$__rate_interval", "1m").replace("$job", "digits-.*")
    return json.loads(text.replace("$stream", ".*"))


def targets(name):
    """Each query of a dashboard, with its panel."""
    return [(panel, each) for panel in board(name)["panels"] for each in panel.get("targets", [])]


def figures(cluster):
    """What the figures at the top show. A query over a range would show old values too."""
    stats = [
        (panel["title"], each) for panel, each in targets("cluster") if panel["type"] == "stat"
    ]
    assert all(each["instant"] for _, each in stats)
    found = {title: cluster.query(each["expr"]) for title, each in stats}
    return {title: float(series["value"][1]) for title in found for series in found[title]}


def firing(cluster, alert):
    found = cluster.query(f'ALERTS{{alertstate="firing", alertname="Eigenstream{alert}"}}')
    return [series["metric"] for series in found]


def test_the_workers_learn_subspaces_and_a_head(cluster):
    rows, labels = digit_rows()

    def exported(job):
        command = ["eigenstream", "export", "--job", job, "--out", job]
        assert cluster.launch("worker", command).wait() == 0
        return es.load(cluster.root / job)

    subspaces, (head,) = exported("digits-subspaces"), exported("digits-head").values()
    assert truth.excess(subspaces["pixels"].components, rows) < 0.01
    assert truth.excess(subspaces["squashed"].components, np.tanh(rows)) < 0.01
    centred = torch.from_numpy(rows.reshape(81, -1, 256)[40])
    assert (head.predict(centred).numpy() == labels[: len(centred)]).mean() > 0.9


def test_the_metrics_pass_lint(cluster):
    with fetch(f"http://{cluster.addresses['server:7751']}/metrics") as reply:
        subprocess.run(["promtool", "check", "metrics"], input=reply.read(), check=True)


def series_wanted(expression):
    if re.match(r"(time\(\) - )?(sum|min|max|count)\(", expression):
        return 1
    kinds = {
        "pushes": len(OUTCOMES),
        "worker_": 6,
        "cache_": 6,
        "subspace_": 2,
        "head_": 1,
        "stream_": 3,
        "update_": 3,
    }
    return next((n for kind, n in kinds.items() if f"eigenstream_{kind}" in expression), 2)


@pytest.mark.parametrize("name", ["cluster", "learning"])
def test_every_panel_gets_its_series(cluster, name):
    assert len(targets(name)) >= 10
    for _, target in targets(name):
        found = cluster.query(target["expr"])
        assert len(found) == series_wanted(target["expr"]), target["expr"]
        for series in found:
            assert series["value"][1] != "NaN", target["expr"]
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series["metric"].keys()
    for variable in board(name)["templating"]["list"]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        values = {series["metric"][label] for series in cluster.query(selector)}
        assert len(values) == {"job_name": 2, "stream": 3}[label]


def test_a_worker_on_two_servers_counts_once(cluster):
    assert cluster.query("sum(eigenstream_live_workers)")[0]["value"][1] == "9"
    shown = figures(cluster)
    assert (shown["Live workers"], shown["Silent workers"], shown["Servers down"]) == (6, 0, 0)
    (shares,) = [each for panel, each in targets("cluster") if "weight" in panel["title"]]
    for job in cluster.query(f"sum by (job_name) ({shares['expr']})"):
        assert float(job["value"][1]) == pytest.approx(1)


def test_alerts_watch_real_series_and_are_quiet(cluster):
    (group,) = yaml.safe_load(Path("deploy/prometheus/alerts.yml").read_text())["groups"]
    for rule in group["rules"]:
        watched = rule["expr"].rsplit(maxsplit=2)[0]  # without the threshold
        wanted = (
            0 if "outlier" in watched else 2 if "outcome" in watched else series_wanted(watched)
        )
        assert len(cluster.query(watched)) == wanted, watched
        assert not cluster.query(rule["expr"])


def test_a_stopped_worker_is_named_once(cluster):
    cluster.workers[0].kill()

    def stale():
        return [a for a in firing(cluster, "WorkerStale") if a["job_name"] == "digits-subspaces"]

    (alert,) = until(stale, 90)
    (oldest,) = cluster.query('topk(1, eigenstream_cache_age_rows{job_name="digits-subspaces"})')
    assert oldest["metric"]["worker"] == alert["worker"]
    assert float(oldest["value"][1]) > 20_000
    shown = figures(cluster)
    assert (shown["Live workers"], shown["Silent workers"]) == (4, 2)


def test_a_worker_with_a_huge_row_is_named_once_even_after_it_has_left(cluster):
    assert cluster.launch("worker", ["python", "-c", HUGE_ROW]).wait() == 0
    until(lambda: len(cluster.query("eigenstream_worker_outlier")) == 2)  # one on each server
    (alert,) = until(lambda: firing(cluster, "WorkerOutlier"))
    assert (alert["job_name"], alert["worker"]) == ("blown", "huge")


def test_a_dead_server_leaves_no_data_in_any_panel(cluster):
    def panels():
        every = [*targets("cluster"), *targets("learning")]
        return [(p["title"], s["metric"]) for p, each in every for s in cluster.query(each["expr"])]

    cluster.servers["server-1"].kill()
    until(lambda: figures(cluster)["Servers down"] == 1)
    left = {labels["instance"] for _, labels in panels() if "instance" in labels}
    assert left == {cluster.addresses["server:7751"]}
    cluster.servers["server"].kill()
    until(lambda: figures(cluster)["Servers down"] == 2)
    assert {title for title, _ in panels()} == {"Servers down", "Alerts firing"}
