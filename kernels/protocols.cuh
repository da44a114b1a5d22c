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
  static constexpr u32 kTilePacks = kBands * kBandPacks;

  static OXCCL_INLINE bool holds_flag() { return lane<unroll>() % kLineLanes == kLineLanes - 1; }

  static OXCCL_INLINE u32 pack_index(u32 tile, u32 i) {
    const u32 first = tile * kTilePacks + i / 2 * kBandPacks + lane<unroll>();
    if (i % 2 == 0) return first;
    return holds_flag() ? kNoPack : first + kWarp - lane<unroll>() / kLineLanes;
  }

  // A line arrives whole or is counted, so its words need not be 64 bits wide, as LL's must.
  static OXCCL_INLINE Pack load_line(Address address) {
    Pack pack;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
                 : "l"(address)
                 : "memory");
    return pack;
  }

  static OXCCL_INLINE void store_line(Address address, Pack pack) {
    asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(address), "r"(pack.x), "r"(pack.y), "r"(pack.z), "r"(pack.w)
                 : "memory");
  }

  // Whether this lane's pair of lines holds any of the message. All eight lanes agree.
  template <typename Length>
  static OXCCL_INLINE bool travels(u32 tile, u32 band, Length packs) {
    return pack_index(tile, 2 * band) - lane<unroll>() % kLineLanes < packs;
  }

  static OXCCL_INLINE Address band_of(Slot slot, u32 tile, u32 band) {
    const u32 first = tile * kBands * 2 * kRowBytes + lane<unroll>() * kPackBytes;
    return slot.address + first + band * 2 * kRowBytes;
  }

  template <typename Length>
  static OXCCL_INLINE void send(Slot slot, u32 tile, Length packs, const Packs& data) {
    const u32 low = u32(slot.message), high = u32(slot.message >> 32);
#pragma unroll
    for (u32 band = 0; band < kBands; ++band) {
      Pack first = data[2 * band], second = data[2 * band + 1];
      if (holds_flag()) second = {first.z, first.w, low, high}, first.z = low, first.w = high;
      __syncwarp();
      if (travels(tile, band, packs)) {
        store_line(band_of(slot, tile, band), first);
        store_line(band_of(slot, tile, band) + kRowBytes, second);
      }
    }
  }

  template <typename Length>
  static OXCCL_INLINE bool receive(const Track& track, Slot slot, u32 tile, Length packs,
                                   Packs& data) {
    const u32 low = u32(slot.message), high = u32(slot.message >> 32);
    WaitTimer timer(track, Halt::NoMessage, kSomePeer);
    while (true) {
      __syncwarp();
#pragma unroll
      for (u32 i = 0; i < kUnroll; ++i) {
        data[i] = {0, 0, low, high};
        if (travels(tile, i / 2, packs)) {
          data[i] = load_line(band_of(slot, tile, i / 2) + i % 2 * kRowBytes);
        }
      }
      u32 stale = 0;
#pragma unroll
      for (const Pack& line : data) stale |= (line.z ^ low) | (line.w ^ high);
      if (!__any_sync(kAllLanes, stale != 0 && holds_flag())) break;
      if (__any_sync(kAllLanes, timer.gives_up())) return false;
    }
#pragma unroll
    for (u32 i = 0; i < kUnroll; i += 2) {
      if (holds_flag()) data[i].z = data[i + 1].x, data[i].w = data[i + 1].y;
    }
    return true;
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
