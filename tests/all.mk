# The parts of `make test-all`: what is too slow for `make test`, or needs more than it installs.

IMPI := .venv/impi
# Kept by `make clean`, because it takes minutes to build.
MPICH_EVENTS ?= .cache/mpich-events
OPENMPI_4 ?= $(wildcard /usr/lib/*-linux-gnu/libmpi.so.40)

.PHONY: test-all test-impi test-mpich-events test-openmpi-4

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

$(IMPI)/pyvenv.cfg:
	$(PYTHON) -m venv $(IMPI)

$(IMPI)/probe.stamp: $(IMPI)/pyvenv.cfg $(REQUIREMENTS) $(PROBE_SOURCES)
	@echo "Installing mpiscope and Intel MPI into $(IMPI)"
	@$(IMPI)/bin/python $(INSTALL) --editable '.[test]' impi-rt impi-devel
	@touch $@
