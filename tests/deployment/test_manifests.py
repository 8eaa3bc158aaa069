"""Each file under docker/ and deploy/, checked by the tool that would read it."""

import json
import os
import runpy
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import yaml

import eigenstream as es
from eigenstream.launch.hosting import self_signed
from tests import truth
from tests.processes import free_port, run, until


def output(*command):
    return run(*command, command=[]).succeeded().out


def test_prometheus_configuration_and_rules():
    output("promtool", "check", "config", "deploy/prometheus/prometheus.yml")
    output("promtool", "test", "rules", "deploy/prometheus/alerts.test.yml")


def test_every_alert_has_its_advice():
    rules = yaml.safe_load(Path("deploy/prometheus/alerts.yml").read_text())["groups"][0]["rules"]
    assert all(rule["alert"] in Path("docs/monitoring.md").read_text() for rule in rules)


def test_the_dashboards_are_those_that_their_source_gives():
    for name, text in runpy.run_path("deploy/grafana/generate.py")["dashboards"]().items():
        assert Path("deploy/grafana/dashboards", name).read_text() == text


def test_dockerfile():
    output("hadolint", "docker/Dockerfile")


@pytest.mark.parametrize("more", [[], ["-f", "docker/compose.gpu.yaml"]])
def test_compose_publishes_on_loopback_and_lets_workers_scale(more):
    found = output(
        "docker-compose", "-f", "docker/compose.yaml", *more, "config", "--format", "json"
    )
    services = json.loads(found)["services"]
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", [])} == {
        "127.0.0.1"
    }
    assert not {"ports", "container_name"} & services["worker"].keys()
    assert ("nvidia" in json.dumps(services["worker"])) == bool(more)


@pytest.fixture
def kubectl(tmp_path):
    """A real API server, on a real etcd."""
    cert, key = self_signed("localhost")
    token, (client, peer, port) = secrets.token_hex(), (free_port() for _ in range(3))
    for name, content in {
        "crt": cert,
        "key": key,
        "tokens": f"{token},admin,1,system:masters".encode(),
    }.items():
        (tmp_path / name).write_bytes(content)
    etcd = f"http://127.0.0.1:{client}"
    commands = [
        f"etcd --data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}"
        f" --listen-peer-urls=http://127.0.0.1:{peer}",
        f"kube-apiserver --etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port}"
        " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none"
        " --tls-cert-file=crt --tls-private-key-file=key --token-auth-file=tokens"
        " --service-account-key-file=crt --service-account-signing-key-file=key"
        " --service-account-issuer=https://localhost --service-cluster-ip-range=10.96.0.0/24",
    ]
    flags = [
        f"--server=https://127.0.0.1:{port}",
        f"--token={token}",
        "--tls-server-name=localhost",
    ]
    flags += [f"--certificate-authority={tmp_path}/crt", f"--cache-dir={tmp_path}/cache"]
    with ExitStack() as stack:
        for command in commands:
            process = subprocess.Popen(command.split(), cwd=tmp_path, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)

        def call(*arguments):
            return run(*flags, *arguments, command=["kubectl"], KUBECONFIG=os.devnull)

        until(lambda: call("get", "namespace", "default").code == 0)
        yield call


def test_kubernetes_accepts_the_manifests(kubectl, tmp_path):
    folder = shutil.copytree("deploy/kubernetes", tmp_path / "manifests")
    (folder / "secrets").mkdir(exist_ok=True)
    for name in ("token", "tls.crt", "tls.key"):
        (folder / "secrets" / name).write_text("placeholder")
    kubectl(
        "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"
    ).succeeded()
    dry_run = "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-k", folder
    assert len(kubectl(*dry_run).succeeded().out.splitlines()) == 6

    server = folder / "server.yaml"
    server.write_text(server.read_text().replace("readinessProbe", "readynessProbe"))
    assert "readynessProbe" in kubectl(*dry_run).err


def test_the_slurm_script_fits_on_one_node(tmp_path):
    """With stand-ins for Slurm's two commands, and the real torchrun."""
    for name, script in {"scontrol": "echo 127.0.0.1", "srun": 'shift; exec "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    np.save(rows := tmp_path / "two words.npy", truth.decaying_rows(3000, 20))
    slurm = {
        "JOB_NODELIST": "",
        "JOB_NUM_NODES": "1",
        "JOB_ID": str(free_port()),
        "CPUS_PER_TASK": "1",
    }
    environment = {f"SLURM_{name}": value for name, value in slurm.items()}
    environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PET_LOCAL_ADDR": "127.0.0.1"}
    script = ["bash", "deploy/slurm/fit.sbatch"]
    run(rows, "--rank", 2, "--out", tmp_path / "out", command=script, **environment).succeeded()
    assert es.load(tmp_path / "out")["data"].count == 3000
