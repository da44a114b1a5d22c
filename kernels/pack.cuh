// Packs, the 16 bytes in which all data moves, and access to them at any alignment.
#pragma once

#include "sync.cuh"

namespace oxccl {

// A thread has this many packs in flight for each operand.
constexpr u32 kUnroll = 4;

// Its members are x, y, z and w, from the lowest address up.
using Pack = uint4;
using Packs = Pack[kUnroll];

OXCCL_INLINE u64 join(u32 low, u32 high) { return u64(high) << 32 | low; }
OXCCL_INLINE u64 low_half(Pack pack) { return join(pack.x, pack.y); }
OXCCL_INLINE u64 high_half(Pack pack) { return join(pack.z, pack.w); }

OXCCL_INLINE Pack pack_of(u64 low, u64 high) {
  return {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}

// The PTX is spelled out, or the compiler picks the slower generic form for a computed address.
OXCCL_INLINE Pack load(Address address) {
  Pack pack;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
               : "l"(address)
               : "memory");
  return pack;
}

OXCCL_INLINE void store(Address address, Pack pack) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(address), "r"(pack.x), "r"(pack.y), "r"(pack.z), "r"(pack.w)
               : "memory");
}

// PTX keeps only each element of a vector whole, and LL needs 8 bytes to arrive together.
OXCCL_INLINE Pack load_volatile(Address address) {
  u64 low, high;
  asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(low), "=l"(high)
               : "l"(address)
               : "memory");
  return pack_of(low, high);
}

OXCCL_INLINE void store_volatile(Address address, Pack pack) {
  asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};"
               :
               : "l"(address), "l"(low_half(pack)), "l"(high_half(pack))
               : "memory");
}

// Loads fewer than 16 bytes, at the end of a chunk. The rest of the pack is zero.
__device__ __noinline__ Pack load_partial(Address address, u32 bytes) {
  if ((address | bytes) % 4 == 0) {
    const auto word = [&](u32 at) { return at < bytes ? deref<u32>(address + at) : 0; };
    return {word(0), word(4), word(8), 0};
  }
  u64 low = 0, high = 0;
#pragma unroll 1
  while (bytes-- > 0) {
    high = high << 8 | low >> 56;
    low = low << 8 | deref<u8>(address + bytes);
  }
  return pack_of(low, high);
}

__device__ __noinline__ void store_partial(Address address, u32 bytes, Pack pack) {
  if ((address | bytes) % 4 == 0) {
    if (bytes > 0) deref<u32>(address) = pack.x;
    if (bytes > 4) deref<u32>(address + 4) = pack.y;
    if (bytes > 8) deref<u32>(address + 8) = pack.z;
    return;
  }
  u64 low = low_half(pack), high = high_half(pack);
#pragma unroll 1
  for (u32 i = 0; i < bytes; ++i) {
    deref<u8>(address + i) = u8(low);
    low = low >> 8 | high << 56;
    high >>= 8;
  }
}

// The word that starts up to 4 bytes into a pair of words.
OXCCL_INLINE u32 word_from(u32 low, u32 high, u32 byte) {
  return __byte_perm(low, high, 0x3210 + 0x1111 * byte);
}

// A misaligned pack is the aligned words inside it and a ragged piece at each end. No byte outside
// it is touched, not even by a load. Its *skew* is its address modulo 4.
OXCCL_INLINE Pack load_misaligned(Address address, u32 skew) {
  const Address base = address - skew;
  const u32 b = deref<u32>(base + 4), c = deref<u32>(base + 8), d = deref<u32>(base + 12);
  if (skew == 0) return {deref<u32>(base), b, c, d};
  u32 head = 0, tail = 0;
  if (skew <= 2) head = deref<u16>(base + 2);
  if (skew >= 2) tail = deref<u16>(base + 16);
  if (skew != 2) {
    const u32 first = deref<u8>(address), last = deref<u8>(address + 15);
    head = skew == 1 ? __byte_perm(first, head, 0x0540) : first;
    tail = skew == 3 ? __byte_perm(tail, last, 0x0410) : last;
  }
  // Both pieces lie in the low bytes of their words.
  const u32 head_then_b = skew == 1 ? 0x4210 : skew == 2 ? 0x5410 : 0x6540;
  return {__byte_perm(head, b, head_then_b), word_from(b, c, skew), word_from(c, d, skew),
          word_from(d, tail, skew)};
}

OXCCL_INLINE void store_misaligned(Address address, u32 skew, Pack pack) {
  const u32 shift = 8 * skew;
  const Address base = address - skew;
  deref<u32>(base + 4) = word_from(pack.x, pack.y, 4 - skew);
  deref<u32>(base + 8) = word_from(pack.y, pack.z, 4 - skew);
  deref<u32>(base + 12) = word_from(pack.z, pack.w, 4 - skew);
  if (skew == 0) {
    deref<u32>(base) = pack.x;
    return;
  }
  if (skew <= 2) deref<u16>(base + 2) = u16(pack.x >> (16 - shift));
  if (skew >= 2) deref<u16>(base + 16) = u16(pack.w >> (32 - shift));
  if (skew != 2) {
    deref<u8>(address) = u8(pack.x);
    deref<u8>(address + 15) = u8(pack.w >> 24);
  }
}

// Calls `visit` with the address's skew as a constant, which spares each pack the tests of it.
template <typename Visit>
OXCCL_INLINE void with_skew(Address address, Visit visit) {
  if (address % 2 == 0) return address % 4 == 0 ? visit(0) : visit(2);
  address % 4 == 1 ? visit(1) : visit(3);
}

OXCCL_INLINE Pack load_any(Address address, u32 bytes) {
  if (bytes < kPackBytes) return load_partial(address, bytes);
  return address % kPackBytes == 0 ? load(address) : load_misaligned(address, address % 4);
}

OXCCL_INLINE void store_any(Address address, u32 bytes, Pack pack) {
  if (bytes < kPackBytes) {
    store_partial(address, bytes, pack);
  } else if (address % kPackBytes == 0) {
    store(address, pack);
  } else {
    store_misaligned(address, address % 4, pack);
  }
}

// These are out of line, to keep the code small.
__device__ __noinline__ Pack load_irregular(Address address, u32 bytes) {
  return load_any(address, bytes);
}

__device__ __noinline__ void store_irregular(Address address, u32 bytes, Pack pack) {
  store_any(address, bytes, pack);
}

}  // namespace oxccl
