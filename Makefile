PYTHON ?= python3
BIN := .venv/bin
# One thread a worker: the test models are too small to share.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

.PHONY: demo test test-slow test-pretrained test-gpu lint

demo: .venv/.demo
	$(BIN)/art-vit demo $(ARGS)

test: .venv/.dev
	$(PYTEST)

test-slow: .venv/.dev .venv/mlserver/bin/mlserver
	$(PYTEST) -m slow

test-pretrained: .venv/.dev
	$(BIN)/pytest -q -m pretrained

test-gpu: .venv/.dev
	$(BIN)/python benchmarks/on_gpu.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# A real server for the tests of deployed models. Its pins conflict with ours, so it has an environment of its own.
.venv/mlserver/bin/mlserver: tests/remote/mlserver.txt | .venv/.dev
	$(PYTHON) -m venv .venv/mlserver
	.venv/mlserver/bin/pip install --quiet --requirement $<
	touch $@
