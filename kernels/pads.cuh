// What shots and direct jobs share: the rank's pads, and its place among the ranks.
#pragma once

#include "arithmetic.cuh"
#include "port.cuh"

namespace oxccl {

static_assert(kMaxPadRanks <= kWarp);

// threadIdx.x, read where it is used. Otherwise the compiler works out all that follows from it
// ahead of the loop over jobs, and holds that in registers which the steps need.
OXCCL_INLINE u32 thread() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// A block's copy, in shared memory.
struct Pads {
  PadPair of[kMaxPadRanks];
  u64 rounds;  // As in RankState.

  // The whole block calls this, before a barrier.
  OXCCL_INLINE void load(const Track& track, u32 block) {
    if (threadIdx.x >= track.ranks) return;
    const PadPair pair = deref<PadPair>(track.pads + threadIdx.x * sizeof(PadPair));
    if (threadIdx.x == 0 && block < kMaxShotBlocks) {
      rounds = deref<RankState>(track.state).rounds[block];
    }
    of[threadIdx.x] = pair;
  }
};

// Whether this is the thread that exchanges words with the rank of its own number.
OXCCL_INLINE bool attends_peer(const Track& track) {
  const u32 rank = thread();
  return rank < track.ranks && rank != track.rank;
}

// Going round, so that no rank is everybody's first. The distance is at most the number of ranks.
OXCCL_INLINE u32 rank_after(const Track& track, u32 distance) {
  const u32 rank = track.rank + distance;
  return rank < track.ranks ? rank : rank - track.ranks;
}

// Scales what was read from an input, by its own rank's prepared scalar.
OXCCL_INLINE void premultiply(const Job& job, u64 scalar, Packs& data) {
  if (job.scale == Scale::None) return;
  Job scaling = {};
  scaling.type = job.type;
  scaling.scale = Scale::Multiply;
  scaling.scalar = scalar;
  scale(scaling, data);
}

}  // namespace oxccl
