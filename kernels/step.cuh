// Runs one block's steps, pass after pass.
//
// For each part of a step, the first warp waits for the links, and all warps but the last move the data.
// The last warp then tells the other ends, so that the rest go on to the next part during its fence. It
// also decodes each step while the one before it runs.
//
// A part waits for no more than its whole step would, and telling waits for no other block. So steps that
// the verifier finds free of deadlock stay so.
#pragma once

#include "move.cuh"

namespace oxccl {

// Progress grows with every step that a block finishes. The host refuses a block of 2^24 steps.
OXCCL_INLINE u64 progress_after(u64 pass, u32 step) { return pass << 24 | (step + 1); }

OXCCL_INLINE Address progress_of(const Track& track, u32 block) {
  return track.state + offsetof(RankState, progress) + block * sizeof(u64);
}

OXCCL_INLINE bool wait_for_block(const Track& track, WaitCode wait, u64 pass) {
  if (wait.previous_pass && pass == 0) return true;
  const u64 wanted = progress_after(pass - wait.previous_pass, wait.step);
  const Address progress = progress_of(track, wait.block);
  // Pairs with the release in finish_part: the awaited step's reads and writes come before ours.
  return wait_until(track, [&] { return load_acquire_gpu(progress) >= wanted; });
}

// Waits until the link's slot may be used up to the end of the part.
OXCCL_INLINE bool take_slot(const Track& track, const Job& job, const Step& step, PackSpan part,
                            Operand& link) {
  const Port port = link.port;
  if (part.first == 0 && !port.sends) {
    const bool has_next_pass = (step.pass + 1) * job.slice_bytes < job.chunk_bytes;
    ask_for_message(port, link.receives_again || has_next_pass);
  }
  // A proxy grants whole slots.
  if (part.first != 0 && port.proxied) return true;
  const u32 packs = part.end < step.packs ? part.end : kWholeMessage;
  Address slot;
  const auto is_ready = [&] { return (slot = ready_slot(port, packs)) != 0; };
  if (!wait_until(timer_for(track, port), is_ready)) return false;
  if (part.first != 0) return true;
  link.slot.address = slot;
  if (port.sends) stamp(port, slot, job.fingerprint);
  // Ranks that agree in the first pass agree in all.
  return port.sends || step.pass != 0 || check_stamp(track, port, slot, job.fingerprint);
}

// The first warp calls this. It gives false, in some lane, if the rank was halted.
OXCCL_INLINE bool wait_for_part(const Track& track, const Job& job, Step& step, PackSpan part) {
  const u32 lane = thread();
  bool ok = lane >= step.end || step.operands[lane].place != Place::Link ||
            take_slot(track, job, step, part, step.operands[lane]);
#pragma unroll 1
  for (u32 i = lane; ok && part.first == 0 && i < step.waits; i += kWarp) {
    ok = wait_for_block(track, deref<WaitCode>(step.wait_codes + i * sizeof(WaitCode)), step.pass);
  }
  return ok;
}

// The last warp calls this, after a barrier with those that have moved the step's first `packs`.
OXCCL_INLINE void finish_part(const Track& track, const Step& step, u32 block, u32 packs) {
  const u32 lane = thread() % kWarp;
  const bool ends = packs == step.packs;
  if (lane < step.end && step.operands[lane].place == Place::Link) {
    tell_progress(step.operands[lane].port, packs, ends);
  }
  if (ends && step.is_awaited && lane == 0) {
    // Releases what the whole block did before the barrier.
    store_release_gpu(progress_of(track, block), progress_after(step.pass, step.index));
  }
  // The step's memory is about to be reused.
  __syncwarp();
}

// Gives false if the rank was halted. `block` is in shared memory.
OXCCL_INLINE bool run_block(const Track& track, const Job& job, const u32& block) {
  __shared__ Step steps[2];
  __shared__ BlockCode program;

  const auto signals = [] { return thread() + kWarp >= blockDim.x; };
  const auto first_step = [&](BlockCode code) { return job.program + code.offset * sizeof(u64); };
  bool has_steps = true;
  if (signals()) {
    const BlockCode code = deref<BlockCode>(job.program + block * sizeof(BlockCode));
    if (thread() % kWarp == 0) program = code;
    has_steps = code.steps != 0;
    if (has_steps) decode(job, code.steps, 0, 0, first_step(code), steps[0]);
  }
  if (!all_threads(has_steps)) return true;
#pragma unroll 1
  for (u32 turn = 0;; turn ^= 1) {
    Step& step = steps[turn];
    // After the step's last barrier, only the last warp may read it.
    const bool is_last = step.is_last;
    if (!is_last && signals()) {
      const bool wraps = step.index + 1 == program.steps;
      decode(job, program.steps, step.pass + wraps, wraps ? 0 : step.index + 1,
             wraps ? first_step(program) : step.next, steps[turn ^ 1]);
    }
    u32 moved = 0;
    bool ends;
    do {
      const PackSpan part = {moved, min(moved + step.part_packs, step.packs), mover_threads()};
      bool ok = true;
      if (thread() < part.threads) {
        if (thread() < kWarp) ok = wait_for_part(track, job, step, part);
        ok = all_of_first(part.threads, ok) && move(track, job, step, part);
      }
      moved = part.end, ends = moved == step.packs;
      if (!all_threads(ok)) return false;
      if (signals()) finish_part(track, step, block, moved);
    } while (!ends);
    if (is_last) return true;
  }
}

}  // namespace oxccl
