# onnxruntime has no build for a newer Python yet.
PYTHON ?= $(or $(shell command -v python$(file < .python-version)),python3)
BIN := .venv/bin
ARM_ROOT := build/arm64
# Tests keep the ARM root up to date for those who have one, and skip for others.
ANY_ARM_ROOT := $(wildcard $(ARM_ROOT)/.built)
BENCH_DATA := $(or $(DATA),build/fashion-mnist)

.PHONY: setup arm-root bench demo test test-slow test-long lint

setup: .venv/.installed

.venv/.installed: pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@

arm-root: $(ARM_ROOT)/.built

$(ARM_ROOT)/.built: .venv/.installed tests/support/build_arm_root.sh
	rm -rf $(ARM_ROOT)
	tests/support/build_arm_root.sh $(ARM_ROOT) $(BIN)/pip
	touch $@

demo: setup
	$(BIN)/fedling-lab demo

test: setup
	$(BIN)/pytest -n 3 --dist worksteal -m "not slow"

test-slow: setup $(ANY_ARM_ROOT)
	$(BIN)/pytest -n 3 --dist worksteal -m slow

test-long: setup $(ANY_ARM_ROOT)
	$(BIN)/pytest -n 2 -rs tests/emulated --all-cores
	$(BIN)/pytest -n 2 tests/simulated/test_random_faults.py --seeds 1000

bench: setup $(BENCH_DATA)/test.npz
	$(BIN)/python benchmarks/side_by_side.py $(BENCH_DATA)

# From Debian's dataset-fashion-mnist. The script writes beside itself.
build/fashion-mnist/test.npz:
	install -D -t $(@D) models/fashion_mnist/write_data.py
	$(BIN)/python $(@D)/write_data.py /usr/share/datasets/fashion-mnist

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
