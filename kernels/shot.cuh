// A *shot*: a small collective in which every rank sends straight to every other, in LL's lines.
//
// A block talks only to the blocks of the same number, in *rounds* that use the two halves of its
// pads in turn. It has no credits. In every round it hears from every peer, if only a stamp, and a
// peer that has sent all of one round has read all of the round before. So the half that the next
// round overwrites is free.
#pragma once

#include "pads.cuh"
#include "protocols.cuh"

namespace oxccl {

static_assert(kSlots == 2, "LL::seal renews the flags of as many halves as a link has slots");

// One block's part of a shot. A thread has the same packs of every piece, and reads each before it
// writes it, so any in-place call is safe.
class Shot {
 public:
  OXCCL_INLINE Shot(const Track& track, const Job& job, Pads& pads, u32 block)
      : track_(track), job_(job), pads_(pads), block_(block), round_(pads.rounds) {}

  // False if the rank was halted. It ends with a barrier either way.
  OXCCL_INLINE bool run() {
    const u64 longest = is_split() ? min(job_.segment_stride, job_.chunk_bytes) : job_.chunk_bytes;
    const u32 sweep = job_.blocks * job_.slice_bytes;
#pragma unroll 1
    for (start_ = block_ * job_.slice_bytes; start_ < longest; start_ += sweep) {
      open_round(kEachItsOwn);
      sends_alike() ? share() : deal();
      if (!hear_stamps(true)) return false;
      bool ok = true;
      if (reduces()) {
        if (is_split()) open_round(track_.rank);
        ok = fold();
        if (is_split() && !hear_stamps(ok)) return false;
      }
      if (is_split() || !reduces()) ok = collect();
      if (!all_threads(ok)) return false;
    }
    if (thread() == 0) pads_.rounds = deref<RankState>(track_.state).rounds[block_] = round_;
    return true;
  }

 private:
  static constexpr u32 kEachItsOwn = 0xffffffff;

  OXCCL_INLINE bool is_split() const { return job_.pattern == Pattern::SplitAllReduce; }
  OXCCL_INLINE bool sends_alike() const {
    return job_.pattern == Pattern::AllReduce || job_.pattern == Pattern::AllGather;
  }
  OXCCL_INLINE bool reduces() const {
    return job_.pattern != Pattern::AllGather && job_.pattern != Pattern::AllToAll;
  }

  // Of a rank's piece or segment, the bytes that this round covers.
  OXCCL_INLINE u32 span(u32 rank) const {
    u64 end = job_.chunk_bytes;
    if (is_split()) end = min(job_.segment_stride, end - min(end, rank * job_.segment_stride));
    return u32(min(end - min(end, start_), u64(job_.slice_bytes)));
  }

  OXCCL_INLINE Address in_buffer(Place place, u32 segment, u32 at) const {
    return job_.buffers[u32(place)] + segment * job_.segment_stride + start_ + at;
  }

  OXCCL_INLINE Pack read_input(u32 segment, u32 at, u32 end) const {
    return load_any(in_buffer(Place::Input, segment, at), min(end - at, kPackBytes));
  }

  OXCCL_INLINE void write_output(u32 segment, u32 at, u32 end, Pack pack) const {
    store_any(in_buffer(Place::Output, segment, at), min(end - at, kPackBytes), pack);
  }

  // The compiler drops the work on the packs that are not used.
  OXCCL_INLINE Pack scaled(Pack pack) const {
    Packs data = {pack};
    premultiply(job_, job_.scalar, data);
    return data[0];
  }

  OXCCL_INLINE Pack reduced(Pack a, Pack b) const {
    Packs into = {a};
    const Packs other = {b};
    reduce(job_, into, other);
    return into[0];
  }

  OXCCL_INLINE Slot slot(Address pad, u64 round) const {
    const u32 half = 2 * block_ + u32(round % 2);
    return {pad + (offsetof(Pad, halves) + half * u32(sizeof(Pad::Half)) + kHeadBytes), round};
  }

  OXCCL_INLINE void send(u32 peer, u32 at, Pack pack) const {
    const Slot to = slot(pads_.of[peer].theirs, round_);
    LL::put(LL::line_of(to, at / kPackBytes), LL::flag_of(to), pack);
  }

  OXCCL_INLINE void send_to_all(u32 at, Pack pack) const {
#pragma unroll 1
    for (u32 distance = 1; distance < track_.ranks; ++distance) {
      send(rank_after(track_, distance), at, pack);
    }
  }

  // Starts the next round, in which each peer is sent the span of `owner`.
  OXCCL_INLINE void open_round(u32 owner) {
    ++round_;
    if (LL::is_sealed({0, round_})) {
#pragma unroll 1
      for (u32 distance = 1; distance < track_.ranks; ++distance) {
        const u32 peer = rank_after(track_, distance);
        const u32 bytes = span(owner == kEachItsOwn ? peer : owner);
        LL::seal(slot(pads_.of[peer].theirs, round_), (bytes + kPackBytes - 1) / kPackBytes,
                 sizeof(Pad::Half::lines));
      }
    }
    if (!attends_peer(track_)) return;
    // Relaxed: the stamp names its round. The block's loads of earlier rounds were used before a
    // barrier, or are answered by lines of this round.
    const Address head = slot(pads_.of[thread()].theirs, round_).address - kHeadBytes;
    store_relaxed_sys(head, round_ << 32 | job_.fingerprint);
  }

  // Whether `ok` holds in the whole block, and every peer is in this round of the same call.
  OXCCL_INLINE bool hear_stamps(bool ok) const {
    if (ok && attends_peer(track_)) {
      const Address head = slot(pads_.of[thread()].ours, round_).address - kHeadBytes;
      u64 found;
      ok = wait_until({track_, Halt::NoMessage, thread()}, [&] {
        found = load_relaxed_sys(head);
        return u32(found >> 32) == u32(round_);
      });
      if (ok && u32(found) != job_.fingerprint) {
        report_mismatch(track_, thread(), u32(found), job_.fingerprint);
        ok = false;
      }
    }
    ok = all_threads(ok);
    if (LL::is_sealed({0, round_})) fence_sys();  // Pairs with the fence in LL::seal.
    return ok;
  }

  // Waits for one pack from each of the ranks from `first` on that has a bit in `senders`.
  OXCCL_INLINE bool receive(u64 round, u32 first, u32 senders, u32 at, Packs& data) const {
    const u32 flag = LL::flag_of({0, round});
    const Address line = LL::line_of(slot(0, round), at / kPackBytes);
    return wait_until({track_, Halt::NoMessage, kSomePeer}, [&] {
      // All loads are issued before any is looked at.
      Packs low, high;
#pragma unroll
      for (u32 i = 0; i < kUnroll; ++i) {
        low[i] = high[i] = {0, flag, 0, flag};
        if ((senders >> (first + i) & 1) == 0) continue;
        low[i] = load_volatile(pads_.of[first + i].ours + line);
        high[i] = load_volatile(pads_.of[first + i].ours + line + LL::kRowBytes);
      }
      return LL::unpack(flag, low, high, data);
    });
  }

  OXCCL_INLINE u32 all_peers() const { return ((1 << track_.ranks) - 1) & ~(1 << track_.rank); }

  // Sends the one input segment to every peer.
  OXCCL_INLINE void share() const {
    const u32 end = span(0);
#pragma unroll 1
    for (u32 at = thread() * kPackBytes; at < end; at += blockDim.x * kPackBytes) {
      send_to_all(at, scaled(read_input(0, at, end)));
    }
  }

  // Sends each peer the piece or segment of the input that bears its number.
  OXCCL_INLINE void deal() const {
#pragma unroll 1
    for (u32 first = 1; first < track_.ranks; first += kUnroll) {
      u32 ends[kUnroll];
#pragma unroll
      for (u32 i = 0; i < kUnroll; ++i) {
        ends[i] = first + i < track_.ranks ? span(rank_after(track_, first + i)) : 0;
      }
#pragma unroll 1
      for (u32 at = thread() * kPackBytes; at < job_.slice_bytes; at += blockDim.x * kPackBytes) {
        Packs data = {};
#pragma unroll
        for (u32 i = 0; i < kUnroll; ++i) {
          if (at < ends[i]) data[i] = read_input(rank_after(track_, first + i), at, ends[i]);
        }
        premultiply(job_, job_.scalar, data);
#pragma unroll
        for (u32 i = 0; i < kUnroll; ++i) {
          if (at < ends[i]) send(rank_after(track_, first + i), at, data[i]);
        }
      }
    }
  }

  // Reduces in rank order, so that every rank computes the same bits. A split all-reduce passes the
  // result on in the round that it has opened since.
  OXCCL_INLINE bool fold() const {
    const u32 rank = track_.rank, end = span(rank);
#pragma unroll 1
    for (u32 at = thread() * kPackBytes; at < end; at += blockDim.x * kPackBytes) {
      const Pack own = scaled(read_input(sends_alike() ? 0 : rank, at, end));
      Pack result = {};
      Packs data = {};
#pragma unroll 1
      for (u32 from = 0; from < track_.ranks; ++from) {
        if (from % kUnroll == 0 && !receive(round_ - is_split(), from, all_peers(), at, data)) {
          return false;
        }
        const Pack next = from == rank ? own : data[0];
        result = from == 0 ? next : reduced(result, next);
#pragma unroll
        for (u32 i = 1; i < kUnroll; ++i) data[i - 1] = data[i];
      }
      if (is_split()) send_to_all(at, result);
      write_output(is_split() ? rank : 0, at, end, result);
    }
    return true;
  }

  // Stores what each rank has sent in the piece or segment of the output that bears its number.
  OXCCL_INLINE bool collect() const {
    const u32 rank = track_.rank;
#pragma unroll 1
    for (u32 at = thread() * kPackBytes; at < span(0); at += blockDim.x * kPackBytes) {
      Pack own = {};
      if (!is_split()) own = read_input(sends_alike() ? 0 : rank, at, span(rank));
#pragma unroll 1
      for (u32 first = 0; first < track_.ranks; first += kUnroll) {
        u32 ends[kUnroll], senders = 0;
#pragma unroll
        for (u32 i = 0; i < kUnroll; ++i) {
          ends[i] = span(first + i);
          senders |= u32(at < ends[i]) << (first + i);
        }
        senders &= all_peers();
        Packs data;
        if (!receive(round_, first, senders, at, data)) return false;
#pragma unroll
        for (u32 i = 0; i < kUnroll; ++i) {
          if (senders >> (first + i) & 1) write_output(first + i, at, ends[i], data[i]);
        }
      }
      if (!is_split()) write_output(rank, at, span(rank), own);
    }
    return true;
  }

  const Track& track_;
  const Job& job_;
  Pads& pads_;
  const u32 block_;
  u64 round_;
  u64 start_;  // Of this round's span, in every piece or segment.
};

}  // namespace oxccl
