// How a message lies in a slot under each protocol.
//
// A message is a run of packs, which warps move a *tile* at a time. A protocol says which packs of
// a tile a lane holds, and sends and receives them. The layout does not depend on the size of a
// block or on the packs that a lane holds, which may differ between the two ends.
// src/cuda/setup/layout.rs sizes slots to match.
#pragma once

#include "pack.cuh"

namespace oxccl {

constexpr u32 kNoPack = 0xffffffff;

// This is threadIdx.x, read where it is used. Otherwise the compiler works out all that follows from
// it ahead of the loop over jobs, and holds that in registers which the steps need.
OXCCL_INLINE u32 thread() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Only whole tiles are worth those registers.
template <u32 unroll = kUnroll>
OXCCL_INLINE u32 lane() {
  return (unroll == kUnroll ? threadIdx.x : thread()) % kWarp;
}

// This stands for a message's length where a tile is known to be whole, and spares the tests of it.
struct AllPacks {};
OXCCL_INLINE bool operator<(u32, AllPacks) { return true; }

// A barrier of a block's first `threads`, which tells whether `ok` holds in all of them.
OXCCL_INLINE bool all_of_first(u32 threads, bool ok) {
  u32 all;
  asm volatile(
      "{\n\t.reg .pred ok;\n\t"
      "setp.ne.u32 ok, %2, 0;\n\t"
      "barrier.red.and.pred ok, 1, %1, ok;\n\t"
      "selp.u32 %0, 1, 0, ok;\n\t}"
      : "=r"(all)
      : "r"(threads), "r"(u32(ok))
      : "memory");
  return all != 0;
}

// One message's place in a link.
struct Slot {
  Address address;
  u64 message;
};

// The payload as it is. The port's count says when it is there.
template <u32 unroll>
struct SimpleOf {
  static constexpr u32 kUnroll = unroll;
  using Packs = Pack[kUnroll];
  static constexpr u32 kTilePacks = kWarp * kUnroll;

  static OXCCL_INLINE u32 pack_index(u32 tile, u32 i) {
    return tile * kTilePacks + i * kWarp + lane<unroll>();
  }

  static OXCCL_INLINE void send(Slot slot, u32 tile, u32 packs, const Packs& data) {
    const Address first = slot.address + pack_index(tile, 0) * kPackBytes;
#pragma unroll
    for (u32 i = 0; i < kUnroll; ++i) {
      if (pack_index(tile, i) < packs) store(first + i * kWarp * kPackBytes, data[i]);
    }
  }

  static OXCCL_INLINE bool receive(const Track&, Slot slot, u32 tile, u32 packs, Packs& data) {
    const Address first = slot.address + pack_index(tile, 0) * kPackBytes;
#pragma unroll
    for (u32 i = 0; i < kUnroll; ++i) {
      if (pack_index(tile, i) < packs) data[i] = load(first + i * kWarp * kPackBytes);
    }
    return true;
  }
};

// Every 4 bytes of payload are followed by a flag, so only 8 bytes need arrive together. A pack is
// two lines of 16 bytes: a row of 32 first halves, then a row of second halves.
template <u32 unroll>
struct LLOf {
  static constexpr u32 kUnroll = unroll;
  using Packs = Pack[kUnroll];
  static constexpr u32 kTilePacks = SimpleOf<unroll>::kTilePacks;
  static constexpr u32 kRowBytes = kWarp * kPackBytes;

  static OXCCL_INLINE u32 pack_index(u32 tile, u32 i) {
    return SimpleOf<unroll>::pack_index(tile, i);
  }
  static OXCCL_INLINE u32 flag_of(Slot slot) { return u32(slot.message) - kLlFirstWrap; }
  static OXCCL_INLINE bool is_sealed(Slot slot) {
    return (flag_of(slot) + kSlots) % 0x80000000 < kSlots;
  }

  static OXCCL_INLINE Address line_of(Slot slot, u32 pack) {
    return slot.address + (pack / kWarp * 2 * kRowBytes + pack % kWarp * kPackBytes);
  }

  static OXCCL_INLINE void put(Address line, u32 flag, Pack pack) {
    store_volatile(line, {pack.x, flag, pack.y, flag});
    store_volatile(line + kRowBytes, {pack.z, flag, pack.w, flag});
  }

  // Whether all these lines bear the flag.
  static OXCCL_INLINE bool unpack(u32 flag, const Packs& low, const Packs& high, Packs& data) {
    u32 stale = 0;
#pragma unroll
    for (u32 i = 0; i < kUnroll; ++i) {
      stale |= (low[i].y ^ flag) | (low[i].w ^ flag) | (high[i].y ^ flag) | (high[i].w ^ flag);
      data[i] = {low[i].x, low[i].z, high[i].x, high[i].z};
    }
    return stale == 0;
  }

  template <typename Length>
  static OXCCL_INLINE void send(Slot slot, u32 tile, Length packs, const Packs& data) {
    const Address first = line_of(slot, pack_index(tile, 0));
#pragma unroll
    for (u32 i = 0; i < kUnroll; ++i) {
      if (pack_index(tile, i) < packs) put(first + i * 2 * kRowBytes, flag_of(slot), data[i]);
    }
  }

  template <typename Length>
  static OXCCL_INLINE bool receive(const Track& track, Slot slot, u32 tile, Length packs,
                                   Packs& data) {
    const Address first = line_of(slot, pack_index(tile, 0));
    const u32 flag = flag_of(slot);
    const bool arrived = wait_until({track, Halt::NoMessage, kSomePeer}, [&] {
      // All loads are issued before any is looked at.
      Packs low, high;
#pragma unroll
      for (u32 i = 0; i < kUnroll; ++i) {
        low[i] = high[i] = {0, flag, 0, flag};
        if (!(pack_index(tile, i) < packs)) continue;
        low[i] = load_volatile(first + i * 2 * kRowBytes);
        high[i] = load_volatile(first + i * 2 * kRowBytes + kRowBytes);
      }
      return unpack(flag, low, high, data);
    });
    if (is_sealed(slot)) fence_sys();  // Pairs with the fence in seal.
    return arrived;
  }

  // A line that only long messages reach could keep its flag, or the zeros that it started with,
  // until that value comes round. So twice in each cycle of flags, the sender renews those that its
  // message leaves unused, in every slot. The block's first `threads` call this, before they send.
  static OXCCL_INLINE void seal(Slot slot, u32 packs, u32 slot_bytes, u32 threads = blockDim.x) {
    if (!is_sealed(slot)) return;
#pragma unroll 1
    for (u32 pack = packs + threadIdx.x; pack < slot_bytes / (2 * kPackBytes); pack += threads) {
      put(line_of(slot, pack), flag_of(slot), {});
    }
    // The receiver never waits for these lines, so all must land before any of the message does.
    all_of_first(threads, true);
    fence_sys();
  }
};

// A line of 128 bytes ends in one 64-bit flag, which never wraps. Eight lanes store a line in one
// instruction and eight load it in one. PTX does not promise that it arrives whole. NVLink and a
// GPU's own memory deliver it so; on any other link the port is counted as well.
//
// Lines come in pairs that hold 15 packs: the last lane of the eight splits one pack between them.
// A warp's four pairs are a *band* of two rows.
template <u32 unroll>
struct LL128Of {
  static constexpr u32 kUnroll = unroll;
  using Packs = Pack[kUnroll];
  static constexpr u32 kLineLanes = 8;
  static constexpr u32 kRowBytes = kWarp * kPackBytes;
  static constexpr u32 kBandPacks = 60;
  static constexpr u32 kBands = kUnroll / 2;
  static_assert(kBands <= 2);
  static constexpr u32 kTilePacks = kBands * kBandPacks;

  // Callers pass the lane, so that a loop reads it once and nothing that follows from it outlives the loop.
  static OXCCL_INLINE bool holds_flag(u32 lane) { return lane % kLineLanes == kLineLanes - 1; }

  static OXCCL_INLINE u32 pack_index(u32 tile, u32 i, u32 lane = thread() % kWarp) {
    const u32 first = tile * kTilePacks + i / 2 * kBandPacks + lane;
    if (i % 2 == 0) return first;
    return holds_flag(lane) ? kNoPack : first + kWarp - lane / kLineLanes;
  }

  // A line arrives whole or is counted, so its words need not be 64 bits wide, as LL's must.
  template <u32 band>
  static OXCCL_INLINE void load_band(Address tile, Pack& a, Pack& b) {
    asm volatile(
        "ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%8+%9];\n\t"
        "ld.volatile.global.v4.u32 {%4, %5, %6, %7}, [%8+%10];"
        : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w), "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
        : "l"(tile), "n"(2 * band * kRowBytes), "n"((2 * band + 1) * kRowBytes)
        : "memory");
  }

  template <u32 band>
  static OXCCL_INLINE void store_band(Address tile, Pack a, Pack b) {
    asm volatile(
        "st.volatile.global.v4.u32 [%8+%9], {%0, %1, %2, %3};\n\t"
        "st.volatile.global.v4.u32 [%8+%10], {%4, %5, %6, %7};"
        :
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w), "l"(tile),
          "n"(2 * band * kRowBytes), "n"((2 * band + 1) * kRowBytes)
        : "memory");
  }

  // Whether this lane's pair of lines holds any of the message. All eight lanes agree.
  template <typename Length>
  static OXCCL_INLINE bool travels(u32 tile, u32 band, Length packs, u32 lane) {
    return pack_index(tile, 2 * band, lane) - lane % kLineLanes < packs;
  }

  static OXCCL_INLINE Address first_line(Slot slot, u32 tile, u32 lane) {
    return slot.address + (tile * kUnroll * kRowBytes + lane * kPackBytes);
  }

  // Turns packs into lines but for their flags. Sums may be formed in either layout.
  static OXCCL_INLINE void to_lines(Packs& data, u32 lane) {
#pragma unroll
    for (u32 i = 0; i < kUnroll; i += 2) {
      if (holds_flag(lane)) data[i + 1].x = data[i].z, data[i + 1].y = data[i].w;
    }
  }

  static OXCCL_INLINE void to_packs(Packs& data, u32 lane) {
#pragma unroll
    for (u32 i = 0; i < kUnroll; i += 2) {
      if (holds_flag(lane)) data[i].z = data[i + 1].x, data[i].w = data[i + 1].y;
    }
  }

  template <typename Length>
  static OXCCL_INLINE void send_lines(Slot slot, u32 tile, Length packs, const Packs& lines,
                                      u32 lane) {
    const auto flagged = [&](u32 i) {
      Pack line = lines[i];
      if (holds_flag(lane)) line.z = u32(slot.message), line.w = u32(slot.message >> 32);
      return line;
    };
    const Address first = first_line(slot, tile, lane);
    __syncwarp();
    if (travels(tile, 0, packs, lane)) store_band<0>(first, flagged(0), flagged(1));
    if constexpr (kBands == 2) {
      if (travels(tile, 1, packs, lane)) store_band<1>(first, flagged(2), flagged(3));
    }
  }

  template <typename Length>
  static OXCCL_INLINE bool receive_lines(const Track& track, Slot slot, u32 tile, Length packs,
                                         Packs& lines, u32 lane) {
    const u32 low = u32(slot.message), high = u32(slot.message >> 32);
    const Address first = first_line(slot, tile, lane);
    WaitTimer timer(track, Halt::NoMessage, kSomePeer);
    while (true) {
#pragma unroll
      for (Pack& line : lines) line = {0, 0, low, high};
      __syncwarp();
      if (travels(tile, 0, packs, lane)) load_band<0>(first, lines[0], lines[1]);
      if constexpr (kBands == 2) {
        if (travels(tile, 1, packs, lane)) load_band<1>(first, lines[2], lines[3]);
      }
      u32 stale = 0;
#pragma unroll
      for (const Pack& line : lines) stale |= (line.z ^ low) | (line.w ^ high);
      if (!__any_sync(kAllLanes, stale != 0 && holds_flag(lane))) return true;
      if (__any_sync(kAllLanes, timer.gives_up())) return false;
    }
  }

  template <typename Length>
  static OXCCL_INLINE void send(Slot slot, u32 tile, Length packs, const Packs& data) {
    Packs lines;
#pragma unroll
    for (u32 i = 0; i < kUnroll; ++i) lines[i] = data[i];
    const u32 lane = thread() % kWarp;
    to_lines(lines, lane);
    send_lines(slot, tile, packs, lines, lane);
  }

  template <typename Length>
  static OXCCL_INLINE bool receive(const Track& track, Slot slot, u32 tile, Length packs,
                                   Packs& data) {
    const u32 lane = thread() % kWarp;
    const bool arrived = receive_lines(track, slot, tile, packs, data, lane);
    to_packs(data, lane);
    return arrived;
  }
};

using Simple = SimpleOf<kUnroll>;
using LL = LLOf<kUnroll>;
using LL128 = LL128Of<kUnroll>;

// Calls `visit` with a value of a protocol's type, so that the code around it exists only once.
template <u32 unroll, typename Visit>
OXCCL_INLINE auto with_wire(Protocol protocol, Visit visit) {
  if (protocol == Protocol::Simple) return visit(SimpleOf<unroll>());
  return protocol == Protocol::LL ? visit(LLOf<unroll>()) : visit(LL128Of<unroll>());
}

}  // namespace oxccl
