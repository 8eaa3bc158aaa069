"""Run by `make test-image` inside the image, with no network. Its argument is the image's CMD."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import eigenstream as es
from tests import models, truth

SERVER = "127.0.0.1:7750"


def eigenstream(command):
    subprocess.run(["eigenstream", *command.split(), "--server", SERVER], check=True, timeout=300)


def fits_rows():
    np.save("rows.npy", rows := truth.decaying_rows(20_000, 200))
    eigenstream("fit rows.npy --rank 8 --method exact --out exact.safetensors")
    models.assert_is_pca(es.load("exact.safetensors")["data"], rows)
    eigenstream("fit rows.npy --rank 8 --method sketch --out sketch.safetensors")
    assert truth.excess(es.load("sketch.safetensors")["data"].components, rows) < 1e-5


def fits_a_model_that_it_loads():
    models.save_gpt2("model")
    tokens, model = models.tokens(40, 32), models.gpt2()
    Path("corpus.txt").write_text(" ".join(models.WORDS[token] for token in tokens.flatten()))
    flags = "--layers h.0.mlp.act --seq-len 32 --rank 4 --method exact"
    eigenstream(f"fit --model model --text corpus.txt {flags} --out model.safetensors")
    rows = models.recorded(model.transformer.h[0].mlp.act, lambda: model(tokens))
    (found,) = es.load("model.safetensors").values()
    models.assert_is_pca(found, rows)


def feeds_a_live_job():
    model, rows = torch.nn.Sequential(torch.nn.Identity()), truth.decaying_rows(5000, 50)
    with es.attach(model, "0", 4, server=SERVER, job="live") as tap:
        model(rows)
    models.assert_is_pca(tap.result()["0"], rows)


def main(serve):
    assert os.getuid() == 10001
    os.environ.update(EIGENSTREAM_TOKEN=secrets.token_hex(), EIGENSTREAM_PLAINTEXT="1")
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("listening on" in line for line in server.stderr), "no server started"
            for check in (fits_rows, fits_a_model_that_it_loads, feeds_a_live_job):
                check()
                print(f"ok: {check.__name__.replace('_', ' ')}, as float64 does", flush=True)
        finally:
            server.terminate()
            print(server.stderr.read(), end="")
    assert server.returncode == 0
    assert any(Path("/var/lib/eigenstream").glob("job-*/job.checkpoint"))


if __name__ == "__main__":
    main(sys.argv[1:])
