// Copies to and from parts of tensors, whose bytes need not lie together.
#pragma once

#include "pack.cuh"
#include "work.cuh"

namespace oxccl {

// A flat view has one row, which is longer than any buffer.
OXCCL_INLINE View flat_view(Address first) { return {first, ~0ull, 0, 1, 0}; }

struct Spot {
  Address address;
  u32 bytes;  // So many follow in the same row, up to a pack.
};

OXCCL_INLINE Spot locate(const View& view, u64 position) {
  if (view.row_bytes == ~0ull) return {view.first + position, kPackBytes};
  const u64 row = position / view.row_bytes, column = position - row * view.row_bytes;
  const u64 plane = row / view.rows, row_in_plane = row - plane * view.rows;
  return {view.first + plane * view.plane_stride + row_in_plane * view.row_stride + column,
          u32(min(view.row_bytes - column, u64(kPackBytes)))};
}

// This thread's part of a copy: the pack of the stream at `start`, and then one in every `step`
// bytes before `end`.
OXCCL_INLINE void copy_packs(const View& from, const View& to, u64 start, u64 end, u64 step) {
#pragma unroll 1
  for (; start < end; start += step) {
    const u64 pack_end = min(start + kPackBytes, end);
    // A pack goes in pieces where a row of either side ends within it.
#pragma unroll 1
    for (u64 position = start; position < pack_end;) {
      const Spot source = locate(from, position), target = locate(to, position);
      const u32 bytes = min(u32(pack_end - position), min(source.bytes, target.bytes));
      store_any(target.address, bytes, from.rows == 0 ? Pack{} : load_any(source.address, bytes));
      position += bytes;
    }
  }
}

// So many `threads` copy between a slot and the `bytes` of a view from `position` on.
OXCCL_INLINE void copy_message(const View& view, u64 position, Address slot, u32 bytes, bool sends,
                               u32 thread, u32 threads) {
  const View message = flat_view(slot - position);
  const View from = sends ? view : message, to = sends ? message : view;
  copy_packs(from, to, position + thread * kPackBytes, position + bytes, threads * kPackBytes);
}

// The whole grid calls this.
OXCCL_INLINE void run_copies(const Work& work, const Track& track) {
  const u64 thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
#pragma unroll 1
  for (u32 index = 0; index < track.items; ++index) {
    const LocalCopy copy = read<LocalCopy>(work, track.offset, index);
    copy_packs(copy.from, copy.to, thread * kPackBytes, copy.bytes, threads * kPackBytes);
  }
}

}  // namespace oxccl
