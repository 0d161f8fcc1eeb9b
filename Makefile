# make demo ARGS="--traffic reviews.txt"      make test ARGS="-k rollback"
BIN := .venv/bin
JOBS := 3
PYTEST = $(BIN)/python -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder
# TorchServe imports OpenVINO where it is installed, and that import is reported to Intel.
export OPENVINO_TELEMETRY_OPTOUT := 1

.PHONY: help setup demo test test-all test-oldest lint soak

help:
	@echo "make demo         run servetune try on a pretrained model"
	@echo "make test         run the tests, but for the slow ones"
	@echo "make test-all     run those, and then the slow ones"
	@echo "make test-oldest  test the main loop, tracing and tune() on Python 3.9 with torch 2.4"
	@echo "make lint         run ruff, mypy and import-linter"
	@echo "make soak         put a loaded server through swaps, drift, kills and damage"
	@echo "make setup        only set up .venv and Java, as the others do first"

setup:
	@scripts/setup test

demo:
	@scripts/setup demo
	@$(BIN)/servetune demo $(ARGS)

test: setup
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test
	$(PYTEST) -m slow

test-oldest: setup
	@scripts/setup-oldest
	.venv/oldest/bin/python -m pytest -n 2 --dist loadfile tests/oldest tests/loop/test_exporters.py tests/inprocess/test_tune.py $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
