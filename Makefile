# Each target but test-gpu sets up what it needs in $(VENV). For another torch: make test TORCH=torch==2.14.1
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv

READY := $(VENV)/ready-$(shell echo '$(TORCH)' | cksum | cut -d' ' -f1)

.PHONY: demo test test-sim test-gpu matrix

demo: $(READY)-demo
	$(VENV)/bin/python examples/demo.py

# What a contributor needs. For the rest as well: make test ARGS='-m ""'
test: $(READY)-test
	$(VENV)/bin/python -m pytest -m 'not slow' $(ARGS)

# On four simulated GPUs. It needs g++, and torch 2.13.
test-sim: $(READY)-test
	$(VENV)/bin/python -m pytest tests/simgpu tests/gpu $(ARGS)

# On real GPUs, with the torch and pytest that $(PYTHON) has. It installs nothing.
test-gpu:
	timeout 300 $(PYTHON) -m pytest tests/gpu --confcutdir=tests/gpu -p no:cacheprovider \
		-o faulthandler_timeout=120 -W ignore::pytest.PytestConfigWarning $(ARGS)

matrix: $(VENV)/bin/tox
	$(VENV)/bin/tox $(ARGS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/bin/tox: | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet tox

$(READY)-demo: EXTRAS = demo
$(READY)-test: EXTRAS = test,examples
$(READY)-demo $(READY)-test: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet '$(TORCH)' --editable '.[$(EXTRAS)]'
	find $(VENV) -maxdepth 1 -name 'ready-*' ! -name '$(notdir $(READY))-*' -delete
	touch $@
