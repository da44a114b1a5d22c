# The Python package, in place: `python -m oxccl.lang` works in this folder after `make build`, and
# anywhere with PYTHONPATH set to its `python`.

pytest-9.2.0 := pytest==9.2.0
PYTEST := $(TOOLS)/pytest-9.2.0

.PHONY: python-links
build test: python-links
test: | $(PYTEST)

python-links:
	@ln -sfr '$(RELEASE)/liboxccl_python.so' python/oxccl/_native.abi3.so
	@ln -sfT python/oxccl oxccl

# Exit code 5 says that no test matches.
TEST_PYTHON = OXCCL_TEST_COMMAND='$(RELEASE)/oxccl' PYTHONPATH=$(PYTEST) $(PYTHON) -m pytest \
              $(if $(ONLY),-k '$(ONLY)' || [ $$? = 5 ])
export PYTHON
