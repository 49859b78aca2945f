# Needs Python 3.11 or later, make and a C compiler. Each MPI wheel gets an environment of its own
# under .venv, because both install a libmpi and an mpiexec.

PYTHON ?= python3
OPENMPI := .venv/openmpi
MPICH := .venv/mpich
IMPI := .venv/impi
# Kept by `make clean`, because it takes minutes to build.
MPICH_EVENTS ?= .cache/mpich-events
OPENMPI_4 ?= $(wildcard /usr/lib/*-linux-gnu/libmpi.so.40)
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

REQUIREMENTS := pyproject.toml constraints.txt
PROBE_SOURCES := mpiscope/recording/codes.py \
	$(shell find mpiscope/probe -name __pycache__ -prune -o -type f -print)

.PHONY: help demo test test-openmpi test-mpich test-all test-impi test-mpich-events test-openmpi-4 \
	lint bench assets clean

help:
	@echo "make demo    watch 4 engines solve the heat equation (ARGS='--duration 30')"
	@echo "make test    all tests on Open MPI, and the MPI tests again on MPICH (ARGS='-k ring')"
	@echo "make test-all  those, and the MPI_T tests on Intel MPI, Debian's Open MPI and a full MPICH"
	@echo "make lint    style, types, import rules, and a C build without warnings"
	@echo "make bench   what watching costs"
	@echo "make assets  retake the screenshots from a real run"
	@echo "make clean   remove the environments and the build"

demo: $(OPENMPI)/probe.stamp
	@$(OPENMPI)/bin/mpiscope demo $(ARGS)

# Side by side, since both mostly wait.
test: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp $(MPICH)/tools.stamp $(MPICH)/probe.stamp
	@echo "Testing on Open MPI and MPICH. Each report comes whole, after some minutes."
	@$(MAKE) --no-print-directory --jobs 2 --keep-going --output-sync test-openmpi test-mpich

test-openmpi: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp
	$(OPENMPI)/bin/python -m pytest $(ARGS)

test-mpich: $(MPICH)/tools.stamp $(MPICH)/probe.stamp
	$(MPICH)/bin/python -m pytest tests/mpi $(ARGS)

test-all: test test-impi test-mpich-events test-openmpi-4

test-impi: $(IMPI)/probe.stamp
	$(IMPI)/bin/python -m pytest tests/mpi/mpit $(ARGS)

# No stock library raises an MPI_T event. This MPICH does, and talks over loopback only.
test-mpich-events: $(MPICH)/tools.stamp $(MPICH)/probe.stamp
	tests/libraries/build-mpich.sh $(MPICH_EVENTS)
	MPI4PY_LIBMPI=$(abspath $(MPICH_EVENTS))/lib/libmpi.so.12 FI_PROVIDER=sockets \
		FI_SOCKETS_IFACE=lo $(MPICH)/bin/python -m pytest tests/mpi/mpit $(ARGS)

test-openmpi-4: $(MPICH)/tools.stamp $(MPICH)/probe.stamp
	@test -n "$(OPENMPI_4)" || { echo "Run: apt-get install libopenmpi-dev openmpi-bin"; exit 1; }
	MPI4PY_LIBMPI=$(OPENMPI_4) $(MPICH)/bin/python -m pytest tests/mpi/mpit $(ARGS)

lint: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp
	$(OPENMPI)/bin/ruff check
	$(OPENMPI)/bin/ruff format --check
	$(OPENMPI)/bin/mypy
	$(OPENMPI)/bin/lint-imports --no-cache
	git ls-files -z '*.c' '*.h' | xargs -0 -r $(OPENMPI)/bin/clang-format --dry-run -Werror
	$(OPENMPI)/bin/python -m pip wheel --quiet --disable-pip-version-check --no-deps \
		--wheel-dir build/lint -Ccmake.define.MPISCOPE_WERROR=ON .

bench: $(OPENMPI)/probe.stamp
	$(OPENMPI)/bin/python tests/benchmarks/run.py $(ARGS)

assets: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp
	$(OPENMPI)/bin/python assets/retake.py

clean:
	rm -rf .venv build

$(OPENMPI)/pyvenv.cfg $(MPICH)/pyvenv.cfg $(IMPI)/pyvenv.cfg: .venv/%/pyvenv.cfg:
	$(PYTHON) -m venv .venv/$*

# The Python source is used in place. Only a change to the probe needs another install.
$(OPENMPI)/probe.stamp $(MPICH)/probe.stamp: .venv/%/probe.stamp: \
		.venv/%/pyvenv.cfg $(REQUIREMENTS) $(PROBE_SOURCES)
	@echo "Installing mpiscope and $* into .venv/$*"
	@.venv/$*/bin/python $(INSTALL) --editable '.[$*]'
	@touch $@

$(IMPI)/probe.stamp: $(IMPI)/pyvenv.cfg $(REQUIREMENTS) $(PROBE_SOURCES)
	@echo "Installing mpiscope and Intel MPI into $(IMPI)"
	@$(IMPI)/bin/python $(INSTALL) --editable '.[test]' impi-rt impi-devel
	@touch $@

$(OPENMPI)/tools.stamp: EXTRAS := lab,lint,test
$(MPICH)/tools.stamp: EXTRAS := test
$(OPENMPI)/tools.stamp $(MPICH)/tools.stamp: .venv/%/tools.stamp: .venv/%/pyvenv.cfg $(REQUIREMENTS)
	@echo "Installing mpiscope, $* and the tools for $(EXTRAS) into .venv/$*"
	@.venv/$*/bin/python $(INSTALL) --editable '.[$*,$(EXTRAS)]'
	@touch $@ .venv/$*/probe.stamp
