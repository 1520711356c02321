PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEMO := build/demo

.PHONY: demo test test-slow lint docs bench bench-families gpu-check clean

# The holdout is the last five years, 1997 to 2001.
demo: $(READY)
	mkdir -p $(DEMO)
	$(BIN)/python -c "from statsmodels.datasets import co2; co2.load().data.to_csv('$(DEMO)/co2_weekly.csv', index_label='date')"
	$(BIN)/python -c "print('date', *(f'2002-{month:02}-01' for month in (1, 4, 7, 10)), sep='\n')" > $(DEMO)/future.csv
	$(BIN)/covary fit $(DEMO)/co2_weekly.csv --target co2 --holdout 0.1 -o $(DEMO)/co2_weekly.covary --plot $(DEMO)/co2.png --export $(DEMO)/co2.onnx
	$(BIN)/covary predict $(DEMO)/co2_weekly.covary $(DEMO)/future.csv

# Two workers with one thread each: most tests are too small to use more.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

test-slow: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, from build/site/index.html.
docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# `make bench DEVICE=cuda` races on a GPU.
bench: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[bench]"
	$(BIN)/python benchmarks/headline.py --device $(or $(DEVICE),cpu)

bench-families: $(READY)
	for name in optima estimators latency memory structured ski variational saas paths vecchia state_space bayesian_optimisation switch distributed; do $(BIN)/python benchmarks/$$name.py || exit 1; done

# The CUDA tests and a short race, whose table goes into docs/performance.md. DEVICE=cpu rehearses it.
gpu-check: $(READY)
	$(BIN)/python benchmarks/gpu_check.py --device $(or $(DEVICE),cuda)

clean:
	rm -rf .venv build

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

include examples/elsewhere/elsewhere.mk
