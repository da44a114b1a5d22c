// What a block moves in one *round* of a zero-copy or staged job: some copies and one reduction, none
// of which depends on another.
//
// Warps share the work in tiles. A whole aligned tile has a loop of its own, which issues all its
// loads before it uses any: a load from a peer takes microseconds.
#pragma once

#include "bulk.cuh"
#include "peers.cuh"
#include "wide.cuh"

namespace oxccl {

// A *row* has a pack for each lane of a warp.
constexpr u32 kRowBytes = kWarp * kPackBytes;
// Code that serves any alignment, length, type and operator takes tiles of this size.
constexpr u32 kGeneralTileBytes = kUnroll * kRowBytes;

// Each block keeps this in shared memory, where its first warp writes it.
struct Round {
  struct Copy {
    Address from;
    Address to;
    u32 bytes;
    u32 plain_bytes;  // So many are in whole tiles that are aligned at both ends.
  };
  struct Reduction {
    Address sources[kMaxFastRanks];  // They are in the order of the sum.
    u64 scalars[kMaxFastRanks];
    Address to;
    u32 bytes;
    u32 plain_bytes;  // So many are left to the loops of a plain sum.
    bool is_skewed;  // Some address is not aligned.
  };

  // A whole warp calls this, each lane with one copy or with no bytes. None has more than `longest`.
  OXCCL_INLINE void list(Copy copy, u32 longest) {
    copy.plain_bytes = (copy.from | copy.to) % kPackBytes == 0 ? copy.bytes & -kCopyTileBytes : 0;
    const u32 listed = __ballot_sync(kAllLanes, copy.bytes != 0);
    if (copy.bytes != 0) copies[__popc(listed & ((1u << thread()) - 1))] = copy;
    if (thread() != 0) return;
    const u32 turns_each = min((longest + kCopyTileBytes - 1) / kCopyTileBytes, blockDim.x / kWarp);
    copy_count = __popc(listed), copy_stride = turns_each * kCopyTileBytes;
    copy_turns = __popc(listed) * turns_each;
  }

  Copy copies[2 * kMaxFastRanks];
  Reduction reduction;
  u32 copy_count;
  u32 copy_stride;  // In a *turn*, a warp takes the tiles of one copy that lie so far apart.
  u32 copy_turns;
};

// Only the last tile of a slice can be short. Each pack of that is tested, and none of a whole one.
template <typename Visit>
OXCCL_INLINE void for_each_pack_of_short_tile(Address first, u32 bytes, Visit visit) {
#pragma unroll
  for (u32 i = 0; i < kUnroll; ++i) {
    const u32 offset = i * kRowBytes + thread() % kWarp * kPackBytes;
    if (offset >= bytes) continue;
    const u32 length = min(bytes - offset, kPackBytes);
    visit(i, first + offset, length, (first | length) % kPackBytes == 0);
  }
}

OXCCL_INLINE Address own_pack(Address row) { return row + thread() % kWarp * kPackBytes; }

template <typename Visit>
OXCCL_INLINE void for_each_pack_of_whole_tile(Address first, Visit visit) {
  const Address own = own_pack(first);
#pragma unroll
  for (u32 i = 0; i < kUnroll; ++i) visit(i, own + i * kRowBytes);
}

// This and write_tile take up to kGeneralTileBytes.
OXCCL_INLINE void read_tile(Address from, u32 bytes, Packs& data) {
  if (bytes < kGeneralTileBytes) {
#pragma unroll
    for (Pack& pack : data) pack = {};
    for_each_pack_of_short_tile(from, bytes, [&](u32 i, Address at, u32 length, bool is_plain) {
      data[i] = is_plain ? load(at) : load_irregular(at, length);
    });
  } else if (from % kPackBytes == 0) {
    load_rows(own_pack(from), data);
  } else {
    with_skew(from, [&](u32 skew) OXCCL_INLINE_LAMBDA {
      for_each_pack_of_whole_tile(from, [&](u32 i, Address at) OXCCL_INLINE_LAMBDA {
        data[i] = load_misaligned(at, skew);
      });
    });
  }
}

OXCCL_INLINE void write_tile(Address to, u32 bytes, const Packs& data) {
  if (bytes < kGeneralTileBytes) {
    for_each_pack_of_short_tile(to, bytes, [&](u32 i, Address at, u32 length, bool is_plain) {
      is_plain ? store(at, data[i]) : store_irregular(at, length, data[i]);
    });
  } else if (to % kPackBytes == 0) {
    store_rows(own_pack(to), data);
  } else {
    with_skew(to, [&](u32 skew) OXCCL_INLINE_LAMBDA {
      for_each_pack_of_whole_tile(to, [&](u32 i, Address at) OXCCL_INLINE_LAMBDA {
        store_misaligned(at, skew, data[i]);
      });
    });
  }
}

// Neighbouring warps take different copies, so that all links are busy.
OXCCL_INLINE void move_copies(const Round& round) {
  static_assert(kCopyTileBytes == 2 * kGeneralTileBytes);
  const u32 count = round.copy_count, stride = round.copy_stride, turns = round.copy_turns;
  const u32 own = thread(), in_row = own % kWarp * kPackBytes;
#pragma unroll 1
  for (u32 turn = own / kWarp; turn < turns; turn += blockDim.x / kWarp) {
    const Round::Copy& copy = round.copies[turn % count];
    const Address from = copy.from + in_row, to = copy.to + in_row;
    u32 start = turn / count * kCopyTileBytes;
#pragma unroll 1
    for (const u32 end = copy.plain_bytes; start < end; start += stride) {
      Packs first, second;
      load_rows(from + start, first), load_rows(from + start + kGeneralTileBytes, second);
      store_rows(to + start, first), store_rows(to + start + kGeneralTileBytes, second);
    }
#pragma unroll 1
    while (start < copy.bytes) {
      const u32 bytes = min(copy.bytes - start, kGeneralTileBytes);
      Packs data;
      read_tile(copy.from + start, bytes, data);
      write_tile(copy.to + start, bytes, data);
      start += start % kCopyTileBytes == 0 ? kGeneralTileBytes : stride - kGeneralTileBytes;
    }
  }
}

// A thread of a plain sum has so many packs in flight, from at most half as many ranks.
constexpr u32 kSumPacks = 16;

// Whether the job is a *plain* sum, which has loops of its own.
OXCCL_INLINE bool is_plain_sum(const Job& job, u32 ranks) {
  const bool is_half = job.type == DataType::Bf16 || job.type == DataType::F16;
  const bool rounds_once = ranks == 2 || job.partials != Partials::Rounded;
  return job.op == Operator::Sum && job.scale == Scale::None &&
         (job.type == DataType::F32 || (is_half && rounds_once));
}

// Gives the bytes in an aligned tile of a plain sum, or zero if there is no loop for so many ranks.
OXCCL_INLINE u32 sum_tile_bytes(u32 ranks) {
  return ranks <= kSumPacks / 2 ? kSumPacks * kRowBytes >> exponent_for(ranks) : 0;
}

// Leaves `pack` as it is unless `is_wanted`. A branch could make earlier loads be waited for.
OXCCL_INLINE void load_if(bool is_wanted, Address address, Pack& pack) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w)
      : "l"(address), "r"(u32(is_wanted))
      : "memory");
}

template <typename Element>
OXCCL_INLINE void add_word(typename Element::Lanes& sum, u32 word) {
  const auto terms = Element::widen(word);
#pragma unroll
  for (u32 i = 0; i < sum.kCount; ++i) sum[i] = plus(sum[i], terms[i]);
}

// Adds up one word of each source. A NaN stays one, so only the result need be made canonical.
template <typename Element, u32 sources, typename WordOf>
OXCCL_INLINE u32 sum_of_words(WordOf word_of) {
  if constexpr (sources == 2) return Element::template apply<Operator::Sum>(word_of(0), word_of(1));
  auto sum = Element::widen(word_of(0));
#pragma unroll
  for (u32 source = 1; source < sources; ++source) add_word<Element>(sum, word_of(source));
  return Element::narrow(sum, false);
}

// Serves more than half as many ranks as `sources`. The rest give minus zero, which changes no sum.
template <typename Element, u32 sources>
OXCCL_INLINE void sum_tiles_of(const Round::Reduction& reduction, u32 ranks) {
  constexpr u32 kRows = kSumPacks / sources, kTileBytes = kRows * kRowBytes;
  constexpr u32 kMinusZero = Element::Lanes::kCount == 1 ? 0x80000000 : 0x80008000;
  Address from[sources];
  Pack data[sources][kRows];
#pragma unroll
  for (u32 source = 0; source < sources; ++source) {
    from[source] = reduction.sources[source];
#pragma unroll
    for (Pack& pack : data[source]) pack = {kMinusZero, kMinusZero, kMinusZero, kMinusZero};
  }
  const Address to = reduction.to;
  const u32 end = reduction.plain_bytes, stride = blockDim.x / kWarp * kTileBytes;
#pragma unroll 1
  for (u32 at = thread() / kWarp * kTileBytes + thread() % kWarp * kPackBytes; at < end;
       at += stride) {
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
#pragma unroll
      for (u32 source = 0; source < sources; ++source) {
        const Address address = from[source] + at + row * kRowBytes;
        if (source <= sources / 2) {
          data[source][row] = load(address);
        } else {
          load_if(source < ranks, address, data[source][row]);
        }
      }
    }
    Pack sums[kRows];
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
      const auto sum = [&](u32 Pack::*word) OXCCL_INLINE_LAMBDA {
        return sum_of_words<Element, sources>([&](u32 source) { return data[source][row].*word; });
      };
      sums[row] = {sum(&Pack::x), sum(&Pack::y), sum(&Pack::z), sum(&Pack::w)};
    }
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) store(to + at + row * kRowBytes, sums[row]);
  }
}

// Takes one source at a time. Its loads are short, so there are many of them all the same.
template <typename Element>
OXCCL_INLINE void sum_skewed_tiles(const Round::Reduction& reduction, u32 ranks) {
#pragma unroll 1
  for (u32 at = thread() / kWarp * kGeneralTileBytes; at < reduction.bytes;
       at += blockDim.x / kWarp * kGeneralTileBytes) {
    const u32 bytes = min(reduction.bytes - at, kGeneralTileBytes);
    typename Element::Lanes sums[kUnroll][4];
    const auto for_each_word = [&](Packs& data, auto visit) OXCCL_INLINE_LAMBDA {
#pragma unroll
      for (u32 i = 0; i < kUnroll; ++i) {
        visit(sums[i][0], data[i].x), visit(sums[i][1], data[i].y);
        visit(sums[i][2], data[i].z), visit(sums[i][3], data[i].w);
      }
    };
    Packs data;
    read_tile(reduction.sources[0] + at, bytes, data);
    // As in sum_of_words, two halves are added as they are.
    if (Element::Lanes::kCount > 1 && ranks == 2) {
      Packs other;
      read_tile(reduction.sources[1] + at, bytes, other);
      apply_to_packs<Element, Operator::Sum>(data, other);
    } else {
      for_each_word(data, [](auto& sum, u32 word) { sum = Element::widen(word); });
      u32 source = 1;
#pragma unroll 1
      do {
        read_tile(reduction.sources[source] + at, bytes, data);
        for_each_word(data, [](auto& sum, u32 word) { add_word<Element>(sum, word); });
      } while (++source < ranks);
      for_each_word(data, [](auto sum, u32& word) { word = Element::narrow(sum, false); });
    }
    write_tile(reduction.to + at, bytes, data);
  }
}

template <typename Element>
OXCCL_INLINE void sum_tiles(const Round::Reduction& reduction, u32 ranks) {
  if (reduction.is_skewed) return sum_skewed_tiles<Element>(reduction, ranks);
  if (ranks == 2) return sum_tiles_of<Element, 2>(reduction, ranks);
  ranks <= 4 ? sum_tiles_of<Element, 4>(reduction, ranks) : sum_tiles_of<Element, 8>(reduction, ranks);
}

// Reduces a tile and rounds each result. Where it can, it loads two sources at a time.
OXCCL_INLINE void reduce_in_pairs(const Job& job, const Round::Reduction& reduction, u32 ranks,
                                  u32 at, u32 bytes) {
  // Left undefined, these would hold their registers throughout the kernel.
  Packs result = {}, ahead = {};
  bool is_ahead = false;
#pragma unroll 1
  for (u32 source = 0; source < ranks; ++source) {
    const Address from = reduction.sources[source] + at;
    Packs data;
    if (is_ahead) {
#pragma unroll
      for (u32 i = 0; i < kUnroll; ++i) data[i] = ahead[i];
      is_ahead = false;
    } else if (source + 1 < ranks && bytes == kGeneralTileBytes &&
               (from | reduction.sources[source + 1]) % kPackBytes == 0) {
      load_rows(own_pack(from), data), load_rows(own_pack(reduction.sources[source + 1] + at), ahead);
      is_ahead = true;
    } else {
      read_tile(from, bytes, data);
    }
    premultiply(job, reduction.scalars[source], data);
    if (source > 0) {
      reduce(job, result, data);
    } else {
#pragma unroll
      for (u32 i = 0; i < kUnroll; ++i) result[i] = data[i];
    }
  }
  write_tile(reduction.to + at, bytes, result);
}

OXCCL_INLINE void reduce_tiles(const Job& job, const Round::Reduction& reduction, const u8& ranks) {
  if (reduction.plain_bytes != 0) {
    if (job.type == DataType::F32) {
      sum_tiles<Float>(reduction, ranks);
    } else if (job.type == DataType::Bf16) {
      sum_tiles<Halves<__nv_bfloat162>>(reduction, ranks);
    } else {
      sum_tiles<Halves<__half2>>(reduction, ranks);
    }
  }
#pragma unroll 1
  for (u32 at = reduction.plain_bytes + thread() / kWarp * kGeneralTileBytes; at < reduction.bytes;
       at += blockDim.x / kWarp * kGeneralTileBytes) {
    const u32 bytes = min(reduction.bytes - at, kGeneralTileBytes);
    if (ranks < job.accumulates_from) {
      reduce_in_pairs(job, reduction, ranks, at, bytes);
      continue;
    }
    constexpr u64 kAsListed = 0xfedcba9876543210;
    const auto input = [&](u32 source) { return reduction.sources[source] + at; };
    const auto scalar = [&](u32 source) { return reduction.scalars[source]; };
    reduce_wide(job, ranks, kAsListed, input, scalar, reduction.to + at, bytes);
  }
}

// Every other warp reduces first. A staged reduction is local, and the links should not wait for it.
OXCCL_INLINE void move(const Track& track, const Job& job, const Round& round) {
  bool reduces = round.reduction.bytes != 0;
  bool copies = !reduces || thread() / kWarp % 2 == 0;
#pragma unroll 1
  do {
    if (copies) move_copies(round);
    if (!reduces) return;
    reduce_tiles(job, round.reduction, track.ranks);
    reduces = false, copies = !copies;
  } while (copies);
}

}  // namespace oxccl
