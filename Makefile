# Every target but gpu-check sets up .venv by itself.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The launch tests need a process of their own, under a stand-in for CUDA's driver.
PYTEST_ON_STUB := -m perf.emulator.stub_driver -m pytest --dist worksteal -q
OLDEST_WORKERS ?= auto
OLDEST_LAUNCH_TESTS := tests/launches
# Compiling takes most of the tests' time, so the slow repetitions need EVERY_VARIANT=1. Without it, direct
# and ordinary launches are compared for a sample that reaches every kernel, and the oldest Triton executes
# only that sample, with 64-bit offsets, and checks its launcher. CuPy's kernels do not depend on torch, so
# under the oldest they run only in the tests of what all layers share.
ifndef EVERY_VARIANT
PYTEST_ON_STUB += --deselect tests/launches/test_direct.py::test_every_variant
OLDEST_FILTER := -k "int64 or not (triton or cupy or test_max_pool or test_squeeze_excite) \
	or (cupy and (test_all_layers or test_prepared or test_saved_tensors or autograd))"
OLDEST_LAUNCH_TESTS := tests/launches/test_direct.py tests/launches/test_driver.py \
	-k "not (test_the_driver_gets or test_one_plan)"
endif
# The look-ahead reads bytecode, which changes with every Python.
OTHER_PYTHONS ?= 3.10 3.12 3.14
# Without bytecode, each of the tests' many processes would spend five seconds more importing torch.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/uv pip install --quiet

.PHONY: demo test lint audit test-oldest test-newest test-pythons gpu-check

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --dist worksteal -q
	$(BIN)/python $(PYTEST_ON_STUB) -n auto tests/launches

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

audit: $(VENV)/.dev
	$(BIN)/python -m perf audit --check

# The kernels, modules, fusion and launches under the oldest supported torch and Triton.
test-oldest: $(VENV)-oldest/.ready
	$(VENV)-oldest/bin/python -m pytest -n $(OLDEST_WORKERS) --dist worksteal -q $(OLDEST_FILTER) \
		tests/ops tests/triton_kernels tests/test_modules.py tests/test_convert.py \
		tests/test_explain.py tests/fusion/test_patches.py tests/fusion/test_saved_tensors.py
	$(VENV)-oldest/bin/python $(PYTEST_ON_STUB) -n $(OLDEST_WORKERS) $(OLDEST_LAUNCH_TESTS)

# The accesses that depend on contiguity hints, under the newest supported Triton.
test-newest: $(VENV)-newest/.triton
	PYTHONPATH=$(abspath $(<D)) $(BIN)/python -m pytest -q tests/triton_kernels/test_coalescing.py

$(VENV)-newest/.triton: | $(VENV)/.dev
	$(INSTALL) --python $(VENV) --target $(@D) --no-deps "triton==3.9.*"
	touch $@

# The fusion tests on the torch backend, under other Pythons. It needs micromamba.
test-pythons: $(OTHER_PYTHONS:%=test-python-%)

test-python-%: $(VENV)-%/.python
	$(<D)/bin/python -m pytest -q -k "not (triton or cupy or test_convergence or test_measurements)" \
		tests/fusion tests/test_explain.py

# For a machine that already has torch, Triton, CuPy and pytest-xdist. It installs nothing.
gpu-check:
	$(PYTHON) -m perf gpu-check

# uv installs torch's 5 GB in a fraction of pip's time.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# One stamp for each extra.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --python $(VENV) --constraint constraints.txt --editable ".[$*]"
	touch $@

$(VENV)-oldest/.ready: pyproject.toml | $(BIN)/uv
	$(PYTHON) -m venv --without-pip $(@D)
	$(INSTALL) --python $(@D) "torch==2.11.*" "cupy-cuda13x==14.2.*" numpy pytest pytest-xdist timm torchvision
	touch $@

# torch is installed without its 3 GB of CUDA libraries, which are the same for every Python.
.PRECIOUS: $(VENV)-%/.python
$(VENV)-%/.python: constraints.txt | $(VENV)/.dev
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=$*
	$(INSTALL) --python $(@D)/bin/python --constraint constraints.txt --no-deps torch timm \
		"$$($(BIN)/uv pip freeze --quiet --python $(VENV) | grep ^torchvision==)"
	$(INSTALL) --python $(@D)/bin/python \
		filelock fsspec jinja2 networkx numpy pillow pytest pyyaml sympy typing-extensions
	ln -s $(abspath $(VENV))/lib/python*/site-packages/nvidia $(@D)/lib/python$*/site-packages/
	touch $@
