# Every target but gpu-check sets up .venv by itself.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint audit test-oldest gpu-check

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --dist worksteal -q

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

audit: $(VENV)/.dev
	$(BIN)/python -m perf audit --check

# The kernels and modules under the oldest supported torch. Its Triton's interpreter needs an older NumPy.
test-oldest: $(VENV)-oldest/.ready
	$(VENV)-oldest/bin/python -m pytest -n auto --dist worksteal -q -k "not cupy" \
		tests/ops tests/triton_kernels tests/test_modules.py tests/test_convert.py

# For a machine that already has torch, Triton, CuPy and pytest-xdist. It installs nothing.
gpu-check:
	$(PYTHON) -m perf gpu-check

# uv installs torch's 5 GB in a fraction of pip's time.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# One stamp for each extra.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(VENV) --constraint constraints.txt --editable ".[$*]"
	touch $@

$(VENV)-oldest/.ready: pyproject.toml | $(BIN)/uv
	$(PYTHON) -m venv --without-pip $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) "torch==2.11.*" "numpy<2.4" pytest pytest-xdist timm torchvision
	touch $@
