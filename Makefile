# Needs Python 3.11 or later, make and a C compiler. Each MPI wheel gets an environment of its own
# under .venv, because both install a libmpi and an mpiexec.

PYTHON ?= python3
# How many parts of `make test` run side by side.
JOBS ?= 2

BUILDER := .venv/builder
OPENMPI := .venv/openmpi
MPICH := .venv/mpich
UV := $(BUILDER)/bin/uv --quiet
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

REQUIREMENTS := pyproject.toml constraints.txt
PROBE_SOURCES := mpiscope/recording/codes.py \
	$(shell find mpiscope/probe -name __pycache__ -prune -o -type f -print)

# Container images often set this. Each of the tests' many processes would compile all it imports.
unexport PYTHONDONTWRITEBYTECODE

# The longest first, so that the short ones even out the end.
TEST_PARTS := test-openmpi test-mpich test-ui test-rest

.PHONY: help demo setup check test-unit docs test $(TEST_PARTS) test-lessons-mpich test-installs lint wheel bench assets clean ALWAYS

help:
	@echo "make demo      watch real engines in a browser (ARGS='--duration 30')"
	@echo "make check     lint, and the tests that need no MPI and no browser: about a minute"
	@echo "make test      all tests on Open MPI, and the MPI tests again on MPICH (ARGS='-k ring')"
	@echo "make test-all  those, and the slow ones: more MPIs and Pythons, sanitizers (tests/all.mk)"
	@echo "make lint      style, types, import rules, and a C build without warnings"
	@echo "make coverage  which lines of Python and C the tests run"
	@echo "make docs      build docs/api.md from the docstrings"
	@echo "make wheel     build the package into dist/"
	@echo "make bench     what watching costs"
	@echo "make assets    retake the pictures from a real run"
	@echo "make clean     remove the environments and the build"

demo: $(OPENMPI)/probe.stamp
	@$(OPENMPI)/bin/mpiscope demo $(ARGS)

setup: $(OPENMPI)/probe.stamp $(OPENMPI)/tools.stamp $(MPICH)/probe.stamp $(MPICH)/tools.stamp

check: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp
	@$(MAKE) --no-print-directory --jobs $(JOBS) --keep-going --output-sync test-unit lint

test: setup
	@echo "Testing on Open MPI and MPICH. Each part's report comes whole, after some minutes."
	@$(MAKE) --no-print-directory --jobs $(JOBS) --keep-going --output-sync $(TEST_PARTS) $(MORE_PARTS)

# $(call pytest,ENVIRONMENT,TESTS). Status 5 means that ARGS chose no test of this part.
pytest = $(1)/bin/python -m pytest $(2) $(ARGS) $(if $(ARGS),|| test $$? = 5)

test-unit: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp
	$(call pytest,$(OPENMPI),tests/unit)

test-openmpi: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp
	$(call pytest,$(OPENMPI),tests/mpi)

test-mpich: $(MPICH)/tools.stamp $(MPICH)/probe.stamp
	$(call pytest,$(MPICH),tests/mpi -m 'not any_mpi')
	$(call pytest,$(MPICH),tests/lessons -k 'tuning or sessions')
	$(call pytest,$(MPICH),tests/ui/test_status.py -m 'not any_mpi')

test-ui: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp
	$(call pytest,$(OPENMPI),tests/ui)

test-rest: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp wheel
	$(call pytest,$(OPENMPI),--deselect tests/mpi/ --deselect tests/ui/)

test-all: test-lessons-mpich
test-lessons-mpich: $(MPICH)/tools.stamp $(MPICH)/probe.stamp
	$(call pytest,$(MPICH),tests/lessons)

test-all: test-installs
test-installs: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp wheel
	$(call pytest,$(OPENMPI),tests/package --ignore tests/package/test_wheel.py)

# CMake remembers the option, so later builds in this checkout are as strict and compile nothing anew.
lint: STRICT := "cmake.define.MPISCOPE_WERROR": "ON"
lint: wheel $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp
	$(OPENMPI)/bin/ruff check
	$(OPENMPI)/bin/ruff format --check
	$(OPENMPI)/bin/mypy
	$(OPENMPI)/bin/lint-imports --no-cache
	find mpiscope tests -name '*.[ch]' -exec $(OPENMPI)/bin/clang-format --dry-run -Werror {} +

bench: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp
	@$(UV) pip install --python $(OPENMPI) --constraint constraints.txt py-spy scalene viztracer
	$(OPENMPI)/bin/python tests/benchmarks/run.py $(ARGS)

docs: $(OPENMPI)/probe.stamp
	$(OPENMPI)/bin/python docs/build_api.py

assets: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp
	$(OPENMPI)/bin/python assets/retake.py

clean:
	rm -rf .venv build dist

# $(call build,HOOK,DIRECTORY) calls the build backend as an installer would, but always with one
# Python and in one place, so that the probe is compiled once for all environments.
build = rm -rf $(2) && mkdir -p build $(2) && PATH="$(CURDIR)/$(BUILDER)/bin:$$PATH" \
	flock build $(BUILDER)/bin/python -c 'import scikit_build_core.build as backend; \
	backend.$(1)("$(2)", {"build-dir": "build/probe", $(STRICT)})' >build/$(1).log 2>&1 \
	|| { cat build/$(1).log; exit 1; }

wheel: $(BUILDER)/tools.stamp
	@echo "Building the wheel into dist/"
	@$(call build,build_wheel,dist)

build/modules.txt: ALWAYS
	@mkdir -p build && find mpiscope -name '*.py' | sort >$@.now
	@cmp -s $@.now $@ && rm $@.now || mv $@.now $@

# The Python source is used in place, through a map of its modules.
build/editable.stamp: $(BUILDER)/tools.stamp $(PROBE_SOURCES) build/modules.txt
	@echo "Building the probe"
	@$(call build,build_editable,build/editable)
	@touch $@

$(BUILDER)/tools.stamp: $(REQUIREMENTS)
	@echo "Installing the build tools into $(BUILDER)"
	@$(PYTHON) -m venv $(BUILDER)
	@$(BUILDER)/bin/python $(INSTALL) uv
	@$(UV) pip install --python $(BUILDER) --constraint constraints.txt \
		cmake ninja pympistandard scikit-build-core
	@touch $@

$(OPENMPI)/pyvenv.cfg $(MPICH)/pyvenv.cfg: .venv/%/pyvenv.cfg: | $(BUILDER)/tools.stamp
	@$(UV) venv --seed --python $(BUILDER)/bin/python .venv/$*

$(OPENMPI)/probe.stamp $(MPICH)/probe.stamp: .venv/%/probe.stamp: \
		.venv/%/pyvenv.cfg build/editable.stamp
	@echo "Installing mpiscope and $* into .venv/$*"
	@$(UV) pip install --python .venv/$* --constraint constraints.txt \
		--reinstall-package mpiscope "$$(echo build/editable/*.whl)[$*]"
	@touch $@

$(OPENMPI)/tools.stamp: EXTRAS := lab lint otf2 pandas test
$(MPICH)/tools.stamp: EXTRAS := test
$(OPENMPI)/tools.stamp $(MPICH)/tools.stamp: .venv/%/tools.stamp: .venv/%/pyvenv.cfg $(REQUIREMENTS)
	@echo "Installing the tools for $(EXTRAS) into .venv/$*"
	@$(UV) pip install --python .venv/$* --constraint constraints.txt \
		--requirements pyproject.toml $(addprefix --extra ,$(EXTRAS))
	@touch $@

include tests/all.mk
