# Each target sets up its environment by itself. Name the interpreter with `make PYTHON=python3.15 ...`.
PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
LOCK := $(UV) pip compile --quiet --universal --generate-hashes --no-header --no-annotate --upgrade

.PHONY: demo test lint lock

demo: .venv/installed-all
	$(BIN)/pbftnet demo

test: .venv/installed-dev .venv-flower/installed
	$(BIN)/pytest -n 2 -m "not flower"
	.venv-flower/bin/pytest -n 2 -m flower $$(grep -rl --include='test_*.py' mark.flower tests)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Moves every library to its latest release.
lock: | $(UV)
	$(LOCK) pyproject.toml --extra all --group dev -o requirements/dev.txt
	$(LOCK) pyproject.toml --extra learner --group flower -o requirements/flower.txt
	echo libp2p | $(LOCK) - --python-version 3.13 -o requirements/py-libp2p.txt
	echo uv | $(LOCK) - -o requirements/uv.txt

.venv/installed-dev: GROUPS := --group dev
.venv/installed-all .venv/installed-dev: pyproject.toml requirements/dev.txt | $(UV)
	$(UV) pip install --python .venv --constraint requirements/dev.txt --compile-bytecode \
	  --editable ".[all]" $(GROUPS)
	@touch .venv/installed-all $@

# Flower holds four of our libraries back, so its tests have a resolution of their own.
.venv-flower/installed: pyproject.toml requirements/flower.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python .venv-flower
	$(UV) pip install --python .venv-flower --constraint requirements/flower.txt --compile-bytecode \
	  --editable ".[learner]" --group flower
	@touch $@

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || { \
	  echo "pbftnet needs Python 3.15, which $(PYTHON) is not. Name one: make PYTHON=python3.15 $(MAKECMDGOALS)" >&2; \
	  exit 1; }
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements/uv.txt
