# The Python package, in place: `python -m oxccl.lang` works in this folder after `make build`, and
# anywhere with PYTHONPATH set to its `python`.

export PYTHON
pytest-9.2.0 := pytest==9.2.0
PYTEST := $(TOOLS)/pytest-9.2.0

test: | $(PYTEST)

# A copy, since a plain `cargo build` leaves the module empty.
define PLACE_PYTHON
@install -C '$(RELEASE)/liboxccl_python.so' python/oxccl/_native.abi3.so
@ln -sfT python/oxccl oxccl
@$(PYTHON) -m compileall -q python/oxccl
endef

# Exit code 5 says that no test matches.
TEST_PYTHON = OXCCL_TEST_COMMAND='$(RELEASE)/oxccl' PYTHONPATH=$(PYTEST) $(PYTHON) -m pytest \
              $(if $(ONLY),-k '$(ONLY)' || [ $$? = 5 ])
