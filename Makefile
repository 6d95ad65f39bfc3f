# Every target but gpu-check sets up .venv by itself.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# These need a process of their own, under a stand-in for CUDA's driver.
LAUNCH_TESTS := -m perf.emulator.stub_driver -m pytest -n auto --dist worksteal -q tests/launches
# Comparing direct and ordinary launches of every Triton variant takes a minute of compiling, so it
# needs `make test EVERY_VARIANT=1`. Without it, they are compared for a sample that reaches every kernel.
ifndef EVERY_VARIANT
LAUNCH_TESTS += --deselect tests/launches/test_direct.py::test_every_variant
endif
# Without bytecode, each of the tests' many processes would spend five seconds more importing torch.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode

.PHONY: demo test lint audit test-oldest gpu-check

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

# The kernels, modules and launches under the oldest supported torch and Triton.
test-oldest: $(VENV)-oldest/.ready
	$(VENV)-oldest/bin/python -m pytest -n auto --dist worksteal -q \
		tests/ops tests/triton_kernels tests/test_modules.py tests/test_convert.py
	$(VENV)-oldest/bin/python $(LAUNCH_TESTS)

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
