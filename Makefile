# Each target sets up .venv by itself. Choose the interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --disable-pip-version-check --constraint constraints.txt

ifeq ($(shell uname),Darwin)
BUILD_TOOLS := xcode-select --install; brew install gmp
GMP_PREFIX := $(shell brew --prefix gmp 2>/dev/null)
export CFLAGS += $(if $(GMP_PREFIX),-I$(GMP_PREFIX)/include)
export LDFLAGS += $(if $(GMP_PREFIX),-L$(GMP_PREFIX)/lib)
else
BUILD_TOOLS := sudo apt install build-essential libgmp-dev python3-dev
endif

.PHONY: demo test lint

demo: .venv/installed-all
	$(BIN)/pbftnet demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# libp2p goes first: on most platforms it compiles against GMP, and that should fail early.
.venv/installed-all .venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@$(INSTALL) --quiet libp2p || { \
	  include=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))'); \
	  $(CC) $(CFLAGS) -I"$$include" -include Python.h -include gmp.h -E -x c /dev/null >/dev/null 2>&1 \
	    || echo "libp2p needs a C compiler and the headers of Python and GMP. Run: $(BUILD_TOOLS)" >&2; \
	  exit 1; }
	$(INSTALL) --editable ".[$(@:.venv/installed-%=%)]"
	@touch .venv/installed-all $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' || { \
	  echo "pbftnet needs Python 3.11 to 3.13, which $(PYTHON) is not. Name one: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; \
	  exit 1; }
	$(PYTHON) -m venv .venv
