PYTHON ?= python3
ARGS ?= strategy=colossalai precision=16
PIP = -m pip install --quiet --disable-pip-version-check

.PHONY: run test test-quick test-matrix test-simulated test-zoo lint test-floor bench

run: .venv/run-installed
	.venv/bin/python -m launcher $(ARGS)

# Three workers keep two cores busy while a test waits for SLURM. The bytecode is for the many new
# interpreters, which may not be allowed to write it.
test: .venv/installed
	.venv/bin/python -m compileall -q launcher recipes
	.venv/bin/python -m pytest -n 3 --dist worksteal

# The tests that are not marked `slow`, on the CPU and in four cells.
test-quick: .venv/installed
	.venv/bin/python -m pytest -n 2 --dist worksteal --quick

# Every test in all of its cells on the CPU, where `test` takes a sample.
test-matrix: .venv/installed
	.venv/bin/python -m pytest -n 3 --dist worksteal --matrix -m 'not gpu'

# Every test that trains, on simulated GPUs. On a machine that has real ones, it uses those.
test-simulated: .venv/installed
	.venv/bin/python -m compileall -q launcher recipes
	REQUIRE_GPUS=1 .venv/bin/python -m pytest -n 3 --dist worksteal -m gpu

# Every model of the zoo under every strategy, where `test` takes a sample of those cells.
test-zoo: .venv/installed
	.venv/bin/python -m pytest -n 2 --dist worksteal --whole-zoo -m 'not gpu' tests/contract/test_zoo.py

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The oldest version of each package that pyproject.toml allows.
test-floor: .venv-floor/installed
	.venv-floor/bin/python -m pytest -n 2 --matrix -m 'not gpu' tests/test_floor.py \
		tests/contract/test_update.py tests/contract/test_whole_batch.py tests/contract/test_resume.py \
		tests/config tests/targets tests/hf tests/lightning tests/loggers

# Takes settings such as `make bench hardware=cuda only=mlp,gpt`. Without bytecode, each start of
# the launcher would be timed with its compilation, which the installed libraries are spared.
bench: .venv/bench-installed
	.venv/bin/python -m compileall -q launcher recipes benchmarks
	.venv/bin/python -m benchmarks $(MAKEOVERRIDES)

# Only what the main job needs. ColossalAI pins an old torch and gigabytes that it does not use
# here, so it comes without its dependencies.
.venv/run-installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) -c constraints.txt torch
	.venv/bin/python $(PIP) -c constraints.txt einops -e .
	.venv/bin/python $(PIP) -c constraints.txt --no-deps colossalai
	touch $@

# Of timm, the tests use only the schedulers, which do not need its torchvision.
.venv/installed: .venv/run-installed
	.venv/bin/python $(PIP) -c constraints.txt \
		-e '.[deepspeed,digits,fp8,hf,lightning,mlflow,optuna,tensorboard,wandb,test,zoo,lint]'
	.venv/bin/python $(PIP) -c constraints.txt --no-deps timm
	touch $@

# Hydra's own plugins, which the benchmarks compare with, need an old Optuna. So they go apart.
.venv/bench-installed: .venv/installed
	.venv/bin/python $(PIP) -c constraints.txt -e '.[bench]'
	.venv/bin/python $(PIP) --no-deps --upgrade --target .venv/hydra-plugins \
		hydra-optuna-sweeper==1.3.0 hydra-submitit-launcher==1.2.0 optuna==2.10.1 cmaes
	touch $@

.venv-floor/installed: pyproject.toml
	test -d .venv-floor || $(PYTHON) -m venv .venv-floor
	.venv-floor/bin/python $(PIP) uv
	.venv-floor/bin/uv pip install -q --compile-bytecode -p .venv-floor --resolution lowest-direct \
		'pyarrow>=15' -e '.[hf,lightning,mlflow,optuna,wandb]'
	.venv-floor/bin/uv pip install -q --compile-bytecode -p .venv-floor einops -e '.[tensorboard,test]'
	.venv-floor/bin/uv pip install -q --compile-bytecode -p .venv-floor --no-deps colossalai==0.5.0
	touch $@
