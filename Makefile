PYTHON ?= $(shell command -v python3.11 || echo python3)
REQUIRE_PYTHON = $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("fieldmodel needs Python 3.11 or later: make PYTHON=...")'
BIN := .venv/bin
READY := .venv/.ready
PYTEST := $(BIN)/pytest -q
PYTEST_UNDER_WINE := TEST_SHELF="Z:$(CURDIR)/build/windows-shelf" TEST_PATIENCE=900 tests/windows/python -m pytest -q --timeout 1800 -n 2 --dist loadfile
BUNDLES = fieldmodel fieldmodel-slim
ARCH =
EXTRAS =
WHEELS =
COMPRESSION = 3
REVISION = 1
FUZZ_SECONDS = 600

.PHONY: demo test test-system test-thorough servers extras coverage faults soak soak-graphs soak-faults soak-traffic soak-builds fuzz test-arm bundle deb lint pin docs protos
.PHONY: exe windows-python test-windows test-windows-device test-windows-builder bench bench-gpu bench-int8 bench-c bench-drift bench-bulk bench-spark bench-fleet

demo: $(READY)
	$(BIN)/fieldmodel demo

test: $(READY)
	$(PYTEST) -n 2 --dist loadfile

# Branch coverage of `make test`, in every process that it starts. Fails below 90%.
coverage: $(READY)
	$(BIN)/python -m tests.support.branch_coverage -q -n 2 --dist loadfile

# Needs root, for mounts and for Debian's packages.
test-system: servers extras
	$(PYTEST) -n 3 --dist loadfile --no-loadscope-reorder --durations 15 -m "not thorough" tests/system tests/c_client

test-thorough: servers extras
	$(PYTEST) -n 2 --dist loadfile -m thorough tests/system

servers:
	for part in components browser debian-root; do tests/system/install-$$part || exit; done

extras: $(READY)
	for part in clients engines spark models mediapipe; do tests/system/install-$$part || exit; done

# Only the rows of tests/faults/table.py, from both suites.
faults: servers extras
	$(PYTEST) -n 2 --dist loadfile $$($(BIN)/python -m tests.faults)

soak: soak-graphs soak-faults test-thorough soak-traffic soak-builds
	$(PYTEST) -s tests/soak/test_soak.py

# Needs root, for a small disk to fill.
soak-faults: $(READY)
	tests/system/install-components
	SIMULATIONS=10000 $(PYTEST) --timeout 0 tests/update/test_simulation.py
	$(PYTEST) -s tests/soak/test_faults.py

soak-traffic: $(READY)
	tests/system/install-clients
	$(PYTEST) -s tests/soak/test_traffic.py

soak-builds: $(READY)
	tests/system/install-engines
	$(PYTEST) -rP tests/soak/test_build_memory.py

soak-graphs: $(READY)
	tests/system/install-engines
	$(PYTEST) -n 2 -rP tests/soak/test_graphs.py

# With -j, the parsers are fuzzed side by side.
fuzz: $(addprefix fuzz-,frames http http-connections grpc grpc-connections manifests reports)

fuzz-%: .tools/atheris
	PYTHONPATH=.tools/atheris $(BIN)/python -m tests.fuzz $* $(FUZZ_SECONDS)

.tools/atheris: | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ atheris==3.0.0

# BENCH=--help lists the options: make bench BENCH="--only latency --models digits"
bench: $(READY)
	$(BIN)/python -m benchmarks $(BENCH)

bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu $(BENCH)

bench-int8: $(READY)
	$(BIN)/python -m benchmarks.int8 $(BENCH)

bench-c: $(READY)
	$(BIN)/python -m benchmarks.c_client

bench-drift: $(READY)
	$(BIN)/python -m benchmarks.drift $(BENCH)

# Needs root, for an emulator and for the systems that the packages are installed in.
test-arm: $(READY)
	tests/arm/install
	TEST_PATIENCE=1200 $(PYTEST) --durations 10 tests/arm

# Needs root and micromamba, for Wine and a Python for Windows.
# One after the other even with -j, since they share a Wine.
test-windows:
	$(MAKE) test-windows-device
	$(MAKE) test-windows-builder

windows-python: $(READY)
	tests/windows/install

test-windows-device: windows-python
	$(MAKE) exe
	tests/c_client/build windows
	$(BIN)/python -m tests.windows.stock build/windows-shelf
	$(PYTEST_UNDER_WINE) --deselect tests/builder/
	$(PYTEST_UNDER_WINE) tests/c_client tests/windows
	TEST_PATIENCE=1200 $(PYTEST) --timeout 1800 tests/windows

# The longer half. Windows has no fork, so each build in these tests starts TensorFlow anew.
test-windows-builder: windows-python
	$(PYTEST_UNDER_WINE) tests/builder

# These three use no .venv. docs/install.md explains the variables.
bundle:
	@$(REQUIRE_PYTHON)
	$(PYTHON) packaging/bundle.py --arch "$(ARCH)" --extras "$(EXTRAS)" $(addprefix --wheel=,$(WHEELS)) $(BUNDLES)

deb: bundle
	$(PYTHON) packaging/package.py --compression $(COMPRESSION) --revision $(REVISION) $(BUNDLES)

exe:
	@$(REQUIRE_PYTHON)
	$(PYTHON) packaging/bundle.py --arch windows --dist dist/windows --extras "$(EXTRAS)" $(addprefix --wheel=,$(WHEELS)) $(BUNDLES)
	$(PYTHON) packaging/zips.py --dist dist/windows --compression $(COMPRESSION) $(BUNDLES)

# docs/performance.md describes these two.
bench-bulk: $(READY)
	$(BIN)/python -m benchmarks.bulk $(BENCH)

bench-spark: $(READY)
	tests/system/install-spark
	$(BIN)/python -m benchmarks.bulk_spark $(BENCH)

# Needs root, as test-system does. FLEET=--shadow measures a shadow trial instead.
bench-fleet: $(READY)
	tests/system/install-components && tests/system/install-browser
	$(BIN)/python -m benchmarks.fleet $(FLEET)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy packaging
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 agent/host/*.py agent/host/windows/*.py
	$(BIN)/lint-imports

# Rewrites the command and settings pages from the code.
docs: $(READY)
	$(BIN)/python -m docs.generate

# Run this after a change to a .proto file, and commit what it writes. Its protoc is 30.0: the code that it writes
# needs a protobuf runtime at least as new.
protos: $(READY)
	test -d .tools/protoc || $(BIN)/pip install --quiet --no-deps --target .tools/protoc grpcio-tools==1.72.1
	PYTHONPATH=.tools/protoc $(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. agent/protos/*.proto

# Rewrites constraints.txt from what is installed.
pin:
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(READY): pyproject.toml constraints.txt packaging/delegate.py $(wildcard agent/engines/*/*.[ch])
	@$(REQUIRE_PYTHON)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q agent model_contracts
	touch $@
