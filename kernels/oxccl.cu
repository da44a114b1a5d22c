// The library's kernels. docs/internals/cuda.md describes how they are used.

#include "jobs.cuh"
#include "lifecycle.cuh"
#include "quick_shot.cuh"
#include "rma.cuh"
#include "transfers.cuh"

using namespace oxccl;

// Runs all that a group asks of one GPU. Its blocks may wait for each other, so all must be resident.
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_run(const Work work) {
  __shared__ Track track;
  __shared__ Peers peers;
  __shared__ u32 earlier;

  u32 block = blockIdx.x;
  Track found = read<Track>(work, 0, 0);
#pragma unroll 1
  for (u32 index = 1; block >= found.blocks; ++index) {
    block -= found.blocks;
    found = read<Track>(work, 0, index);
  }
  if (threadIdx.x == 0) track = found;
  const auto call_at = [&](u32 index) {
    return read<Call>(work, found.offset + found.items * kWordsOf<Job>, index);
  };
  bool ok = start(found, peers, earlier, block, call_at);
  if (ok && track.kind != TrackKind::Queues) {
    ok = run_jobs(work, track, peers, earlier, block);
  } else if (ok) {
    ok = run_queues(work, track, block);
  }
  ok = all_threads(ok);
  const bool ends_track = threadIdx.x == 0 && depart(track, ok);
  if (track.kind == TrackKind::Queues && !all_threads(!ends_track)) finish_queues(work, track);
}

// The compiler can drop the loop and the branches that these fields decide.
OXCCL_INLINE Track of_lone_call(Track track) {
  track.kind = TrackKind::Jobs, track.numbered = 1, track.uses_network = false;
  return track;
}

// A launch that is one shot and no more. It does on the links exactly what oxccl_run would.
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_shot(const LoneShot lone) {
  __shared__ Peers peers;
  __shared__ u32 earlier;

  await_earlier_kernel();
  const Track track = of_lone_call(lone.track);
  bool ok = start(track, peers, earlier, blockIdx.x, [&](u32) { return lone.call; });
  if (ok) {
    Job job = lone.job;
    job.fingerprint = in_turn(job.fingerprint, earlier);
    if (job.scale != Scale::None) job.scalar = prepare_scalar(job);
    ok = Shot(track, job, peers, blockIdx.x).run();
  }
  if (threadIdx.x == 0) depart(track, ok);
}

#define OXCCL_QUICK_SHOT(name, family, Element, capacity)                          \
  extern "C" __global__ void __launch_bounds__(kMaxThreads, 1)                     \
      oxccl_##name##_##capacity(const __grid_constant__ QuickArgs args) {          \
    QuickShot<Family::family, Element, capacity>(args, of_lone_call(args.track)).run(); \
  }
#define OXCCL_QUICK_SHOTS(name, family, Element) \
  OXCCL_QUICK_SHOT(name, family, Element, 2)     \
  OXCCL_QUICK_SHOT(name, family, Element, 4)     \
  OXCCL_QUICK_SHOT(name, family, Element, 8)

OXCCL_QUICK_SHOTS(oneshot_f32, OneShot, Float)
OXCCL_QUICK_SHOTS(oneshot_bf16, OneShot, Halves<__nv_bfloat162>)
OXCCL_QUICK_SHOTS(oneshot_f16, OneShot, Halves<__half2>)
OXCCL_QUICK_SHOTS(scattered_f32, Scattered, Float)
OXCCL_QUICK_SHOTS(scattered_bf16, Scattered, Halves<__nv_bfloat162>)
OXCCL_QUICK_SHOTS(scattered_f16, Scattered, Halves<__half2>)
OXCCL_QUICK_SHOTS(copies, Copies, Float)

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
  if (threadIdx.x == 0) depart(own.track, ok);
}

// Moves the puts that have arrived to their windows. It waits for no other rank.
extern "C" __global__ void __launch_bounds__(kMaxThreads) oxccl_land(const Landing args) {
  run_landing(args);
}

// Copies within a rank's own memory. It waits for nobody.
extern "C" __global__ void __launch_bounds__(kMaxThreads) oxccl_copy(const Work work) {
  __shared__ Peers peers;
  __shared__ u32 earlier;

  Track track = read<Track>(work, 0, 0);
  track.kind = TrackKind::Local, track.ranks = 0, track.uses_network = false;
  const bool ok = start(track, peers, earlier, blockIdx.x, [](u32) { return Call{}; });
  if (ok) run_copies(work, track);
  __syncthreads();
  if (threadIdx.x == 0) depart(track, ok);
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
