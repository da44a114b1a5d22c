// The *area* through which a staged job moves data, and the barrier that orders its use.
//
// Every rank has one, which all peers map. A block owns a part of it, and deals only with the peers'
// blocks of the same number. A part has two halves: between two barriers, those blocks read what they
// wrote before the first, and write to the other half. A peer that has reached a barrier has finished
// reading, so no credits are needed, and no barrier between two jobs.
#pragma once

#include "peers.cuh"

namespace oxccl {

// Each block keeps this in shared memory. Its first warp calls all of these.
class Staging {
 public:
  OXCCL_INLINE void open(const Track& track, u32 block) {
    const RankState& state = deref<RankState>(track.state);
    if (thread() < track.ranks) {
      const Address area = state.areas[thread()];
      if (thread() == 0) barriers_ = state.barriers[block];
      parts_[thread()] = area + block * 2 * kHalfBytes;
    }
    __syncwarp();
  }

  // The half of a rank's part that may be read, once the latest barrier has been waited for.
  OXCCL_INLINE Address incoming(u32 rank) const { return parts_[rank] + barriers_ % 2 * kHalfBytes; }
  // The half that may then be written.
  OXCCL_INLINE Address outgoing(u32 rank) const { return parts_[rank] + ~barriers_ % 2 * kHalfBytes; }

  // Starts the next barrier. The block's own has passed since its last access to an area.
  OXCCL_INLINE void arrive(const Track& track, const Job& job, const Peers& peers, u32 block) {
    if (thread() == 0) deref<RankState>(track.state).barriers[block] = ++barriers_;
    __syncwarp();
    if (!serves_peer(track)) return;
    const Address arrival = arrival_in(peers.of[thread()].theirs, block);
    if (job.scale >= Scale::Multiply || job.form == Form::Switch) {
      store_relaxed_sys(arrival + offsetof(Arrival, scalar), job.scalar);
    }
    // Releases the scalar, and all that the block has done with the areas.
    store_release_sys(arrival, join(job.fingerprint, barriers_));
  }

  // Only threads that serve peers call this. It gives false if the rank was halted.
  OXCCL_INLINE bool wait(const Track& track, const Job& job, const Peers& peers, u32 block) const {
    const Address arrival = arrival_in(peers.of[thread()].ours, block);
    const u32 barriers = barriers_;
    u64 stamp;
    const bool has_arrived = wait_until({track, Halt::NoMessage, thread()}, [&] {
      // Pairs with the peer's release above, and reaches the other threads through a barrier.
      stamp = load_acquire_sys(arrival);
      return u32(stamp >> 32) == barriers;
    });
    if (!has_arrived || u32(stamp) == job.fingerprint) return has_arrived;
    report_mismatch(track, thread(), u32(stamp), job.fingerprint);
    return false;
  }

  // What the inputs of the thread's peer are multiplied by, once `wait` has seen it.
  OXCCL_INLINE u64 scalar(const Peers& peers, u32 block) const {
    // Relaxed: the stamp has been acquired.
    return load_relaxed_sys(arrival_in(peers.of[thread()].ours, block) + offsetof(Arrival, scalar));
  }

  // Whether the thread's peer has reached the latest barrier, or the one that is 1 `ahead` of that.
  OXCCL_INLINE bool has_come(const Peers& peers, u32 block, u32 ahead) const {
    // Relaxed: the stamp is the whole message.
    const u64 stamp = load_relaxed_sys(arrival_in(peers.of[thread()].ours, block, ahead));
    return u32(stamp >> 32) == barriers_ + ahead;
  }

 private:
  using Arrival = RecvMem::Arrival;

  OXCCL_INLINE Address arrival_in(Address memory, u32 block, u32 ahead = 0) const {
    const u32 turn = (barriers_ + ahead) % 2;
    return memory + (offsetof(RecvMem, arrivals) + (2 * block + turn) * u32(sizeof(Arrival)));
  }

  Address parts_[kMaxFastRanks];
  u32 barriers_;
};

}  // namespace oxccl
