// Runs a rank's jobs, one after another.
#pragma once

#include "all_pairs.cuh"
#include "history.cuh"
#include "nvls.cuh"
#include "shot.cuh"
#include "step.cuh"
#include "work.cuh"

namespace oxccl {

// Gives false if the rank was halted.
OXCCL_INLINE bool run_job(const Work& work, const Track& track, const Job& job, Peers& peers,
                          const u32& block) {
  if (job.form == Form::Shot) return block >= job.blocks || Shot(track, job, peers, block).run();
  if (job.form != Form::Steps) {
    __shared__ union {
      AllPairs all_pairs;
      Nvls nvls;
    } state;
    if (job.form == Form::Switch) return block >= job.blocks || state.nvls.run(track, job, peers, block);
    const Agreement agreement = state.all_pairs.run(work, track, job, peers, block);
    if (agreement != Agreement::Declined) return agreement == Agreement::Agreed;
  }
  return block >= job.blocks || run_block(track, job, block);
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

// Gives false if the rank was halted. `earlier` is as for in_turn, and is in shared memory.
OXCCL_INLINE bool run_jobs(const Work& work, const Track& track, Peers& peers, const u32& earlier,
                           u32 own_block) {
  // The steps leave no registers for what has to outlast them.
  __shared__ Job job;
  __shared__ u32 block, started;

  if (track.items == 0) return true;
  bool ok = true;
  if (threadIdx.x == 0) block = own_block, started = 0;
  while (true) {
    if (threadIdx.x == 0) {
      job = read<Job>(work, track.offset, started++);
      job.fingerprint = in_turn(job.fingerprint, earlier);
      if (job.scale != Scale::None && ok) job.scalar = prepare_scalar(job);
    }
    if (!all_threads(ok) || !run_job(work, track, job, peers, block)) return false;
    const bool going_on = started < track.items;
    if (!going_on && job.join != Join::Always) return true;
    __syncthreads();
    ok = threadIdx.x != 0 || job.join == Join::Never || arrive(track, going_on);
    if (!going_on) return true;
  }
}

}  // namespace oxccl
