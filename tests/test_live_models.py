"""A live job takes rows from one model, unless it follows training."""

import copy

import pytest
import torch
from torch import nn

import eigenstream as es
from eigenstream.core.errors import ConflictError, InputError
from tests.live_jobs import (
    LABELS,
    ROWS,
    run,
    saved,
    stored_server,
    workers_of,
)
from tests.messages import exported
from tests.models import assert_is_pca
from tests.processes import status_of, until


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 3))


def tuned(layer, dtype=torch.float32, by=1e-4):
    model = network()
    with torch.no_grad():
        model[layer].weight.add_(by * torch.randn_like(model[layer].weight))
    return model.to(dtype)


def run_network(address, model, part, **options):
    rows = ROWS.view(8, 1000, 24)[part].to(model[0].weight.dtype)
    return run(address, rows, model=model, layers="2", **options)


def test_another_model_is_refused_even_after_a_restart(tmp_path, caplog):
    with stored_server(tmp_path) as (hub, address):
        run_network(address, network(), 0)
    with stored_server(tmp_path) as (hub, address):
        others = tuned(0), tuned(2), tuned(0, torch.bfloat16, 1e-3), network()[:3].append(nn.Tanh())
        others[3][1] = nn.Sequential(nn.Linear(32, 32))
        for other in others:
            with pytest.raises(ConflictError, match="other weights, at or before '2'"):
                run_network(address, other, 1).result()
        assert "the last rows did not reach the server" in caplog.text
        same = [network().bfloat16(), network().half(), tuned(3, by=1), copy.deepcopy(network())]
        for part, model in enumerate(same, 1):
            result = run_network(address, model, part).result()
        assert (result["2"].count, result.lacking, len(workers_of(hub))) == (5000, "", 5)


def test_probes_of_another_model_are_refused(served):
    def probe(model):
        with es.probe(model, "2", server=served[1], job="job") as probes, probes.targets(LABELS):
            model(ROWS)
        return probes.result()

    probe(network())
    with pytest.raises(ConflictError, match="other weights"):
        probe(tuned(0))


def test_a_state_knows_its_model(served, caplog):
    state = saved(run_network(None, network(), 0))
    with pytest.raises(InputError, match="state has rows from a model with other weights"):
        run_network(served[1], tuned(0), 1, state=state)
    assert run_network(served[1], network(), 1, state=state).result()["2"].count == 2000
    assert "other weights" not in caplog.text
    run_network(None, tuned(0), 1, state=state)
    assert "other weights" in caplog.text


def test_a_fixed_models_finished_job_does_not_begin_to_train(served):
    run_network(served[1], model := network(), 0)
    with es.attach(model, "2", 2, server=served[1], job="job") as tap:
        model(ROWS[1000:2000]).square().mean().backward()
        tap.result()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model(ROWS[2000:3000])
    with pytest.raises(ConflictError, match="finished workers of a fixed model"):
        tap.result()
    assert_is_pca(exported(served[0])["2"], network()[:3](ROWS[:2000]).detach())


def test_a_job_with_a_half_life_takes_any_model(served):
    for part, model in enumerate([network(), tuned(0, by=1)]):
        result = run_network(served[1], model, part, half_life=1e4).result()
    assert result["2"].count == 2000


@pytest.mark.parametrize("counted", [True, False], ids=["an optimiser", "through .data"])
def test_a_job_takes_any_model_once_its_own_is_seen_to_train(served, counted):
    first, second = network(), tuned(0, by=1)
    taps = [es.attach(model, "2", 2, server=served[1], job="job") for model in (first, second)]
    first(ROWS[:1000]).square().mean().backward()
    taps[0].result()
    second(ROWS[1000:2000])
    with pytest.raises(ConflictError):
        taps[1].result()
    if counted:
        torch.optim.SGD(first.parameters(), 0.1).step()
    else:
        first[0].weight.data -= first[0].weight.grad
        taps[0].result()
    until(lambda: status_of(served[0]).jobs[0].streams[0].rows == 2000)
    assert taps[1].result()["2"].count == 2000
