PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?= experiment=quickstart
INSTALLED := $(VENV)/.installed

.PHONY: help install run test test-slow same-bits lint format bench check-install

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-14s %s\n", $$1, $$2}' Makefile

install: $(INSTALLED) ## create .venv, with flight and its development tools

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[dev,text,timm,privacy,dashboard,notebooks]'
	touch $@

run: install ## train the quick start, or ARGS="KEY=VALUE ..."
	$(BIN)/flight train $(ARGS)

test: install ## run the tests, offline
	$(BIN)/pytest -q -n 2 --dist worksteal

test-slow: install ## run the notebooks, the launchers and a step of each published setting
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

bench: install ## measure flight beside its peers, or some with ONLY="rounds server"
	benchmarks/install_peers.sh $(BIN)/python
	.venv-bench/bin/python benchmarks/speed.py $(ONLY)

check-install: install ## install the wheel in a new environment and train; or HOW=git, HOW=editable
	.ci/check-install $(BIN)/python $(or $(HOW),wheel)
