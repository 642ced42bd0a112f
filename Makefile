# Every target installs what it lacks. PADDLE=gpu uses the GPU wheel, in a venv of its own.
PYTHON ?= python3
PADDLE ?= cpu
VENV ?= $(if $(filter gpu,$(PADDLE)),.venv-gpu,.venv)
PEERS ?= .venv-peers
LOWEST ?= .venv-lowest
WINE ?= .venv-wine
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder
EXTRAS := box2d,mujoco,video,parl,data,onnx,ray,pettingzoo,tune,docs,dev
CORE_TESTS := $(addprefix tests/,ops core kernels models algorithms agents run/test_train.py)
LOWEST_TESTS := tests/test_dependencies.py tests/ops/test_many_options.py
WINDOWS_TESTS ?= @tests/windows/tests.txt
CPP_SOURCES := $(shell find parl_algos/ops/kernels/csrc tests -name '*.cc' -o -name '*.h')

.PHONY: train install test test-slow lint docs test-core test-lowest test-windows wheel-windows sanitize bench
.NOTPARALLEL:

train: $(VENV)/.train
	$(BIN)/python examples/a2c_atari.py $(ARGS)

install: $(VENV)/.full

test: lint
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: docs
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.full
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP_SOURCES)
	$(BIN)/python .ci/lint_cpp.py

docs: $(VENV)/.full
	$(BIN)/sphinx-build -q -W --keep-going -E -b html docs docs/_build/html

# The tests that need no optional package: for the GPU wheel.
test-core: $(VENV)/.core
	$(BIN)/python -m pytest $(CORE_TESTS) $(ARGS)

# A short tour of the product, on the lowest versions that pyproject.toml allows.
test-lowest: $(LOWEST)/.lowest
	$(LOWEST)/bin/python -m pytest --disable-warnings $(LOWEST_TESTS) $(ARGS)

wheel-windows: $(VENV)/.full
	rm -f dist/*-win_amd64.whl
	$(BIN)/python .ci/windows_wheel.py dist

# That wheel, under Wine. The tests are copied, or they would import the clone's own package.
test-windows: wheel-windows $(WINE)/.ready
	$(BIN)/uv pip install --quiet --reinstall --no-deps --python-platform windows \
	--target $(WINE)/python/Lib/site-packages dist/*-win_amd64.whl
	rm -rf $(addprefix $(WINE)/,tests examples benchmarks)
	cp -r tests examples benchmarks pyproject.toml $(WINE)
	cd $(WINE) && $(CURDIR)/.ci/wine/run . python -m pytest $(WINDOWS_TESTS) $(ARGS)

# The tests of the operators and the tape, on a build of their own. Python leaks by design, and Paddle mixes up two
# kinds of delete at exit. Under the sanitizer, exceptions need libstdc++ loaded early, and Paddle
# needs the way to its own libraries.
sanitize: $(VENV)/.full
	CXX=g++ CXXFLAGS="-fsanitize=address -O1 -g1" FLAGS_use_system_allocator=1 \
	ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	LD_LIBRARY_PATH="$$(echo $(abspath $(VENV))/lib/python*/site-packages/paddle/libs)" \
	$(BIN)/python -m pytest --capture=sys -m "not slow" tests/kernels/test_operators.py \
	tests/kernels/test_tape.py $(ARGS)

bench: $(VENV)/.full $(PEERS)/.full
	$(BIN)/python -m benchmarks --peer-python $(PEERS)/bin/python $(ARGS)

# Paddle has no wheel for a later Python, which pip would report only as "no matching distribution".
NEWEST_PYTHON := $(if $(filter gpu,$(PADDLE)),12,13)
$(BIN)/python:
	@$(PYTHON) -c 'import sys; v = sys.version_info[:2]; (3, 10) <= v <= (3, $(NEWEST_PYTHON)) or \
	sys.exit("Python 3.10 to 3.$(NEWEST_PYTHON) is needed, and $(PYTHON) is %d.%d. Name another, as in: make PYTHON=python3.12" % v)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.train: pyproject.toml | $(BIN)/python
	@echo "Installing parl-algos and Paddle into $(VENV) ..."
	$(PIP) -e ".[$(PADDLE)]"
	@touch $@

$(VENV)/.core: $(VENV)/.train
	$(PIP) pytest hypothesis
	@touch $@

# The pip that comes with Python 3.10 searches without end for these extras.
# The real PARL's own pins cannot be met on today's Python, so it comes without them.
$(VENV)/.full: pyproject.toml | $(BIN)/python
	@echo "Installing parl-algos with all that the checks need into $(VENV) ..."
	$(PIP) "pip>=24"
	$(PIP) -e ".[$(PADDLE),$(EXTRAS)]"
	$(PIP) --no-deps parl==2.2.1
	@touch $@ $(VENV)/.train

# pip cannot ask for the lowest versions. pytest comes in the same call, so that it raises none.
$(LOWEST)/.lowest: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)/bin/python --resolution lowest-direct \
	--only-binary :all: -r pyproject.toml --extra cpu "pytest>=8"
	@touch $@

$(WINE)/.ready: pyproject.toml $(wildcard .ci/wine/*) | $(VENV)/.full
	.ci/wine/install $(WINE) $(BIN)/uv
	@touch $@

# PyTorch first and pinned, so that no other requirement picks its build.
$(PEERS)/.full: benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet $(shell grep ^torch benchmarks/peers.txt)
	$(PEERS)/bin/python -m pip install --quiet -r benchmarks/peers.txt
	@touch $@
