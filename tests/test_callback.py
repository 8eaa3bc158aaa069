"""`SubspaceCallback` under a real `Trainer`. Run as a module, this is one rank of two."""

import itertools
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

import eigenstream as es
from eigenstream.core.subspace.figures import figures
from tests import truth
from tests.models import gpt2, tokens
from tests.processes import torchrun

LAYER, RANK = "transformer.h.1.mlp.act", 3
CHECKPOINTED = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
SAMPLES = [
    {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    for ids, mask in zip(tokens(48, 12), torch.arange(12) < 5 + tokens(48, 1) % 8, strict=True)
]


class Logger(TrainerCallback):
    def __init__(self):
        self.steps = defaultdict(dict)

    def on_log(self, args, state, control, logs, **_):
        self.steps[state.global_step] |= logs


class Recording(Trainer):
    """Keeps the layer's real rows in each training step's forward."""

    def __init__(self, folder, **options):
        options = {"max_steps": 6, "logging_steps": 2, "save_strategy": "no"} | options
        options |= {"per_device_train_batch_size": 4, "learning_rate": 0.02, "disable_tqdm": True}
        arguments = TrainingArguments(folder, report_to=[], use_cpu=True, **options)
        super().__init__(gpt2(), arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES[:8])
        self.rows = defaultdict(list)

    def compute_loss(self, model, inputs, *args, **options):
        def keep(_, __, output):
            if model.training:
                self.rows[self.state.global_step].append(output.detach()[mask])

        mask = inputs["attention_mask"] > 0
        with self.model.get_submodule(LAYER).register_forward_hook(keep):
            return super().compute_loss(model, inputs, *args, **options)


def expected(rows, earlier=None, rank=RANK):
    (variances, directions), total = truth.pca(rows, rank), np.trace(truth.covariance(rows))
    found = {"variance_kept": variances.sum() / total, "effective_rank": total / variances[0]}
    if earlier is not None:
        basis = truth.pca(earlier, rank)[1]
        kept = directions.T * variances @ directions
        found["drift"] = 1 - np.trace(basis @ kept @ basis.T) / np.trace(kept)
    return found


def assert_logged(logs, rows, steps):
    """Each log after the first of `steps` describes the rows since the one before."""
    earlier = None
    for start, stop in itertools.pairwise(steps):
        own = torch.cat([part for step in range(start, stop) for part in rows[step]])
        logged = {key.split("/")[0]: value for key, value in logs[stop].items() if LAYER in key}
        assert logged == pytest.approx(expected(own, earlier), rel=1e-3)
        earlier = own


def history(trainer):
    return {entry["step"]: entry for entry in trainer.state.log_history if "loss" in entry}


def hooked(model):
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}, [0, 2, 4, 6]),
        (CHECKPOINTED | {"gradient_checkpointing_kwargs": {"use_reentrant": False}}, [0, 2, 4, 6]),
        (CHECKPOINTED | {"gradient_checkpointing_kwargs": {"use_reentrant": True}}, [0, 2, 4, 6]),
        ({"logging_strategy": "epoch", "gradient_accumulation_steps": 4}, [0, 3, 6]),
    ],
)
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing.*` is deprecated")
def test_every_logger_gets_the_figures_of_the_steps_since_the_last_log(tmp_path, options, steps):
    trainer, loggers = Recording(tmp_path, **options), (Logger(), Logger())
    trainer.add_callback(loggers[0])
    es.SubspaceCallback(trainer, LAYER, RANK)
    trainer.add_callback(loggers[1])
    trainer.train()
    for logs in (history(trainer), *(logger.steps for logger in loggers)):
        assert_logged(logs, trainer.rows, steps)
    assert not trainer.model.get_submodule(LAYER)._forward_hooks


def test_training_and_its_console_are_as_without_it(tmp_path, capsys):
    (plain := Recording(tmp_path)).train()
    printed = capsys.readouterr().out.splitlines()
    with es.SubspaceCallback(trainer := Recording(tmp_path), "h.*", RANK, method="sketch"):
        trainer.train()
    assert capsys.readouterr().out.splitlines()[:3] == printed[:3]
    assert len(trainer.state.log_history) == len(plain.state.log_history)
    assert all(own.items() < history(trainer)[step].items() for step, own in history(plain).items())


def test_a_loss_that_is_logged_within_a_step_ends_no_span(tmp_path):
    class Logging(Recording):
        def training_step(self, *args):
            self.log({"loss": 0.0})
            return super().training_step(*args)

    with es.SubspaceCallback(trainer := Logging(tmp_path), LAYER, RANK):
        trainer.train()
    entries = [entry for entry in trainer.state.log_history if "learning_rate" in entry]
    assert_logged({entry["step"]: entry for entry in entries}, trainer.rows, [0, 2, 4, 6])


def test_steps_in_which_a_layer_never_ran_join_the_next_log(tmp_path):
    def from_the_third_step(_, __, output):
        return spare(output) if trainer.state.global_step >= 2 else output

    (trainer := Recording(tmp_path)).model.spare = spare = torch.nn.Identity()
    trainer.model.transformer.ln_f.register_forward_hook(from_the_third_step)
    with es.SubspaceCallback(trainer, ["spare", LAYER], RANK), pytest.warns(match="never ran"):
        trainer.train()
    assert_logged(history(trainer), trainer.rows, [0, 4, 6])


def test_a_resumed_run_starts_from_its_own_steps(tmp_path):
    first = Recording(tmp_path, save_strategy="steps", save_steps=3)
    with es.SubspaceCallback(first, LAYER, RANK):
        first.train()
    with es.SubspaceCallback(second := Recording(tmp_path), LAYER, RANK):
        second.train(str(tmp_path / "checkpoint-3"))
    assert_logged(history(second), first.rows, [0, 2])
    assert_logged(history(second), second.rows, [3, 4, 6])


def test_the_hooks_come_off_when_training_raises(tmp_path):
    class Failing(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 3:
                assert hooked(model)
                raise KeyboardInterrupt

    (trainer := Recording(tmp_path)).add_callback(Failing)
    with pytest.raises(KeyboardInterrupt), es.SubspaceCallback(trainer, LAYER, RANK) as callback:
        trainer.train()
    assert not hooked(trainer.model)
    assert callback not in trainer.callback_handler.callbacks
    assert callback.result[LAYER].count == len(torch.cat(trainer.rows[0] + trainer.rows[1]))


def test_a_sketch_gives_each_figure_truly_and_rows_that_do_not_vary_give_none():
    def sketched(rows):
        with es.attach(model := torch.nn.Identity(), "", 8, method="sketch") as tap:
            for batch in rows.split(256):
                model(batch)
        return tap.result()["model"]

    earlier = truth.decaying_rows(4000, 256)
    rows = truth.decaying_rows(4000, 256, seed=1) + earlier.roll(1, 1) / 2
    found = figures(sketched(rows), sketched(earlier))
    assert found == pytest.approx(expected(rows, earlier, 8), rel=0.01)
    assert figures(constant := sketched(torch.ones(20, 256)), sketched(rows)) == {}
    assert "drift" not in figures(sketched(rows), constant)


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(es.EigenstreamError, match="takes the Trainer first"):
        es.SubspaceCallback(LAYER, RANK)
    with pytest.raises(es.EigenstreamError, match="half_life= cannot be given"):
        es.SubspaceCallback(Recording(tmp_path), LAYER, RANK, half_life=100)


def test_the_package_lists_only_what_it_can_import_without_transformers():
    absent = "import sys; sys.modules.update(transformers=None, peft=None)"
    listed = "import eigenstream as es; assert 'SubspaceCallback' not in dir(es) + es.__all__"
    subprocess.run([sys.executable, "-c", f"{absent}; {listed}; es.export_lora"], check=True)


def test_ranks_pool_their_rows(tmp_path):
    torchrun(2, "-m", "tests.test_callback", tmp_path).succeeded()


if __name__ == "__main__":
    with es.SubspaceCallback(trainer := Recording(sys.argv[1], ddp_backend="gloo"), LAYER, RANK):
        groups = dist.get_pg_count()
        trainer.train()
    assert dist.get_pg_count() == groups + 1
    dist.all_gather_object(both := [None, None], trainer.rows)
    pooled = {step: both[0][step] + both[1][step] for step in range(6)}
    assert_logged(history(trainer), pooled, [0, 2, 4, 6])
    dist.destroy_process_group()
