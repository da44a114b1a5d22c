// Ordinary CUDA C++, run on the simulated GPU and on the host. The results must have the same bits.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "harness.cuh"

#define BOTH __host__ __device__

BOTH uint64_t scramble(uint64_t x) {
  x = (x + 1) * 0x9e3779b97f4a7c15;
  return x ^ x >> 29;
}

template <class F>
__global__ void evaluate(F f, uint64_t* results) {
  int block = blockIdx.y * gridDim.x + blockIdx.x;
  int thread = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  results[thread] = f(scramble(thread), scramble(~thread));
}

template <class F>
void compare(F f) {
  const int threads = 6 * 105;
  uint64_t* results = pinned<uint64_t>(threads);
  evaluate<<<dim3(3, 2), dim3(7, 5, 3)>>>(f, results);
  OK(cudaDeviceSynchronize());
  for (int thread = 0; thread < threads; thread++) CHECK_EQ(results[thread], f(scramble(thread), scramble(~thread)));
}

template <class T>
BOTH uint64_t absorb(uint64_t hash, T value) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  return scramble(hash ^ bits);
}

template <class T>
struct Integers {
  BOTH uint64_t operator()(uint64_t x, uint64_t y) const {
    T a = x, b = y, divisor = T(y >> (x & 31) | 2) & ~T(1);
    uint64_t hash = absorb(0, T(x + y));
    hash = absorb(hash, T(x * y));
    hash = absorb(hash, a < b ? a : b);
    hash = absorb(hash, T(a / divisor + a % 7));
    hash = absorb(hash, T(a >> (y & 7)));
    return absorb(absorb(hash, float(a)), double(b));
  }
};

CASE(integers) {
  compare(Integers<int8_t>());
  compare(Integers<uint8_t>());
  compare(Integers<int32_t>());
  compare(Integers<uint32_t>());
  compare(Integers<int64_t>());
  compare(Integers<uint64_t>());
}

BOTH float some_float(uint64_t x) { return ldexpf(int16_t(x), int(x >> 20 & 15) - 22); }

template <class T, class Wide = float>
struct Floats {
  BOTH uint64_t operator()(uint64_t x, uint64_t y) const {
    Wide a = Wide(T(some_float(x))), b = Wide(T(some_float(y)));
    uint64_t hash = absorb(absorb(0, T(a + b)), T(a * b));
    return absorb(absorb(absorb(hash, T(a / 3)), T(a < b ? b : a)), int(a));
  }
};

template <class Pair>
struct Pairs {
  BOTH uint64_t operator()(uint64_t x, uint64_t y) const {
    Pair a(some_float(x), some_float(x >> 32)), b(some_float(y), some_float(y >> 32));
    uint64_t hash = absorb(absorb(0, __hadd2(a, b)), __hmul2_rn(a, b));
    return absorb(absorb(absorb(hash, __hmin2(a, b)), __hmax2_nan(a, b)), __hlt2(a, b));
  }
};

CASE(floats) {
  compare(Floats<float>());
  compare(Floats<double, double>());
  compare(Floats<__half>());
  compare(Floats<__nv_bfloat16>());
  compare(Floats<__nv_fp8_e4m3>());
  compare(Floats<__nv_fp8_e5m2>());
  compare(Pairs<__half2>());
  compare(Pairs<__nv_bfloat162>());
}

struct Triple {
  uint64_t first;
  uint8_t second;
  uint16_t third[3];
};

__noinline__ BOTH Triple rotate(Triple triple, int* calls) {
  ++*calls;
  uint16_t& chosen = triple.third[triple.first % 3];
  return {triple.first / 3, uint8_t(chosen), {triple.second, ++chosen, uint16_t(triple.first)}};
}

struct Control {
  uint32_t table[900];

  BOTH uint64_t operator()(uint64_t x, uint64_t y) const {
    uint8_t counts[13] = {};
    Triple triple{x, 1, {2, 3, 4}};
    int calls = 0;
    for (; y % 16 != 0; y >>= 3) {
      switch (y % 7) {
        case 0: x += table[x % 900]; break;
        case 1: triple = rotate(triple, &calls); continue;
        case 2: while (x % 5) x /= 2; break;
        case 3: x ^= (unsigned __int128)x * y >> 70; break;
        case 4: if (x & 64) return x + calls;
        default: counts[x % 13]++;
      }
      x = scramble(x + counts[y % 13]);
    }
    return x + triple.first + triple.second + triple.third[x % 3] + calls;
  }
};

CASE(control_flow_and_large_arguments) {
  Control control;
  for (int index = 0; index < 900; index++) control.table[index] = scramble(index);
  compare(control);
}

struct Words {
  int at[2000];
};

__constant__ int weights[4] = {1, 10, 100, 1000};
__device__ int total = 5;
__device__ int* where_to_add = &total;

__noinline__ __device__ int pick(const int* anywhere, int index) { return anywhere[index]; }

__global__ void mix_spaces(const __grid_constant__ Words words) {
  __shared__ int fixed[64];
  extern __shared__ int dynamic[];
  int local[2] = {int(threadIdx.x), 0};
  fixed[threadIdx.x] = pick(words.at, 1900 + threadIdx.x);
  dynamic[threadIdx.x] = pick(weights, threadIdx.x % 4);
  __syncthreads();
  __nanosleep(100);
  atomicAdd(where_to_add, pick(fixed, 63 - pick(local, 0)) * pick(dynamic, threadIdx.x));
}

CASE(state_spaces) {
  Words words;
  for (int index = 0; index < 2000; index++) words.at[index] = index;
  const int new_weights[4] = {1, 10, 100, 7};
  OK(cudaMemcpyToSymbol(weights, new_weights + 3, 4, 12));
  mix_spaces<<<1, 64, 256>>>(words);
  int expected = 5, actual;
  for (int thread = 0; thread < 64; thread++) expected += (1963 - thread) * new_weights[thread % 4];
  OK(cudaMemcpyFromSymbol(&actual, total, 4));
  CHECK_EQ(actual, expected);
}
