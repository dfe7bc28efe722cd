PYTHON ?= python3
ARGS ?= strategy=colossalai precision=16
PIP = -m pip install --quiet --disable-pip-version-check

.PHONY: run test lint test-floor bench

run: .venv/installed
	.venv/bin/python -m launcher $(ARGS)

test: .venv/installed
	.venv/bin/python -m pytest -n 2 --dist worksteal

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# The core and ColossalAI on the torch that ColossalAI declares, which is the oldest we support.
test-floor: .venv-floor/installed
	.venv-floor/bin/python -m pytest -n 2 tests/contract tests/test_floor.py

# Takes settings such as `make bench hardware=cuda only=mlp,gpt`.
bench: .venv/bench-installed
	.venv/bin/python -m benchmarks $(MAKEOVERRIDES)

# ColossalAI pins an old torch and gigabytes that it does not need here, so it comes without them.
.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) -c constraints.txt torch
	.venv/bin/python $(PIP) -c constraints.txt einops psutil \
		-e '.[deepspeed,digits,hf,optuna,tensorboard,wandb,test,lint]'
	.venv/bin/python $(PIP) -c constraints.txt --no-deps colossalai
	touch $@

.venv/bench-installed: .venv/installed
	.venv/bin/python $(PIP) -c constraints.txt -e '.[bench]'
	touch $@

.venv-floor/installed: pyproject.toml
	test -d .venv-floor || $(PYTHON) -m venv .venv-floor
	.venv-floor/bin/python $(PIP) -e '.[colossalai,test]'
	touch $@
