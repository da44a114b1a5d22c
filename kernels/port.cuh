// Flow control on a link. Each end polls its own memory and writes the other's.
//
// On a network link the other end is a proxy thread; src/cuda/proxy/fifo.rs is its half.
#pragma once

#include "sync.cuh"

namespace oxccl {

// Messages are numbered from 1.
OXCCL_INLINE u64 next_message(const Port& port) { return port.finished + 1; }

// This stands for all of a message, however long that is.
constexpr u32 kWholeMessage = 1 << 24;

// Each end tells the other, in a word for each slot, how many messages it has finished and how many packs
// of the next. So one end may work on the start of a message while the other works on the rest.
OXCCL_INLINE u64 count_of(u64 finished, u32 packs) { return finished * kWholeMessage + packs; }
OXCCL_INLINE u32 next_slot(const Port& port) { return u32(port.finished) % kSlots; }

OXCCL_INLINE WaitTimer timer_for(const Track& track, const Port& port) {
  return {track, port.sends ? Halt::NoRoom : Halt::NoMessage, port.peer};
}

// Tells a proxy that the next message is waited for, and whether another is sure to follow it.
// Relaxed: the number is the whole message.
OXCCL_INLINE void ask_for_message(const Port& port, bool another_follows = false) {
  if (port.proxied) {
    store_relaxed_sys(port.told + kSlots * sizeof(u64), next_message(port) + another_follows);
  }
}

// The next slot if its first `packs` may be touched, or zero. Without a count, a receiver polls the slot
// itself.
OXCCL_INLINE Address ready_slot(const Port& port, u32 packs = kWholeMessage) {
  u32 slot = next_slot(port);
  const Address watched = port.watched + slot * u32(sizeof(u64));
  const u64 wanted = count_of(port.finished - (port.sends ? kSlots : 0), packs);
  u64 word = wanted;
  if (port.sends) {
    // Relaxed: the stores that fill the slot depend on this test, and nothing is read from it.
    word = load_relaxed_sys(watched);
  } else if (port.counted) {
    // Pairs with the release in tell_progress, and reaches the other threads through a barrier.
    word = load_acquire_sys(watched);
  }
  Address slots = port.slots;
  if (port.proxied) {
    if (u32(word >> 32) != u32(next_message(port))) return 0;
    if (u32(word) & kStaged) slots = port.staging;
    slot = u32(word) & ~kStaged;
  } else if (int64_t(word - wanted) < 0) {
    return 0;
  }
  return slots + kHeadBytes + slot * (kHeadBytes + port.slot_bytes);
}

// Says which call the message in a ready slot belongs to. Relaxed: the stamp names its message.
OXCCL_INLINE void stamp(const Port& port, Address slot, u32 fingerprint) {
  store_relaxed_sys(slot - kHeadBytes, next_message(port) << 32 | fingerprint);
}

// Returns once the rank is halted. One thread speaks, so that the peer and the fingerprints agree.
OXCCL_INLINE void report_mismatch(const Track& track, u32 peer, u32 found, u32 expected) {
  if (atomicAdd(&deref<RankState>(track.state).mismatches, 1) == 0) {
    store_relaxed_sys(track.signals + offsetof(Signals, mismatch), u64(found) << 32 | expected);
    // The fingerprints land before the halt does.
    fence_sys();
    halt(track, Halt::Mismatch, peer);
  }
  while (!is_halted(track)) {
  }
}

// Whether the message in a ready slot belongs to this call. If not, the rank is halted.
OXCCL_INLINE bool check_stamp(const Track& track, const Port& port, Address slot, u32 fingerprint) {
  u64 found;
  const bool arrived = wait_until(timer_for(track, port), [&] {
    found = load_relaxed_sys(slot - kHeadBytes);
    return u32(found >> 32) == u32(next_message(port));
  });
  if (arrived && u32(found) != fingerprint) report_mismatch(track, port.peer, u32(found), fingerprint);
  return arrived && u32(found) == fingerprint;
}

// Hands the next slot's first `packs` to the other end, or all of it if the message ends there. One thread
// calls this, after a barrier with those that used them.
OXCCL_INLINE void tell_progress(const Port& port, u32 packs, bool ends) {
  Address told = port.told + next_slot(port) * u32(sizeof(u64));
  u64 word = count_of(port.finished, ends ? kWholeMessage : packs);
  if (port.proxied) {
    if (!ends) return;
    word = port.sends ? next_message(port) << 32 | packs : next_message(port);
    if (!port.sends) told = port.told;
  }
  if (port.sends && port.counted) {
    // The whole block's payload lands before the count does.
    store_release_sys(told, word);
  } else if (!port.sends || port.proxied) {
    // Relaxed: a receiver has used its loads before the barrier, and a proxy checks LL's flags.
    store_relaxed_sys(told, word);
  }
}

OXCCL_INLINE void finish_message(Port& port, u32 packs) {
  const Port before = port;
  ++port.finished;
  tell_progress(before, packs, true);
}

}  // namespace oxccl
