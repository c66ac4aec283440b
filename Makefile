# Each target sets up what it needs in $(VENV). For another torch: make test TORCH=torch==2.14.1
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv

READY := $(VENV)/ready-$(shell echo '$(TORCH)' | cksum | cut -d' ' -f1)

.PHONY: demo test matrix

demo: $(READY)-demo
	$(VENV)/bin/python examples/demo.py

test: $(READY)-test
	$(VENV)/bin/python -m pytest $(ARGS)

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
