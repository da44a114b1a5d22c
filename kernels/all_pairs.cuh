// A large collective in which all pairs of ranks exchange data at once: between the ranks' own buffers
// if all have registered them, and otherwise through their areas.
//
// A segment is cut into *slices*. In an all-reduce each rank reduces a *share* of them, and otherwise
// every share has all. In a *pass*, a block deals with one slice of each share, in up to three stages:
//
//             Zero-copy                Staged
//   send      (nothing)                copies inputs to the area of the rank that needs them
//   reduce    reads all inputs         reads its own area
//   gather    reads the peers' buffers reads the areas
//
// A staged round sends one pass, reduces the one before and gathers the one before that.
#pragma once

#include "round.cuh"
#include "staging.cuh"
#include "zero_copy.cuh"

namespace oxccl {

// Each block keeps this in shared memory. Only its first warp calls the private functions.
class AllPairs {
 public:
  // Every block of the track calls this. If it gives Declined, the job's steps have to run.
  OXCCL_INLINE Agreement run(const Work& work, const Track& track, const Job& job,
                             const Peers& peers, const u32& block) {
    Agreement agreement = shake_hands(work, track, job, peers, block, args_, handshake_);
    const bool is_staged = agreement == Agreement::Declined;
    if (is_staged && job.form != Form::Staged) return agreement;
    if (is_staged && block >= job.blocks) return Agreement::Agreed;
    if (agreement != Agreement::Halted) {
      if (thread() < kWarp) begin(work, track, job, block, is_staged);
      agreement = run_rounds(work, track, job, peers, block) ? Agreement::Agreed : Agreement::Halted;
      if (is_staged_) return agreement;
    }
    return leave(track, peers, handshake_, block, agreement);
  }

 private:
  struct Slice {
    u64 at;     // It starts here in its segment.
    u32 bytes;  // This is zero if there is no such slice.
    u32 piece;
  };

  // The whole block calls this. It gives false if the rank was halted, or a peer has revoked its pointers.
  OXCCL_INLINE bool run_rounds(const Work& work, const Track& track, const Job& job,
                               const Peers& peers, const u32& block) {
#pragma unroll 1
    for (u32 round = 0;;) {
      if (!all_threads(thread() >= kWarp || open_round(work, track, job, peers, block, round))) {
        return false;
      }
      move(track, job, round_);
      if (++round == rounds_) return true;
      __syncthreads();
      if (!is_staged_ && round == gathers_from_ && !exchange_shares(track, peers, handshake_)) {
        return false;
      }
    }
  }

  OXCCL_INLINE void begin(const Work& work, const Track& track, const Job& job, u32 block,
                          bool is_staged) {
    if (is_staged) staging_.open(track, block);
    if (thread() == 0) {
      const Tiling tiling = read<Tiling>(work, job.tiling, 0);
      const u32 blocks = is_staged ? job.blocks : track.blocks;
      const u32 passes = (tiling.share + blocks - 1) / blocks;
      const bool is_all_reduce = job.pattern == Pattern::AllReduce;
      const u32 gathers_from = is_staged ? 1 + is_all_reduce : is_all_reduce ? passes : 0;
      tiling_ = tiling, is_staged_ = is_staged, blocks_ = blocks, passes_ = passes;
      gathers_from_ = gathers_from, rounds_ = gathers_from + passes;
      args_[track.rank] = {{job.buffers[u32(Place::Input)], job.buffers[u32(Place::Output)]},
                           job.scalar};
    }
    __syncwarp();
  }

  // Describes a round, and waits until it may run. The peers' stamps travel meanwhile.
  OXCCL_INLINE bool open_round(const Work& work, const Track& track, const Job& job,
                               const Peers& peers, u32 block, u32 round) {
    const bool has_barrier = is_staged_ && round > 0;
    if (has_barrier) staging_.arrive(track, job, peers, block);
    list_copies(track, job, block, round);
    const u64 order = list_sources(work, track, job, block, round - is_staged_);
    bool ok = true;
    if (serves_peer(track)) {
      // A peer that has revoked its pointers waits only briefly for those that read.
      if (!is_staged_) ok = !has_revoked(peers.of[thread()]);
      if (has_barrier) ok = staging_.wait(track, job, peers, block);
    }
    if (job.scale >= Scale::Multiply) {
      if (has_barrier && serves_peer(track)) args_[thread()].scalar = staging_.scalar(peers, block);
      __syncwarp();
      if (thread() < track.ranks) round_.reduction.scalars[thread()] = args_[own_source(order)].scalar;
    }
    return ok;
  }

  // The rank whose input is at the position of the thread's number in the sum.
  static OXCCL_INLINE u32 own_source(u64 order) {
    return rank_at(order >> thread() % kMaxFastRanks * kOrderBits, 0);
  }

  // Gives the block's slice of a rank's share in a pass. One before the first has wrapped.
  OXCCL_INLINE Slice slice_of(const Job& job, u32 rank, u32 block, u32 pass) const {
    const u32 in_share = pass * blocks_ + block;
    const u32 index = in_share + (job.pattern == Pattern::AllReduce ? rank * tiling_.share : 0);
    if (pass >= passes_ || in_share >= tiling_.share || index >= tiling_.slices) return {};
    const u32 piece = index / tiling_.piece_slices;
    const u64 in_piece = u64(index - piece * tiling_.piece_slices) * tiling_.slice_bytes;
    return {piece * tiling_.piece_bytes + in_piece,
            u32(min(tiling_.piece_bytes - in_piece, u64(tiling_.slice_bytes))), piece};
  }

  // A half has a slot for each peer in turn, and last one that all peers read. An all-gather has only that.
  OXCCL_INLINE u32 slot(const Track& track, const Job& job, u32 sender, u32 receiver) const {
    const u32 distance = receiver > sender ? receiver - sender : receiver + track.ranks - sender;
    return job.pattern == Pattern::AllGather ? 0 : (distance - 1) * tiling_.slice_bytes;
  }

  // The lower lanes each list what is gathered from one rank, and the upper what is sent to one.
  OXCCL_INLINE void list_copies(const Track& track, const Job& job, u32 block, u32 round) {
    const u32 distance = thread() % kMaxFastRanks + 1, own = track.rank;
    const bool sends = thread() >= kMaxFastRanks;
    const Pattern pattern = job.pattern;
    Round::Copy copy = {};
    if (distance <= track.ranks && (sends ? is_staged_ : pattern != Pattern::ReduceScatter)) {
      const u32 rank = rank_after(track, distance);
      const Slice slice = slice_of(job, rank, block, sends ? round : round - gathers_from_);
      const bool is_all_reduce = pattern == Pattern::AllReduce;
      const u64 in_segments = slice.at + (is_all_reduce ? 0 : rank * job.segment_stride);
      copy.bytes = slice.bytes;
      if (sends) {
        const bool is_for_all = pattern == Pattern::AllGather;
        copy.from = args_[own].buffers.input + (is_for_all ? slice.at : in_segments);
        copy.to = staging_.outgoing(rank) + slot(track, job, own, rank);
        if (is_for_all != (rank == own)) copy.bytes = 0;
      } else {
        const bool is_all_to_all = pattern == Pattern::AllToAll;
        if (is_staged_ && (is_all_reduce || rank != own)) {
          const u32 holder = is_all_to_all ? own : rank;
          copy.from = staging_.incoming(holder) + slot(track, job, rank, holder);
        } else {
          const Buffers& theirs = args_[rank].buffers;
          copy.from = (is_all_reduce ? theirs.output : theirs.input) + slice.at +
                      (is_all_to_all ? own * job.segment_stride : 0);
        }
        copy.to = args_[own].buffers.output + in_segments;
        if (rank == own && copy.from == copy.to) copy.bytes = 0;
      }
    }
    round_.list(copy, tiling_.slice_bytes);
  }

  // Describes the reduction of a pass but for its scalars, and gives its order.
  OXCCL_INLINE u64 list_sources(const Work& work, const Track& track, const Job& job, u32 block,
                                u32 pass) {
    Round::Reduction& reduction = round_.reduction;
    const bool is_all_reduce = job.pattern == Pattern::AllReduce;
    const u32 own = track.rank;
    Slice slice = {};
    if (is_all_reduce || job.pattern == Pattern::ReduceScatter) slice = slice_of(job, own, block, pass);
    if (thread() == 0) reduction.bytes = slice.bytes;
    if (slice.bytes == 0) return 0;
    const u64 order = read<u64>(work, job.tiling + kWordsOf<Tiling>, slice.piece - tiling_.first_piece);
    const Address to = is_staged_ && is_all_reduce
                           ? staging_.outgoing(own) + slot(track, job, own, own)
                           : args_[own].buffers.output + slice.at;
    Address from = 0;
    if (thread() < track.ranks) {
      const u32 rank = own_source(order);
      const u64 segment = is_all_reduce ? 0 : own * job.segment_stride;
      from = is_staged_ && rank != own ? staging_.incoming(own) + slot(track, job, rank, own)
                                       : args_[rank].buffers.input + segment + slice.at;
      reduction.sources[thread()] = from;
    }
    const bool is_aligned = __all_sync(kAllLanes, (from | to) % kPackBytes == 0);
    if (thread() == 0) {
      reduction.to = to;
      const u32 plain_bytes = is_aligned ? slice.bytes & -sum_tile_bytes(track.ranks) : slice.bytes;
      reduction.plain_bytes = is_plain_sum(job, track.ranks) ? plain_bytes : 0;
      reduction.is_skewed = !is_aligned;
    }
    return order;
  }

  Round round_;
  Staging staging_;
  PeerArgs args_[kMaxFastRanks];
  Tiling tiling_;
  u64 handshake_;
  u32 blocks_;
  u32 passes_;
  u32 rounds_;
  u32 gathers_from_;  // The first pass is gathered in this round.
  bool is_staged_;
};

}  // namespace oxccl
