PYTHON ?= python3
NEWEST_PYTHON ?= python3.12
JAX ?= jax[cuda13]
BIN := .venv/bin
# The tests start many interpreters, and each would compile its imports anew. With worksteal, each
# worker runs neighbouring tests, which share programs, and neither is idle before the end.
pytest = PYTHONDONTWRITEBYTECODE= $(1)/python -m pytest --numprocesses=2 --dist=worksteal
PYTEST := $(call pytest,$(BIN))
UV := .venv-uv/bin/uv
INSTALL_COMPILER := -c "import subprocess; from robust_vit_jax.planning import compiler; \
	compiler.has_compiler() or subprocess.run([*compiler.install_command(), '-q'], check=True)"

.PHONY: quickstart test test-all lint docs notebook benchmark accelerator gpu-compiler
.PHONY: test-slow test-oldest test-newest wheels

quickstart: .venv/.installed
	$(BIN)/python -m robust_vit_jax.main --config=configs/quickstart.py

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-all: test test-slow

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

# For --mode=plan and its tests. It goes into the user's cache.
gpu-compiler: .venv/.installed
	$(BIN)/python $(INSTALL_COMPILER)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.installed
	$(BIN)/python docs/generate.py

notebook: .venv/.installed-dev
	$(BIN)/python notebooks/refresh.py

benchmark: .venv/.installed-dev
	$(BIN)/python benchmarks/train_step.py

accelerator: .venv-accelerator/.installed
	.venv-accelerator/bin/python benchmarks/accelerator.py

# The tests that need no PyTorch, on the lowest version that each dependency allows.
test-oldest: $(UV)
	$(UV) venv --quiet --clear --seed --python $(PYTHON) .venv-oldest
	$(UV) pip install --quiet --python .venv-oldest --resolution lowest-direct -e ".[test]"
	$(call pytest,.venv-oldest/bin)

# One short use of each mode and of the audit, on the newest JAX, which Python 3.11 cannot install.
test-newest: .venv-newest/.installed
	.venv-newest/bin/python -c "import jax; print('JAX', jax.__version__)"
	.venv-newest/bin/python $(INSTALL_COMPILER)
	.venv-newest/bin/python -m pytest tests/test_modes.py \
		tests/planning/test_plan.py::test_a_vit_is_planned_with_fused_attention \
		tests/test_audit.py::test_an_audit_finds_each_images_radius_and_fails_a_job_on_a_figure

# Fails if a supported system would have to compile a dependency. promise is pure Python.
SYSTEMS := x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin x86_64-pc-windows-msvc
wheels: $(UV)
	@for system in $(SYSTEMS); do for version in 3.11 3.12 3.13; do \
		echo "Python $$version on $$system"; \
		MACOSX_DEPLOYMENT_TARGET=14.0 $(UV) pip compile --quiet pyproject.toml --extra tfds \
			--python-platform $$system --python-version $$version \
			--only-binary :all: --no-binary promise >/dev/null || exit; \
	done; done

.venv-newest/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --seed --python $(NEWEST_PYTHON) .venv-newest
	$(UV) pip install --quiet --python .venv-newest -e ".[test]"
	touch $@

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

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
	$(BIN)/python -m pip install --quiet --no-compile -e ".[test,tfds,onnx,audit,oracles,lint]"
	@# The tests read only RobustBench's model classes, and its pins would downgrade timm.
	$(BIN)/python -m pip install --quiet --no-compile --no-deps robustbench==1.1.1
	touch $@ .venv/.installed

# Apart from .venv, whose tests are for a CPU.
.venv-accelerator/.installed: pyproject.toml
	@echo "Installing $(JAX) and PyTorch into .venv-accelerator. This takes a few minutes, once."
	$(PYTHON) -m venv .venv-accelerator
	.venv-accelerator/bin/python -m pip install --quiet -e ".[oracles]" "$(JAX)"
	touch $@
