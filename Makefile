# Needs Python 3.11 or later, make and a C compiler. Each MPI wheel gets an environment of its own
# under .venv, because both install a libmpi and an mpiexec.

PYTHON ?= python3
OPENMPI := .venv/openmpi
MPICH := .venv/mpich
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

REQUIREMENTS := pyproject.toml constraints.txt
PROBE_SOURCES := mpiscope/recording/codes.py \
	$(shell find mpiscope/probe -name __pycache__ -prune -o -type f -print)

.PHONY: help demo test test-openmpi test-mpich lint bench assets clean

help:
	@echo "make demo    watch 4 engines solve the heat equation (ARGS='--duration 30')"
	@echo "make test    all tests on Open MPI, and the MPI tests again on MPICH (ARGS='-k ring')"
	@echo "make test-all  those, and the slow ones: more MPIs and Pythons, sanitizers (tests/all.mk)"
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

$(OPENMPI)/pyvenv.cfg $(MPICH)/pyvenv.cfg: .venv/%/pyvenv.cfg:
	$(PYTHON) -m venv .venv/$*

# The Python source is used in place. Only a change to the probe needs another install.
$(OPENMPI)/probe.stamp $(MPICH)/probe.stamp: .venv/%/probe.stamp: \
		.venv/%/pyvenv.cfg $(REQUIREMENTS) $(PROBE_SOURCES)
	@echo "Installing mpiscope and $* into .venv/$*"
	@.venv/$*/bin/python $(INSTALL) --editable '.[$*]'
	@touch $@

$(OPENMPI)/tools.stamp: EXTRAS := lab,lint,test
$(MPICH)/tools.stamp: EXTRAS := test
$(OPENMPI)/tools.stamp $(MPICH)/tools.stamp: .venv/%/tools.stamp: .venv/%/pyvenv.cfg $(REQUIREMENTS)
	@echo "Installing mpiscope, $* and the tools for $(EXTRAS) into .venv/$*"
	@.venv/$*/bin/python $(INSTALL) --editable '.[$*,$(EXTRAS)]'
	@touch $@ .venv/$*/probe.stamp

include tests/all.mk
