PYTHON ?= python$(shell cat .python-version)
TORCH ?= torch==2.13.0
BIN := .venv/bin
PEERS := .venv-peers/bin

.PHONY: demo test test-slow test-gpu docs peers

demo: .venv/demo-ready  ## Tune and train a small network in one call, and compare it with a usual default.
	$(BIN)/python examples/demo.py

test: .venv/test-ready  ## Lint, types and tests, with every extra installed.
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m compileall -q src  # Tests start hundreds of processes, which may be told to write no bytecode.
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: .venv/test-ready  ## The frameworks' examples in full, Keras on PyTorch, and other long runs.
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

test-gpu: .venv/test-ready  ## The CUDA cases and benchmarks, on a machine with a GPU.
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest -q tests/gpu
	$(BIN)/python -m benchmarks.loop --large
	$(BIN)/python -m benchmarks.gpt

docs: .venv/test-ready  ## Build the manual in site/.
	$(BIN)/mkdocs build --strict

peers: .venv-peers/ready  ## The environment in which benchmarks run other tools beside stepsize.

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e ".[torch]" scikit-learn
	touch $@

.venv/test-ready: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e ".[all]" -r requirements-dev.txt
	touch $@

.venv-peers/ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install -q -e . -r benchmarks/requirements.txt
	touch $@
