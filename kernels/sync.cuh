// Ordered accesses to global memory, and waiting that can be ended.
#pragma once

#include <stddef.h>

#include "abi.h"

#define OXCCL_INLINE __device__ __forceinline__
// A large lambda needs this. Out of line, it would move its captures to the stack.
#define OXCCL_INLINE_LAMBDA __attribute__((always_inline))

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

// Unlike a fence and a store, this leaves the L1 cache as it is.
OXCCL_INLINE void store_release_sys(Address address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(address), "l"(value) : "memory");
}

// The two words may arrive apart.
OXCCL_INLINE void store_relaxed_sys(Address address, u64 first, u64 second) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
               :
               : "l"(address), "l"(first), "l"(second)
               : "memory");
}

OXCCL_INLINE void store_relaxed_gpu(Address address, u32 value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" : : "l"(address), "r"(value) : "memory");
}

OXCCL_INLINE void store_release_gpu(Address address, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" : : "l"(address), "l"(value) : "memory");
}

OXCCL_INLINE void fence_sys() { asm volatile("fence.acq_rel.sys;" : : : "memory"); }
OXCCL_INLINE void fence_gpu() { asm volatile("fence.acq_rel.gpu;" : : : "memory"); }

OXCCL_INLINE Address gate_of(const Track& track) { return track.state + offsetof(RankState, gate); }

// Relaxed, here and below: the word is the whole message, and is never cleared.
OXCCL_INLINE bool is_halted(const Track& track) { return u32(load_relaxed_sys(gate_of(track))) != 0; }

OXCCL_INLINE void close_gate(const Track& track) { store_relaxed_gpu(gate_of(track), 1); }

// Reads the host's halt word, which is across the bus, and passes a halt on to the rank's blocks.
OXCCL_INLINE bool fetch_halt(const Track& track) {
  if (load_relaxed_sys(track.signals + offsetof(Signals, halt)) == 0) return false;
  close_gate(track);
  return true;
}

// Stops all of the rank's kernels, and tells the host why.
OXCCL_INLINE void halt(const Track& track, Halt cause, u32 peer) {
  if (fetch_halt(track)) return;
  store_relaxed_sys(track.signals + offsetof(Signals, halt), u64(peer) << 32 | u32(cause));
  close_gate(track);
}

OXCCL_INLINE constexpr u32 ticks_in(u32 seconds) { return u32(seconds * 1000000000ull >> 20); }

// Gives the time in units of 2^20 ns. It wraps.
OXCCL_INLINE u32 now() {
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return u32(nanoseconds >> 20);
}

// Keeps the stream from passing a failed call until the program knows of the failure. A kernel has no
// other way to return an error than to trap, which ends the context. So that comes last.
OXCCL_INLINE void hold_stream(Address signals) {
  constexpr int kTicks = ticks_in(kHoldSeconds) + 1;
  const u32 since = now();
  // Relaxed, here and below: each word is a whole message, and is never cleared.
  store_relaxed_sys(signals + offsetof(Signals, is_held), 1);
  while (load_relaxed_sys(signals + offsetof(Signals, is_released)) == 0) {
    if (int(now() - since) > kTicks) asm volatile("trap;");
  }
}

// Paces one wait. Only a long one reads the host's halt word, whose copy may be queued behind the kernel.
class WaitTimer {
 public:
  // A wait with a `cause` halts the rank with it if it lasts too long.
  OXCCL_INLINE WaitTimer(const Track& track, Halt cause, u32 peer)
      : track_(track), cause_(cause), peer_(peer) {}

  // Whether to stop waiting. After that the thread must tell no peer anything: it would pass off
  // garbage as data.
  OXCCL_INLINE bool gives_up() {
    return gives_up([&] { return peer_; });
  }

  // The same for a wait that knows only as it ends which `peer` is late.
  template <typename Peer>
  OXCCL_INLINE bool gives_up(Peer peer) {
    if (++spins_ % kSpinsPerLook != 0) return false;
    const u32 time = now();
    if (spins_ == kSpinsPerLook) since_ = time;
    spins_ = min(spins_, kLongSpins);
    const u32 waited = time - since_;
    // The test is signed, in case the clock is set back.
    if (cause_ != Halt::None && track_.timeout != 0 && int(waited) > int(track_.timeout)) {
      halt(track_, cause_, peer());
    } else if (spins_ == kLongSpins && waited > ticks_in(1)) {
      fetch_halt(track_);
    }
    return is_halted(track_);
  }

 private:
  static constexpr u32 kSpinsPerLook = 256;
  // A wait is long once it has had so many spins and has lasted a second.
  static constexpr u32 kLongSpins = 256 * kSpinsPerLook;
  const Track& track_;
  const Halt cause_;
  const u32 peer_;
  u32 spins_ = 0;
  u32 since_ = 0;
};

// Gives false if the rank was halted.
template <typename Condition>
OXCCL_INLINE bool wait_until(WaitTimer timer, Condition met) {
  while (!met()) {
    if (timer.gives_up()) return false;
  }
  return true;
}

// Waits for the rank's own blocks, which can only be held up by a link.
template <typename Condition>
OXCCL_INLINE bool wait_until(const Track& track, Condition met) {
  return wait_until({track, Halt::None, 0}, met);
}

// A block barrier that tells whether `ok` holds in every thread.
OXCCL_INLINE bool all_threads(bool ok) { return __syncthreads_and(ok) != 0; }

}  // namespace oxccl
