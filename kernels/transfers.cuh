// Runs a rank's sends and receives.
//
// Each queue belongs to one thread, and the block moves a message for whichever is ready first. As
// no queue ever holds up another, neither the order of the calls nor the number of blocks matters.
#pragma once

#include "port.cuh"
#include "tile.cuh"
#include "work.cuh"

namespace oxccl {

// What is left of a queue. Every transfer is cut into messages, which take the stripes in turn.
class Cursor {
 public:
  OXCCL_INLINE Cursor(const Work& work, Queue queue) : queue_(queue) { next_transfer(work); }

  OXCCL_INLINE bool is_done() const { return rest_.bytes == 0; }
  OXCCL_INLINE Port& port() const { return deref<Port>(queue_.port); }
  OXCCL_INLINE Address address() const { return rest_.address; }
  OXCCL_INLINE u32 bytes() const { return u32(min(rest_.bytes, u64(port().message_bytes))); }

  OXCCL_INLINE void next_message(const Work& work) {
    skip(port().stripes);
    next_transfer(work);
  }

 private:
  OXCCL_INLINE void skip(u32 messages) {
    const u64 bytes = min(rest_.bytes, u64(messages) * port().message_bytes);
    rest_ = {rest_.address + bytes, rest_.bytes - bytes};
  }

  OXCCL_INLINE void next_transfer(const Work& work) {
    while (rest_.bytes == 0 && started_ < queue_.transfers) {
      rest_ = read<Transfer>(work, queue_.offset, started_++);
      skip(port().stripe);
    }
  }

  Queue queue_;
  u32 started_ = 0;
  Transfer rest_ = {};
};

struct Copy {
  Address from;
  Address to;
  u32 bytes;
};

OXCCL_INLINE void copy_in_block(const Copy copy) {
  const Extent extent = {1, copy.bytes};
  for_each_tile<Simple>(extent.packs(), [&](u32 index) {
    const Tile<Simple> tile(extent, index);
    Packs data = {};
    tile.read(Slices::one(copy.from), data);
    tile.write(Slices::one(copy.to), data);
    return true;
  });
}

OXCCL_INLINE void run_queues(const Work& work, const Track& track, u32 block) {
  // Messages that threads have claimed the block for. It orders nothing: the barriers do.
  __shared__ u32 turns;
  __shared__ Copy copy;

  const u32 index = threadIdx.x * track.blocks + block;
  Cursor cursor(work, index < track.items ? read<Queue>(work, track.offset, index) : Queue{});
  if (threadIdx.x == 0) turns = 0;
  __syncthreads();

#pragma unroll 1
  for (u32 turn = 0;; ++turn) {
    bool mine = false;
    if (!cursor.is_done()) {
      const Port port = cursor.port();
      wait_until(track, [&] {
        if (!is_ready(port)) return *static_cast<volatile u32*>(&turns) != turn;
        mine = atomicCAS(&turns, turn, turn + 1) == turn;
        return true;
      });
      if (mine) {
        const Address own = cursor.address(), slot = next_slot(port);
        copy = {port.sends ? own : slot, port.sends ? slot : own, cursor.bytes()};
      }
    }
    // With no claim, every queue is done or has been aborted.
    if (all_threads(!mine)) return;
    copy_in_block(copy);
    __syncthreads();
    if (mine) {
      finish_message(cursor.port());
      cursor.next_message(work);
    }
  }
}

}  // namespace oxccl
