PYTHON ?= python3
BIN := .venv/bin
PROTOC := $(BIN)/python -m grpc_tools.protoc -Ikvstore/stubs=proto proto/*.proto

.PHONY: demo test lint setup redis stubs bench

demo: setup
	$(BIN)/kvmesh demo

test: lint
	$(BIN)/pytest -q

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && \
	  $(PROTOC) --python_out=$$fresh --pyi_out=$$fresh --grpc_python_out=$$fresh && \
	  diff -r -x '__*' $$fresh/kvstore/stubs kvstore/stubs || \
	  { echo 'The gRPC stubs are stale: run make stubs.'; exit 1; }

bench: setup
	$(BIN)/python benchmarks/run_all.py

setup: .venv/installed redis

stubs: .venv/installed
	$(PROTOC) --python_out=. --pyi_out=. --grpc_python_out=.

redis:
	@command -v redis-server >/dev/null || sh scripts/install-package.sh redis-server

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo 'kvmesh needs Python 3.11 or later: run make PYTHON=python3.12'; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[test,lint]'
	touch $@
