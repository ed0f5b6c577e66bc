PYTHON ?= python3
BIN := .venv/bin
# One thread a worker: the test models are too small to share.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

.PHONY: demo test test-slow test-pretrained lint

demo: .venv/.demo
	$(BIN)/art-vit demo $(ARGS)

test: .venv/.dev
	$(PYTEST)

test-slow: .venv/.dev
	$(PYTEST) -m slow

test-pretrained: .venv/.dev
	$(BIN)/pytest -q -m pretrained

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
