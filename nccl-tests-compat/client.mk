# Our client with the call patterns of nccl-tests, and beside it a link for each of their programs.

CUDA_TOOLKIT = $(realpath $(dir $(realpath $(shell command -v $(NVCC))))..)
# The wheels have no unversioned name for it.
CUDA_RUNTIME = $(firstword $(wildcard $(CUDA_TOOLKIT)/lib*/libcudart.so.??))

CLIENT := $(RELEASE)/nccl-client
OBJECTS := $(RELEASE)/client-objects
CLIENT_OBJECTS := $(patsubst %.cc,$(OBJECTS)/%.o,$(wildcard nccl-tests-compat/client/*.cc))
CLIENT_PROGRAMS := all_reduce all_gather reduce_scatter broadcast reduce alltoall alltoallv gather \
                   scatter sendrecv hypercube
# Such a program finds the CUDA runtime beside it, and gets its NCCL by preloading.
LINK_CLIENT = $(CXX) -pthread -static-libstdc++ -s $(filter %.o,$^) $(RELEASE)/liboxccl.so \
              $(CUDA_RUNTIME) -ldl -Wl,--enable-new-dtags,-rpath,'$$ORIGIN' -o $@

$(OBJECTS)/%.o: %.cc include/nccl.h $(wildcard nccl-tests-compat/client/*.h) | $(BUILD_TOOLS)
	@mkdir -p $(@D)
	$(CXX) -std=c++20 -O1 -Wall -Wextra -Werror -Iinclude -Inccl-tests-compat/client \
	  -isystem $(CUDA_TOOLKIT)/include -c $< -o $@

$(CLIENT)/nccl-client: $(CLIENT_OBJECTS) | build
	install -D -m 644 -t $(@D) $(CUDA_RUNTIME)
	for name in $(CLIENT_PROGRAMS); do ln -sf $(@F) $(@D)/$${name}_perf; done
	$(LINK_CLIENT)

.PHONY: nccl-client
nccl-client: $(CLIENT)/nccl-client
