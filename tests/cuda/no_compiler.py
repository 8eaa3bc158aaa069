"""Run with no C compiler, by `test_commands.py`. It prints eigenstream's warnings as JSON."""

import json
import logging
from logging.handlers import BufferingHandler

import numpy as np
import torch

import eigenstream as es
from tests import truth


def main():
    logging.getLogger("eigenstream").addHandler(heard := BufferingHandler(1000))
    rows, (features, labels) = truth.decaying_rows(6000, 200), truth.blobs(500, 20, 4)
    for index in range(min(torch.cuda.device_count(), 2)):
        pca = es.PCA(4, method="sketch").fit(rows.cuda(index))
        assert truth.excess(pca.components_.cpu(), rows) < 5e-4
    probe = es.MemoryClassifier(ridge=1.0).fit(torch.tensor(features).cuda(), labels)
    weight = truth.ridge(features, np.eye(4)[labels], 1)[0]
    np.testing.assert_allclose(probe.coef_.cpu(), weight, atol=1e-9)
    print(json.dumps([r.getMessage() for r in heard.buffer if r.levelno >= logging.WARNING]))


if __name__ == "__main__":
    main()
