# Cross-builds the libraries and the command for aarch64, and tests them under qemu-user. It takes
# Debian's g++-aarch64-linux-gnu and qemu-user, and a Rust that has the target. That is your own
# after `rustup target add aarch64-unknown-linux-gnu`, and otherwise conda-forge's, by micromamba.

ARM := aarch64-unknown-linux-gnu
ARM_FLAGS := --locked --target $(ARM) --profile emulated \
             -p oxccl -p oxccl-net-ib -p oxccl-preload -p oxccl-cli -p oxccl-arm
ARM_TARGETS := --lib --bins --test emulated
ARM_BUILD := $(dir $(RELEASE))$(ARM)
ARM_LACKS := $(foreach it,aarch64-linux-gnu-g++ qemu-aarch64,$(if $(shell command -v $(it)),,$(it)))

ifeq ($(wildcard $(shell rustc --print target-libdir --target $(ARM) 2>/dev/null)),)
ARM_RUST := $(TOOLS)/rust-aarch64-1.94.0
ARM_CARGO := PATH='$(ARM_RUST)/bin':"$$PATH" cargo
ARM_LACKS += $(if $(wildcard $(ARM_RUST))$(shell command -v micromamba),,Rust for $(ARM))
else
ARM_CARGO := $(CARGO)
endif

.PHONY: lint-arm test-arm

# On Arm itself, all the other tests run there.
ifeq ($(shell uname -m),x86_64)
lint: lint-arm
test: $(if $(findstring arm,$(or $(ONLY),arm)),test-arm)
endif

ifneq ($(strip $(ARM_LACKS)),)
lint-arm test-arm:
	@echo 'skipped $@: this machine lacks $(strip $(ARM_LACKS))' >&2; [ "$$OXCCL_TEST_NO_SKIP" != 1 ]
else
lint-arm test-arm: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER = aarch64-linux-gnu-gcc
test-arm: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER = qemu-aarch64
test-arm: export OXCCL_TEST_EMULATOR = qemu-aarch64
test-arm: export QEMU_LD_PREFIX = /usr/aarch64-linux-gnu
# A GH200's kernel usually has such pages. With them, qemu 7 crashes a test that prints a backtrace.
test-arm: export QEMU_PAGESIZE = 65536
test-arm: export RUST_BACKTRACE = 0

lint-arm test-arm: | $(ARM_RUST) $(BUILD_TOOLS) $(ARM_BUILD)

lint-arm:
	$(ARM_CARGO) clippy $(ARM_FLAGS) $(ARM_TARGETS) -- -D warnings

test-arm:
	$(ARM_CARGO) build $(ARM_FLAGS) $(ARM_TARGETS)
	$(ARM_CARGO) test $(ARM_FLAGS) --test emulated
endif

# The kernels do not depend on the processor, so both builds keep them in one folder.
$(ARM_BUILD):
	mkdir -p $@ $@/../oxccl-kernels
	ln -sfn ../oxccl-kernels $@/oxccl-kernels

# Its other requirement is conda's C compiler, which the machine's own replaces.
$(TOOLS)/rust-aarch64-%:
	micromamba create --quiet --yes --prefix $@.$$$$ --override-channels --channel conda-forge \
	  --no-deps rust=$* rust-std-x86_64-unknown-linux-gnu=$* rust-std-$(ARM)=$* \
	  && { mv -T $@.$$$$ $@ || rm -r $@.$$$$; }
