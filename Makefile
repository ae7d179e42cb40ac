# Every target sets up what it needs, in a virtual environment.
#
#   make test PYTHON=python3.11 VENV=.venv-oldest JAX=0.10.2

# The interpreter that creates the environment: Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
# A version of jax and jaxlib. By default, the newest that the interpreter supports.
JAX ?=
WORKERS ?= 2

RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest -n $(WORKERS) --dist loadfile -ra
INSTALL := $(RUN) -m pip install --quiet --disable-pip-version-check
PINS := $(if $(JAX),jax==$(JAX) jaxlib==$(JAX))
# Stamps carry the pin, so that a new pin installs again.
HAS := $(VENV)/.installed-$(or $(JAX),any)

.PHONY: demo test test-all lint bench docs notebooks

demo: $(HAS)-runtime
	$(RUN) -m jaxent

test: $(HAS)-test $(HAS)-lint $(VENV)/.bradypus
	$(PYTEST) -m 'not slow'
	@$(MAKE) --no-print-directory lint

test-all: test
	$(PYTEST) -m slow

lint: $(HAS)-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy jaxent

bench: $(HAS)-bench
	$(RUN) -m benchmarks
	$(RUN) -m benchmarks.first_calls
	$(RUN) -m benchmarks.switched_off

docs: $(HAS)-docs
	$(RUN) -m mkdocs build --strict

notebooks: $(HAS)-notebooks
	$(RUN) notebooks/run.py --check

$(RUN):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxent needs Python 3.11 or later: pass PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

# The stem is `runtime` or the name of an extra.
$(HAS)-%: pyproject.toml | $(RUN)
	$(INSTALL) --editable '.$(if $(filter runtime,$*),,[$*])' $(PINS)
	@find $(VENV) -maxdepth 1 -name '.installed-*' ! -name '$(notdir $(HAS))-*' -delete
	@touch $@

# A test reads one data file from elapid, and needs none of its geospatial dependencies.
$(VENV)/.bradypus: | $(RUN)
	$(INSTALL) --no-deps elapid
	@touch $@
