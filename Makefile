# Every target sets up what it needs in .venv. ARGS goes to the command: make train ARGS=resnet9

PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-slow lint

train: .venv/with-tilegrad
	$(BIN)/tilegrad train $(ARGS)

test: .venv/with-test
	$(BIN)/pytest -n auto --dist worksteal -m "not slow" $(ARGS)

test-slow: .venv/with-test
	$(BIN)/pytest -n auto --dist worksteal -m slow $(ARGS)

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
