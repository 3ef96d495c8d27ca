PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
GPU := $(shell nvidia-smi -L 2>/dev/null)
# With a GPU, pip picks the newest torch. Without one, the version that llmc is tested with.
TORCH ?= $(if $(GPU),torch,torch==2.13.0)

.PHONY: demo test test-gpu test-tensorrt test-lowest lint

demo: .venv/.demo
	$(BIN)/llmc build $(MODEL) -o engines/smollm2 --force
	$(BIN)/llmc generate engines/smollm2 --chat "What does a compiler do?" --max-tokens 96

test: .venv/.dev
	$(BIN)/python scripts/tritonserver.py
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup -m "not gpu and not tensorrt"

test-gpu: .venv/.dev
	@$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch sees no GPU.')"
	$(BIN)/pytest --no-skips -m "(kernels or gpu) and not tensorrt"

test-tensorrt: .venv/.dev
	$(BIN)/pytest --no-skips -m tensorrt

# A real model through every command, on the oldest versions that pyproject.toml allows.
test-lowest: LOWEST := .cache/lowest
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet -e . $$($(PYTHON) scripts/lowest.py cpu sentencepiece plot)
	$(LOWEST)/bin/llmc build $(MODEL) -o $(LOWEST)/engine --target cpu
	$(LOWEST)/bin/llmc golden check $(LOWEST)/engine golden/smollm2.golden --plot $(LOWEST)/golden.png
	$(LOWEST)/bin/llmc build $(MODEL) -o $(LOWEST)/engine --target cpu --quantize int8 --kv-dtype fp8 --force
	$(LOWEST)/bin/llmc generate $(LOWEST)/engine --chat "Hello" --max-tokens 16
	$(LOWEST)/bin/llmc embed $(LOWEST)/engine "Hello" -o $(LOWEST)/vectors.npy
	$(LOWEST)/bin/llmc triton $(LOWEST)/engine -o $(LOWEST)/models

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[$(if $(GPU),cuda,cpu)]"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(TORCH)" -e ".[dev]"
	touch $@
