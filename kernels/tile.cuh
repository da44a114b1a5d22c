// A thread's part of a tile, and where it lies in the rank's own buffers.
#pragma once

#include "bulk.cuh"

namespace oxccl {

// What a step covers: `count` slices, each padded to whole packs in a message.
struct Extent {
  u32 count;
  u32 slice_bytes;

  OXCCL_INLINE u32 slice_packs() const { return (slice_bytes + kPackBytes - 1) / kPackBytes; }
  OXCCL_INLINE u32 packs() const { return count * slice_packs(); }
};

// The slices of a local operand.
struct Slices {
  Address first;
  u64 stride;
  // This is added at each boundary between segments, when the launch covers only part of each.
  u64 gap;
  u32 index_in_segment;
  u32 chunks_per_segment;

  static OXCCL_INLINE Slices one(Address address) { return {address, 0, 0, 0, 1}; }
  // Whether all their packs are aligned alike.
  OXCCL_INLINE bool is_regular() const { return stride % kPackBytes == 0 && gap == 0; }
};

template <typename Wire>
class Tile {
 public:
  static constexpr u32 kUnroll = Wire::kUnroll;
  using Packs = Pack[kUnroll];

  OXCCL_INLINE Tile(Extent extent, u32 tile)
      : Tile([&](u32 i) { return Wire::pack_index(tile, i); }, extent) {}

  // `pack_index` says which pack of the message each of the thread's is.
  template <typename PackIndex>
  OXCCL_INLINE Tile(PackIndex pack_index, Extent extent) : slice_bytes_(extent.slice_bytes) {
    const u32 slice_packs = extent.slice_packs();
#pragma unroll
    for (u32 i = 0; i < kUnroll; ++i) {
      const u32 pack = pack_index(i);
      slice_[i] = extent.count == 1 ? 0 : pack / slice_packs;
      const u32 offset = (pack - slice_[i] * slice_packs) * kPackBytes;
      offset_[i] = pack < extent.packs() ? offset : slice_bytes_;
      whole_ &= bytes(i) % kPackBytes == 0;
    }
  }

  OXCCL_INLINE void read(const Slices slices, Packs& data) const {
    if (!whole_ || !slices.is_regular()) {
      for_each_pack([&](u32 i) {
        const Address at = address(slices, i);
        data[i] = is_plain(at, i) ? load(at) : load_irregular(at, bytes(i));
      });
    } else if (slices.first % kPackBytes == 0) {
      for_each_pack([&](u32 i) { data[i] = load(regular_address(slices, i)); });
    } else {
      with_skew(slices.first, [&](u32 skew) OXCCL_INLINE_LAMBDA {
        for_each_pack([&](u32 i) { data[i] = load_misaligned(regular_address(slices, i), skew); });
      });
    }
  }

  OXCCL_INLINE void write(const Slices slices, const Packs& data) const {
    if (!whole_ || !slices.is_regular()) {
      for_each_pack([&](u32 i) {
        const Address at = address(slices, i);
        is_plain(at, i) ? store(at, data[i]) : store_irregular(at, bytes(i), data[i]);
      });
    } else if (slices.first % kPackBytes == 0) {
      for_each_pack([&](u32 i) { store(regular_address(slices, i), data[i]); });
    } else {
      with_skew(slices.first, [&](u32 skew) OXCCL_INLINE_LAMBDA {
        for_each_pack([&](u32 i) { store_misaligned(regular_address(slices, i), skew, data[i]); });
      });
    }
  }

  OXCCL_INLINE u32 slice_bytes() const { return slice_bytes_; }
  OXCCL_INLINE u32 slice(u32 i) const { return slice_[i]; }
  OXCCL_INLINE u32 offset(u32 i) const { return offset_[i]; }

  template <typename Visit>
  OXCCL_INLINE void for_each_pack(Visit visit) const {
#pragma unroll
    for (u32 i = 0; i < kUnroll; ++i) {
      if (offset_[i] != slice_bytes_) visit(i);
    }
  }

 private:
  OXCCL_INLINE u32 bytes(u32 i) const { return min(slice_bytes_ - offset_[i], kPackBytes); }
  OXCCL_INLINE bool is_plain(Address at, u32 i) const { return (at | bytes(i)) % kPackBytes == 0; }

  OXCCL_INLINE Address regular_address(const Slices& slices, u32 i) const {
    return slices.first + slice_[i] * slices.stride + offset_[i];
  }

  OXCCL_INLINE Address address(const Slices& slices, u32 i) const {
    if (slices.gap == 0) return regular_address(slices, i);
    const u32 boundaries = (slices.index_in_segment + slice_[i]) / slices.chunks_per_segment;
    return regular_address(slices, i) + boundaries * slices.gap;
  }

  u32 slice_[kUnroll];
  u32 offset_[kUnroll];  // It is the slice's end for a pack that is not in the message.
  u32 slice_bytes_;
  bool whole_ = true;
};

// Shares a message's tiles among the block's first `threads`. Stops when `visit` returns false.
template <typename Wire, typename Visit>
OXCCL_INLINE bool for_each_tile(u32 packs, Visit visit, u32 threads = blockDim.x) {
#pragma unroll 1
  for (u32 tile = thread() / kWarp; tile * Wire::kTilePacks < packs; tile += threads / kWarp) {
    if (!visit(tile)) return false;
  }
  return true;
}

}  // namespace oxccl
