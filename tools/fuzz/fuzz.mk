FUZZ ?= xml handshake control
FUZZ_SECONDS ?= 600
FUZZ_DIR ?= $(dir $(RELEASE))fuzz

# With a target named, these flags spare build scripts and macros.
FUZZ_HOST = $(shell $(CARGO) -vV | sed -n 's/^host: //p')
FUZZ_RUSTFLAGS := --cfg fuzzing -Cdebug-assertions -Cpasses=sancov-module \
                  $(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)

.PHONY: fuzz fuzzer

# It takes the system's compilers, so the kernels are compiled only if there is an nvcc on PATH.
fuzzer:
	env -u HOST_CXX NVCC= OXCCL_NVRTC= OXCCL_SYSROOT= RUSTFLAGS='$(FUZZ_RUSTFLAGS)' $(CARGO) build --release --locked --package oxccl-fuzz \
	  --features libfuzzer --target $(FUZZ_HOST) --target-dir $(FUZZ_DIR)

fuzz: $(addprefix fuzz-,$(FUZZ))

# libFuzzer's timeout is off, since it counts time spent waiting for a core. The fuzzer has its own.
fuzz-%: fuzzer
	mkdir -p $(FUZZ_DIR)/$*/corpus
	cd $(FUZZ_DIR)/$* && FUZZ_TARGET=$* FUZZ_SECONDS=$(FUZZ_SECONDS) ../$(FUZZ_HOST)/release/oxccl-fuzz \
	  -timeout=0 -print_final_stats=1 -print_funcs=0 $(addprefix -dict=$(CURDIR)/,$(wildcard tools/fuzz/$*.dict)) \
	  $(or $(FUZZ_INPUT),corpus)
