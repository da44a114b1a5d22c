# Third-party programs and headers that the tests use. Each is found through a variable, and its
# tests are skipped if that is empty.

# A stock CUDA wheel, with the libraries that it loads in the versions that it names. Its other
# requirements serve only torch.compile and the like.
torch-common := --no-deps --no-compile filelock fsspec jinja2 markupsafe mpmath==1.3.0 networkx \
                sympy==1.14.0 typing-extensions
torch-2.11 := $(torch-common) torch==2.11.0 nvidia-cublas==13.1.0.3 nvidia-cuda-cupti==13.0.85 \
              nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96 nvidia-cudnn-cu13==9.19.0.56 \
              nvidia-cufft==12.0.0.61 nvidia-cufile==1.15.1.6 nvidia-curand==10.4.0.35 \
              nvidia-cusparse==12.6.3.3 nvidia-cusparselt-cu13==0.8.0 nvidia-nccl-cu13==2.28.9 \
              nvidia-nvjitlink==13.0.88 nvidia-nvshmem-cu13==3.4.5
torch-2.16 := $(torch-common) torch==2.16.0 nvidia-cublas==13.4.3.11 nvidia-cuda-cupti==13.2.86 \
              nvidia-cuda-nvrtc==13.2.86 nvidia-cuda-runtime==13.2.86 nvidia-cudnn-cu13==9.28.1.4 \
              nvidia-cufft==12.2.0.57 nvidia-cufile==1.17.1.22 nvidia-cusparse==12.7.10.12 \
              nvidia-cusparselt-cu13==0.8.1.post1 nvidia-nccl-cu13==2.32.3 \
              nvidia-nvjitlink==13.2.86 nvidia-nvshmem-cu13==3.8.0
# The kit's clients for CuPy and JAX are tested with CuPy's binding of NCCL, and with JAX on the CPU.
cupy-14.2.0 := --no-deps --no-compile cupy-cuda13x==14.2.0 cuda-pathfinder==1.10.2 numpy==2.2.6
jax-0.10.2 := --no-deps --no-compile jax==0.10.2 jaxlib==0.10.2 ml-dtypes==0.7.0 numpy==2.2.6 \
              opt-einsum==3.4.0 scipy==1.17.1
cmake-4.5.1 := cmake==4.5.1
nvdisasm-13.5.76 := nvidia-cuda-nvdisasm==13.5.76

# It takes gigabytes, so of the filtered runs only those that ask for it get it. Other projects
# have their own use for this name, so only the command line can set it.
TORCH = $(if $(ONLY),$(if $(findstring torch,$(ONLY)),2.11),2.11)
ifeq ($(torch-$(or $(TORCH),common)),)
$(error TORCH is '$(TORCH)'; give 2.11, 2.16, or nothing to leave PyTorch out)
endif

export OXCCL_TEST_PYTHON := $(PYTHON)
export OXCCL_TEST_TORCH := $(if $(TORCH),$(TOOLS)/torch-$(TORCH))
# Symmetric memory needs a PyTorch that was built with NCCL 2.29 or later.
export OXCCL_TEST_NEWER_TORCH := $(if $(TORCH),$(TOOLS)/torch-2.16)
# These two need Python 3.11, and only the tests of the kit use them.
ifeq ($(if $(ONLY),$(findstring kit,$(ONLY)),kit) $(shell $(PYTHON) -c 'import sys; print(sys.version_info >= (3, 11))'),kit True)
export OXCCL_TEST_CUPY := $(TOOLS)/cupy-14.2.0
export OXCCL_TEST_JAX := $(TOOLS)/jax-0.10.2
endif
export OXCCL_TEST_CMAKE := $(TOOLS)/cmake-4.5.1/cmake/data/bin/cmake
export OXCCL_TEST_NVDISASM := $(TOOLS)/nvdisasm-13.5.76/nvidia/cu13/bin/nvdisasm
export OXCCL_TEST_NVIDIA_HEADERS := $(TOOLS)/nccl-headers-2.32.7
export OXCCL_TEST_OLDER_NVIDIA_HEADERS := $(TOOLS)/nccl-headers-2.29.7
NVIDIA_HEADERS := $(OXCCL_TEST_NVIDIA_HEADERS) $(OXCCL_TEST_OLDER_NVIDIA_HEADERS)

test: | $(OXCCL_TEST_TORCH) $(OXCCL_TEST_CUPY) $(OXCCL_TEST_JAX) $(TOOLS)/cmake-4.5.1 \
        $(OXCCL_TEST_NEWER_TORCH) $(NVIDIA_HEADERS) $(TOOLS)/nvdisasm-13.5.76

$(NVIDIA_HEADERS): $(TOOLS)/nccl-headers-%:
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --target $@.$$$$ \
	  nvidia-nccl-cu13==$* && { mv -T $@.$$$$/nvidia/nccl/include $@; rm -r $@.$$$$; }
