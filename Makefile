BIN := .venv/bin

.PHONY: setup demo lint test lock

setup: .venv/.ready

.venv/.ready: setup.py requirements.lock .python-version
	scripts/setup.sh
	touch $@

demo: setup
	$(BIN)/endo-nav demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

# Pins the latest release of every library, for Python 3.12 and later. Needs uv.
lock:
	uv pip compile setup.py --all-extras --upgrade --universal --python-version 3.12 --quiet \
		--no-annotate --custom-compile-command "make lock" --output-file requirements.lock
