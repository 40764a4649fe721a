PYTHON ?= python3
BACKEND ?= jax
BIN := .venv/bin
BACKENDS := jax tensorflow torch numpy openvino
TESTS := $(BACKENDS:%=test-%)

.PHONY: demo test lint benchmark gpu test-triton $(TESTS)

demo: .venv/demo-$(BACKEND)
	KERAS_BACKEND=$(BACKEND) $(BIN)/python examples/digits.py

test: .venv/dev
	$(MAKE) --jobs=2 --output-sync=target --keep-going $(TESTS)

$(TESTS): test-%: .venv/dev
	KERAS_BACKEND=$* $(BIN)/pytest -q

# Triton either interprets or compiles, for the life of a process.
test-triton: .venv/dev
	KERAS_BACKEND=torch TRITON_INTERPRET=1 $(BIN)/pytest -q -p tests.triton.guards -k triton \
	  tests/backends/test_conformance.py tests/layers/test_bad_batches.py tests/triton
	KERAS_BACKEND=torch $(BIN)/pytest -q tests/triton/test_compiled.py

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
	$(PYTHON) -c 'import sys; print(*filter(None, sys.path), sep="\n")' \
	  > "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/yours.pth"
	$(@D)/bin/python -m pip install --quiet --editable . hypothesis numba pytest
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*,plot]" scikit-learn
	touch $@

.venv/dev: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
