PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?= experiment=quickstart
# Exact versions. Those in default.txt need Python 3.11 or later.
CONSTRAINTS ?= constraints/$$($(BIN)/python -c 'import sys; print("default" if sys.version_info >= (3, 11) else "oldest")').txt

.PHONY: help install run test test-floors test-slow same-bits lint format docs reference bench check-install

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-14s %s\n", $$1, $$2}' Makefile

install: $(VENV)/.with-dev ## create .venv, with flight, its extras and its development tools

# Each target installs only the extra that it needs. The extra "none" is flight alone.
$(VENV)/.with-%: pyproject.toml $(wildcard constraints/*.txt)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c $(CONSTRAINTS) -e '.$(filter-out [none],[$*])'
	touch $@

run: $(VENV)/.with-none ## train the quick start, or ARGS="KEY=VALUE ..."
	$(BIN)/flight train $(ARGS)

test: $(VENV)/.with-test ## run the tests, offline
	$(BIN)/pytest -q -n 2 --dist worksteal

test-floors: ## run them in .venv-floors, with the oldest Python and the oldest dependencies
	$(MAKE) test PYTHON=$(OLDEST_PYTHON) VENV=.venv-floors CONSTRAINTS=constraints/oldest.txt

test-slow: $(VENV)/.with-test ## run the notebooks, the launchers and a step of each published setting
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

same-bits: install ## train every method here and at REF=<commit>, and compare bit for bit; ONLY="fedema moco"
	$(BIN)/python -m tests.between_commits $(or $(REF),$(error Name a commit, as in REF=HEAD)) $(ONLY)

lint: install ## ruff, mypy and the layering of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install ## reformat the code
	$(BIN)/ruff check --fix --quiet --exit-zero .
	$(BIN)/ruff format .

docs: $(VENV)/.with-docs ## build the manual and the reference into site/
	$(BIN)/mkdocs build --strict

reference: install ## rewrite docs/reference/ from conf/ and the docstrings
	$(BIN)/python -m tools.reference

bench: install ## measure flight beside its peers, or some with ONLY="rounds server"
	benchmarks/install_peers.sh $(BIN)/python
	.venv-bench/bin/python benchmarks/speed.py $(ONLY)

check-install: install ## install the wheel beside the oldest torch, and train; or HOW=git, HOW=editable
	.ci/check-install $(BIN)/python $(or $(HOW),wheel)
