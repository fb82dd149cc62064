# Each target makes or updates the environment that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(if $(filter /%,$(VENV)),,$(CURDIR)/)$(BIN):$(PATH)

.PHONY: train test test-pytorch test-windows test-arm test-mpi test-gpu test-emulated lint format bench mutations compare-pretrained compare-tables compare-forecasts clean

train: $(VENV)/.core  ## train the quickstart on the shipped sample of MNIST
	$(BIN)/trainctl train configs/quickstart.yaml

test: $(VENV)/.test  ## ARGS goes to pytest, as in: make test ARGS="tests/config -x"
	$(BIN)/python -m pytest $(ARGS)

test-pytorch: $(VENV)/.pytorch  ## the comparisons that need PyTorch itself
	$(BIN)/python -m pytest tests/pytorch $(ARGS)

# The everyday commands under Wine or qemu, from the wheel, compared with this machine's results.
PLATFORM_TESTS := tests/platforms tests/core/test_system.py tests/backend/test_kernel_programs.py
test-windows test-arm: test-%: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --disable-pip-version-check pytest uv
	rm -rf build $(VENV)-$*/wheel
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir $(VENV)-$*/wheel .
	tests/platforms/emulate $* $(VENV)-$* $(VENV)-$*/wheel/*.whl
	TRAINCTL_RESULTS=$(VENV)-$*/reference $(BIN)/python -m pytest -q tests/platforms -k learns
	TRAINCTL_REFERENCE=$(VENV)-$*/reference $(VENV)-$*/python -P -m pytest $(or $(ARGS),$(PLATFORM_TESTS))

test-mpi: $(VENV)/.test  ## the tests that start ranks, with Debian's Open MPI and MPICH: apt install openmpi-bin mpich
	tests/platforms/each-mpi $(BIN)/python -m pytest -m ranks $(ARGS)

# tests/cuda, then the CPU's own tests of operations and runs on cuda:0, then grad-check's library.
ON_GPU := $(addprefix tests/backend/test_kernel_,elementwise.py losses.py piecewise.py sequences.py windows.py)
test-gpu: export TRAINCTL_TEST_GPU := 1
test-gpu test-emulated: $(VENV)/.test
	$(BIN)/python -m pytest tests/cuda
	PYTHONPATH=tests/cuda $(BIN)/python -m pytest -p everywhere $(ON_GPU) tests/conformance/test_conformance_cases.py
	$(BIN)/python tests/cuda/stand_in.py grad-check --device cuda $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)-bench/.ready  ## the tables of docs/performance.md; downloads 400 MB
	$(VENV)-bench/bin/python benchmarks/run.py $(ARGS)

mutations: $(VENV)/.core  ## plant bugs for grad-check to catch. ARGS chooses those whose names hold some words
	$(BIN)/python tests/gradcheck/mutate.py $(ARGS)

compare-tables: $(VENV)-trees/.ready  ## init's recipe against LightGBM and CatBoost
	$(VENV)-trees/bin/python benchmarks/tables.py $(ARGS)

compare-forecasts: $(VENV)-panels/.ready  ## init's forecasts against statsforecast and LightGBM
	$(VENV)-panels/bin/python benchmarks/forecast_panels.py $(ARGS)

compare-pretrained: $(VENV)-transformers/.ready  ## published models against transformers; downloads 3.6 GB
	$(VENV)-transformers/bin/python benchmarks/compare_pretrained.py $(ARGS)

clean:  ## leaves runs/ alone
	rm -rf .venv .venv-* build dist *.egg-info .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	rm -rf trainctl/backend/cpu/compiled

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("trainctl needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv "$(VENV)"
	@touch $@

$(VENV)-bench/.ready $(VENV)-transformers/.ready $(VENV)-trees/.ready $(VENV)-panels/.ready: $(VENV)-%/.ready: pyproject.toml
	$(PYTHON) -m venv "$(@D)"
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

$(VENV)/.core: pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.test $(VENV)/.dev $(VENV)/.pytorch: $(VENV)/.%: pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@ $(VENV)/.core $(if $(filter dev,$*),$(VENV)/.test)

$(VENV)/.ci: pyproject.toml $(VENV)/.created  # at once, since each install builds the package
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev,pytorch]"
	ls trainctl/backend/cpu/compiled/*.kernel >/dev/null  # an install goes on if compiling fails
	@touch $@ $(addprefix $(VENV)/.,core test dev pytorch)
