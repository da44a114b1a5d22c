// How every block starts and ends. src/cuda/abort.rs is the host's half.
//
// A block that starts after a halt leaves the caller's buffers alone. One that has started is waited
// for by an abort, since the history shows its track as unfinished.
#pragma once

#include "history.cuh"
#include "peers.cuh"

namespace oxccl {

// In a programmatic dependent launch, nothing but the arguments may be touched before this.
OXCCL_INLINE void await_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// Lets the stream's next kernel take multiprocessors. Until the block has heard from all its peers,
// they may depend on another kernel of this GPU that needs those.
OXCCL_INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" : : : "memory");
#endif
}

// What a block reads of its rank's state as it starts. No load depends on another.
class Arrival {
 public:
  OXCCL_INLINE explicit Arrival(const Track& track)
      : track_(track), gate_(load_relaxed_sys(gate_of(track))), history_(history_of(track)) {}

  OXCCL_INLINE u64 earlier() const { return history_.numbered; }

  // The host's copy of a halt can be held up in a hardware queue. So after a pause a block asks the
  // host itself, and an abort whose copy has not landed waits for such a pause.
  OXCCL_INLINE bool may_start() const {
    if (u32(gate_) != 0) return false;
    return now() - u32(gate_ >> 32) <= ticks_in(kIdleSeconds) || !fetch_halt(track_);
  }

  // One thread of each block calls this. `call_at` gives a Call by its place in the track.
  template <typename CallAt>
  OXCCL_INLINE void announce(CallAt call_at) const {
    // Relaxed: it only picks the first block, which no other need wait for.
    if (track_.blocks == 1 || atomicAdd(&state_of(track_).entered, 1) == 0) {
      record_start(track_, history_, call_at);
    }
  }

 private:
  const Track& track_;
  const u64 gate_;
  const History history_;
};

// Whether the block may start, with a barrier. It also sets `earlier`, which is in shared memory, to
// the low bits of the track's earlier number.
template <typename CallAt>
OXCCL_INLINE bool start(const Track& track, Peers& peers, u32& earlier, u32 block, CallAt call_at) {
  bool ok = true;
  // The last thread does this, so that it overlaps the first warp's loads.
  if (threadIdx.x == blockDim.x - 1) {
    const Arrival arrival(track);
    arrival.announce(call_at);
    earlier = u32(arrival.earlier());
    ok = arrival.may_start();
  }
  peers.load(track, block);
  return all_threads(ok);
}

// One thread of each block calls this, after a barrier. The last of the track tells the host how it has
// ended, and holds the stream if it has failed. Gives whether this is the last, and all were `ok`.
OXCCL_INLINE bool depart(const Track& track, u64 earlier, bool ok) {
  constexpr u32 kFailed = 1 << 16;
  static_assert(kMaxBlocks < kFailed);
  TrackState& state = state_of(track);
  // The tally lets a proxy sleep, so that must by then see all that the blocks have told it.
  if (track.uses_network) fence_sys();
  if (track.blocks > 1) {
    // Relaxed: what the blocks read of the state, they have used before their barriers.
    const u32 before = atomicAdd(&state.departed, ok ? 1 : 1 + kFailed);
    if (before % kFailed != track.blocks - 1) return false;
    state.entered = state.departed = 0;
    ok &= before < kFailed;
    if (track.uses_network) fence_sys();
  }
  record_end(track, earlier, ok);
  if (track.uses_network) {
    const Address tallies = track.signals + offsetof(Signals, tallies);
    store_relaxed_sys(tallies + u32(track.kind) * sizeof(u64), ++state.tally);
  }
  if (ok) {
    store_relaxed_gpu(gate_of(track) + offsetof(Gate, active_at), now());
  } else {
    close_gate(track);
    hold_stream(track.signals);
  }
  return ok;
}

OXCCL_INLINE bool depart(const Track& track, bool ok) {
  return depart(track, state_of(track).numbered, ok);
}

}  // namespace oxccl
