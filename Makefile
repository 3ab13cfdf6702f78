PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
READY := .venv/.ready
PYTEST := $(BIN)/pytest -q

.PHONY: demo test test-system soak bench lint pin

demo: $(READY)
	$(BIN)/fieldmodel demo

test: $(READY)
	$(PYTEST) -n 2 --dist loadfile

# Needs root, for mounts and for Debian's packages.
test-system: $(READY)
	for installer in tests/system/install-*; do $$installer || exit; done
	$(PYTEST) -n 2 --dist loadfile tests/system

soak: $(READY)
	$(PYTEST) -s tests/soak

# docs/performance.md lists the options: make bench BENCH="--only latency --models digits"
bench: $(READY)
	$(BIN)/python -m benchmarks $(BENCH)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites constraints.txt from what is installed.
pin:
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("fieldmodel needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
