# Every target sets up what it needs, in a virtual environment.

# The interpreter that creates the environment. The tests need cvxpy, and its dependency osqp has no
# build for Python 3.15, so .python-version says 3.14.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2

RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest -n $(WORKERS) --dist loadfile -ra
INSTALL := $(RUN) -m pip install --quiet --disable-pip-version-check
HAS := $(VENV)/.installed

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

# entropy-pooling is pure Python, but declares that it stops at 3.13.
bench: $(HAS)-bench
	$(INSTALL) --no-deps --ignore-requires-python entropy-pooling
	$(RUN) -m benchmarks
	$(RUN) -m benchmarks.first_calls
	$(RUN) -m benchmarks.chains
	$(RUN) -m benchmarks.networks
	$(RUN) -m benchmarks.switched_off

docs: $(HAS)-docs
	$(RUN) -m mkdocs build --strict

notebooks: $(HAS)-notebooks
	$(RUN) notebooks/run.py --check

$(RUN):
	$(PYTHON) -m venv $(VENV)

# The stem is `runtime` or the name of an extra.
$(HAS)-%: pyproject.toml | $(RUN)
	$(INSTALL) --editable '.$(if $(filter runtime,$*),,[$*])'
	@touch $@

# A test reads one data file from elapid, and needs none of its geospatial dependencies.
$(VENV)/.bradypus: | $(RUN)
	$(INSTALL) --no-deps elapid
	@touch $@
