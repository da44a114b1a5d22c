// A collective that the NVLink switch reduces and broadcasts (NVLS).
//
// Each rank owns a *share* of the larger buffer. In a *pass*, a block deals with one slice of each share,
// in three stages with barriers between them. A round runs each stage on another pass.
//
//   expose  copies the inputs to the rank's own area, unless all ranks have them at one place in a window
//   switch  sums the rank's share of all inputs, and stores it in all areas
//   gather  copies the results from the rank's own area
//
// An all-gather only stores, and a reduce-scatter only sums. Results always go through the areas, so no
// rank writes to another's buffers. The last round leaves the switch alone, so a rank that has finished
// may unbind its memory. One that fails *revokes* it first, as in a zero-copy job.
#pragma once

#include "multimem.cuh"
#include "round.cuh"
#include "staging.cuh"
#include "zero_copy.cuh"

namespace oxccl {

// Each block keeps this in shared memory.
class Nvls {
 public:
  // The whole block calls this. It gives false if the rank was halted.
  OXCCL_INLINE bool run(const Track& track, const Job& job, const Peers& peers, const u32& block) {
    if (thread() < kWarp) begin(track, job, block);
#pragma unroll 1
    while (all_threads(thread() >= kWarp || open_round(track, job, peers, block))) {
      // The stores to the switch travel during the copies.
      if (switched_.bytes != 0) switch_tiles(job);
      move_copies(round_);
      if (all_threads(next_round_ == passes_ + 2)) return true;
    }
    if (thread() < kWarp) leave(track, peers, block);
    return false;
  }

 private:
  struct Slice {
    u64 at;     // It starts here in its share.
    u32 bytes;  // This is zero if there is no such slice.
  };

  // The first warp calls this and all below it, but for the last two.
  OXCCL_INLINE void begin(const Track& track, const Job& job, u32 block) {
    staging_.open(track, block);
    if (thread() == 0) {
      next_round_ = 0, has_met_ = false, reads_window_ = job.scalar != 0;
      const u64 in_a_pass = u64(job.blocks) * job.slice_bytes;
      passes_ = u32((job.segment_stride + in_a_pass - 1) / in_a_pass);
      // The area's multicast address is in the place of a program.
      to_multicast_ = job.program - deref<RankState>(track.state).areas[track.rank];
    }
    __syncwarp();
  }

  // Waits until the next round may run, and describes it. Gives false if it may not.
  OXCCL_INLINE bool open_round(const Track& track, const Job& job, const Peers& peers, u32 block) {
    u32 round = next_round_;
    bool reads_window = reads_window_;
    if (round > 0) {
      staging_.arrive(track, job, peers, block);
      const bool has_arrived = !serves_peer(track) || staging_.wait(track, job, peers, block);
      if (!__all_sync(kAllLanes, has_arrived)) return false;
      // A peer that has revoked may have unbound its memory, or changed what the last round has summed.
      if (__any_sync(kAllLanes, serves_peer(track) && has_revoked(peers.of[thread()]))) return false;
      const bool differs = !has_met_ && serves_peer(track) && staging_.scalar(peers, block) != job.scalar;
      // All ranks start again, since those that have a window have exposed nothing.
      if (__any_sync(kAllLanes, differs)) round = 0, reads_window = false;
      if (thread() == 0) has_met_ = true, reads_window_ = reads_window;
    }
    list_copies(track, job, block, round, reads_window);
    if (thread() == 0) {
      describe_switched(track, job, block, round - 1, reads_window);
      next_round_ = round + 1;
    }
    return true;
  }

  // Gives the block's slice of a rank's share in a pass. One before the first has wrapped.
  OXCCL_INLINE Slice slice_of(const Job& job, u32 rank, u32 block, u32 pass) const {
    const u64 at = (u64(pass) * job.blocks + block) * job.slice_bytes;
    const u64 start = min(rank * job.segment_stride, job.chunk_bytes);
    const u64 share = min(job.chunk_bytes - start, job.segment_stride);
    return {at, pass < passes_ && at < share ? u32(min(share - at, u64(job.slice_bytes))) : 0};
  }

  // A half has a slot for each rank's share of the inputs, and from its end for each rank's results.
  static OXCCL_INLINE u32 input_slot(const Job& job, u32 rank) { return rank * job.slice_bytes; }
  static OXCCL_INLINE u32 result_slot(const Job& job, u32 rank) {
    return kHalfBytes - (rank + 1) * job.slice_bytes;
  }

  // The lower lanes each list what is gathered of one share, and the upper what is exposed of one.
  OXCCL_INLINE void list_copies(const Track& track, const Job& job, u32 block, u32 round,
                                bool reads_window) {
    const u32 rank = thread() % kMaxFastRanks;
    const bool exposes = thread() >= kMaxFastRanks;
    const bool is_needed = exposes ? job.pattern != Pattern::AllGather && !reads_window
                                   : job.pattern != Pattern::ReduceScatter;
    Round::Copy copy = {};
    if (rank < track.ranks && is_needed) {
      const Slice slice = slice_of(job, rank, block, exposes ? round : round - 2);
      const u64 at = rank * job.segment_stride + slice.at;
      copy.from = exposes ? job.buffers[u32(Place::Input)] + at
                          : staging_.incoming(track.rank) + result_slot(job, rank);
      copy.to = exposes ? staging_.outgoing(track.rank) + input_slot(job, rank)
                        : job.buffers[u32(Place::Output)] + at;
      copy.bytes = slice.bytes;
    }
    round_.list(copy, job.slice_bytes);
  }

  // One thread calls this.
  OXCCL_INLINE void describe_switched(const Track& track, const Job& job, u32 block, u32 pass,
                                      bool reads_window) {
    const u32 own = track.rank;
    const Slice slice = slice_of(job, own, block, pass);
    switched_.bytes = slice.bytes;
    switched_.from = staging_.incoming(own) + to_multicast_ + input_slot(job, own);
    switched_.to = staging_.outgoing(own) + to_multicast_ + result_slot(job, own);
    // The input's multicast address is in the place of scratch.
    if (reads_window) switched_.from = job.buffers[u32(Place::Scratch)] + own * job.segment_stride + slice.at;
    if (job.pattern == Pattern::AllGather) switched_.from = job.buffers[u32(Place::Input)] + slice.at;
    if (job.pattern == Pattern::ReduceScatter) switched_.to = job.buffers[u32(Place::Output)] + slice.at;
  }

  // Ends a failed job. Peers get some time to leave the switch, since they would fault once the rank's
  // memory is unbound. The times are in the units of `now`.
  OXCCL_INLINE void leave(const Track& track, const Peers& peers, u32 block) {
    // The cause of a peer's revocation reaches this rank through the control plane.
    if (thread() == 0) wait_until({track, Halt::NoMessage, kSomePeer}, [&] { return is_halted(track); });
    __syncwarp();
    revoke(track, peers);
    // A peer may have died or been stopped, and an abort must return all the same.
    constexpr int kForStamps = 2, kForRounds = 400;
    const u32 since = now();
    // A peer that comes to the latest barrier only now finds the revocation there.
#pragma unroll 1
    for (u32 ahead = 0; ahead < (next_round_ > passes_ ? 1 : 2); ++ahead) {
      const int time = ahead == 0 && !has_met_ ? kForStamps : kForRounds;
      bool has_come = !serves_peer(track);
      while (!has_come && int(now() - since) < time) has_come = staging_.has_come(peers, block, ahead);
      if (!__all_sync(kAllLanes, has_come)) return;
    }
  }

  template <DataType type>
  static OXCCL_INLINE void sum_tile(Address from, u32 bytes, Packs& data) {
#pragma unroll
    for (u32 row = 0; row < kUnroll; ++row) {
      const u32 offset = row * kRowBytes + thread() % kWarp * kPackBytes;
      load_sum_if<type>(offset < bytes, from + offset, data[row]);
    }
  }

  // The switch takes whole packs. A slot has room for that, and a window is used only if no pack is short.
  OXCCL_INLINE void switch_tiles(const Job& job) const {
#pragma unroll 1
    for (u32 at = thread() / kWarp * kGeneralTileBytes; at < switched_.bytes;
         at += blockDim.x / kWarp * kGeneralTileBytes) {
      const u32 bytes = min(switched_.bytes - at, kGeneralTileBytes);
      const Address from = switched_.from + at, to = switched_.to + at;
      Packs data = {};
      if (job.pattern == Pattern::AllGather) {
        read_tile(from, bytes, data);
      } else if (job.type == DataType::F32) {
        sum_tile<DataType::F32>(from, bytes, data);
      } else if (job.type == DataType::Bf16) {
        sum_tile<DataType::Bf16>(from, bytes, data);
      } else {
        sum_tile<DataType::F16>(from, bytes, data);
      }
      if (job.pattern == Pattern::ReduceScatter) {
        write_tile(to, bytes, data);
        continue;
      }
#pragma unroll
      for (u32 row = 0; row < kUnroll; ++row) {
        const u32 offset = row * kRowBytes + thread() % kWarp * kPackBytes;
        if (offset < bytes) store_to_all(to + offset, data[row]);
      }
    }
  }

  Round round_;
  Round::Copy switched_;
  Staging staging_;
  u64 to_multicast_;  // This turns an address in the rank's own area into that of all areas.
  u32 passes_;
  u32 next_round_;
  bool has_met_;  // All ranks have passed the job's first barrier, and compared their windows there.
  bool reads_window_;
};

}  // namespace oxccl
