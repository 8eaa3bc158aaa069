"""Whole scripts of live workers, and checks of what their job then holds."""

import io
from contextlib import closing, contextmanager

import torch

import eigenstream as es
from eigenstream.server.checkpoints import Checkpoints
from tests import truth
from tests.messages import exported
from tests.models import Masked, assert_is_pca
from tests.processes import hosted, status_of

ROWS = truth.decaying_rows(8000, 24)
LABELS = ROWS[:, :3].argmax(1)


def run(address, rows, batch=500, *, state=None, crash=False, model=None, **options):
    """One worker's whole script. One that crashes has pushed its rows, but does not finish."""
    model = model or Masked()
    options = {"layers": "layer", "rank": 2, "server": address, "job": address and "job"} | options
    tap = es.attach(model, **options)
    if state:
        tap.load_state_dict(state)
    for part in rows.split(batch):
        model(part)
    if crash:
        tap.result()
    tap.close(flush=not crash)
    return tap


def saved(tap):
    torch.save(tap.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def workers_of(hub):
    return {worker.name: worker for worker in status_of(hub).jobs[0].workers}


def assert_holds(hub, rows, lacking=""):
    result = exported(hub)
    assert_is_pca(result["layer"], rows)
    assert result.lacking == lacking
    assert status_of(hub).jobs[0].streams[0].rows == len(rows)


@contextmanager
def stored_server(folder, address="127.0.0.1:0"):
    with closing(Checkpoints(folder)) as state, hosted(address=address, checkpoints=state) as both:
        yield both


# Reruns


def probed(address, rows, labels, **options):
    with es.probe(model := Masked(), "layer", server=address, job="job", **options) as probes:
        for part, own in zip(rows.split(500), labels.split(500), strict=True):
            with probes.targets(own):
                model(part)
    return probes
