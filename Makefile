# Needs only Python 3.11+ and make. Examples: make serve ARGS="--port 9000", make test ARGS="-k cache".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
# Trust what the system trusts, such as a company's proxy.
export UV_SYSTEM_CERTS ?= true
SYNC := UV_PROJECT_ENVIRONMENT=$(VENV) $(UV) sync --frozen --extra text --inexact --compile-bytecode --python $(PYTHON)

.PHONY: serve test lint generate

serve: $(VENV)/.for-serving
	$(BIN)/dppserve serve $(ARGS)

test: $(VENV)/.for-developing
	$(BIN)/dppserve warm
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.for-developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes what is derived from the service's models.
generate: $(VENV)/.for-developing
	$(BIN)/dppserve openapi > openapi.json
	$(BIN)/python tools/write_client_types.py

$(VENV)/.for-serving: pyproject.toml uv.lock | $(UV)
	$(SYNC) --no-default-groups
	$(BIN)/python -m compileall -q core service client
	touch $@

$(VENV)/.for-developing: pyproject.toml uv.lock | $(UV)
	$(SYNC)
	$(BIN)/python -m compileall -q core service client
	touch $@

# Debian's python3 can lack pip or venv's ensurepip, so try both.
.uv/bin/uv:
	$(PYTHON) -m pip install --quiet --target .uv uv || ($(PYTHON) -m venv .uv && .uv/bin/pip install --quiet uv)
