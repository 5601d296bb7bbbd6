PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train test test-all bench lint

train: $(VENV)/.installed
	$(BIN)/fastfeed train $(ARGS)

test: $(VENV)/.installed
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m 'not slow and not pretrained' $(ARGS)

test-all: $(VENV)/.installed
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

bench: $(VENV)/.installed
	$(BIN)/pytest --benchmark-only $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[test,frameworks,lint]'
	touch $@
