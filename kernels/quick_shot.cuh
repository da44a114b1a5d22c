// A *quick shot*: a lone shot of one round, in straight-line code for up to 2, 4 or 8 ranks.
//
// It does on the links exactly what Shot would, so a peer may run either. A thread has one pack of
// every piece, and the arguments hold all addresses. Among more than two ranks, a rank also sends to
// itself, so that the code need not know its place in the order of the sum.
#pragma once

#include "lifecycle.cuh"

namespace oxccl {

// A pack as LL's two lines hold it.
struct Lines {
  Pack data;
  u32 flags[4];

  // The words are 64 bits wide for the reason given at load_volatile.
  static OXCCL_INLINE Lines at(Address address) {
    Lines lines;
    asm volatile(
        "{ .reg .b64 a, b, c, d;\n"
        "ld.volatile.global.v2.u64 {a, b}, [%8];\n"
        "ld.volatile.global.v2.u64 {c, d}, [%8+%9];\n"
        "mov.b64 {%0, %4}, a; mov.b64 {%1, %5}, b; mov.b64 {%2, %6}, c; mov.b64 {%3, %7}, d; }"
        : "=r"(lines.data.x), "=r"(lines.data.y), "=r"(lines.data.z), "=r"(lines.data.w),
          "=r"(lines.flags[0]), "=r"(lines.flags[1]), "=r"(lines.flags[2]), "=r"(lines.flags[3])
        : "l"(address), "n"(LL::kRowBytes)
        : "memory");
    return lines;
  }

  // Adds to `stale` the bits in which a flag differs from `flag`.
  OXCCL_INLINE u32 compare(u32 flag, u32 stale) const {
#pragma unroll
    for (u32 found : flags) {
      asm("lop3.b32 %0, %1, %2, %0, 0xbe;" : "+r"(stale) : "r"(found), "r"(flag));
    }
    return stale;
  }
};

// What a kernel serves: one-shot sums; sums of scattered pieces; or all-gathers and all-to-alls.
enum class Family { OneShot, Scattered, Copies };

template <Family kFamily, typename Element, u32 kCapacity>
class QuickShot {
 public:
  OXCCL_INLINE QuickShot(const QuickArgs& args, const Track& track)
      : args_(args), track_(track), at_((blockIdx.x * blockDim.x + threadIdx.x) * kPackBytes) {}

  OXCCL_INLINE void run() {
    await_earlier_kernel();
    u64& rounds = deref<RankState>(track_.state).rounds[blockIdx.x];
    round_ = rounds;
    const Arrival arrival(track_);
    fingerprint_ = in_turn(args_.fingerprint, u32(arrival.earlier()));
    // The sealed rounds have barriers, which all warps must agree on.
    bool ok = all_threads(arrival.may_start());
    if (ok) send_inputs();
    // This is done while the messages are on their way.
    if (threadIdx.x == 0) arrival.announce([&](u32) { return args_.call; });
    ok = all_threads(ok && finish());
    if (threadIdx.x != 0) return;
    rounds = round_;
    depart(track_, arrival.earlier(), ok);
  }

 private:
  // Of two ranks, the peer has the first place and the rank's own pack stays in registers.
  static constexpr u32 kLinked = kCapacity == 2 ? 1 : kCapacity;
  using Received = Pack[kCapacity];

  OXCCL_INLINE bool is_two_shot() const {
    return kFamily == Family::Scattered && args_.pattern == Pattern::TwoShotAllReduce;
  }
  OXCCL_INLINE bool scatters() const {
    return kFamily == Family::Copies ? args_.pattern == Pattern::AllToAll : kFamily != Family::OneShot;
  }
  OXCCL_INLINE bool is_sealed() const { return LL::is_sealed({0, round_}); }
  OXCCL_INLINE u32 flag() const { return LL::flag_of({0, round_}); }

  // Whether this lane exchanges stamps with the rank in the place of its own number.
  OXCCL_INLINE bool has_peer() const { return (args_.peers >> threadIdx.x % kWarp & 1) != 0; }
  OXCCL_INLINE const QuickPlace& lanes_place() const {
    return args_.places[threadIdx.x % kCapacity];
  }

  OXCCL_INLINE Piece own() const { return {0, args_.own.bytes, args_.own.whole_bytes}; }

  OXCCL_INLINE Pack read(const Piece& piece) const {
    const Address address = args_.input + (piece.offset + at_);
    if (at_ < piece.whole_bytes) return load(address);
    if (at_ >= piece.bytes) return {};
    return load_irregular(address, min(piece.bytes - at_, kPackBytes));
  }

  OXCCL_INLINE void write(const Piece& piece, Pack pack) const {
    const Address address = args_.output + (piece.offset + at_);
    if (at_ < piece.whole_bytes) {
      store(address, pack);
    } else if (at_ < piece.bytes) {
      store_irregular(address, min(piece.bytes - at_, kPackBytes), pack);
    }
  }

  OXCCL_INLINE void send(u32 place, Pack pack) const {
    LL::put(args_.places[place].memory.theirs + line_, flag(), pack);
  }

  OXCCL_INLINE void send_to_all(Pack pack) {
    own_ = pack;
    if (at_ >= args_.own.bytes) return;
#pragma unroll
    for (u32 place = 0; place < kLinked; ++place) send(place, pack);
  }

  OXCCL_INLINE void advance() {
    ++round_;
    const u32 half = 2 * blockIdx.x + u32(round_) % 2;
    head_ = offsetof(RecvMem, halves) + half * u32(sizeof(RecvMem::Half));
    line_ = u32(LL::line_of({head_ + kHeadBytes, round_}, threadIdx.x));
  }

  // Renews the flags past what each place is sent: its piece, or else the rank's own.
  OXCCL_INLINE void seal(bool by_piece) const {
#pragma unroll 1
    for (u32 place = 0; place < kLinked; ++place) {
      const u32 bytes = by_piece ? args_.places[place].piece.bytes : args_.own.bytes;
      const u32 packs = (bytes + kPackBytes - 1) / kPackBytes, first = blockIdx.x * blockDim.x;
      LL::seal({args_.places[place].memory.theirs + head_ + kHeadBytes, round_},
               min(packs - min(packs, first), blockDim.x), sizeof(RecvMem::Half::lines));
    }
  }

  // Relaxed: the stamp names its round, and the whole block has read the round before.
  OXCCL_INLINE void stamp() const {
    if (threadIdx.x < kCapacity && has_peer()) {
      store_relaxed_sys(lanes_place().memory.theirs + head_, round_ << 32 | fingerprint_);
    }
  }

  // Whether some piece may be misaligned, or may end within the thread's pack.
  OXCCL_INLINE bool is_irregular() const {
    return at_ >= args_.irregular_from && at_ < args_.irregular_to;
  }

  OXCCL_INLINE void send_inputs() {
    advance();
    if (is_sealed()) seal(scatters());
    stamp();
    scatters() ? scatter() : send_to_all(read(own()));
  }

  OXCCL_INLINE void scatter() {
    // All loads are issued before any is used.
    Received data;
#pragma unroll
    for (u32 place = 0; place < kLinked; ++place) {
      const Piece& piece = args_.places[place].piece;
      if (at_ < piece.whole_bytes) data[place] = load(args_.input + (piece.offset + at_));
    }
    if (kLinked < kCapacity) own_ = read(args_.places[kLinked].piece);
#pragma unroll
    for (u32 place = 0; place < kLinked; ++place) {
      if (at_ < args_.places[place].piece.whole_bytes) send(place, data[place]);
    }
    if (!is_irregular()) return;
#pragma unroll 1
    for (u32 place = 0; place < kLinked; ++place) {
      const Piece& piece = args_.places[place].piece;
      if (at_ >= piece.whole_bytes && at_ < piece.bytes) send(place, read(piece));
    }
  }

  // Waits until the whole warp has the stamps of all peers, and the packs that `staleness` looks at.
  template <typename Staleness>
  OXCCL_INLINE bool receive(Received& data, Staleness staleness) const {
    const u64 expected = round_ << 32 | fingerprint_;
    WaitTimer timer(track_, Halt::NoMessage, kSomePeer);
    while (true) {
      // All loads are issued before any is looked at.
      const u64 found = has_peer() ? load_relaxed_sys(lanes_place().memory.ours + head_) : expected;
      Lines lines[kLinked];
#pragma unroll
      for (u32 place = 0; place < kLinked; ++place) {
        lines[place] = Lines::at(args_.places[place].memory.ours + line_);
        data[place] = lines[place].data;
      }
      if (!__any_sync(kAllLanes, (found != expected) | (staleness(lines) != 0))) break;
      const bool differs = found != expected && found >> 32 == expected >> 32;
      const u32 unheard = __ballot_sync(kAllLanes, found != expected);
      const auto peer = [&] { return unheard ? args_.places[__ffs(unheard) - 1].rank : kSomePeer; };
      if (__any_sync(kAllLanes, differs || timer.gives_up(peer))) {
        if (differs) report_mismatch(track_, lanes_place().rank, u32(found), fingerprint_);
        return false;
      }
    }
    if (kLinked < kCapacity) data[kCapacity - 1] = own_;
    if (is_sealed()) fence_sys();  // Pairs with the fence in LL::seal.
    return true;
  }

  // Partial sums are floats. With two terms, that rounds as an addition of the elements does.
  OXCCL_INLINE Pack sum(const Received& data) const {
    typename Element::Lanes sums[4];
#pragma unroll
    for (u32 place = 0; place < kCapacity; ++place) {
      if (place > kCapacity / 2 && place >= track_.ranks) break;
      const u32 words[] = {data[place].x, data[place].y, data[place].z, data[place].w};
#pragma unroll
      for (u32 word = 0; word < 4; ++word) {
        const auto terms = Element::widen(words[word]);
#pragma unroll
        for (u32 i = 0; i < terms.kCount; ++i) {
          sums[word][i] = place == 0 ? terms[i] : __fadd_rn(sums[word][i], terms[i]);
        }
      }
    }
    return {Element::narrow(sums[0], false), Element::narrow(sums[1], false),
            Element::narrow(sums[2], false), Element::narrow(sums[3], false)};
  }

  OXCCL_INLINE bool finish() {
    if (kFamily == Family::Copies) return gather();
    Received data;
    const bool ok = receive(data, [&](const Lines* lines) {
      u32 stale = 0;
#pragma unroll
      for (u32 place = 0; place < kLinked; ++place) stale = lines[place].compare(flag(), stale);
      return at_ < args_.own.bytes ? stale : 0;
    });
    if (!ok && !is_two_shot()) return false;
    const Pack result = sum(data);
    if (is_two_shot()) return share(ok, result);
    admit_next_kernel();
    write(own(), result);
    return true;
  }

  // The second round of a two-shot. A warp sends its sums without waiting for the others.
  OXCCL_INLINE bool share(bool ok, Pack result) {
    advance();
    if (is_sealed()) {
      ok = all_threads(ok);
      if (ok) seal(false);
    }
    if (ok) send_to_all(result);
    if (!all_threads(ok)) return false;
    stamp();
    return gather();
  }

  OXCCL_INLINE void write_irregular(Received& data) const {
#pragma unroll(kCapacity == 2 ? 2 : 1)
    for (u32 place = 0; place < kCapacity; ++place) {
      write(args_.places[place].piece, data[0]);
#pragma unroll
      for (u32 next = 1; next < kCapacity; ++next) data[next - 1] = data[next];
    }
  }

  OXCCL_INLINE bool gather() const {
    Received data;
    const bool ok = receive(data, [&](const Lines* lines) {
      u32 stale = 0;
#pragma unroll
      for (u32 place = 0; place < kLinked; ++place) {
        const u32 with_place = lines[place].compare(flag(), stale);
        if (at_ < args_.places[place].piece.bytes) stale = with_place;
      }
      return stale;
    });
    if (!ok) return false;
    admit_next_kernel();
    if (is_irregular()) {
      write_irregular(data);
      return true;
    }
#pragma unroll
    for (u32 place = 0; place < kCapacity; ++place) {
      const Piece& piece = args_.places[place].piece;
      if (at_ < piece.bytes) store(args_.output + (piece.offset + at_), data[place]);
    }
    return true;
  }

  const QuickArgs& args_;
  const Track& track_;
  const u32 at_;  // The thread's pack starts here in every piece.
  u64 round_;
  u32 fingerprint_;
  u32 head_;  // The round's stamp and the thread's first line are this far into a RecvMem.
  u32 line_;
  Pack own_ = {};
};

}  // namespace oxccl
