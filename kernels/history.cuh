// Numbers a rank's calls, and records them where the control thread reads: src/cuda/history.rs.
//
// Only the GPU sees a graph's replays, so the numbers live here. All stores to the host are relaxed and
// none is waited for: a count is a whole message, and an entry has a checksum.
#pragma once

#include "work.cuh"

namespace oxccl {

OXCCL_INLINE TrackState& state_of(const Track& track) {
  return deref<RankState>(track.state).tracks[u32(track.kind)];
}

// What a job's messages carry, after `earlier` collectives in other launches. A message that a
// mismatched call has left in a link then passes for none of a later call.
OXCCL_INLINE u32 in_turn(u32 fingerprint, u32 earlier) { return kOfCall | (fingerprint + earlier); }

OXCCL_INLINE Address progress_of_track(const Track& track) {
  return track.signals + offsetof(Signals, progress) + u32(track.kind) * sizeof(Progress);
}

OXCCL_INLINE u64 mixed(u64 hash, u64 word) { return ((hash << 23 | hash >> 41) ^ word) * kHashFactor; }

// What earlier tracks have left.
struct History {
  u64 numbered;
  u64 digest;
};

OXCCL_INLINE History history_of(const Track& track) {
  return {state_of(track).numbered, deref<RankState>(track.state).digest};
}

// One thread of the track calls this, as it starts. `call_at` gives a Call by its place in the track.
template <typename CallAt>
OXCCL_INLINE void record_start(const Track& track, History earlier, CallAt call_at) {
  if (track.kind == TrackKind::Jobs) {
    u64 digest = earlier.digest;
#pragma unroll 1
    for (u32 index = 0; index < track.numbered; ++index) {
      const Call call = call_at(index);
      const u64 number = earlier.numbered + index + 1;
      const Address entry =
          track.signals + offsetof(Signals, entries) + u32(number) % kHistoryCalls * sizeof(Entry);
      digest = mixed(digest, call.fingerprint);
      const u64 checksum = mixed(mixed(mixed(number, call.signature[0]), call.signature[1]), digest);
      store_relaxed_sys(entry + offsetof(Entry, signature), call.signature[0], call.signature[1]);
      store_relaxed_sys(entry + offsetof(Entry, digest), digest, checksum);
    }
    deref<RankState>(track.state).digest = digest;
    // The host takes the entry of a lone call for its start.
    if (track.numbered == 1) return;
  }
  const Address started = progress_of_track(track) + offsetof(Progress, started);
  store_relaxed_sys(started, earlier.numbered + track.numbered);
}

// One thread calls this, once every block of the track has used the `earlier` number.
OXCCL_INLINE void record_end(const Track& track, u64 earlier, bool ok) {
  const u64 numbered = state_of(track).numbered = earlier + track.numbered;
  const Address failed = track.signals + offsetof(Signals, failed) + u32(track.kind) * sizeof(u64);
  store_relaxed_sys(ok ? progress_of_track(track) + offsetof(Progress, finished) : failed, numbered);
}

// Counts a queue's transfers as started, or as finished.
OXCCL_INLINE void record_transfers(const Track& track, Queue queue, bool have_finished) {
  const Port& port = deref<Port>(queue.port);
  const u32 pair = 2 * port.peer + !port.sends;
  u64& finished = deref<u64>(track.state + sizeof(RankState) + pair * sizeof(u64));
  const u64 count = finished + queue.transfers;
  if (have_finished) finished = count;
  const u32 field = have_finished ? offsetof(Progress, finished) : offsetof(Progress, started);
  store_relaxed_sys(track.signals + sizeof(Signals) + pair * sizeof(Progress) + field, count);
}

}  // namespace oxccl
