PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

.PHONY: install demo lint test test-unit test-integration test-e2e kafka pins

# Ray starts many processes, and each starts three times faster from compiled bytecode.
install: $(INSTALLED)
	$(BIN)/python -m compileall -q services ray_jobs taxastream taxonomy

$(INSTALLED): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/taxastream demo $(if $(IMAGES),--images '$(IMAGES)')

# The three levels share one directory of fixtures, so that the tests' model is trained once.
test: lint
	export TAXASTREAM_TEST_DIRECTORY="$$(mktemp -d)"; trap 'rm -rf "$$TAXASTREAM_TEST_DIRECTORY"' EXIT; \
	$(MAKE) test-unit && $(MAKE) test-integration && $(MAKE) test-e2e

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-unit: install
	$(PARALLEL_PYTEST) tests/unit

test-integration: install
	$(PARALLEL_PYTEST) tests/integration

# By default the files with the fewest tests start last, and here those take longest.
test-e2e: install
	$(PARALLEL_PYTEST) --no-loadscope-reorder tests/e2e

kafka:
	$(PYTHON) infra/local_kafka.py

pins: install
	$(BIN)/uv pip compile --quiet --upgrade --universal --extra dev --no-header --no-annotate --output-file constraints.txt pyproject.toml
