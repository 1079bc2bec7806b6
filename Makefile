PYTHON ?= python3
VENV ?= .venv
TESTS ?=
EXTRAS ?=
FUZZ_SECONDS ?= 600
# One more than the cores, because many tests wait for a timeout.
JOBS ?= $(shell echo $$(($$(nproc) + 1)))

BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
CHECK_PYTHON = $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Pinfold needs Python 3.11 or later: set PYTHON")'

.PHONY: setup setup-integrations setup-slow demo test test-slow test-lowest lint bench stress fuzz old-kernel windows

# Confined code cannot write bytecode for Pinfold, so it is compiled here.
setup: $(INSTALLED)
	@"$(BIN)/python" -m compileall -q src

# Before 25.2, pip writes commands that import `re`, which slows every start.
$(INSTALLED): pyproject.toml
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet 'pip>=25.2'
	"$(BIN)/python" -m pip install --quiet --editable '.[dev]'
	@touch "$@"

setup-integrations: setup
	"$(BIN)/uv" pip install --quiet --python "$(BIN)/python" --editable '.[dev-integrations]'

setup-slow: setup
	"$(BIN)/uv" pip install --quiet --compile-bytecode --python "$(BIN)/python" --editable '.[dev-integrations,dev-slow]'

demo:
	@$(CHECK_PYTHON)
	@PYTHON="$(PYTHON)" sh examples/demo/run.sh

test: setup
	"$(BIN)/python" -m pytest --quiet --numprocesses $(JOBS) --dist worksteal -m "not slow" $(TESTS)

test-slow: setup-slow
	"$(BIN)/python" -m pytest --quiet --numprocesses $(JOBS) --dist worksteal -m slow $(TESTS)

test-lowest: setup
	"$(BIN)/python" tests/lowest/run.py $(EXTRAS)

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --strict src

bench: setup
	"$(BIN)/python" -m benchmarks

stress: setup
	STRESS=full "$(BIN)/python" -m pytest --verbose tests/stress

fuzz: setup
	"$(BIN)/python" -m pip install --quiet atheris
	for target in fuzz/[a-z]*.py; do "$(BIN)/python" $$target -max_total_time=$(FUZZ_SECONDS) || exit; done

old-kernel: setup
	PYTHON="$(BIN)/python" bash tests/old_kernel/run.sh $(TESTS)

windows: setup
	PYTHON="$(BIN)/python" bash tests/windows/run.sh $(TESTS)
