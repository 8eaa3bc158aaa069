"""A live job knows a rerun and a model from another device, at no wait in a hook."""

import torch
from torch import nn

import eigenstream as es
from tests import truth
from tests.cuda.test_waits import draining_waits
from tests.standin import counts


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(40, 200)

    def forward(self, rows, attention_mask):
        return self.layer(rows)


def test_a_rerun_on_a_card_counts_once(served):
    rows = truth.decaying_rows(8 * 1024, 40).view(8, 4, 256, 40)
    masks = torch.arange(256) < torch.randint(100, 256, (8, 4, 1))
    for device in ("cpu", "cuda"):
        model, batches = Network().to(device), zip(rows.to(device), masks.to(device), strict=True)
        with es.attach(model, "layer", 4, server=served[1], job="job") as tap:
            for index, (batch, mask) in enumerate(batches):
                if index == 4:
                    counts.reset()
                model(batch, attention_mask=mask)
            assert [line for line in draining_waits() if "trail" in line or "weights" in line] == []
        assert tap.result()["layer"].count == masks.sum()
