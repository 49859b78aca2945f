# The parts of `make test-all`: what is too slow for `make test`, or needs more than it installs.
# docs/development.md says what each needs. What takes long to get is kept in .cache.

LIBRARIES := openmpi-4 mpich-4 impi mpi-abi
PYTHONS := 3.12 3.13 3.14
MPICH_EVENTS ?= .cache/mpich-events
PACKAGES := .cache/conda
MPI4PY := .cache/mpi4py-$(shell sed -n 's/^mpi4py==//p' constraints.txt)

ALL_PARTS := $(LIBRARIES:%=test-%) $(PYTHONS:%=test-python-%) test-mpich-events \
	test-mpi4py-openmpi test-mpi4py-mpich test-packages test-asan test-tsan \
	test-slurm test-fuzz test-random-programs test-cut-link test-slow-examples \
	test-aarch64 test-tuning test-reserved-openmpi test-reserved-mpich

.PHONY: test-all test-newest-python coverage $(ALL_PARTS)

test-all: test $(ALL_PARTS)

# CI runs this one besides `make test`.
test-newest-python: test-python-$(lastword $(PYTHONS))

# A part whose MPI does not load must fail, rather than skip all its tests.
$(ALL_PARTS): export CI := true

# Other MPI libraries

$(LIBRARIES:%=test-%): test-%: .venv/%/probe.stamp
	$(call pytest,.venv/$*,tests/mpi -m 'not any_mpi')

# mpi4py's wheel asks the loader for MPICH by a name that Debian does not give it.
test-mpich-4: export LD_LIBRARY_PATH := $(CURDIR)/.venv/mpich-4/lib

# Intel MPI's ranks spin without yielding, and twenty of them starve each other's agents.
test-impi: export I_MPI_THREAD_YIELD := 3
test-impi: export I_MPI_THREAD_SLEEP := 100
test-impi: export I_MPI_PIN := 0

.venv/impi/probe.stamp: REQUIRED := impi-rt impi-devel
.venv/mpi-abi/probe.stamp: REQUIRED := mpich
.venv/openmpi-4/probe.stamp: LINK := libmpi.so.40 libmpi.so.40 libopenmpi-dev openmpi-bin
.venv/mpich-4/probe.stamp: LINK := libmpich.so.12 libmpi.so.12 libmpich-dev mpich

# LINK is Debian's library, the name by which mpi4py looks in its environment, and the packages.
$(LIBRARIES:%=.venv/%/probe.stamp): .venv/%/probe.stamp: build/editable.stamp $(REQUIREMENTS)
	@echo "Installing mpiscope for $* into .venv/$*"
	@$(UV) venv --allow-existing --python $(BUILDER)/bin/python .venv/$*
	@$(UV) pip install --python .venv/$* --constraint constraints.txt \
		--reinstall-package mpiscope "$$(echo build/editable/*.whl)[test]" $(REQUIRED)
	@set -- $(LINK); test $$# = 0 || { ln -sf /usr/lib/*-linux-gnu/$$1 .venv/$*/lib/$$2 && \
		test -e .venv/$*/lib/$$2; } || { echo "Run: apt-get install $$3 $$4"; exit 1; }
	@touch $@

# mpi4py's wheel has no module for the standard ABI, so it is compiled for that, and quickly.
test-mpi-abi: .venv/mpi-abi/mpi4py.stamp
.venv/mpi-abi/mpi4py.stamp: .venv/mpi-abi/probe.stamp
	@.venv/mpi-abi/bin/python -c 'from mpi4py import MPI; exit(MPI.Get_abi_version()[0] < 1)' || \
		MPICC=$(abspath $(@D))/bin/mpicc_abi CFLAGS=-O0 LDFLAGS=-Wl,-rpath,$(abspath $(@D))/lib \
		$(UV) pip install --python $(@D) --constraint constraints.txt --no-cache \
		--no-binary mpi4py --reinstall-package mpi4py mpi4py
	@touch $@

# No stock library raises an MPI_T event. This MPICH does, and talks over loopback only.
test-mpich-events: $(MPICH)/tools.stamp $(MPICH)/probe.stamp
	tests/libraries/build-mpich.sh $(MPICH_EVENTS)
	export MPI4PY_LIBMPI=$(abspath $(MPICH_EVENTS))/lib/libmpi.so.12 FI_PROVIDER=sockets \
		FI_SOCKETS_IFACE=lo; $(call pytest,$(MPICH),tests/mpi/mpit)

# Other people's programs

test-mpi4py-openmpi test-mpi4py-mpich: test-mpi4py-%: \
		.venv/%/tools.stamp .venv/%/probe.stamp | $(MPI4PY)/test
	export MPI4PY_SOURCE=$(abspath $(MPI4PY)); \
		$(call pytest,.venv/$*,-s tests/libraries/test_mpi4py_suite.py \
		--deselect tests/libraries/test_mpi4py_suite.py::test_beside_a_reserved_rank)

test-reserved-openmpi test-reserved-mpich: test-reserved-%: \
		.venv/%/tools.stamp .venv/%/probe.stamp | $(MPI4PY)/test
	export MPI4PY_SOURCE=$(abspath $(MPI4PY)); \
		$(call pytest,.venv/$*,-s tests/libraries/test_reserved_ranks_slowly.py \
		tests/libraries/test_mpi4py_suite.py::test_beside_a_reserved_rank)

$(MPI4PY)/test: | $(BUILDER)/tools.stamp
	$(BUILDER)/bin/python -m pip download --quiet --disable-pip-version-check --no-deps \
		--no-binary mpi4py --constraint constraints.txt --dest .cache mpi4py
	tar --extract --directory .cache --file $(MPI4PY).tar.gz

test-packages: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp | $(PACKAGES)/bin/python
	export PACKAGES_PYTHON=$(abspath $(PACKAGES))/bin/python; \
		$(call pytest,$(OPENMPI),tests/libraries/test_packages.py)

$(PACKAGES)/bin/python: | $(BUILDER)/tools.stamp
	micromamba create --yes --quiet --prefix $(abspath $(PACKAGES)) --channel conda-forge \
		python=$$($(BUILDER)/bin/python -c 'import sys; print("%d.%d" % sys.version_info[:2])') \
		mpich mpi4py petsc4py 'h5py=*=mpi_mpich*'

# Needs root, and: apt-get install slurmctld slurmd slurm-client munge iproute2
test-slurm: setup
	$(call pytest,$(OPENMPI),tests/slurm)
	$(call pytest,$(MPICH),tests/slurm)

test-fuzz: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp
	export MPISCOPE_FUZZ_ROUNDS=20000; \
		$(call pytest,$(OPENMPI),tests/unit/recording -k fuzz)
	export MPISCOPE_FUZZ_ROUNDS=2000; \
		$(call pytest,$(OPENMPI),--timeout 1800 tests/unit/test_wire.py \
		tests/mpi/nodes/test_spoiled_segments.py)

test-random-programs: setup
	export MPISCOPE_FUZZ_ROUNDS=5000; \
		$(call pytest,$(OPENMPI),tests/unit/analysis/test_random_programs.py)
	export MPISCOPE_FUZZ_ROUNDS=1000; \
		$(call pytest,$(OPENMPI),tests/mpi/test_hangs.py -k random_programs)
	export MPISCOPE_FUZZ_ROUNDS=1000; \
		$(call pytest,$(MPICH),tests/mpi/test_hangs.py -k random_programs)

test-slow-examples: $(OPENMPI)/tools.stamp $(OPENMPI)/probe.stamp
	export MPISCOPE_SLOW_EXAMPLES=1; $(call pytest,$(OPENMPI),tests/docs/test_findings.py)

test-tuning: $(OPENMPI)/probe.stamp $(MPICH)/probe.stamp .venv/impi/probe.stamp
	$(call pytest,$(OPENMPI),tests/tuning)
	$(call pytest,$(MPICH),tests/tuning tests/mpi/test_tuning.py)
	$(call pytest,.venv/impi,tests/tuning -k library)

test-cut-link: $(MPICH)/tools.stamp $(MPICH)/probe.stamp
	export MPISCOPE_CUT_SECONDS=30; $(call pytest,$(MPICH),tests/mpi/nodes/test_hosts.py -k cut)

# Needs: apt-get install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
AARCH64 := $(CURDIR)/build/aarch64
test-aarch64: $(MPICH)/tools.stamp $(MPICH)/probe.stamp
	$(UV) pip install --python $(MPICH) --python-platform aarch64-manylinux_2_34 \
		--constraint constraints.txt --target $(AARCH64)/mpich mpich
	export PATH="$(CURDIR)/$(BUILDER)/bin:$$PATH"; cmake -S mpiscope/probe -B $(AARCH64)/probe -G Ninja \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_BUILD_TYPE=Release \
		-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CROSSCOMPILING_EMULATOR=/usr/bin/env \
		-DPython_EXECUTABLE=$(abspath $(BUILDER))/bin/python -DMPISCOPE_WERROR=ON \
		-DPython_INCLUDE_DIR=$$(python -c 'import sysconfig; print(sysconfig.get_path("include"))') && \
		cmake --build $(AARCH64)/probe
	export AARCH64_BUILD=$(AARCH64); $(call pytest,$(MPICH),tests/libraries/test_aarch64.py)

# Other builds of the probe: for Open MPI alone, and without the optimization that takes so long.

REBUILT := asan tsan coverage $(PYTHONS:%=python-%)
NEWEST := .cache/python-$(lastword $(PYTHONS))/bin/python
COVERAGE := $(CURDIR)/build/coverage
# These builds lack the core for MPICH, which the tests of its Fortran need.
NO_MPICH := -k 'not mpifort.mpich'

.venv/asan/probe.stamp: SANITIZE := address,undefined
.venv/tsan/probe.stamp: SANITIZE := thread
.venv/asan/probe.stamp .venv/tsan/probe.stamp: INTERPRETER := $(BUILDER)/bin/python
# From 3.12 on, coverage.py slows a line only the first time that it runs.
.venv/coverage/probe.stamp: INTERPRETER := $(NEWEST)
.venv/coverage/probe.stamp: ALSO := -Cbuild-dir=$(COVERAGE)/probe -Ccmake.define.MPISCOPE_COVERAGE=ON \
	--editable '.[coverage,lab,pandas]'
.venv/coverage/probe.stamp: | $(NEWEST)
$(PYTHONS:%=.venv/python-%/probe.stamp): INTERPRETER = .cache/$*/bin/python
$(PYTHONS:%=.venv/python-%/probe.stamp): .venv/%/probe.stamp: | .cache/%/bin/python

$(PYTHONS:%=.cache/python-%/bin/python): .cache/python-%/bin/python:
	micromamba create --yes --quiet --prefix $(abspath .cache/python-$*) --channel conda-forge python=$*

$(REBUILT:%=.venv/%/probe.stamp): .venv/%/probe.stamp: \
		$(BUILDER)/tools.stamp $(PROBE_SOURCES) build/modules.txt
	@echo "Building the probe for $* into .venv/$*"
	@$(UV) venv --allow-existing --no-python-downloads --python $(INTERPRETER) .venv/$*
	@$(UV) pip install --python .venv/$* --constraint constraints.txt \
		--build-constraint constraints.txt --reinstall-package mpiscope \
		-Ccmake.build-type=None -Ccmake.define.MPISCOPE_ABI=openmpi -Cinstall.strip=false \
		-Ccmake.define.MPISCOPE_SANITIZE=$(SANITIZE) --editable '.[openmpi,test]' $(ALSO)
	@touch $@

# What depends on the interpreter's internals: lines, Python tools, and forks.
$(PYTHONS:%=test-python-%): test-%: .venv/%/probe.stamp
	$(call pytest,.venv/$*,tests/mpi/probe/test_stream.py tests/mpi/launch/test_unchanged.py \
		tests/mpi/probe/test_paths.py tests/mpi/stack/test_tools_while_running.py \
		tests/mpi/probe/test_sampling.py tests/mpi/checks/test_checked_runs.py \
		tests/mpi/checks/test_endings.py::test_python_and_native_frames_beside_faulthandler)

# Any process may load the probe, so all get the runtime, and report into files: some tests expect
# their job to fail. Python and MPI leak by design, and keep their own signal handlers.
REPORTS := $(CURDIR)/build/sanitizer-reports
SANITIZER_OPTIONS := log_path=$(REPORTS)/report:detect_leaks=0:handle_segv=0:print_stacktrace=1

test-asan: .venv/asan/probe.stamp
	@rm -rf $(REPORTS) && mkdir -p $(REPORTS)
	export ASAN_OPTIONS=$(SANITIZER_OPTIONS):verify_asan_link_order=0 \
		UBSAN_OPTIONS=$(SANITIZER_OPTIONS) LD_PRELOAD=$$($(CC) -print-file-name=libasan.so); \
		$(call pytest,.venv/asan,$(NO_MPICH) tests/mpi/probe tests/mpi/stack tests/mpi/mpit \
		tests/mpi/checks/test_every_run.py); \
		status=$$?; ! grep -rh '' $(REPORTS) && exit $$status

test-tsan: .venv/tsan/probe.stamp
	$(call pytest,.venv/tsan,tests/libraries/test_races.py)

# Every process counts its own lines, and one that is killed loses its count.
coverage: export COVERAGE_FILE := $(COVERAGE)/counts/python
coverage: .venv/coverage/probe.stamp
	@rm -rf $(COVERAGE)/counts && mkdir $(COVERAGE)/counts && find $(COVERAGE) -name '*.gcda' -delete
	-.venv/coverage/bin/coverage run -m pytest --ignore tests/package $(NO_MPICH) $(ARGS)
	.venv/coverage/bin/coverage combine --quiet
	.venv/coverage/bin/coverage report --show-missing --skip-covered | tee $(COVERAGE)/python.txt
	.venv/coverage/bin/gcovr --filter mpiscope/probe $(COVERAGE)/probe | tee $(COVERAGE)/c.txt
