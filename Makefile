# Needs only make and Python 3.11 or later. Each target installs what it uses into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --no-compile --quiet --disable-pip-version-check
# Modules are compiled when they are first imported, since most of PyTorch's never are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint format demo bench clean

# The tests fill the cores already, so the oracles' threads would only spin.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --follow-imports silent --cache-dir .mypy_cache/windows src/planish/system/windows/*.py
	$(BIN)/lint-imports

format: $(VENV)/dev.stamp
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

demo: $(VENV)/demo.stamp
	$(BIN)/python examples/semantic_search.py

bench: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/speed.py --chart docs/speed.svg
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/export.py
	$(BIN)/python benchmarks/tuning.py
	$(BIN)/python benchmarks/precision.py
	$(BIN)/python benchmarks/pytorch.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/padding.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/generation.py $(if $(LLAMA),--llama $(LLAMA))
	$(BIN)/python benchmarks/trees.py
	$(BIN)/python benchmarks/operators.py

clean:
	rm -rf .venv build dist .hypothesis .*_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/dev.stamp: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@

$(VENV)/demo.stamp: pyproject.toml examples/requirements.txt | $(BIN)/pip
	$(INSTALL) --editable . --requirement examples/requirements.txt
	@touch $@

# Without its dependencies, OpenVINO comes without its telemetry.
$(VENV)/bench.stamp: pyproject.toml benchmarks/requirements.txt | $(BIN)/pip
	$(INSTALL) --editable . --requirement benchmarks/requirements.txt
	$(INSTALL) --no-deps openvino
	@touch $@
