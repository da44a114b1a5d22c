# make build                 the library, the `oxccl` command and `gpusim`, in target/release; and
#                            the Python package, in place
# make demo                  verifies a plan and runs it, on host memory and on simulated GPUs
# make test [ONLY=FILTER]    formatting, lints and all tests; or only the tests that match
# make test-arm              only the tests of the aarch64 build, under emulation
# make bindings              generates the Rust declarations again, after a change to a header
# make fuzz [FUZZ=TARGET]    each fuzz target, for ten minutes
# make campaign [TRIALS=N]   over a thousand jobs with a fault in each; or the one with that seed
# make torch-suite           PyTorch's own distributed tests on the CPU backend, beside Gloo; takes
#                            ONLY=FILTER and TORCH=2.16
# make wheel                 what `make build` gives, as a manylinux wheel in target/release/wheels
# make gpu-kit               an archive that tests and times the library on a machine with GPUs
# make performance           measures the host executor, and rewrites docs/reference/performance.md
# make install [PREFIX=DIR]  the library under NCCL's name, its headers, and the command; as root,
#                            after building as yourself: `sudo make -o build install`
#
# Needs Rust, a C and C++ compiler, and Python with pip. Other tools are fetched from PyPI into
# $(TOOLS), unless NVCC or LIBCLANG_PATH name your own.
# With GLIBC= the build links against the system's C library, and needs no Zig.

PREFIX ?= /usr/local
CARGO ?= cargo
PYTHON ?= python3
TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/oxccl
ifneq ($(words $(TOOLS)),1)
$(error make cannot use the folder '$(TOOLS)'; give TOOLS=DIR, with no space in it)
endif

RELEASE := $(or $(CARGO_TARGET_DIR),target)/release
# Every cargo command takes the same packages and profile, so that each reuses the others' work.
CARGO_FLAGS := --workspace --release --locked --features oxccl-python/module

# The library's kernels are compiled with CUDA 12, so that they load on drivers of both 12 and 13.
nvrtc-12.8.93 := nvidia-cuda-nvrtc-cu12==12.8.93 nvidia-cuda-nvcc-cu12==12.8.93 \
                 nvidia-nvfatbin-cu12==12.8.90 nvidia-cuda-runtime-cu12==12.8.90
# The tests' own CUDA programs need nvcc, which PyPI has only from CUDA 13 on.
# Pin all five: nvcc's wheel accepts any version of the others, but its ptxas does not.
cuda-13.0.88 := nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 \
                nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
libclang-18.1.1 := libclang==18.1.1
linters-0.17.8-2.5.0 := ruff==0.17.8 mypy==2.5.0

NVRTC_WHEELS := $(TOOLS)/nvrtc-12.8.93
ifeq ($(origin NVCC),undefined)
NVRTC_TOOLS := $(NVRTC_WHEELS)
export OXCCL_NVRTC := $(NVRTC_WHEELS)/nvidia
NVCC_WHEELS := $(TOOLS)/cuda-13.0.88
NVCC := $(NVCC_WHEELS)/nvidia/cu13/bin/nvcc
endif
ifeq ($(origin LIBCLANG_PATH),undefined)
TEST_TOOLS := $(TOOLS)/libclang-18.1.1
LIBCLANG_PATH := $(TEST_TOOLS)/clang/native
endif
export NVCC LIBCLANG_PATH
export OXCCL_TEST_TOOLS := $(TOOLS)

# What ships is linked against this glibc, and so runs on any that is as new.
GLIBC = 2.28
MACHINE := $(shell uname -m)
zig-0.15.2 := --no-compile ziglang==0.15.2
SYSROOT := $(TOOLS)/sysroot-0.15.2-$(GLIBC)
BUILD_TOOLS := $(NVRTC_TOOLS)
ifneq ($(GLIBC),)
BUILD_TOOLS += $(SYSROOT)
export OXCCL_SYSROOT := $(abspath $(SYSROOT))
# The SAT solver is the only C++, and needs that glibc's headers.
export HOST_CXX := $(OXCCL_SYSROOT)/zig-c++
endif

PYTHON_FILES := $(shell find . \( -name target -o -name '.?*' \) -prune -o -name '*.py' -print)
LINTERS := $(if $(PYTHON_FILES),$(TOOLS)/linters-0.17.8-2.5.0)

.PHONY: build demo lint test run-rust-tests bindings campaign install

build: | $(BUILD_TOOLS)
	$(CARGO) build $(CARGO_FLAGS)
	$(PLACE_PYTHON)

DEMO := $(dir $(RELEASE))demo
DEMO_PLAN := examples/plans/allreduce_ring_4.xml
DEMO_BENCH := $(DEMO)/oxccl bench allreduce -n 4 --plan $(DEMO_PLAN) -b 1K -e 256K -f 4

# The profile compiles the kernels for one architecture, and leaves $(RELEASE) alone.
demo: | $(NVRTC_TOOLS)
	OXCCL_SYSROOT= $(CARGO) build --profile demo --locked --no-default-features --package oxccl-cli --package gpusim
	$(DEMO)/oxccl verify $(DEMO_PLAN)
	@printf '\nOn host memory. This quick build is not optimised; `make build` gives one to time:\n'
	OXCCL_DEVICE=host $(DEMO_BENCH)
	@printf '\nOn four simulated GPUs. The results are checked, but the timings mean nothing:\n'
	OXCCL_DEVICE=cuda $(DEMO)/gpusim --gpus 4 -- $(DEMO_BENCH)

lint: | $(BUILD_TOOLS) $(LINTERS)
	$(CARGO) fmt --all --check
	$(CARGO) clippy $(CARGO_FLAGS) --all-targets -- -D warnings
ifneq ($(LINTERS),)
	$(LINTERS)/bin/ruff check --no-cache $(PYTHON_FILES) python/oxccl/_native.pyi
	PYTHONPATH=$(LINTERS) $(PYTHON) -m mypy --cache-dir $(RELEASE)/mypy \
	  $(filter-out ./python/tests/%,$(PYTHON_FILES))
endif

# The tests of the C ABI load what `cargo build` leaves in $(RELEASE), which `cargo test` does not.
test: $(if $(ONLY),,lint) | $(BUILD_TOOLS) $(NVCC_WHEELS) $(TEST_TOOLS)
	$(CARGO) build $(CARGO_FLAGS) --all-targets
	$(PLACE_PYTHON)
	$(PACK_WHEEL)
	$(MAKE) --no-print-directory --jobs 2 --keep-going --output-sync run-rust-tests run-python-tests

# Many tests spend their time waiting, so more run at once than there are cores.
RUST_TEST_THREADS ?= $(shell expr $$(nproc) + 2)

# The `+` lets cargo share make's jobs, and keeps make from holding its output back.
run-rust-tests:
	+RUST_TEST_THREADS=$(RUST_TEST_THREADS) $(CARGO) test $(CARGO_FLAGS) --no-fail-fast -- $(ONLY)

bindings: | $(BUILD_TOOLS) $(TEST_TOOLS)
	OXCCL_TEST_REWRITE=1 $(CARGO) test $(CARGO_FLAGS) --test bindings

TRIALS ?= 0..1080

campaign: build | $(NVCC_WHEELS) $(TEST_TOOLS)
	OXCCL_TEST_TRIALS=$(TRIALS) $(CARGO) test $(CARGO_FLAGS) --test suite -- campaign::faults --nocapture

# Not make's `abspath`, which splits at spaces. Some shells leave a `~` after `=` alone.
FULL_PREFIX = $(shell realpath -ms -- '$(if $(filter ~ ~/%,$(firstword $(PREFIX))),$(subst ~,$(HOME),$(PREFIX)),$(PREFIX))')
ROOT = $(DESTDIR)$(FULL_PREFIX)

install: build
	install -D -m 755 $(RELEASE)/oxccl '$(ROOT)/bin/oxccl'
	install -D -m 755 $(RELEASE)/liboxccl.so '$(ROOT)/lib/libnccl.so.2'
	ln -sf libnccl.so.2 '$(ROOT)/lib/libnccl.so'
	install -m 755 $(RELEASE)/liboxccl_net_ib.so $(RELEASE)/liboxccl_preload.so '$(ROOT)/lib/'
	install -D -m 644 -t '$(ROOT)/include' include/*.h
	install -D -m 644 -t '$(ROOT)/lib/cmake/NCCL' tools/packaging/*.cmake
	install -d '$(ROOT)/lib/pkgconfig'
	{ echo 'prefix=$(FULL_PREFIX)'; cat tools/packaging/nccl.pc.in; } > '$(ROOT)/lib/pkgconfig/nccl.pc'

include tools/arm/arm.mk
include bench/bench.mk ffi-tests/tools.mk tools/fuzz/fuzz.mk tools/ibverbs/ibverbs.mk \
        tools/loom/loom.mk nccl-tests-compat/client.mk nccl-tests-compat/kit/kit.mk python/python.mk

$(SYSROOT): | $(TOOLS)/zig-0.15.2
	tools/packaging/make-sysroot $|/ziglang/zig $(MACHINE)-linux-gnu.$(GLIBC) $@.$$$$ \
	  && { mv -T $@.$$$$ $@ || rm -r $@.$$$$; }

# A folder of the wheels in the variable of its name. It appears whole or not at all.
$(TOOLS)/%:
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --target $@.$$$$ $($*) \
	  && { mv -T $@.$$$$ $@ || rm -r $@.$$$$; }
