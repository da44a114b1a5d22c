# The Python package: in place, where it works in this folder after `make build` and anywhere with
# PYTHONPATH set to its `python`; and as a wheel.

export PYTHON
pytest-9.2.0 := pytest==9.2.0
numpy-2.2.6 := numpy==2.2.6
expecttest-0.3.0 := expecttest==0.3.0
setuptools-84.2.1 := setuptools==84.2.1
auditwheel-6.8.2 := auditwheel==6.8.2 patchelf==0.17.2.4
PYTEST := $(TOOLS)/pytest-9.2.0
SETUPTOOLS := $(TOOLS)/setuptools-84.2.1
AUDITWHEEL := $(if $(GLIBC),$(TOOLS)/auditwheel-6.8.2)

export OXCCL_TEST_NUMPY := $(TOOLS)/numpy-2.2.6
export OXCCL_TEST_OPEN_MPI := $(TOOLS)/mpirun-openmpi-5.0.11
export OXCCL_TEST_MPICH := $(TOOLS)/mpirun-mpich-5.0.2

test: | $(PYTEST) $(SETUPTOOLS) $(AUDITWHEEL) $(OXCCL_TEST_NUMPY) $(OXCCL_TEST_OPEN_MPI) $(OXCCL_TEST_MPICH)

# These wheels hold only programs and libraries, which pip's `--target` would drop. Debian's pip
# puts a prefix's contents under `local`.
$(OXCCL_TEST_OPEN_MPI) $(OXCCL_TEST_MPICH): $(TOOLS)/mpirun-%:
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-deps --ignore-installed \
	  --no-warn-script-location --prefix $@.$$$$ $(subst -,==,$*) \
	  && { mv -T $$(ls -d $@.$$$$/local 2>/dev/null || echo $@.$$$$) $@; rm -rf $@.$$$$; }

# The module is a copy, since a plain `cargo build` leaves it empty.
define PLACE_PYTHON
@install -C '$(RELEASE)/liboxccl_python.so' python/oxccl/_native.abi3.so
@mkdir -p python/oxccl/bin python/oxccl/include python/oxccl/lib
@ln -sfr '$(RELEASE)/oxccl' python/oxccl/bin/
@ln -sfr include/*.h python/oxccl/include/
@ln -sfr '$(RELEASE)/liboxccl.so' python/oxccl/lib/libnccl.so.2
@ln -sfT python/oxccl oxccl
@$(PYTHON) -m compileall -q python/oxccl
endef

# Packs what is built, and compiles nothing. setuptools would keep files that have since gone.
WHEELS := $(RELEASE)/wheels
define PACK_WHEEL
@rm -rf '$(WHEELS)' target/setuptools
OXCCL_BUILT='$(RELEASE)' PYTHONPATH=$(SETUPTOOLS) $(PYTHON) -m pip wheel --quiet \
  --disable-pip-version-check --no-build-isolation --no-deps --wheel-dir '$(WHEELS)' .
$(if $(GLIBC),$(TAG_WHEEL))
endef

# auditwheel gives the tag only to a wheel that earns it.
define TAG_WHEEL
PATH="$(AUDITWHEEL)/bin:$$PATH" PYTHONPATH=$(AUDITWHEEL) $(PYTHON) -m auditwheel repair --only-plat \
  --plat manylinux_$(subst .,_,$(GLIBC))_$(MACHINE) --wheel-dir '$(WHEELS)' '$(WHEELS)'/*.whl
@rm '$(WHEELS)'/*-linux_*.whl
endef

.PHONY: wheel
wheel: build | $(SETUPTOOLS) $(AUDITWHEEL)
	$(PACK_WHEEL)

# Gloo's results are kept for each release of PyTorch. ONLY chooses tests here, and not the release.
SUITE_TORCH := $(or $(TORCH),2.11)
SUITE_PATH := $(TOOLS)/torch-$(SUITE_TORCH) $(OXCCL_TEST_NUMPY) $(TOOLS)/expecttest-0.3.0

.PHONY: torch-suite
torch-suite: build | $(SUITE_PATH)
	PYTHONPATH=python$(subst $() ,,$(SUITE_PATH:%=:%)) $(PYTHON) python/tests/torch_suite.py \
	  '$(RELEASE)/gloo-$(SUITE_TORCH).json' '$(ONLY)'

# Exit code 5 says that no test matches.
.PHONY: run-python-tests
run-python-tests:
	OXCCL_TEST_COMMAND='$(RELEASE)/oxccl' PYTHONPATH=$(PYTEST) $(PYTHON) -m pytest \
	  $(if $(ONLY),-k '$(ONLY)' || [ $$? = 5 ])
