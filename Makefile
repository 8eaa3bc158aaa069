# Every target sets up what it needs, in .venv.
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint stubs gpu-check bench

demo: .venv/.ready
	eigenstream demo

test: .venv/.ready
	pytest -q -n 2 --dist worksteal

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

# A CUDA build of torch brings the Triton that it needs. Beside a CPU build, the tests need one.
.venv/.ready: pyproject.toml requirements-dev.txt
	python3 -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	$(BIN)/pip show -q triton || $(BIN)/pip install -q triton==3.9.0
	touch $@
