PYTHON ?= python3
BACKEND ?= jax
BIN := .venv/bin
BACKENDS := jax tensorflow torch numpy openvino
TESTS := $(BACKENDS:%=test-%)

.PHONY: demo test lint benchmark gpu $(TESTS)

demo: .venv/demo-$(BACKEND)
	KERAS_BACKEND=$(BACKEND) $(BIN)/python examples/digits.py

test: .venv/dev
	$(MAKE) --jobs=2 --output-sync=target --keep-going $(TESTS)

$(TESTS): test-%: .venv/dev
	KERAS_BACKEND=$* $(BIN)/pytest -q

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: .venv/dev
	for backend in jax tensorflow torch; do \
	  KERAS_BACKEND=$$backend $(BIN)/python -m keras_norm.benchmark \
	    --suite all --random-shapes --json $$backend.json || exit; \
	done

# The tests and the benchmark on an NVIDIA card. PyPI's PyTorch is a CUDA build already.
gpu: .venv/dev
	$(BIN)/pip install "jax[cuda13]==0.10.2"
	$(BIN)/python -c "import jax, torch; assert jax.devices('gpu') and torch.cuda.is_available()"
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(MAKE) --keep-going test-jax test-torch
	for backend in jax torch; do \
	  KERAS_BACKEND=$$backend $(BIN)/python -m keras_norm.benchmark --random-shapes \
	    --suite training stack inference options sizes models --json $$backend-gpu.json || exit; \
	done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*,plot]" scikit-learn
	touch $@

.venv/dev: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
