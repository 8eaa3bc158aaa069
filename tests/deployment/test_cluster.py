"""The compose file's services as local processes, installed by the Dockerfile, under Prometheus."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
import yaml

import eigenstream as es
from eigenstream.launch.demo import digit_rows
from tests import truth
from tests.processes import free_port, until

pytestmark = pytest.mark.timeout(1200)
fetch = build_opener(ProxyHandler({})).open
DOCKERFILE = Path("docker/Dockerfile").read_text().replace("\\\n", "")


def install(folder):
    """The build stage's steps, on the files that .dockerignore lets through."""
    for kept in re.findall(r"^!(.+)", Path(".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if Path(kept).is_dir() else shutil.copy)(kept, folder / kept)
    arguments = {"DEVICE": "cpu", "CPU_INDEX": "", "VENV": str(folder / "venv")}
    for step in re.findall(r"^RUN (.+)", DOCKERFILE.split("\nFROM ")[1], re.MULTILINE):
        subprocess.run(["sh", "-c", step], cwd=folder, env=os.environ | arguments, check=True)
    return folder / "venv" / "bin"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    programs, root = install(tmp_path_factory.mktemp("build")), tmp_path_factory.mktemp("root")
    grpc, metrics, web = (f"127.0.0.1:{free_port()}" for _ in range(3))
    services = yaml.safe_load(Path("docker/compose.yaml").read_text())["services"]

    def local(text):
        """What containers would keep apart: addresses and folders."""
        text = re.sub(r"[\w.]+:7751", metrics, re.sub(r"[\w.]+:7750", grpc, text))
        return re.sub(r"/(etc|var/lib)/eigenstream", str(root), text)

    def launch(service, command=None):
        given = services[service].get("environment", {})
        environment = {name: local(value) for name, value in given.items()}
        environment["PATH"] = f"{programs}:/usr/bin:/bin"
        return subprocess.Popen(
            map(local, command or services[service]["command"]), env=environment, cwd=root
        )

    with ExitStack() as stack:

        def keep(process):
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        assert launch("token").wait() == 0
        keep(launch("server"))
        health = json.loads(re.search(r"^HEALTHCHECK .* CMD (.+)", DOCKERFILE, re.MULTILINE)[1])
        until(lambda: launch("server", health).wait() == 0)
        workers = [keep(launch("worker")) for _ in range(3)]
        assert launch("worker", health).wait() == 0

        folder = shutil.copytree("deploy/prometheus", root / "prometheus")
        (folder / "prometheus.yml").write_text(local((folder / "prometheus.yml").read_text()))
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

        until(lambda: len(query("rate(eigenstream_worker_rows_total[20s]) > 0")) == 6, 120)
        until(lambda: query("eigenstream_head_loss"))
        yield SimpleNamespace(
            root=root, metrics=metrics, workers=workers, query=query, launch=launch
        )


def test_the_workers_learn_a_subspace_and_a_head(cluster):
    rows, labels = digit_rows()

    def exported(job):
        command = ["eigenstream", "export", "--job", job, "--out", job]
        assert cluster.launch("worker", command).wait() == 0
        return next(iter(es.load(cluster.root / job).values()))

    assert truth.excess(exported("demo-subspace").components, rows) < 0.01
    centred = torch.from_numpy(rows.reshape(81, -1, 256)[40])
    assert (exported("demo-head").predict(centred).numpy() == labels[: len(centred)]).mean() > 0.9


def test_the_metrics_pass_lint(cluster):
    with fetch(f"http://{cluster.metrics}/metrics") as reply:
        subprocess.run(["promtool", "check", "metrics"], input=reply.read(), check=True)


def series_wanted(expression):
    if re.match(r"(sum|max|count)\(", expression):
        return 1
    kinds = {
        "pushes": 4,
        "worker_": 6,
        "cache_": 6,
        "subspace_": 1,
        "head_": 1,
        "stream_": 2,
        "update_": 2,
        "received": 2,
    }
    return next((n for kind, n in kinds.items() if f"eigenstream_{kind}" in expression), 1)


@pytest.mark.parametrize("name", ["cluster", "learning"])
def test_every_panel_gets_its_series(cluster, name):
    text = Path(f"deploy/grafana/dashboards/{name}.json").read_text()
    board = json.loads(
        text.replace("$__rate_interval", "1m").replace("$job", "demo-.*").replace("$stream", ".*")
    )
    targets = [target for panel in board["panels"] for target in panel.get("targets", [])]
    assert len(targets) >= 10
    for target in targets:
        found = cluster.query(target["expr"])
        assert len(found) == series_wanted(target["expr"]), target["expr"]
        for series in found:
            assert series["value"][1] != "NaN", target["expr"]
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series["metric"].keys()
    for variable in board["templating"]["list"]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert len({series["metric"][label] for series in cluster.query(selector)}) == 2


def test_alerts_watch_real_series_and_a_stopped_worker_fires_its_own(cluster):
    for rule in yaml.safe_load(Path("deploy/prometheus/alerts.yml").read_text())["groups"][0][
        "rules"
    ]:
        watched = rule["expr"].rsplit(maxsplit=2)[0]  # without the threshold
        assert len(cluster.query(watched)) == (
            1 if "refused" in watched else series_wanted(watched)
        )
        assert not cluster.query(rule["expr"])
    cluster.workers[0].kill()
    firing = 'ALERTS{alertstate="firing", job_name="demo-subspace"}'
    (alert,) = until(lambda: cluster.query(firing), 90)
    assert alert["metric"]["alertname"] == "EigenstreamWorkerStale"
    (oldest,) = cluster.query('topk(1, eigenstream_cache_age_rows{job_name="demo-subspace"})')
    assert oldest["metric"]["worker"] == alert["metric"]["worker"]
    assert float(oldest["value"][1]) > 50_000
