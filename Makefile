PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install run test test-slow test-all lint stubs

install: .venv/installed

# The C sources are here because installing is what compiles them.
.venv/installed: pyproject.toml setup.py constraints.txt $(shell find model_engine/backends/cpu/src -type f)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/kvrelay serve $(MODEL) $(FLAGS)

test: install
	$(PYTEST) -m 'not slow' $(FLAGS)

test-slow: install
	$(PYTEST) -m slow $(FLAGS)

test-all: install
	$(PYTEST) $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --package benchmarks
	$(BIN)/lint-imports

stubs: install
	$(BIN)/python scripts/generate_stubs.py
