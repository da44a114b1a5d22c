// Runs a rank's jobs, one after another.
#pragma once

#include "step.cuh"
#include "work.cuh"

namespace oxccl {

OXCCL_INLINE bool run_block(const Track& track, const Job& job, u32 block) {
  const BlockCode program = deref<BlockCode>(job.routine + block * sizeof(BlockCode));
#pragma unroll 1
  for (u64 pass = 0; pass * job.slice_bytes < job.chunk_bytes; ++pass) {
    const u32 slice_bytes = u32(min(u64(job.slice_bytes), job.chunk_bytes - pass * job.slice_bytes));
    Address code = job.routine + program.offset * sizeof(u64);
#pragma unroll 1
    for (u32 step = 0; step < program.steps; ++step) {
      if (!run_step(track, job, {block, step, pass}, slice_bytes, code)) return false;
    }
  }
  return true;
}

// One thread of each block reports that its block has finished a job. The last to do so clears the
// progress words for the next job, and the others wait for that if they are going on to one.
OXCCL_INLINE bool arrive(const Track& track, bool going_on) {
  RankState& state = deref<RankState>(track.state);
  const Address generation = track.state + offsetof(RankState, generation);
  const u64 current = load_acquire_gpu(generation);
  fence_gpu();  // Releases this block's work to the last to arrive,
  if (atomicAdd(&state.arrived, 1) == track.blocks - 1) {
    fence_gpu();  // which acquires it here, and passes it on with the new generation.
    state.arrived = 0;
#pragma unroll 1
    for (u32 block = 0; block < track.blocks; ++block) state.progress[block] = 0;
    store_release_gpu(generation, current + 1);
    return true;
  }
  return !going_on || wait_until(track, [&] { return load_acquire_gpu(generation) != current; });
}

OXCCL_INLINE void run_jobs(const Work& work, const Track& track, u32 block) {
  __shared__ Job job;

  bool ok = true;
#pragma unroll 1
  for (u32 index = 0; index < track.items; ++index) {
    if (threadIdx.x == 0) {
      job = read<Job>(work, track.offset, index);
      if (job.scale != Scale::None && ok) job.scalar = prepare_scalar(job);
    }
    if (!all_threads(ok)) return;
    const bool going_on = index + 1 < track.items, has_waits = job.has_waits;
    if (block < job.blocks && !run_block(track, job, block)) return;
    if (!going_on && !has_waits) return;
    __syncthreads();
    if (threadIdx.x == 0) ok = arrive(track, going_on);
  }
}

}  // namespace oxccl
