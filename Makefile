# Every target but gpu-check and test-image sets up what it needs, in .venv.
SHELL := /bin/bash
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
VENV := python$(file <.python-version) -m venv

.PHONY: demo test test-oldest test-deployment test-image lint stubs gpu-check bench experiments tree

demo: .venv/.ready
	eigenstream demo

test: .venv/.ready
	pytest -q -n 2 --dist worksteal

# The tests on the lowest version of everything that pyproject.toml allows. It downloads a few GB.
test-oldest: tree
	$(VENV) --clear build/oldest
	sed -n '/^dependencies/,/^\[project.scripts/p' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' | tr '>' = >build/oldest/pins
	build/oldest/bin/pip install -q -r build/oldest/pins dask distributed flask flask-cors hypothesis \
		'moto[s3]' pandas peft psutil pytest-timeout pytest-xdist
	PYTHONPATH=$(CURDIR)/build/tree build/oldest/bin/python -m pytest -q -n 2 --dist worksteal

# Needs promtool, prometheus, kubectl, kube-apiserver, etcd and docker-compose: see .ci/run.
test-deployment: .venv/.ready
	pytest -q tests/deployment

# Builds the image with buildah, and runs its server and some workers in it, as its user.
# BASE=, CPU_INDEX= and DEVICE= on the command line replace the Dockerfile's own.
IMAGE := localhost/eigenstream:check
given = $(if $(filter command line,$(origin $1)),--build-arg '$1=$($1)')
test-image:
	buildah build --layers --network host --format docker --tag $(IMAGE) --file docker/Dockerfile \
		$(foreach name,BASE CPU_INDEX DEVICE,$(call given,$(name))) .
	container=$$(buildah from --pull=never $(IMAGE)) && trap 'buildah rm $$container' EXIT \
		&& buildah copy --quiet --chown 10001 $$container tests tests \
		&& buildah run --network none $$container -- python -m tests.deployment.in_image \
			$$(buildah inspect --format '{{range .Docker.Config.Cmd}}{{.}} {{end}}' $$container)

lint: .venv/.ready
	ruff check .
	ruff format --check .
	mypy
	lint-imports

stubs:
	sh proto/generate.sh build/stubs
	cp build/stubs/eigenstream/proto/service_pb2.py* proto/

# It installs nothing, since GPU machines often have no network: python3 must bring the package's
# dependencies, transformers and pytest.
PYTHON := python3
gpu-check: export PYTHONPATH := $(CURDIR)/build/tree$(PYTHONPATH:%=:%)
gpu-check: tree
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("There is no GPU here.")'
	$(PYTHON) -m pytest -q tests/kernels/checks.py tests/cuda
	$(PYTHON) -m benchmarks.gpu
	$(PYTHON) -W ignore -m tests.kernels.compiled

# These two variables hold NumPy's BLAS to older kernels, which would slow the peers.
MEASURE := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python -m

bench: .venv/.ready
	pip install -q -r benchmarks/requirements.txt
	for part in pca accuracy interfaces models lora heads head_quality probes transport pooling \
		leases budget formats storage sparse retrieval sklearn_suite; do \
		$(MEASURE) benchmarks.$$part || exit; done

experiments: .venv/.ready
	for part in bottleneck bottleneck_time stragglers memory; do $(MEASURE) benchmarks.$$part || exit; done

# The folders as one package, by links. Editors, mypy and import-linter cannot follow package-dir.
tree:
	@rm -rf build/tree && mkdir -p build/tree/eigenstream
	@ln -s $(addprefix ../../../,$(filter-out %/__pycache__,$(wildcard api/*)) core store proto server worker launch) \
		build/tree/eigenstream/

.venv/.ready: pyproject.toml requirements-dev.txt | tree
	$(VENV) .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	echo $(CURDIR)/build/tree >"$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/tree.pth"
	touch $@
