// A *direct* job: a large collective that reads and writes the other ranks' buffers themselves.
//
// Only a rank knows whether its peers can reach its buffers. So the ranks hold a *meeting*: each
// offers every peer its buffers or declines, and unless all offer, all run the job's steps instead.
//
// A rank that declines waits for nobody. It still cannot overwrite a stamp that is in use, two
// meetings back: its last job had data from every peer, so each has finished the job before that.
//
// A rank that is halted *withdraws* its offer, since its program may then reuse the buffers.
#pragma once

#include "pads.cuh"
#include "tile.cuh"
#include "work.cuh"

namespace oxccl {

enum class Verdict { Halted, Declined, Agreed };

// What a rank has offered, in shared memory.
struct Party {
  Buffers buffers;
  u64 scalar;
};

// An offer's stamp is the meeting's number, this bit, and the call's fingerprint.
constexpr u64 kOffers = u64(1) << 32;
constexpr u32 kMeetingShift = 33;

OXCCL_INLINE Address offer_in(Address pad, u64 meeting) {
  return pad + offsetof(Pad, offers) + meeting % 2 * sizeof(Pad::Offer);
}

OXCCL_INLINE u64 next_meeting(const Track& track) {
  return deref<RankState>(track.state).meetings + 1;
}

OXCCL_INLINE bool is_of(u64 meeting, u64 stamp) {
  return (stamp ^ meeting << kMeetingShift) >> kMeetingShift == 0;
}

// The first warp of one block calls this.
OXCCL_INLINE void decline(const Track& track, const Job& job, const Pads& pads) {
  const u64 meeting = next_meeting(track);
  if (attends_peer(track)) {
    // Relaxed: the stamp is the whole message.
    store_relaxed_sys(offer_in(pads.of[thread()].theirs, meeting),
                      meeting << kMeetingShift | job.fingerprint);
  }
  __syncwarp();
  if (thread() == 0) deref<RankState>(track.state).meetings = meeting;
}

// One thread for each peer calls this, in every block.
OXCCL_INLINE Verdict meet(const Track& track, const Job& job, PadPair pads, u64 meeting, bool speaks,
                          Party& party) {
  const Address ours = offer_in(pads.theirs, meeting), theirs = offer_in(pads.ours, meeting);
  if (speaks) {
    store_relaxed_sys(ours + offsetof(Pad::Offer, input), party.buffers.input);
    store_relaxed_sys(ours + offsetof(Pad::Offer, output), party.buffers.output);
    store_relaxed_sys(ours + offsetof(Pad::Offer, scalar), party.scalar);
    fence_sys();  // Releases these, and all that earlier work did with the buffers.
    store_relaxed_sys(ours, meeting << kMeetingShift | kOffers | job.fingerprint);
  }
  u64 stamp;
  const bool arrived = wait_until({track, Halt::NoMessage, thread()}, [&] {
    // Pairs with the peer's fence above, and reaches the other threads through a barrier.
    stamp = load_acquire_sys(theirs);
    return is_of(meeting, stamp);
  });
  if (!arrived) return Verdict::Halted;
  if (u32(stamp) != job.fingerprint) {
    report_mismatch(track, thread(), u32(stamp), job.fingerprint);
    return Verdict::Halted;
  }
  party = {{load_relaxed_sys(theirs + offsetof(Pad::Offer, input)),
            load_relaxed_sys(theirs + offsetof(Pad::Offer, output))},
           load_relaxed_sys(theirs + offsetof(Pad::Offer, scalar))};
  return stamp & kOffers ? Verdict::Agreed : Verdict::Declined;
}

OXCCL_INLINE Verdict withdraw(const Track& track, const Pads& pads, u64 meeting) {
  if (attends_peer(track)) {
    store_relaxed_sys(offer_in(pads.of[thread()].theirs, meeting), ~meeting << kMeetingShift);
    fence_sys();  // A peer that reads what later work puts in the buffers also finds this.
  }
  return Verdict::Halted;
}

// Whether no offer that was made has been withdrawn, with a barrier. If one has, this waits for a
// halt, as a peer that had never seen it would.
OXCCL_INLINE bool offers_stand(const Track& track, const Pads& pads, u64 meeting) {
  const auto stands = [&] {
    // Relaxed: where the order matters, a fence comes first.
    return is_of(meeting, load_relaxed_sys(offer_in(pads.of[thread()].ours, meeting)));
  };
  return all_threads(!attends_peer(track) || wait_until({track, Halt::NoMessage, thread()}, stands));
}

// A reduction reads every rank's input, and all else writes to where the data goes.
// No byte is touched by two ranks, so only an all-to-all could not be in place.
OXCCL_INLINE void move_directly(const Track& track, const Job& job, Portion portion,
                                const Party* parties, u32 block) {
  constexpr u32 kTileBytes = Simple::kTilePacks * kPackBytes;
  const Pattern pattern = job.pattern;
  const bool reduces = pattern == Pattern::AllReduce || pattern == Pattern::ReduceScatter;
  const bool spreads = pattern == Pattern::AllReduce || pattern == Pattern::AllGather;
  const u32 warps = blockDim.x / kWarp;
#pragma unroll 1
  for (u64 at = (block * warps + thread() / kWarp) * kTileBytes; at < portion.bytes;
       at += track.blocks * warps * kTileBytes) {
    const Tile<Simple> tile({1, u32(min(portion.bytes - at, u64(kTileBytes)))}, 0);
    const auto in_segment = [&](Address buffer, u32 segment) {
      return Slices::one(buffer + segment * job.segment_stride + portion.start + at);
    };
    const auto fetch = [&](u32 rank, u32 segment, Packs& data) OXCCL_INLINE_LAMBDA {
      tile.read(in_segment(parties[rank].buffers.input, segment), data);
      premultiply(job, parties[rank].scalar, data);
    };
#pragma unroll 1
    for (u32 turn = pattern == Pattern::AllToAll ? 1 : track.ranks; turn <= track.ranks; ++turn) {
      const u32 partner = rank_after(track, turn), segment = spreads ? 0 : partner;
      // The first source has registers of its own, so its loads overlap those of the second.
      Packs result = {};
      fetch(portion.first, segment, result);
#pragma unroll 1
      for (u32 from = portion.first + 1; reduces && from < portion.first + track.ranks; ++from) {
        Packs next = {};
        fetch(from < track.ranks ? from : from - track.ranks, segment, next);
        reduce(job, result, next);
      }
#pragma unroll 1
      for (u32 distance = spreads ? 1 : turn; distance <= turn; ++distance) {
        const Address output = parties[rank_after(track, distance)].buffers.output;
        tile.write(in_segment(output, reduces ? 0 : track.rank), result);
      }
    }
  }
}

// Every block leaves a meeting through this. After a direct job, the last tells the peers that the
// rank is done with their buffers, and waits until they are done with its own.
OXCCL_INLINE bool adjourn(const Track& track, const Pads& pads, u64 meeting, bool has_moved) {
  RankState& state = deref<RankState>(track.state);
  bool is_last = false;
  __syncthreads();
  if (thread() == 0) {
    if (has_moved) fence_sys();  // Releases the block's work to the last,
    is_last = atomicInc(&state.adjourned, track.blocks - 1) == track.blocks - 1;
    if (is_last) state.meetings = meeting;
    if (is_last && has_moved) fence_gpu();  // which acquires it here,
  }
  if (all_threads(!is_last) || !has_moved) return true;
  if (attends_peer(track)) fence_sys();  // and passes it on to the peers.
  // What was read from a rank that has withdrawn since may not have been its input any more.
  if (!offers_stand(track, pads, meeting)) return false;
  bool ok = true;
  if (attends_peer(track)) {
    const PadPair pair = pads.of[thread()];
    store_relaxed_sys(pair.theirs + offsetof(Pad, finished), meeting);
    ok = wait_until({track, Halt::NoMessage, thread()}, [&] {
      // Pairs with the peer's fence above.
      return load_acquire_sys(pair.ours + offsetof(Pad, finished)) == meeting;
    });
  }
  return all_threads(ok);
}

// Runs the job if all ranks agree. Every block of the track calls this.
OXCCL_INLINE Verdict try_direct(const Work& work, const Track& track, const Job& job,
                                const Pads& pads, u32 block) {
  __shared__ Party parties[kMaxPadRanks];

  if (job.offer == 0) {
    if (block == 0 && thread() < kWarp) decline(track, job, pads);
    return Verdict::Declined;
  }
  const u64 meeting = next_meeting(track);
  Verdict verdict = Verdict::Agreed;
  if (thread() < track.ranks) {
    Party party = {read<Buffers>(work, job.offer + kWordsOf<Portion>, thread()), job.scalar};
    if (attends_peer(track)) {
      verdict = meet(track, job, pads.of[thread()], meeting, block == 0, party);
    }
    parties[thread()] = party;
  }
  if (!all_threads(verdict != Verdict::Halted)) return withdraw(track, pads, meeting);
  const bool agreed = all_threads(verdict == Verdict::Agreed);
  if (agreed) {
    // The first offer may have come long before the last.
    if (!offers_stand(track, pads, meeting)) return withdraw(track, pads, meeting);
    move_directly(track, job, read<Portion>(work, job.offer, 0), parties, block);
  }
  if (!adjourn(track, pads, meeting, agreed)) return withdraw(track, pads, meeting);
  return agreed ? Verdict::Agreed : Verdict::Declined;
}

}  // namespace oxccl
