PYTHON ?= python3
SEED ?= 0
BIN := .venv/bin
# By default glibc hands each large tensor's memory back, and faults it in again for the next.
KEEP_MEMORY := glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824:glibc.malloc.hugetlb=1
# The tests' models are too small to share among threads, so each core takes its own tests. Many
# start Python again, which should find its bytecode.
PYTEST := OMP_NUM_THREADS=1 GLIBC_TUNABLES=$(KEEP_MEMORY) PYTHONDONTWRITEBYTECODE= $(BIN)/pytest \
	--numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder --max-worker-restart 0

.PHONY: demo test quick quick-tests lint lock

# --resume continues an interrupted demo, and shows a finished one again.
demo: .venv/.installed
	$(BIN)/oneiro demo --seed $(SEED) --out runs/demo$(filter-out -0,-$(SEED)) --resume

test: lint
	$(PYTEST)

quick: lint quick-tests

quick-tests:
	$(PYTEST) -m "not slow"

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.developing: EXTRAS := [dev]
.venv/.installed .venv/.developing: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Oneiro needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(EXTRAS)'
	touch .venv/.installed $@

# Pins what is installed. Build tags such as +cpu and CUDA's libraries depend on the machine.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' | grep -Eiv '^(nvidia|cuda|triton|uv=)' > constraints.txt
