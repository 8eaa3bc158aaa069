"""Choosing among a sequence's real tokens, and choosing a rank by variance."""

import peft
import pytest
import torch
from torch import nn

import eigenstream as es
from tests.architectures import tiny
from tests.batches import CROSS_KEYS, batch, check, outputs
from tests.models import Masked, assert_is_pca, hooks_on, learned

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.mark.parametrize("shown_by", ["position_ids", "a 4-D mask", "cu_seq_lens_q"])
@pytest.mark.parametrize("skipped", [1, 2])
def test_each_packed_document_has_its_first_tokens_skipped(shown_by, skipped):
    model, lengths = tiny("llama"), torch.tensor([17, 1, 29, 18])
    places = torch.cat([torch.arange(n) for n in lengths])[None]
    sees = torch.block_diag(*(torch.ones(n, n) for n in lengths)).tril().bool()
    given = {
        "position_ids": {"position_ids": places},
        "a 4-D mask": {"attention_mask": sees[None, None]},
        "cu_seq_lens_q": {"cu_seq_lens_q": nn.functional.pad(lengths.cumsum(0), (1, 0))},
    }[shown_by]
    ids, later = batch([65])[0], places >= skipped
    check(
        model, "layers.0", lambda: model(ids, use_cache=False, **given), later, skip_first=skipped
    )


def test_tokens_are_chosen_by_id_by_label_and_by_ones_own_mask_together():
    model, (ids, real) = tiny("llama", "AutoModelForCausalLM"), batch([30, 12, 25], left=True)
    labels, own = ids.masked_fill(ids % 3 == 0, -100), torch.arange(30).expand(3, -1) % 4 > 0
    options = {"skip_first": 1, "skip_tokens": [5, 7, 8], "loss_only": True}

    def run():
        model(ids, real.long(), labels=labels)

    with es.attach(model, "layers.1", 2, **options) as tap, tap.masked(own):
        run()
    chosen = (
        (real.cumsum(1) > 1) & (labels != -100) & own & ~torch.isin(ids, torch.tensor([5, 7, 8]))
    )
    rows = outputs(model, "model.layers.1", run)
    assert_is_pca(tap.result()["model.layers.1"], rows[chosen.flatten()])


def test_a_choice_that_the_arguments_cannot_show_is_refused_and_earlier_rows_stay():
    model, (ids, _) = tiny("llama", "AutoModelForCausalLM"), batch([9, 9])
    with es.attach(model, "norm", 2, loss_only=True) as tap:
        model(ids, labels=ids)
        with pytest.raises(ValueError, match=r"^'model.norm': loss_only needs a label"):
            model(ids)
    assert (tap.result()["model.norm"].count, hooks_on(model)) == (18, 0)
    with pytest.raises(ValueError, match="skip_tokens needs token ids"):
        learned(model, "norm", lambda: model(inputs_embeds=torch.ones(1, 3, 16)), skip_tokens=[1])


def test_ones_own_mask_must_say_which_of_two_like_sequences_it_is_for():
    model, (ids, real) = tiny("t5"), batch([6, 2, 4])
    with es.attach(model, [CROSS_KEYS, "decoder.block.0"], 2) as tap:
        with tap.masked(real, "target"):
            model(ids, decoder_input_ids=ids + 1)
        assert tap.counts == {CROSS_KEYS: 18, "decoder.block.0": 12}
        with tap.masked(real), pytest.raises(ValueError, match="both the source and the target"):
            model(ids, decoder_input_ids=ids + 1)


def test_a_pooled_row_stays_though_first_tokens_are_skipped():
    model, (ids, real) = tiny("bert"), batch([3, 9, 5, 2, 6])
    check(model, "pooler", lambda: model(ids, real.long()), real[:, 0], skip_first=1)


def test_skip_first_skips_the_first_real_token_after_a_prefix():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, (ids, real) = (
        peft.get_peft_model(tiny("llama", "AutoModelForCausalLM"), config),
        batch([3, 9]),
    )
    later = real & (torch.arange(9) > 0)
    check(model, "base_model.model.norm", lambda: model(ids, real.long()), later, skip_first=1)


def test_a_share_of_the_variance():
    rows = torch.randn(900, 600) * torch.arange(1, 601) ** -0.3
    shares = torch.linalg.eigvalsh(rows.double().T.cov()).flip(0).cumsum(0)
    needed = int((shares < 0.9 * shares[-1]).sum()) + 1
    for cap, rank in ((None, needed), (7, 7)):
        with es.attach(model := Masked(), "layer", 0.9, max_rank=cap) as tap:
            model(rows)
        assert len(tap.result()["layer"].components) == rank
    assert needed > 256
    with pytest.raises(ValueError, match="needs max_rank"), es.attach(model, "layer", 0.9):
        model(torch.ones(1, 5000))
    with pytest.raises(ValueError, match=r"not 2\.5"):
        es.attach(model, "layer", 2.5)


def test_workers_that_choose_other_rows_cannot_share_a_job(served):
    options, rows = {"server": served[1], "job": "job", "timeout": 5}, torch.randn(4, 9, 6)
    learned(model := Masked(), "layer", lambda: model(rows), skip_first=1, **options)
    with pytest.raises(es.EigenstreamError, match="skip_first"):
        learned(model, "layer", lambda: model(rows), **options)
