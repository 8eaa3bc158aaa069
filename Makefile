# Every target sets up what it needs, in .venv.
SHELL := /bin/bash
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-deployment lint stubs gpu-check bench experiments

demo: .venv/.ready
	eigenstream demo

test: .venv/.ready
	pytest -q -n 2 --dist worksteal

# Needs promtool, prometheus, kubectl, kube-apiserver, etcd and docker-compose: see .ci/run.
test-deployment: .venv/.ready
	pytest -q tests/deployment

lint: .venv/.ready
	ruff check .
	ruff format --check .
	rm -rf build/tree && mkdir -p build/tree/eigenstream
	ln -s $(CURDIR)/api/* $(addprefix $(CURDIR)/,core store proto server worker launch) build/tree/eigenstream/
	mypy
	PYTHONPATH=build/tree lint-imports

stubs:
	sh proto/generate.sh build/stubs
	cp build/stubs/eigenstream/proto/service_pb2.py* proto/

gpu-check: .venv/.ready
	python -W ignore -m tests.kernels.compiled
	python -m benchmarks.gpu
	pytest -q tests/kernels/checks.py tests/test_gpu.py

# These two variables hold NumPy's BLAS to older kernels, which would slow the peers.
MEASURE := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python -m

bench: .venv/.ready
	pip install -q -r benchmarks/requirements.txt
	for part in pca accuracy interfaces models heads transport; do $(MEASURE) benchmarks.$$part || exit; done

experiments: .venv/.ready
	for part in bottleneck bottleneck_time stragglers memory; do $(MEASURE) benchmarks.$$part || exit; done

# A CUDA build of torch brings the Triton that it needs. Beside a CPU build, the tests need one.
.venv/.ready: pyproject.toml requirements-dev.txt
	python3 -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	$(BIN)/pip show -q triton || $(BIN)/pip install -q triton==3.9.0
	touch $@
