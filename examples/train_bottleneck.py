"""Train a classifier of handwritten digits through a bottleneck that follows its activations.

torchrun --standalone --nproc-per-node 2 examples/train_bottleneck.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import eigenstream as es

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
digits = load_digits()
pixels, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)

body = nn.Sequential(nn.Linear(64, 128), nn.ReLU())
bottleneck = es.Projection.live(width=128, rank=16)
model = nn.parallel.DistributedDataParallel(nn.Sequential(body, bottleneck, nn.Linear(16, 10)))
optimiser = torch.optim.Adam(model.parameters(), 3e-3)

for _ in range(400):
    batch = torch.randint(1400, (64,))
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(pixels[batch]), labels[batch]).backward()
    optimiser.step()
    bottleneck.sync()  # every replica takes the same new basis

with torch.no_grad():
    accuracy = (model.module.eval()(pixels[1400:]).argmax(1) == labels[1400:]).float().mean()
    hidden = body(pixels[1400:])
    kept = bottleneck(hidden).var(0).sum() / hidden.var(0).sum()
if dist.get_rank() == 0:
    print(f"test accuracy {accuracy:.1%}; the bottleneck keeps {kept:.1%} of the variance")
dist.destroy_process_group()
