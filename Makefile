PYTHON ?= python3
BIN := .venv/bin
REQUIRE_A_GPU := $(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'no CUDA device')"
SIMULATED := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -p tests.support.simulated_cuda.plugin

.PHONY: setup demo test test-simulated test-gpu test-servers test-floors test-same-numbers dist benchmark benchmark-gpu lock

setup: .venv/installed

.venv/installed: requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	$(BIN)/python -m pip check  # fails if the lock lacks a declared dependency
	touch $@

demo: setup
	$(BIN)/preftune demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup
	$(SIMULATED) tests/models/test_gpu.py

# Every test that needs one GPU, but those of bitsandbytes and the compiler.
test-simulated: setup
	$(SIMULATED) -m gpu -k "not GPUs and not bit and not compiling"

test-gpu: setup
	$(REQUIRE_A_GPU)
	$(BIN)/pytest -m gpu

# Each test is skipped without its program: ollama, llama-server and convert_hf_to_gguf.py on the PATH, and
# VLLM_PYTHON and TRANSFORMERS_4_PYTHON, the Pythons that have those libraries.
test-servers: setup
	$(BIN)/pytest -m servers -rs

test-floors:
	$(PYTHON) -m venv --clear build/floors
	build/floors/bin/python -m pip install --quiet uv
	build/floors/bin/uv pip install --python build/floors --resolution lowest-direct --editable ".[dev]"
	OMP_NUM_THREADS=1 build/floors/bin/pytest -m "not real" --numprocesses 2 --dist loadgroup

# Trains every method under REVISION and under the working tree, and compares them bit for bit.
test-same-numbers: setup
	$(BIN)/python -m tests.support.same_numbers $(or $(REVISION),HEAD)

dist:
	$(PYTHON) -m venv build/dist
	build/dist/bin/python -m pip install --quiet build
	build/dist/bin/python -m build

# All jobs on generated rows, or some: make benchmark JOBS="judge dpo=pairs.jsonl"
benchmark: setup
	$(BIN)/python -m benchmarks.run $(JOBS)

benchmark-gpu: setup
	$(REQUIRE_A_GPU)
	$(BIN)/python -m benchmarks.gpu $(JOBS)

# Moves the lock to today's releases. Local versions such as +cpu are left off, so that it fits any machine.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/python -m pip install --quiet "$$(grep ^torch== requirements.lock)" ".[dev]"
	build/lock/bin/python -m pip freeze --exclude preftune | sed 's/+.*//; /^deepspeed/s/$$/; sys_platform == "linux"/' | grep -Ev '^(nvidia-|cuda-|triton)' > requirements.lock
