PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint setup browser-setup

demo: setup
	$(BIN)/python examples/location_finding.py

test: setup browser-setup
	$(BIN)/python -m pytest -ra --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/.ready

# The pin keeps development on one torch build; the package itself states only a lower bound.
.venv/.ready: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

# Without npm, the browser test is skipped with a notice.
browser-setup: $(if $(shell command -v npm),examples/browser/node_modules/.package-lock.json)

examples/browser/node_modules/.package-lock.json: examples/browser/package-lock.json
	cd examples/browser && npm ci --ignore-scripts --no-audit --no-fund
