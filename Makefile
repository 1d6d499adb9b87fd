PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PACKAGES := $(shell cut -d' ' -f1 pipelines/blender/libraries.txt)
LIBRARIES := $(shell cut -d' ' -f2 pipelines/blender/libraries.txt)
RECIPE ?= demo
OUT ?= $(CURDIR)/runs/$(RECIPE)

.PHONY: demo test lint setup libraries cluster-up submit cluster-down

demo: setup
	$(BIN)/plumeforge demo --out runs/demo

test: setup
	$(BIN)/python -m pytest -q

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: libraries .venv/.installed

.venv/.installed: pyproject.toml constraints.txt pipelines/blender/requirements.txt | libraries
	test -x $(BIN)/python$$(cat .python-version) || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]' --config-settings editable_mode=compat
	$(BIN)/python -m plumeforge.pipelines.blender.install
	touch $@

# Blender and OpenCV link against these, even with no screen.
libraries:
	@if command -v dpkg >/dev/null && ! $(PYTHON) -c "import ctypes, sys; [*map(ctypes.CDLL, sys.argv[1:])]" \
	  $(LIBRARIES) 2>/dev/null; then \
	  if [ "$$(id -u)" = 0 ]; then apt-get update -qq && apt-get install -y -qq $(PACKAGES); \
	  else echo "Blender needs system libraries. Run: sudo apt-get install $(PACKAGES)"; exit 1; fi; \
	fi

cluster-up: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" cluster/deploy/local.sh up

submit: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" cluster/deploy/local.sh submit run $(RECIPE) --out "$(OUT)" $(ARGS)

cluster-down:
	cluster/deploy/local.sh down
