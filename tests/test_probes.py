"""`es.probe`: its targets, its refusals, its state and its server."""

import gc
import io
import logging
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge, RidgeClassifier
from torch import nn

import eigenstream as es
from tests import truth
from tests.architectures import padded, tiny
from tests.models import Masked, hooks_on
from tests.probing import LENGTHS, RIDGE, alone, assert_is_ridge, pooled, texts

pytestmark = pytest.mark.usefixtures("no_gradients")
ROWS = truth.decaying_rows(60, 5)
LABELS = torch.arange(60) % 3


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4))


def probed(model, layer, rows, labels, sample_weight=None, **options):
    with es.probe(model, layer, **{"ridge": RIDGE} | options) as probes:
        with probes.targets(labels, sample_weight):
            model(rows)
        (head,) = probes.result().values()
    return head


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
@pytest.mark.parametrize("pool", ["mean", "first", "last"])
def test_a_label_for_each_sequence(pool, left):
    model, samples, labels = tiny("llama"), texts(LENGTHS * 4), list("abc" * 8)
    with es.probe(model, "layers.*", pool, ridge=RIDGE, skip_first=1) as probes:
        for own in (slice(start, start + 6) for start in range(0, 24, 6)):  # some go untraced
            with probes.targets(labels[own]):
                model(**padded(samples[own], left, junk=True))
    assert hooks_on(model) == 0
    for name, head in probes.result().items():
        rows = pooled([rows[1:] for rows in alone(model, name, samples)], pool)
        assert_is_ridge(head, rows, labels)


def test_a_label_for_each_token():
    model, samples = tiny("gpt2", "AutoModelForCausalLM"), texts()
    batch = padded(samples, junk=True)
    real, labels = batch["attention_mask"].bool(), torch.randint(3, (6, 6))
    labels[0, 2], labels[~real] = -100, 7  # the padding's label is no class
    layer = es.Layer("h.1.attn.c_attn", parts=(None, "k", None), head_width=8)
    with es.probe(model, ["h.0", layer], ridge=RIDGE, skip_tokens=[5]) as probes:
        with probes.targets(labels):
            model(**batch)
        result = probes.result()
    kept = ((labels != -100) & (batch["input_ids"] != 5))[real]
    block, fused = (
        torch.cat(alone(model, f"transformer.{name}", samples))[kept]
        for name in ("h.0", "h.1.attn.c_attn")
    )
    assert_is_ridge(result["transformer.h.0"], block, labels[real][kept])
    assert_is_ridge(result["transformer.h.1.attn.c_attn.k.1"], fused[:, 24:32], labels[real][kept])
    assert set(probes.counts.values()) == {len(block)}


WORDS = np.array(["no", "yes", "perhaps"])[LABELS]
SEVERAL = truth.decaying_rows(60, 5, seed=1)  # as many outputs as the input has channels


@pytest.mark.parametrize(
    ("given", "task", "meant"),
    [
        (LABELS.tolist(), "auto", LABELS),
        (LABELS[:, None], "auto", LABELS),
        (LABELS == 1, "auto", (LABELS == 1).long()),
        (WORDS, "auto", WORDS),
        (WORDS.astype(object), "auto", WORDS),
        (LABELS.float(), "auto", LABELS.float()),
        (LABELS.bfloat16(), "classify", LABELS),
        (LABELS, "regress", LABELS.float()),
        (SEVERAL, "auto", SEVERAL),
        (SEVERAL > 0.5, "multi-label", (SEVERAL > 0.5).float()),
    ],
)
def test_kinds_of_target(given, task, meant):
    head = probed(mlp(), "1", ROWS, given, task=task)
    assert head.multilabel == (task == "multi-label")
    assert_is_ridge(head, mlp()[:2](ROWS), meant)


@pytest.mark.parametrize("labels", [WORDS.tolist(), LABELS.double().tolist()])
def test_minus_100_is_skipped_among_strings_and_floats(labels):
    head = probed(mlp(), "1", ROWS, [-100, *labels[1:]])
    assert_is_ridge(head, mlp()[:2](ROWS[1:]), labels[1:])


@pytest.mark.parametrize(
    ("labels", "options", "cause"),
    [
        (LABELS[:-1], {}, r"shape \(59,\) do not fit the batch.* 60 samples"),
        (SEVERAL > 0.5, {}, "need task='multi-label'"),
        (SEVERAL, {"task": "multi-label"}, "each 0 or 1"),
        (SEVERAL[:, 0], {"task": "classify"}, "fractions need task='regress'"),
        (SEVERAL.log(), {}, "target is NaN"),
        (WORDS, {"task": "regress"}, "cannot take"),
        (["a", 1] * 30, {}, "mix strings"),
        (["a", None] * 30, {}, "mix strings"),
        ([[1], [1, 2]] * 30, {}, "differ in length"),
        (3, {}, "an axis of samples"),
        (LABELS, {"sample_weight": -torch.arange(60)}, "weight of row 1 is negative"),
        (LABELS, {"sample_weight": [1, 2]}, r"sample_weight has shape \(2,\)"),
        (SEVERAL, {"class_weight": "balanced"}, "class_weight needs one class label"),
        (LABELS, {"pool": "max"}, "pool must be one of"),
        (LABELS, {"subspace": {"2": None}}, "none for '1'"),
    ],
)
def test_bad_input_is_refused_by_name(labels, options, cause):
    with pytest.raises(ValueError, match=cause):
        probed(mlp(), "1", ROWS, labels, **options)


@pytest.mark.parametrize("shape", [(20,), (20, 3)], ids=["by sample", "by position"])
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 5}], ids=str)
def test_weights(shape, class_weight):
    weights, labels = torch.rand(shape) + 0.1, (torch.arange(60) % 7).clamp_max(2)
    each = weights.reshape(20, -1).expand(20, 3).flatten().numpy()
    rows = ROWS.view(20, 3, 5)
    head = probed(mlp(), "1", rows, labels.view(20, 3), weights, class_weight=class_weight)
    peer = RidgeClassifier(RIDGE, class_weight=class_weight)
    peer.fit(mlp()[:2](ROWS).double().numpy(), labels.numpy(), each)
    np.testing.assert_allclose(2 * head.weight, peer.coef_, atol=1e-4)  # its scores run from −1


def test_a_forwards_rows_are_all_of_one_age():
    model = mlp()
    with es.probe(model, "1", ridge=RIDGE, half_life=30) as probes:
        for rows, targets in zip(ROWS.split(30), SEVERAL.split(30), strict=True):
            with probes.targets(targets):
                model(rows)
    peer = Ridge(RIDGE).fit(model[:2](ROWS).double(), SEVERAL, np.repeat([0.5, 1], 30))
    np.testing.assert_allclose(probes.result()["1"].weight, peer.coef_, atol=1e-4)


@pytest.mark.parametrize("on_server", [False, True])
def test_the_score_is_that_of_new_rows(on_server, served):
    """There are few rows for their width, so a head does far better on its own."""
    rows, labels = map(torch.from_numpy, truth.blobs(2300, 100, 3, noise=3))
    own, new = torch.randperm(2300, generator=torch.Generator().manual_seed(0)).split([300, 2000])
    server = {"server": served[1], "job": "scored"} if on_server else {}
    head = probed(Masked(), "layer", rows[own], labels[own], **server)
    on_own, on_new = ((head.predict(rows[x]) == labels[x]).double().mean() for x in (own, new))
    assert abs(head.validation_score - on_new) < 0.07 < on_own - on_new - 0.07
    assert head.majority_share == pytest.approx(int(labels[own].bincount().max()) / 300, abs=0.01)


def test_a_single_class_is_refused_and_more_may_follow():
    model, (first, rest) = mlp(), LABELS.argsort().split([20, 40])
    with es.probe(model, "1", ridge=RIDGE) as probes:
        with probes.targets(LABELS[first]):
            model(ROWS[first])
        with pytest.raises(ValueError, match="one class"):
            probes.result()
        with probes.targets(LABELS[rest]):
            model(ROWS[rest])
    assert_is_ridge(probes.result()["1"], model[:2](ROWS), LABELS)


def test_what_is_kept_does_not_grow_with_the_tokens():
    def held():
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        return sum(each.nbytes for each in tensors)

    model, sizes = mlp(), []
    with es.probe(model, "*") as probes:
        for forwards in (2, 18):
            for _ in range(forwards):
                with probes.targets(torch.randint(3, (8, 512))):
                    model(torch.randn(8, 512, 5))
            sizes.append(held())
    assert sizes[1] - sizes[0] < 4096  # bytes, and so less than one for each token of a forward


def test_a_refused_forward_loses_nothing_and_its_repeat_counts_once():
    model, samples = tiny("bert"), texts()
    batch, labels = padded(samples), torch.arange(6) % 2
    names = ["encoder.layer.0", "encoder.layer.1", "pooler"]
    with es.probe(model, names, ridge=RIDGE) as probes:
        with pytest.raises(ValueError, match="has no targets"):
            model(**batch)
        by_token = probes.targets(batch["input_ids"])  # the first two layers take these
        with pytest.raises(ValueError, match="'pooler': it has a row for each sample"), by_token:
            model(**batch)
        with pytest.raises(ValueError, match="pass pool="), probes.targets(labels):
            model(**batch)
        assert not any(probes.counts.values())
    with es.probe(model, names, "mean", ridge=RIDGE) as probes, probes.targets(labels):
        failing = model.pooler.register_forward_pre_hook(lambda *_: 1 / 0)
        with failing, pytest.raises(ZeroDivisionError):
            model(**batch)
        model(**batch)
        with pytest.raises(ValueError, match="have served one forward"):
            model(**batch)
    for name, head in probes.result().items():
        assert_is_ridge(head, pooled(alone(model, name, samples), "mean"), labels)


def test_a_later_layers_memory_may_refuse_what_an_earlier_one_took():
    model = mlp()
    with es.probe(model, "2", ridge=RIDGE) as probes, probes.targets(LABELS):
        model(ROWS)
    state = probes.state_dict()  # so that only the later layer knows its labels to be numbers
    with es.probe(model, ["0", "2"], ridge=RIDGE) as probes:
        probes.load_state_dict(state)
        with pytest.raises(ValueError, match=r"'2'.* mix strings"), probes.targets(WORDS):
            model(ROWS)
        with probes.targets(LABELS):
            model(ROWS)
    assert probes.counts == {"0": 60, "2": 120}
    assert_is_ridge(probes.result()["0"], model[0](ROWS), LABELS)


def test_rows_that_are_not_finite_are_dropped_and_counted(caplog):
    rows, real = ROWS.view(20, 3, 5).clone(), torch.tensor([1, 1, 0]).expand(20, 3)
    rows[:, 2], rows[0, 0, 1] = torch.nan, torch.inf  # only the second is a real position
    model, targets = Masked(), SEVERAL[:20]
    with es.probe(model, "layer", "mean", ridge=RIDGE) as probes, caplog.at_level(logging.WARNING):
        for own in (slice(0, 1), slice(1, 20), slice(0, 1)):
            with probes.targets(targets[own]):
                model(rows[own], real[own])
    assert probes.dropped == {"layer": 2}
    assert caplog.text.count("NaN or infinity") == 1
    assert_is_ridge(probes.result()["layer"], rows[1:, :2].mean(1), targets[1:])


def test_values_that_would_overflow_are_refused_before_any_layer_takes_them():
    model = mlp().double()
    model[2].weight *= 1e200
    with es.probe(model, ["0", "2"]) as probes, probes.targets(LABELS):
        with pytest.raises(ValueError, match="'2': it has a value beyond"):
            model(ROWS.double())
        assert probes.counts == {}


def test_targets_far_from_zero_keep_their_precision():
    targets = SEVERAL.double() + 1.7e9
    assert_is_ridge(probed(mlp(), "1", ROWS, targets), mlp()[:2](ROWS), targets)


def test_a_layer_that_is_changed_in_place_later_keeps_its_rows():
    model = nn.Sequential(mlp()[0], nn.ReLU(inplace=True))
    assert_is_ridge(probed(model, "0", ROWS, LABELS), model[0](ROWS), LABELS)


def test_codes_of_a_subspace_are_the_features():
    model = mlp()
    with es.attach(model, "1", 3) as tap:
        model(ROWS)
    bases, hidden = tap.result(), model[:2](ROWS)
    with es.probe(model, "1", ridge=RIDGE, subspace=bases) as probes, probes.targets(SEVERAL):
        model(ROWS)
    head, codes = probes.result()["1"], bases["1"].transform(hidden)
    assert_is_ridge(head, codes, SEVERAL)
    torch.testing.assert_close(
        head.predict(hidden), (codes @ head.weight.T.float() + head.bias).float()
    )
    with pytest.raises(ValueError, match="has width 4, and its subspace 6"):
        probed(model, "2", ROWS, LABELS, subspace={"2": bases["1"]})
    with pytest.raises(ValueError, match="another subspace"), es.probe(model, "1") as other:
        other.load_state_dict(probes.state_dict())


def test_a_state_goes_on_and_is_refused_where_it_does_not_belong():
    model, file = mlp(), io.BytesIO()
    with es.probe(model, "1", ridge=RIDGE) as probes:
        with probes.targets(LABELS + 5):
            model(ROWS)
        probes.clear()
        with probes.targets(WORDS[:30]):
            model(ROWS[:30])
    torch.save(probes.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    with es.probe(model, "1", ridge=RIDGE) as probes:
        probes.load_state_dict(state)
        with probes.targets(WORDS[30:]):
            model(ROWS[30:])
    assert_is_ridge(probes.result()["1"], model[:2](ROWS), WORDS)
    with es.probe(model, "1", "mean", ridge=RIDGE) as probes, probes.targets(WORDS):
        probes.load_state_dict(state)
        with pytest.raises(ValueError, match="other settings"):
            model(ROWS)
    with es.attach(model, "1", 2) as tap:
        with pytest.raises(ValueError, match="holds probes"):
            tap.load_state_dict(state)
        model(ROWS)
    with pytest.raises(ValueError, match="subspaces of attach"), es.probe(model, "1") as probes:
        probes.load_state_dict(tap.state_dict())


def test_workers_pool_their_classes_on_a_server(served):
    model, order = mlp(), LABELS.argsort()
    for own in order.split(30):
        probes = es.probe(model, "1", ridge=RIDGE, server=served[1], job="probes")
        with probes, probes.targets(LABELS[own]):
            model(ROWS[own])
    assert_is_ridge(probes.result()["1"], model[:2](ROWS), LABELS)


def test_each_thread_has_its_own_targets():
    model, together = mlp(), Barrier(2, timeout=30)

    def meet(*_):
        together.wait()

    def run(own):
        with probes.targets(LABELS[own]):
            model(ROWS[own])

    with es.probe(model, ["0", "2"], ridge=RIDGE) as probes, ThreadPoolExecutor(2) as threads:
        with probes.targets(LABELS), pytest.raises(ValueError, match="has no targets"):
            threads.submit(model, ROWS).result()
        with model[1].register_forward_pre_hook(meet):
            list(threads.map(run, [slice(0, 30), slice(30, 60)]))
    assert_is_ridge(probes.result()["2"], model(ROWS), LABELS)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_training_step_counts_once(reentrant):
    model, samples = tiny("llama", "AutoModelForCausalLM").train(), texts()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch, labels = padded(samples), torch.arange(6) % 2
    with es.probe(model, "layers.1.mlp", "last", ridge=RIDGE, training_only=True) as probes:
        model(**batch)  # an evaluation needs no targets
        with torch.enable_grad(), probes.targets(labels):
            model(**batch, labels=batch["input_ids"]).loss.backward()
    rows = pooled(alone(model, "model.layers.1.mlp", samples), "last")
    assert_is_ridge(probes.result()["model.layers.1.mlp"], rows, labels)


def test_autocast_and_inference_mode_leave_the_sums_precise():
    model, rows = mlp(), ROWS.view(20, 3, 5)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        head, seen = probed(model, "0", rows, SEVERAL[:20], pool="mean"), model[0](rows)
    assert seen.dtype == torch.bfloat16
    assert_is_ridge(head, seen.double().mean(1), SEVERAL[:20])


def test_a_class_weight_that_no_row_has_had_is_named(caplog):
    model = mlp()
    with es.probe(model, "1", ridge=RIDGE, class_weight={0: 0, 1: 2, 3: 5}) as probes:
        for labels, warned in [(LABELS, True), (LABELS + 1, False)]:
            caplog.clear()
            with probes.targets(labels):
                model(ROWS)
            probes.result()
            assert caplog.messages == ["class_weight names 3, which no row has had"] * warned
    with pytest.raises(ValueError, match="class_weight names '1', but labels are like 0"):
        probed(model, "1", ROWS, LABELS, class_weight={"1": 5})


@pytest.mark.parametrize("task", ["regress", "multi-label"])
def test_outputs_are_skipped_together_or_refused(task):
    targets = (ROWS[:, :2] > 0).double()
    targets[0, 1] = -100
    with pytest.raises(ValueError, match="only some of a target's outputs"):
        probed(mlp(), "1", ROWS, targets, task=task)
    targets[0] = -100
    head = probed(mlp(), "1", ROWS, targets, task=task)
    assert_is_ridge(head, mlp()[:2](ROWS)[1:], targets[1:])


@pytest.mark.parametrize("blank", [[-100] * 60, [-100.0] * 60, [[-100] * 2] * 60])
@pytest.mark.parametrize("labels", [LABELS, ROWS[:, 0], ROWS[:, :2], list("abc" * 20)])
def test_a_batch_with_no_targets_has_no_say_in_the_task(labels, blank):
    model = mlp()
    with es.probe(model, "1", ridge=RIDGE) as probes:
        for targets in (blank, labels, blank):
            with probes.targets(targets):
                model(ROWS)
    assert_is_ridge(probes.result()["1"], model[:2](ROWS), labels)


@pytest.mark.parametrize("junk", [float("nan"), -100, float("inf")])
def test_weights_that_no_row_takes_are_not_read(junk):
    model, rows, labels = mlp(), ROWS.view(20, 3, 5), LABELS.view(20, 3).clone()
    real, labels[0, 0] = torch.arange(3) <= torch.arange(20)[:, None] % 3, -100
    kept = real & (labels != -100)
    weights = (torch.rand(20, 3) + 0.1).where(kept, junk)
    with es.probe(model, "1", ridge=RIDGE) as probes:
        with pytest.raises(ValueError, match="weight of row 1 is"), probes.targets(labels, weights):
            model(rows)
        with probes.targets(labels, weights), probes.masked(real):
            model(rows)
    peer = RidgeClassifier(RIDGE).fit(model[:2](rows)[kept].double(), labels[kept], weights[kept])
    np.testing.assert_allclose(2 * probes.result()["1"].weight, peer.coef_, atol=1e-3)
