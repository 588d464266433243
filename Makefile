PYTHON ?= python3
JAX ?= jax[cuda13]
BIN := .venv/bin
# The tests start many interpreters, and each would compile its imports anew.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

.PHONY: quickstart test test-all lint docs benchmark accelerator gpu-compiler test-oldest

quickstart: .venv/.installed
	$(BIN)/python -m robust_vit_jax.main --config=configs/quickstart.py

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

# For --mode=plan and its tests. It goes into the user's cache.
gpu-compiler: .venv/.installed
	$(BIN)/python -c "import subprocess; from robust_vit_jax.planning import compiler; \
		compiler.has_compiler() or subprocess.run([*compiler.install_command(), '-q'], check=True)"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.installed
	$(BIN)/python docs/generate.py

benchmark: .venv/.installed-dev
	$(BIN)/python benchmarks/train_step.py

accelerator: .venv-accelerator/.installed
	.venv-accelerator/bin/python benchmarks/accelerator.py

# The tests that need no PyTorch, on the lowest version that each dependency allows.
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install --quiet uv
	.venv-oldest/bin/uv pip install --python .venv-oldest --resolution lowest-direct -e ".[test]"
	.venv-oldest/bin/python -m pytest

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "$(PYTHON) is older than 3.11. Run, for example, make PYTHON=python3.12."; exit 2; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	@echo "Installing into .venv. This takes a few minutes, once."
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	@echo "Installing into .venv, with PyTorch to compare against. This takes a few minutes, once."
	$(BIN)/python -m pip install --quiet --no-compile -e ".[test,tfds,onnx,oracles,lint]"
	@# The tests read only RobustBench's model classes, and its pins would downgrade timm.
	$(BIN)/python -m pip install --quiet --no-compile --no-deps robustbench==1.1.1
	touch $@ .venv/.installed

# Apart from .venv, whose tests are for a CPU.
.venv-accelerator/.installed: pyproject.toml
	@echo "Installing $(JAX) and PyTorch into .venv-accelerator. This takes a few minutes, once."
	$(PYTHON) -m venv .venv-accelerator
	.venv-accelerator/bin/python -m pip install --quiet -e ".[oracles]" "$(JAX)"
	touch $@
