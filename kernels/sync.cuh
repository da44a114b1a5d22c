// Ordered accesses to global memory, and waiting that can be aborted.
#pragma once

#include "abi.h"

#define OXCCL_INLINE __device__ __forceinline__

namespace oxccl {

constexpr u32 kAllLanes = 0xffffffff;

// A generic access. Those that are worth it spell out the global space in PTX: nvcc 13.0 mostly
// ignores an assumption of __isGlobal, and never finishes with __cvta_global_to_generic.
template <typename T>
OXCCL_INLINE T& deref(Address address) {
  return *reinterpret_cast<T*>(address);
}

OXCCL_INLINE u64 load_relaxed_sys(Address address) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

OXCCL_INLINE u64 load_acquire_sys(Address address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

OXCCL_INLINE u64 load_acquire_gpu(Address address) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

OXCCL_INLINE void store_relaxed_sys(Address address, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" : : "l"(address), "l"(value) : "memory");
}

OXCCL_INLINE void store_release_gpu(Address address, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" : : "l"(address), "l"(value) : "memory");
}

OXCCL_INLINE void fence_sys() { asm volatile("fence.acq_rel.sys;" : : : "memory"); }
OXCCL_INLINE void fence_gpu() { asm volatile("fence.acq_rel.gpu;" : : : "memory"); }

// Relaxed: the word is the whole message, and is never cleared.
OXCCL_INLINE bool is_aborted(const Track& track) { return load_relaxed_sys(track.abort_word) != 0; }

// Paces one wait. The abort word is across the bus, so only a long wait looks at it.
class Patience {
 public:
  OXCCL_INLINE explicit Patience(const Track& track) : track_(track) {}

  // Whether to stop waiting. After that the thread must tell no peer anything: it would pass off
  // garbage as data.
  OXCCL_INLINE bool exhausted() { return ++spins_ % kSpinsPerLook == 0 && is_aborted(track_); }

 private:
  static constexpr u32 kSpinsPerLook = 256;
  const Track& track_;
  u32 spins_ = 0;
};

// False if the wait was aborted.
template <typename Condition>
OXCCL_INLINE bool wait_until(const Track& track, Condition met) {
  Patience patience(track);
  while (!met()) {
    if (patience.exhausted()) return false;
  }
  return true;
}

// A block barrier that tells whether `ok` holds in every thread.
OXCCL_INLINE bool all_threads(bool ok) { return __syncthreads_and(ok) != 0; }

}  // namespace oxccl
