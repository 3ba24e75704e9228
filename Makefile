# Every target sets up what it needs in .venv. ARGS goes to the command: make train ARGS=resnet9

PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --dist worksteal

.PHONY: train test test-slow test-oclgrind test-all lint

train: .venv/with-tilegrad
	$(BIN)/tilegrad train $(ARGS)

test: .venv/with-test
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/with-test
	$(PYTEST) -m "slow and not exhaustive" $(ARGS)

# The small OpenCL tests on a simulator, which finds races and compiles far faster than PoCL.
test-oclgrind: .venv/with-test
	oclgrind --data-races --max-wgsize 64 --local-mem-size 16384 \
	    $(PYTEST) -m oclgrind -k 'opencl and not many' $(ARGS)

# Every case on every device. Run it before a release, and on a GPU.
test-all: .venv/with-test
	$(PYTEST) $(ARGS)

lint: .venv/with-lint .venv/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/with-tilegrad: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

# An extra: test, lint or cuda.
.venv/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@ .venv/with-tilegrad
