# The examples in this folder, for the Makefile at the root. Each target installs what it needs.
HERE := examples/elsewhere
OUT := build/elsewhere
MODEL := $(OUT)/model
NEED := sh $(HERE)/need.sh
CHROMIUM ?= $(firstword $(foreach name,chromium chromium-browser google-chrome,$(shell command -v $(name))) chromium)
TORCH = $(shell $(BIN)/python -c "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)")

# Or ONNX Runtime reports to its maker.
export ORT_DISABLE_TELEMETRY := 1

.PHONY: elsewhere elsewhere-python elsewhere-node elsewhere-cpp elsewhere-browser elsewhere-c elsewhere-casadi

elsewhere: elsewhere-c elsewhere-casadi elsewhere-python elsewhere-node elsewhere-cpp elsewhere-browser

elsewhere-python: $(MODEL)/expected.txt $(OUT)/venv/.ready
	$(OUT)/venv/bin/python -I $(HERE)/run_onnxruntime.py $(MODEL)

elsewhere-c: $(MODEL)/expected.txt
	@$(NEED) $(firstword $(CC)) gcc
	$(CC) -std=c99 -O2 -I$(MODEL) $(HERE)/run_c.c $(MODEL)/gp.c -o $(OUT)/run_c -lm
	$(OUT)/run_c < $<

elsewhere-casadi: $(MODEL)/expected.txt
	$(BIN)/python $(HERE)/run_casadi.py $(MODEL)

elsewhere-node: $(MODEL)/expected.txt $(OUT)/node/.ready
	node $(OUT)/node/run_node.js $(MODEL)

elsewhere-cpp: $(MODEL)/expected.txt $(OUT)/run_libtorch
	$(OUT)/run_libtorch $(MODEL)

elsewhere-browser: $(MODEL)/expected.txt $(OUT)/node/.ready
	@$(NEED) "$(CHROMIUM)" chromium
	mkdir -p $(OUT)/site
	cp $(HERE)/page/* $(MODEL)/gp*.onnx $(MODEL)/*.txt $(OUT)/site
	cd $(OUT)/node/node_modules/onnxruntime-web/dist && cp ort.wasm.bundle.min.mjs ort-wasm-simd-threaded.wasm "$(CURDIR)/$(OUT)/site"
	node $(OUT)/node/check_page.js $(OUT)/site "$$(command -v "$(CHROMIUM)")" $(OUT)/page.png

$(MODEL)/expected.txt: $(HERE)/fit_and_export.py $(shell find src -name '*.py') $(call READY,elsewhere)
	$(BIN)/python $< $(MODEL)

$(OUT)/venv/.ready: constraints.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --constraint $< onnxruntime
	touch $@

# Node looks for packages beside a script, so the scripts go where the packages are.
$(OUT)/node/.ready: $(wildcard $(HERE)/*.js) $(OUT)/node/package-lock.json
	cp $(HERE)/*.js $(@D)
	touch $@

# onnxruntime-node ships its CPU build. Its install script would only download the CUDA one.
$(OUT)/node/package-lock.json: $(HERE)/package.json $(HERE)/package-lock.json
	@$(NEED) node nodejs && $(NEED) npm npm
	mkdir -p $(@D) && cp $^ $(@D)
	cd $(@D) && npm ci --ignore-scripts --no-audit --no-fund

$(OUT)/run_libtorch: $(HERE)/run_libtorch.cpp $(call READY,elsewhere)
	@$(NEED) $(firstword $(CXX)) g++
	mkdir -p $(@D)
	$(CXX) -std=c++20 $< -o $@ -isystem "$(TORCH)/include" -isystem "$(TORCH)/include/torch/csrc/api/include" \
		-L"$(TORCH)/lib" -Wl,-rpath,"$(TORCH)/lib" -ltorch -ltorch_cpu -lc10

.DELETE_ON_ERROR:
