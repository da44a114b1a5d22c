// Flow control on a link. Each end polls its own memory and writes the other's.
#pragma once

#include "sync.cuh"

namespace oxccl {

// Messages are numbered from 1.
OXCCL_INLINE u64 next_message(const Port& port) { return port.finished + 1; }

OXCCL_INLINE Address next_slot(const Port& port) {
  return port.slots + u32(port.finished % kSlots) * port.slot_bytes;
}

// Whether the next slot may be touched. Without a count, a receiver polls the slot itself.
OXCCL_INLINE bool is_ready(const Port& port) {
  // Relaxed: the stores that fill the slot depend on this test, and nothing is read from it.
  if (port.sends) return load_relaxed_sys(port.watched) + kSlots >= next_message(port);
  // Pairs with the fence in finish_message, and reaches the other threads through a barrier.
  return !port.counted || load_acquire_sys(port.watched) >= next_message(port);
}

// Hands the slot to the other end. One thread calls it, after a barrier with those that used it.
OXCCL_INLINE void finish_message(Port& port) {
  const u64 message = next_message(port);
  port.finished = message;
  if (port.sends) {
    if (!port.counted) return;
    fence_sys();  // The whole block's payload lands before the count does.
  }
  // A receiver needs no fence: the values that it loaded were used before the barrier.
  store_relaxed_sys(port.told, message);
}

}  // namespace oxccl
