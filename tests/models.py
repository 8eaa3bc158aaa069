"""Small models with random weights, so that the tests download nothing."""

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import eigenstream as es
from tests import truth

WORDS = [f"w{number}" for number in range(50)]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Identity()

    def forward(self, rows, attention_mask=None):
        return self.layer(rows)


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_positions": 64, "n_embd": 24, "n_layer": 2, "n_head": 3}
    config = GPT2Config(vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes)
    return GPT2LMHeadModel(config).eval()


def save_gpt2(folder):
    gpt2().save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def tokens(*shape, seed=0):
    return torch.randint(50, shape, generator=torch.Generator().manual_seed(seed))


def recorded(module, run, on="output"):
    """What a module gives or takes while `run` runs, as rows."""
    seen = []
    handle = module.register_forward_hook(
        lambda _, args, out: seen.append(tree_leaves(out if on == "output" else args)[0].detach())
    )
    run()
    handle.remove()
    return torch.cat([tensor.flatten(0, -2) for tensor in seen])


def assert_is_pca(subspace, rows, tolerance=1e-4):
    assert subspace.count == len(rows)
    values, vectors = truth.pca(rows, len(subspace.components))
    np.testing.assert_allclose(subspace.explained_variance, values, rtol=tolerance)
    assert truth.distance(subspace.components, vectors) < 30 * tolerance


def hooks_on(model):
    methods = {"forward", "generate", "_get_stopping_criteria", "_get_input_segment"}
    hooks = [hook for module in model.modules() for hook in module._forward_hooks.values()]
    ours = sum(hook.__module__.startswith("eigenstream") for hook in hooks)
    return ours + sum(len(methods & vars(module).keys()) for module in model.modules())


def learned(model, layer, run, **options):
    """The one subspace, of rank 2, that a tap on this layer finds while `run` runs."""
    with es.attach(model, layer, 2, **options) as tap:
        run()
    (found,) = tap.result().values()
    return found
