// Relocatable code: this unit's kernel uses the variables and functions of `other.cu`.
#include "../harness.cuh"

extern __device__ int total;
extern __device__ int (*const operations[2])(int);
extern __shared__ int staged[4];
__device__ char other_word(int at);

// Each unit calls its first string `$str`.
__device__ __noinline__ char own_word(int at) { return "main"[at]; }

__global__ void combine(int* results, int at) {
  staged[1] = 20;
  results[0] = operations[at](3);
  results[1] = total;
  results[2] = own_word(at);
  results[3] = other_word(at);
}

CASE(units_share_visible_names_and_keep_their_own) {
  int* results = pinned<int>(4);
  combine<<<1, 1>>>(results, 1);
  OK(cudaDeviceSynchronize());
  CHECK_EQ(results[0], 23);
  CHECK_EQ(results[1], 103);
  CHECK(results[2] == 'a' && results[3] == 't');
  cudaFuncAttributes attributes;
  OK(cudaFuncGetAttributes(&attributes, combine));
  CHECK_EQ(attributes.sharedSizeBytes, sizeof staged);
}

CASE(an_undefined_variable_is_refused) {
  OK(cudaSetDevice(0));
  CUmodule module;
  CHECK_EQ(cuModuleLoadData(&module, ".version 8.0\n.target sm_75\n.extern .global .u32 absent;"), CUDA_ERROR_INVALID_PTX);
}
