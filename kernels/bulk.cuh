// Moves whole tiles between aligned addresses, as they lie under Simple.
//
// No branch stands between a tile's loads, since a branch makes a warp wait for those before it.
#pragma once

#include "protocols.cuh"

namespace oxccl {

constexpr u32 kSimpleTileBytes = Simple::kTilePacks * kPackBytes;
// A copy has only one source, so a warp takes two tiles at a time.
constexpr u32 kCopyPacks = 2 * Simple::kTilePacks;

// A lane's packs of a tile lie a row apart. `first` is the address of its first.
OXCCL_INLINE void load_rows(Address first, Packs& data) {
  static_assert(kUnroll == 4 && kWarp * kPackBytes == 512);
  auto& [a, b, c, d] = data;
  asm volatile(
      "ld.global.v4.u32 {%0, %1, %2, %3}, [%16];\n\t"
      "ld.global.v4.u32 {%4, %5, %6, %7}, [%16+512];\n\t"
      "ld.global.v4.u32 {%8, %9, %10, %11}, [%16+1024];\n\t"
      "ld.global.v4.u32 {%12, %13, %14, %15}, [%16+1536];"
      : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w), "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w),
        "=r"(c.x), "=r"(c.y), "=r"(c.z), "=r"(c.w), "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)
      : "l"(first)
      : "memory");
}

OXCCL_INLINE void store_rows(Address first, const Packs& data) {
  const auto& [a, b, c, d] = data;
  asm volatile(
      "st.global.v4.u32 [%16], {%0, %1, %2, %3};\n\t"
      "st.global.v4.u32 [%16+512], {%4, %5, %6, %7};\n\t"
      "st.global.v4.u32 [%16+1024], {%8, %9, %10, %11};\n\t"
      "st.global.v4.u32 [%16+1536], {%12, %13, %14, %15};"
      :
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w), "r"(c.x),
        "r"(c.y), "r"(c.z), "r"(c.w), "r"(d.x), "r"(d.y), "r"(d.z), "r"(d.w), "l"(first)
      : "memory");
}

// Packs of a message that the first `threads` of a block share.
struct PackSpan {
  u32 first;
  u32 end;
  u32 threads;
};

// Deals out a span to its warps, `packs` at a time. `visit` gets the offset of the lane's first pack.
template <u32 packs, typename Visit>
OXCCL_INLINE void for_each_offset(PackSpan span, Visit visit) {
  const u32 own = thread(), stride = span.threads * (packs / kWarp * kPackBytes);
  const u64 end = span.end * kPackBytes;
#pragma unroll 1
  for (u64 offset = (span.first + own / kWarp * packs + own % kWarp) * kPackBytes; offset < end;
       offset += stride) {
    visit(offset);
  }
}

// Copies a span whose length is a multiple of kCopyPacks. The second destination may be zero.
OXCCL_INLINE void copy_tiles(PackSpan span, Address from, Address to, Address also = 0) {
  for_each_offset<kCopyPacks>(span, [&](u64 offset) OXCCL_INLINE_LAMBDA {
    Packs first, second;
    load_rows(from + offset, first), load_rows(from + offset + kSimpleTileBytes, second);
    const auto store_both = [&](Address at) {
      store_rows(at, first), store_rows(at + kSimpleTileBytes, second);
    };
    store_both(to + offset);
    if (also != 0) store_both(also + offset);
  });
}

}  // namespace oxccl
