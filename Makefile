PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
BENCHMARKS := overhead grpc_overhead http_overhead auto_overhead protection surfaces scaling errors \
	fallbacks queues llm_failover grpc_recovery fleet control dashboard
PROOFS := explore mutants soak workers kill_queues

.PHONY: demo test test-dashboard lint bench dashboard protos pictures $(PROOFS)

demo: $(VENV)/.installed
	@$(BIN)/tripwatch demo

# The tests mostly wait for servers, so more workers than cores is quicker.
test: $(VENV)/.dev-installed
	@$(BIN)/python -m compileall -q src
	GRPC_VERBOSITY=ERROR $(BIN)/pytest -n 3 --dist loadgroup

test-dashboard: $(VENV)/.dev-installed grafana/node_modules
	npm run --prefix grafana lint
	$(BIN)/pytest -n 2 tests/grafana/check_drawing.py

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev-installed grafana/node_modules
	@for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

$(PROOFS): $(VENV)/.dev-installed
	$(BIN)/python -m proofs.$@

dashboard: $(VENV)/.dev-installed
	$(BIN)/python -m grafana

pictures: $(VENV)/.dev-installed grafana/node_modules
	$(BIN)/tripwatch demo --svg docs/demo.svg
	$(BIN)/python -m benchmarks.protection --plot docs/outage.png
	$(BIN)/python -m tests.grafana.picture docs/dashboard.png

# An old generator, so that the stubs load with the lowest grpcio and protobuf that we allow.
protos:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.66.2
	build/protoc/bin/python -m grpc_tools.protoc -I protos --python_out=src --pyi_out=src \
		protos/tripwatch/demo/inventory.proto

grafana/node_modules: grafana/package.json
	npm install --prefix grafana
	@touch $@

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tripwatch needs Python 3.11 or newer; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	@touch $@

# The second list pins older releases of OpenTelemetry, so its dependencies are left out.
$(VENV)/.dev-installed: $(VENV)/.installed tests/auto/requirements.txt
	$(INSTALL) -e '.[dev]'
	$(INSTALL) --no-deps -r tests/auto/requirements.txt
	@touch $@
