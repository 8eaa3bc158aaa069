"""The Kubernetes pods as local processes, with their manifests' own commands and environments."""

import os
import re
import secrets
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import yaml

import eigenstream as es
from eigenstream.launch.hosting import self_signed
from tests import truth
from tests.models import assert_is_pca
from tests.processes import free_port, until

pytestmark = pytest.mark.timeout(600)
POD_NAME = "statefulset.kubernetes.io/pod-name"


def manifest(name):
    return list(yaml.safe_load_all(Path(f"deploy/kubernetes/{name}.yaml").read_text()))


@pytest.fixture
def start(tmp_path):
    """Starts a workload's pod, with loopback for the cluster's addresses, and local folders."""
    cert, key = self_signed("localhost")
    for name, content in {"tls.crt": cert, "tls.key": key}.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "token").write_text(secrets.token_hex())
    addresses, pods = defaultdict(lambda: f"localhost:{free_port()}"), []
    *services, _ = manifest("server")
    behind = {s["metadata"]["name"]: s["spec"]["selector"][POD_NAME] for s in services}

    def start(name, pod="", program=("eigenstream",), **environment):
        places = {
            "0.0.0.0:7750": lambda _: addresses[pod],
            "0.0.0.0:7751": "127.0.0.1:0",
            r"(eigenstream[\w-]*):7750": lambda match: addresses[behind[match[1]]],
            "/var/lib/eigenstream": str(tmp_path / pod),
            "/(etc/eigenstream|data)": str(tmp_path),
        }

        def local(text):
            for pattern, replacement in places.items():
                text = re.sub(pattern, replacement, text)
            return text

        (container,) = manifest(name)[-1]["spec"]["template"]["spec"]["containers"]
        given = {each["name"]: local(each["value"]) for each in container.get("env", [])}
        assert container["command"][0] == "eigenstream"
        command = [*program, *map(local, container["command"][1:] + container["args"])]
        pods.append(subprocess.Popen(command, env=os.environ | given | environment))
        return pods[-1]

    yield start
    for pod in pods:
        pod.kill()
        pod.wait()


def test_the_live_workers_feed_both_servers(start, tmp_path):
    names = [f"eigenstream-{index}" for index in range(manifest("server")[-1]["spec"]["replicas"])]
    servers, worker = [start("server", pod=name) for name in names], start("live")
    until(lambda: all(any((tmp_path / name).glob("job-*/slot-*")) for name in names), 120)
    for pod in (worker, *servers):
        pod.terminate()
        assert pod.wait(60) == 0


def test_each_pod_of_a_fit_is_replaced_in_turn(start, tmp_path):
    (tmp_path / "rows").mkdir()
    np.save(tmp_path / "rows/rows.npy", rows := truth.decaying_rows(40_000, 100))
    (hold := tmp_path / "hold").touch()
    start("server", pod="eigenstream-0")
    held = [sys.executable, "-m", "tests.deployment.held"]

    def reading():
        """A new pod, once it has been given a shard."""
        sign = tmp_path / secrets.token_hex(4)
        pod = start("fit", program=held, HOLD=str(hold), SIGN=str(sign), OMP_NUM_THREADS="1")
        until(lambda: sign.exists() or pod.poll() is not None, 120)
        return pod

    pods = [reading(), reading()]
    for index in range(2):
        pods[index].kill()
        pods[index] = reading()
        assert [pod.poll() for pod in pods] == [None, None]
    hold.unlink()
    assert [pod.wait(120) for pod in pods] == [0, 0]
    assert_is_pca(es.load(tmp_path / "subspace.safetensors")["data"], rows, 1e-3)
    assert start("fit").wait(120) == 0  # one that is scheduled only after the end
