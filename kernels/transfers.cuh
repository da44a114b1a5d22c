// Runs a rank's sends and receives.
//
// A thread watches each link, and in every turn the block moves the messages of all its links that
// are ready. They then share one fence. As no link ever holds up another, neither the order of the
// calls nor the number of blocks matters.
#pragma once

#include "bulk.cuh"
#include "history.cuh"
#include "queue.cuh"
#include "tile.cuh"
#include "views.cuh"

namespace oxccl {

// One message, as the warps that move it see it.
struct alignas(16) Copy {
  Address from;
  Address to;
  u32 bytes;
  u32 whole;  // So many of them lie in aligned tiles, and need no more than a load and a store.
  u32 view;   // This is the Cursor's view, which describes the rank's own side.
  u32 number;  // This is the low half of the message's.
  bool sends;
  bool is_ll;
};

// This warp is the `index`th of the `warps` that share a copy.
struct Share {
  u32 index;
  u32 warps;
};

OXCCL_INLINE u32 whole_bytes(Address from, Address to, u32 bytes) {
  return (from | to) % kPackBytes == 0 ? bytes - bytes % kCopyTileBytes : 0;
}

OXCCL_INLINE void copy_whole(Address from, Address to, u32 bytes, Share share) {
  static_assert(kCopyTileBytes == 2 * sizeof(Packs) * kWarp);
#pragma unroll 1
  for (u64 at = share.index * kCopyTileBytes + threadIdx.x % kWarp * kPackBytes; at < bytes;
       at += share.warps * kCopyTileBytes) {
    Packs low, high;
    load_rows(from + at, low), load_rows(from + at + kCopyTileBytes / 2, high);
    store_rows(to + at, low), store_rows(to + at + kCopyTileBytes / 2, high);
  }
}

// Moves what is not whole, at any alignment and under either protocol. Gives false if the rank was halted.
OXCCL_INLINE bool copy_rest(const Track* track, const Copy& copy, Share share) {
  const Extent extent = {1, copy.bytes - copy.whole};
#pragma unroll 1
  for (u32 index = share.index; index * LL::kTilePacks < extent.packs(); index += share.warps) {
    const Address from = copy.from + copy.whole, to = copy.to + copy.whole;
    const u32 offset = Simple::pack_index(index, 0) * kPackBytes;
    const bool is_full = (index + 1) * sizeof(Packs) * kWarp <= extent.slice_bytes;
    Packs data = {};
    if (copy.is_ll && !copy.sends) {
      if (!LL::receive(*track, {from, copy.number}, index, extent.packs(), data)) return false;
    } else if (is_full && from % kPackBytes == 0) {
      load_rows(from + offset, data);
    } else {
      Tile<Simple>(extent, index).read(Slices::one(from), data);
    }
    if (copy.is_ll && copy.sends) {
      LL::send({to, copy.number}, index, extent.packs(), data);
    } else if (is_full && to % kPackBytes == 0) {
      store_rows(to + offset, data);
    } else {
      Tile<Simple>(extent, index).write(Slices::one(to), data);
    }
  }
  return true;
}

// The whole block calls this.
OXCCL_INLINE void copy_flat(Address from, Address to, u32 bytes) {
  const Copy copy = {from, to, bytes, whole_bytes(from, to, bytes)};
  const Share share = {threadIdx.x / kWarp, blockDim.x / kWarp};
  copy_whole(from, to, copy.whole, share);
  copy_rest(nullptr, copy, share);
}

// The whole block calls this. Gives false, in some thread, if the rank was halted.
OXCCL_INLINE bool copy_all(const Work& work, const Track& track, const Copy* copies, u32 count) {
  const u32 warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp, each = max(warps / count, 1u);
#pragma unroll 1
  for (u32 index = warp / each; index < count; index += warps) {
    const Copy& copy = copies[index];
    copy_whole(copy.from, copy.to, copy.whole, {warp % each, each});
    if (copy.whole == copy.bytes) continue;
    // With the thread read anew, the compiler does not prepare for these cases in every turn.
    const Share share = {thread() / kWarp % each, each};
    if (copy.view == 0) {
      if (!copy_rest(&track, copy, share)) return false;
    } else {
      const Address position = copy.sends ? copy.from : copy.to, slot = copy.sends ? copy.to : copy.from;
      copy_message(read<View>(work, copy.view, 0), position, slot, copy.bytes, copy.sends,
                   share.index * kWarp + thread() % kWarp, share.warps * kWarp);
    }
  }
  return true;
}

// A whole warp calls this. It returns once one of its links is ready or none is left, or another warp
// has made `claims`. Gives the slot of this thread's link if that is ready.
OXCCL_INLINE Address await_links(const Track& track, Cursor& cursor, const volatile u32& claims) {
  WaitTimer timer = timer_for(track, cursor.port());
  Address slot;
  // The lanes poll in step. A lane that left the loop alone might not run while the others spin.
  do {
    slot = cursor.is_done() ? 0 : cursor.poll();
    if (slot == 0 && !cursor.is_done() && timer.gives_up()) cursor.abandon();
  } while (!__any_sync(kAllLanes, slot != 0) && __any_sync(kAllLanes, !cursor.is_done() && claims == 0));
  return slot != 0 && cursor.check(track) ? slot : 0;
}

// Gives false, in some thread, if the rank was halted.
OXCCL_INLINE bool run_queues(const Work& work, const Track& track, u32 block) {
  constexpr u32 kMostCopies = 32, kEmptyMessage = 1 << 16;
  // Turns use these alternately, to count the messages that are ready. They order nothing: the barriers do.
  __shared__ u32 claims[2];
  __shared__ Copy copies[kMostCopies];

  const QueueList list = read<QueueList>(work, track.offset, 0);
  const bool watches = threadIdx.x < list.watchers;
  Cursor cursor;
  if (watches) {
    const Watch watch = find_watch(work, track, list, block);
    cursor.open(work, watch);
    if (cursor.is_first()) record_transfers(track, watch.queue, false);
    if (threadIdx.x == 0) claims[0] = 0;
  }
  __syncthreads();

#pragma unroll 1
  for (u32 turn = 0;; turn ^= 1) {
    Address slot = watches ? await_links(track, cursor, claims[turn]) : 0;
    if (slot != 0) {
      const u32 bytes = cursor.bytes();
      const u32 place = atomicAdd(&claims[turn], bytes == 0 ? kEmptyMessage : 1) % kEmptyMessage;
      const Port& port = cursor.port();
      const Address own = cursor.address();
      if (bytes != 0 && place >= kMostCopies) {
        slot = 0;
      } else if (bytes != 0) {
        const bool is_plain = cursor.view() == 0 && !cursor.is_ll();
        copies[place] = {port.sends ? own : slot, port.sends ? slot : own, bytes,
                         is_plain ? whole_bytes(own, slot, bytes) : 0, cursor.view(),
                         u32(next_message(port)), port.sends, cursor.is_ll()};
      }
    }
    __syncthreads();
    // With no claim, every link is done or the rank is halted.
    if (claims[turn] == 0) return cursor.has_succeeded();
    const u32 count = min(claims[turn] % kEmptyMessage, kMostCopies);
    if (threadIdx.x == 0) claims[turn ^ 1] = 0;
    if (!all_threads(count == 0 || copy_all(work, track, copies, count))) return false;
    if (slot != 0) cursor.finish(work, slot);
  }
}

// The whole of one block calls this, once all queues have succeeded.
OXCCL_INLINE void finish_queues(const Work& work, const Track& track) {
  const u32 queues = read<QueueList>(work, track.offset, 0).queues;
#pragma unroll 1
  for (u32 index = threadIdx.x; index < queues; index += blockDim.x) {
    record_transfers(track, queue_at(work, track, index), true);
  }
}

}  // namespace oxccl
