PYTHON ?= python$(file < .python-version)
BACKEND ?= jax
BIN := .venv/bin
# Where Python may not write bytecode, each process that a test starts would compile the frameworks.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
BACKENDS := jax tensorflow torch numpy openvino
TESTS := $(BACKENDS:%=test-%)
OLDEST := $(addprefix test-oldest-,jax tensorflow torch)
CORE_TESTS := tests/backends/test_{compat,conformance,paths}.py tests/layers/test_drop_in.py \
  tests/kernels/test_native_entries.py tests/saved_models
SHELL := bash

.PHONY: demo test lint benchmark gpu test-triton test-oldest test-keras-hub $(TESTS) $(OLDEST)

demo: .venv/demo-$(BACKEND)
	KERAS_BACKEND=$(BACKEND) $(BIN)/python examples/digits.py

test: .venv/dev
	$(MAKE) --jobs=3 --output-sync=target --keep-going $(TESTS)

$(TESTS): test-%: .venv/dev
	KERAS_BACKEND=$* $(BIN)/pytest -q

# Triton either interprets or compiles, for the life of a process.
test-triton: .venv/dev
	KERAS_BACKEND=torch TRITON_INTERPRET=1 $(BIN)/pytest -q -p tests.triton.guards -k triton \
	  tests/backends/test_conformance.py tests/layers/test_bad_batches.py tests/triton
	KERAS_BACKEND=torch $(BIN)/pytest -q tests/triton/test_compiled.py

test-oldest: $(OLDEST)

$(OLDEST): test-oldest-%: .venv/oldest/ready
	KERAS_BACKEND=$* $(<D)/bin/python -m pytest -q $(CORE_TESTS)

test-keras-hub: .venv/keras-hub/ready
	for backend in jax tensorflow torch; do \
	  PYTHONPATH=$(CURDIR)/$(<D) KERAS_BACKEND=$$backend $(BIN)/pytest -q tests/keras_hub || exit; \
	done

.venv/oldest/ready: requirements/oldest.txt | .venv/dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --requirement $<
	touch $@

.venv/keras-hub/ready: requirements/keras-hub.txt | .venv/dev
	$(INSTALL) --python .venv --target $(@D) --no-deps --requirement $<
	touch $@

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: .venv/dev
	for backend in jax tensorflow torch; do \
	  KERAS_BACKEND=$$backend $(BIN)/python -m keras_norm.benchmark \
	    --suite all --features last first --torch-compile --random-shapes \
	    --json $$backend.json || exit; \
	done

gpu: .venv/gpu/ready
	.venv/gpu/bin/python -m tests.gpu $(OPTIONS)

# An environment that sees the packages of $(PYTHON), and adds what they lack without changing them.
.venv/gpu/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PYTHON) -c 'import sys; print(*[p for p in sys.path if "-packages" in p], sep="\n")' \
	  > "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/yours.pth"
	$(@D)/bin/python -m pip install --quiet --editable . hypothesis numba pytest
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/demo-%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python .venv --editable ".[$*,plot]" scikit-learn
	touch $@

.venv/dev: pyproject.toml requirements-dev.txt | $(BIN)/uv
	$(INSTALL) --python .venv --requirement requirements-dev.txt
	touch $@
