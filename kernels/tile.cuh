// A thread's part of a tile, and where it lies in the rank's own buffers.
#pragma once

#include "protocols.cuh"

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
  // Added at each boundary between segments, when the launch covers only part of each.
  u64 gap;
  u32 index_in_segment;
  u32 chunks_per_segment;

  static OXCCL_INLINE Slices one(Address address) { return {address, 0, 0, 0, 1}; }
  OXCCL_INLINE bool is_regular() const { return (first | stride) % kPackBytes == 0 && gap == 0; }
};

template <typename Wire>
class Tile {
 public:
  OXCCL_INLINE Tile(Extent extent, u32 tile) {
    const u32 slice_packs = extent.slice_packs();
#pragma unroll
    for (u32 i = 0; i < kUnroll; ++i) {
      const u32 pack = Wire::pack_index(tile, i);
      slice_[i] = extent.count == 1 ? 0 : pack / slice_packs;
      offset_[i] = (pack - slice_[i] * slice_packs) * kPackBytes;
      bytes_[i] = pack < extent.packs() ? min(extent.slice_bytes - offset_[i], kPackBytes) : 0;
      whole_ &= bytes_[i] % kPackBytes == 0;
    }
  }

  OXCCL_INLINE void load(const Slices slices, Packs& data) const {
    if (whole_ && slices.is_regular()) {
      for_each_pack([&](u32 i) { data[i] = global<Pack>(regular_address(slices, i)); });
    } else {
      for_each_pack([&](u32 i) { data[i] = load_any(address(slices, i), bytes_[i]); });
    }
  }

  OXCCL_INLINE void store(const Slices slices, const Packs& data) const {
    if (whole_ && slices.is_regular()) {
      for_each_pack([&](u32 i) { global<Pack>(regular_address(slices, i)) = data[i]; });
    } else {
      for_each_pack([&](u32 i) { store_any(address(slices, i), bytes_[i], data[i]); });
    }
  }

 private:
  template <typename Visit>
  OXCCL_INLINE void for_each_pack(Visit visit) const {
#pragma unroll
    for (u32 i = 0; i < kUnroll; ++i) {
      if (bytes_[i] != 0) visit(i);
    }
  }

  OXCCL_INLINE Address regular_address(const Slices& slices, u32 i) const {
    return slices.first + slice_[i] * slices.stride + offset_[i];
  }

  OXCCL_INLINE Address address(const Slices& slices, u32 i) const {
    if (slices.gap == 0) return regular_address(slices, i);
    const u32 boundaries = (slices.index_in_segment + slice_[i]) / slices.chunks_per_segment;
    return regular_address(slices, i) + boundaries * slices.gap;
  }

  u32 slice_[kUnroll];
  u32 offset_[kUnroll];
  u32 bytes_[kUnroll];  // Zero past the end of the message.
  bool whole_ = true;
};

// Shares a message's tiles among the warps of the block. Stops when `visit` returns false.
template <typename Wire, typename Visit>
OXCCL_INLINE bool for_each_tile(u32 packs, Visit visit) {
#pragma unroll 1
  for (u32 tile = threadIdx.x / kWarp; tile * Wire::kTilePacks < packs; tile += blockDim.x / kWarp) {
    if (!visit(tile)) return false;
  }
  return true;
}

}  // namespace oxccl
