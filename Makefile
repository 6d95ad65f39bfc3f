# Every target but gpu-check sets up .venv by itself.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# These need a process of their own, under a stand-in for CUDA's driver.
LAUNCH_TESTS := -m perf.emulator.stub_driver -m pytest -n auto --dist worksteal -q tests/launches
# Compiling takes most of the tests' time, so two slow repetitions need EVERY_VARIANT=1: comparing the direct
# and ordinary launch of every Triton variant, and running tests/ops on the oldest Triton. Without it, a
# sample that reaches every kernel is compared, and the oldest Triton executes each variant once.
ifndef EVERY_VARIANT
LAUNCH_TESTS += --deselect tests/launches/test_direct.py::test_every_variant
OLDEST_FILTER := -k "triton_kernels or not triton"
endif
# The look-ahead reads bytecode, which changes with every Python.
OTHER_PYTHONS ?= 3.10 3.12 3.14
# Without bytecode, each of the tests' many processes would spend five seconds more importing torch.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode

.PHONY: demo test lint audit test-oldest test-pythons gpu-check

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --dist worksteal -q
	$(BIN)/python $(LAUNCH_TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

audit: $(VENV)/.dev
	$(BIN)/python -m perf audit --check

# The kernels, modules, fusion and launches under the oldest supported torch and Triton.
test-oldest: $(VENV)-oldest/.ready
	$(VENV)-oldest/bin/python -m pytest -n auto --dist worksteal -q $(OLDEST_FILTER) \
		tests/ops tests/triton_kernels tests/test_modules.py tests/test_convert.py \
		tests/test_explain.py tests/fusion/test_patches.py tests/fusion/test_saved_tensors.py
	$(VENV)-oldest/bin/python $(LAUNCH_TESTS)

# The fusion tests on the torch backend, under other Pythons. It needs micromamba.
test-pythons: $(OTHER_PYTHONS:%=test-python-%)

# These environments hold no bytecode, so Python may keep that of the few modules that it imports.
test-python-%: $(VENV)-%/.python
	PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX=$(abspath $(<D))/bytecode $(<D)/bin/python -m pytest -q \
		-p no:cacheprovider -k "not (triton or cupy or test_convergence or test_measurements)" \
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
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --constraint constraints.txt --no-deps torch timm \
		"$$($(BIN)/uv pip freeze --quiet --python $(VENV) | grep ^torchvision==)"
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python \
		filelock fsspec jinja2 networkx numpy pillow pytest pyyaml sympy typing-extensions
	ln -s $(abspath $(VENV))/lib/python*/site-packages/nvidia $(@D)/lib/python$*/site-packages/
	touch $@
