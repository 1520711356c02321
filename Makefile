PYTHON ?= python3
BIN := .venv/bin
DEMO := build/demo
# $(call READY,NAME) adds the extra NAME to .venv, so that each target installs only what it runs.
READY = .venv/.ready-$(1)
# Two workers with one thread each: most tests are too small to use more.
PYTEST := -m pytest -q -n 2 --dist worksteal
CORE_TESTS := @tests/core.txt

.NOTPARALLEL: # the targets share one .venv
.PHONY: demo test test-slow test-all test-wheel test-lowest test-newest lint docs bench bench-families gpu-check clean

demo: $(call READY,demo)
	mkdir -p $(DEMO)
	$(BIN)/python -c "from statsmodels.datasets import co2; co2.load().data.to_csv('$(DEMO)/co2_weekly.csv', index_label='date')"
	$(BIN)/covary fit $(DEMO)/co2_weekly.csv --target co2 -o $(DEMO)/co2_weekly.covary --plot $(DEMO)/co2.png --export $(DEMO)/co2.onnx
	$(BIN)/covary predict $(DEMO)/co2_weekly.covary --horizon 3

test: $(call READY,test)
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

test-slow: $(call READY,test)
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m "slow and not exhaustive"

# Every combination of every test's parameters. The two targets above try each value, but not with each other.
test-all: $(call READY,test)
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m ""

test-wheel:
	PYTHON=$(PYTHON) .ci/wheel

# The core tests without constraints.txt: on the lowest versions that pyproject.toml allows, or on the newest.
# OVERRIDE="torch>=2.16" tries a version beyond its bounds. The test tools have no bounds, so they are resolved second.
test-lowest: RESOLUTION := lowest-direct
test-newest: RESOLUTION := highest
test-lowest test-newest: UV_OPTIONS = --python build/$@ --override build/$@/override.txt
test-lowest test-newest:
	$(PYTHON) -m venv --clear build/$@
	build/$@/bin/python -m pip install --quiet uv
	echo "$(OVERRIDE)" > build/$@/override.txt
	build/$@/bin/uv pip compile $(UV_OPTIONS) --quiet --resolution $(RESOLUTION) --extra all pyproject.toml -o build/$@/versions.txt
	build/$@/bin/uv pip install $(UV_OPTIONS) --constraint build/$@/versions.txt --editable ".[test]"
	OMP_NUM_THREADS=1 build/$@/bin/python $(PYTEST) $(CORE_TESTS)

lint: $(call READY,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, from build/site/index.html.
docs: $(call READY,docs)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# `make bench DEVICE=cuda` races on a GPU.
bench: $(call READY,bench)
	$(BIN)/python benchmarks/headline.py --device $(or $(DEVICE),cpu)

bench-families: $(call READY,bench)
	for name in optima estimators latency exported memory structured ski variational saas paths vecchia state_space bayesian_optimisation switch distributed; do $(BIN)/python benchmarks/$$name.py || exit 1; done

# The CUDA tests and a short race, whose table goes into docs/performance.md. DEVICE=cpu rehearses it.
gpu-check: $(call READY,test)
	$(BIN)/python benchmarks/gpu_check.py --device $(or $(DEVICE),cuda)

clean:
	rm -rf .venv build docs/tutorials

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.ready-%: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

include examples/elsewhere/elsewhere.mk
