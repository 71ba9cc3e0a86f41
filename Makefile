# Each target sets up what it needs, in .venv. For another torch: make clean test TORCH=torch==2.14.1
# The interpreter of torch 2.11's Triton needs an older numpy: TORCH="torch==2.11.0 numpy==2.3.5"
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/installed
# Torch 2.11 brings Triton 3.6, whose assembler has a fault. The tests compile the GPU kernels with it too.
OLD_TRITON := .venv/triton-3.6

.PHONY: demo test lint bench gpu clean

demo: $(READY)
	$(BIN)/fsconv demo

test: $(READY) $(OLD_TRITON)
	OMP_WAIT_POLICY=passive FSCONV_OLD_TRITON="$(CURDIR)/$(OLD_TRITON)" \
		$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -p no:benchmark $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python bench/run.py $(ARGS)

# A machine with a GPU often has no network. Where $(PYTHON) has a CUDA torch, this builds in place with no pip.
gpu:
	@mkdir -p build
	@if $(PYTHON) -c 'import torch; assert torch.version.cuda' 2>/dev/null; then \
		$(PYTHON) setup.py build_ext --inplace >build/build.log 2>&1 || { cat build/build.log; exit 1; }; \
		python=$(PYTHON); \
	else \
		$(MAKE) --silent $(READY) || exit 1; \
		python=$(BIN)/python; \
	fi; \
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $$python bench/gpu.py $(ARGS)

clean:
	rm -rf .venv build fsconv.egg-info fsconv/_C.*.so

$(READY): pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable ".[test,lint]"
	touch $@

$(OLD_TRITON): | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.6.0
