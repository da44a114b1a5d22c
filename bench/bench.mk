# Needs a quiet machine, and resumes if it is stopped.
.PHONY: performance
performance: build
	$(PYTHON) bench/performance.py --lib '$(RELEASE)/liboxccl.so' $(if $(ONLY),--only '$(ONLY)')
