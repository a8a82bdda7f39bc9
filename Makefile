PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# A strict editable install links each file, so it is repeated whenever the list of files changes.
FILES := $(shell find api specs ptx sim verify lang backend -type f -not -path '*/__pycache__/*' | sort | cksum | cut -d' ' -f1)
INSTALLED := $(VENV)/installed-$(FILES)
CHECKERS := $(VENV)/checkers

.PHONY: demo test install clean

demo: install
	$(BIN)/lanewise demo

test: install $(CHECKERS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p lanewise
	$(BIN)/pytest -q -n auto

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --disable-pip-version-check -e . --config-settings editable_mode=strict
	rm -f $(VENV)/installed-*
	touch $@

$(CHECKERS): pyproject.toml | $(INSTALLED)
	$(BIN)/pip install -q --disable-pip-version-check -e '.[dev]' --config-settings editable_mode=strict
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info
