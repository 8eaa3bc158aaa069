"""`apply` follows how a result's rows were chosen."""

import peft
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import eigenstream as es
from tests.architectures import tiny
from tests.batches import batch
from tests.models import Masked

pytestmark = pytest.mark.usefixtures("no_gradients")


def test_apply_follows_how_the_rows_were_chosen(tmp_path):
    model, (ids, real) = tiny("llama"), batch([9, 9, 9])
    with es.attach(model, "norm", 2, skip_first=1, skip_tokens=[int(ids[0, 4])]) as tap:
        before = model(ids)[0]
    tap.result().save(tmp_path / "result")
    result, spared = es.load(tmp_path / "result"), (ids == ids[0, 4]) | (real.cumsum(1) == 1)
    rebuilt = result["norm"].inverse_transform(result["norm"].transform(before))
    with es.apply(model, result):
        torch.testing.assert_close(model(ids)[0], before.where(spared[..., None], rebuilt))
    with es.apply(model, result, skip_first=0, skip_tokens=()):
        torch.testing.assert_close(model(ids)[0], rebuilt)


@pytest.mark.parametrize("reentrant", [True, False])
def test_apply_gives_the_same_gradients_under_checkpointing_of_two_forwards(reentrant):
    class Checkpointed(Masked):
        def forward(self, rows, attention_mask, again):
            def block(rows):
                return self.layer(rows.sin()).tanh()

            return checkpoint(block, rows, use_reentrant=reentrant) if again else block(rows)

    model, rows = Checkpointed(), torch.randn(3, 9, 6)
    masks = [batch(lengths, left=True)[1] for lengths in ([3, 9, 5], [9, 2, 7])]
    with es.attach(model, "layer", 2, skip_first=1) as tap:
        model(rows, masks[0], False)
    gradients = []
    with es.apply(model, tap.result()), torch.enable_grad():
        for again in (False, True):
            own = rows.clone().requires_grad_()
            first, second = (model(own, real, again) for real in masks)
            (first + 2 * second).sum().backward()
            gradients.append(own.grad)
    torch.testing.assert_close(*gradients)


def test_a_peft_model_and_its_base_share_globs_and_results():
    base, (ids, _) = tiny("llama", "AutoModelForCausalLM"), batch([9, 9])
    tuned = peft.get_peft_model(tiny("llama", "AutoModelForCausalLM"), peft.LoraConfig())
    found = []
    for fitted, used in ((tuned, base), (base, tuned)):
        with es.attach(fitted, "layers.*.mlp", 2) as tap:
            before = fitted(input_ids=ids).logits
        with es.apply(used, tap.result(), rank={"layers.0.mlp": 1, "**": 2}):
            found.append(used(input_ids=ids).logits)
    torch.testing.assert_close(*found)
    assert not found[0].allclose(before)
