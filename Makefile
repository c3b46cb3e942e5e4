# Every target sets up what it needs in $(VENV). CMAKE_ARGS reaches the library's build.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
NATIVE := $(shell find custom_ops tests -name '*.cc' -o -name '*.h' -o -name '*.inl' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-all test-cuda-host gpu-check lint format generate bench peers potentials venv venv-all

demo: $(VENV)/built
	$(BIN)/ort-ext demo

test: venv
	$(BIN)/python -m pytest -m "not frameworks and not slow" $(PYTEST_ARGS)

test-all: venv $(VENV)/frameworks.group
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# The CUDA kernels on an emulated GPU, under AddressSanitizer.
test-cuda-host: venv
	PYTHON=$(BIN)/python .ci/sanitize cuda $(PYTEST_ARGS)

# The CUDA kernels on a real one: offline, with $(PYTHON)'s own packages.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(GPU_CHECK_ARGS)

lint: venv-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/lint.group
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE)

generate: $(VENV)/built
	$(BIN)/python tools/generate.py

# Times whichever peers are installed; `make peers` adds them all.
bench: $(VENV)/built $(VENV)/bench.group
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

peers: $(VENV)/peers.group

# schnetpack asks for an older sympy than torch allows, and does not need it.
potentials: $(VENV)/potentials.group
	$(PIP) --no-deps schnetpack==2.1.1

venv: $(VENV)/built $(VENV)/test.group
venv-all: venv $(VENV)/frameworks.group $(VENV)/lint.group

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"
	@touch $@

# An isolated build would have new paths each time, and so compile everything again.
$(VENV)/built: $(VENV)/build.group CMakeLists.txt $(wildcard cmake/*) $(filter custom_ops/%,$(NATIVE))
	@echo "Building the library; the first time takes a few minutes."
	$(PIP) --editable . --no-build-isolation --config-settings=build-dir=build/editable
	@touch $@

$(VENV)/%.group: $(VENV)/created pyproject.toml
	$(PIP) --group $*
	@touch $@
