// The library's kernels. docs/cuda.md describes how they are used.

#include "jobs.cuh"
#include "rma.cuh"
#include "transfers.cuh"

using namespace oxccl;

// One thread of each block calls this, after a barrier. The last of the track tells the host how it has
// ended, and holds the stream if it has failed. Gives whether this is the last, and all were `ok`.
OXCCL_INLINE bool depart(const Track& track, u32 block, bool ok) {
  constexpr u32 kFailed = 1 << 16;
  static_assert(kMaxBlocks < kFailed);
  TrackState& state = state_of(track);
  store_relaxed_sys(running_word(track.signals, track.kind, block), 0);
  // The tally lets a proxy sleep, so that must by then see all that the blocks have told it.
  if (track.uses_network) fence_sys();
  if (track.blocks > 1) {
    // Relaxed: what the blocks read of the state, they have used before their barriers.
    const u32 before = atomicAdd(&state.departed, ok ? 1 : 1 + kFailed);
    if (before % kFailed != track.blocks - 1) return false;
    state.departed = 0;
    ok &= before < kFailed;
    if (track.uses_network) fence_sys();
  }
  record_end(track, ok);
  if (track.uses_network) {
    const Address tallies = track.signals + offsetof(Signals, tallies);
    store_relaxed_sys(tallies + u32(track.kind) * sizeof(u64), ++state.tally);
  }
  if (!ok) hold_stream(track.signals);
  return ok;
}

// Whether the block may start, with a barrier. After an abort the caller may have reused its buffers.
// It also sets `earlier`, which is in shared memory, to the low bits of the track's earlier number.
template <typename CallAt>
OXCCL_INLINE bool start(const Track& track, Peers& peers, u32& earlier, u32 block, CallAt call_at) {
  // The last thread reads across the bus, so that this overlaps the first warp's loads, and its own.
  const bool is_last = threadIdx.x == blockDim.x - 1;
  if (is_last) store_relaxed_sys(running_word(track.signals, track.kind, block), 1);
  const u64 halt = is_last ? load_relaxed_sys(track.signals + offsetof(Signals, halt)) : 0;
  if (is_last) earlier = u32(state_of(track).numbered);
  if (is_last && block == 0) record_start(track, call_at);
  peers.load(track, block);
  return all_threads(halt == 0);
}

// Runs all that a group asks of one GPU. Its blocks may wait for each other, so all must be resident.
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_run(const Work work) {
  __shared__ Track track;
  __shared__ Peers peers;
  __shared__ u32 earlier, own_block;

  u32 block = blockIdx.x;
  Track found = read<Track>(work, 0, 0);
#pragma unroll 1
  for (u32 index = 1; block >= found.blocks; ++index) {
    block -= found.blocks;
    found = read<Track>(work, 0, index);
  }
  if (threadIdx.x == 0) track = found, own_block = block;
  const auto call_at = [&](u32 index) {
    return read<Call>(work, found.offset + found.items * kWordsOf<Job>, index);
  };
  bool ok = start(found, peers, earlier, block, call_at);
  if (ok && track.kind == TrackKind::Jobs) {
    ok = run_jobs(work, track, peers, earlier, block);
  } else if (ok) {
    ok = run_queues(work, track, block);
  }
  ok = all_threads(ok);
  const bool ends_track = threadIdx.x == 0 && depart(track, own_block, ok);
  if (track.kind == TrackKind::Queues && !all_threads(!ends_track)) finish_queues(work, track);
}

// A launch that is one shot and no more. It does on the links exactly what oxccl_run would.
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_shot(const LoneShot lone) {
  __shared__ Peers peers;
  __shared__ u32 earlier;

  Track track = lone.track;
  // The compiler can drop the loop and the branches that these decide.
  track.kind = TrackKind::Jobs, track.numbered = 1, track.uses_network = false;
  bool ok = start(track, peers, earlier, blockIdx.x, [&](u32) { return lone.call; });
  if (ok) {
    Job job = lone.job;
    job.fingerprint = in_turn(job.fingerprint, earlier);
    if (job.scale != Scale::None) job.scalar = prepare_scalar(job);
    ok = Shot(track, job, peers, blockIdx.x).run();
  }
  if (threadIdx.x == 0) depart(track, blockIdx.x, ok);
}

// Runs the puts, signals and waits that a group asks of one GPU. All its blocks must be resident.
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_rma(const Work work) {
  __shared__ RmaTrack own;
  __shared__ Peers peers;
  __shared__ u32 earlier;

  u32 block = blockIdx.x;
  RmaTrack found = read<RmaTrack>(work, 0, 0);
#pragma unroll 1
  for (u32 index = 1; block >= found.track.blocks; ++index) {
    block -= found.track.blocks;
    found = read<RmaTrack>(work, 0, index);
  }
  if (threadIdx.x == 0) own = found;
  // The history counts these calls among the sends and receives.
  found.track.kind = TrackKind::Queues, found.track.ranks = 0;
  bool ok = start(found.track, peers, earlier, block, [](u32) { return Call{}; });
  ok = all_threads(ok && run_rma(work, own, block));
  if (threadIdx.x == 0) depart(own.track, block, ok);
}

// Moves the puts that have arrived to their windows. It waits for no other rank.
extern "C" __global__ void __launch_bounds__(kMaxThreads) oxccl_land(const Landing args) {
  run_landing(args);
}

// Copies within a rank's own memory. It waits for nobody.
extern "C" __global__ void __launch_bounds__(kMaxThreads) oxccl_copy(const Work work) {
  run_copies(work);
}

// One warp tries the NVLink switch, before any job relies on it.
extern "C" __global__ void oxccl_prove_switch(const SwitchProof proof) { prove_switch(proof); }

// Stores its argument. Unlike a copy from host memory, this never makes the host wait and leaves
// nothing that the host must keep alive.
extern "C" __global__ void oxccl_write(const WriteArgs args) {
  for (u32 i = threadIdx.x; i < args.count; i += blockDim.x) {
    deref<u64>(args.destination + i * sizeof(u64)) = args.words[i];
  }
}
