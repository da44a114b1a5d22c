// Runs a rank's puts, signals and waits, in order. src/rma is the host's half.
//
// The counters, the outbox and the inbox are in host memory. Each word there has one writer at a time,
// and only the rank's own GPU uses the one lock, so no atomic has to hold against the host or a peer.
#pragma once

#include "jobs.cuh"
#include "transfers.cuh"

namespace oxccl {

// Unlike the other fences, this keeps a later load behind an earlier store.
OXCCL_INLINE void fence_sc_sys() { asm volatile("fence.sc.sys;" : : : "memory"); }

// Relaxed: the caller's fence has released what the new count stands for.
OXCCL_INLINE void add_to(Address word, u64 count) {
  store_relaxed_sys(word, load_relaxed_sys(word) + count);
}

OXCCL_INLINE Address slot_of(Address queue, u64 message) {
  return queue + sizeof(RmaQueue) + u32(message % kRmaSlots) * (sizeof(RmaHead) + kRmaMessageBytes);
}

// The whole block copies one in every `blocks` pieces, from the `first` on.
OXCCL_INLINE void copy_pieces(Address from, Address to, u64 bytes, u32 first, u32 blocks) {
#pragma unroll 1
  for (u64 at = u64(first) * kRmaPieceBytes; at < bytes; at += u64(blocks) * kRmaPieceBytes) {
    copy_flat(from + at, to + at, u32(min(bytes - at, u64(kRmaPieceBytes))));
  }
}

// Relaxed: it is only a hint.
OXCCL_INLINE bool has_mail(Address inbox) {
  return inbox != 0 && load_relaxed_sys(inbox + offsetof(RmaQueue, written)) !=
                           load_relaxed_sys(inbox + offsetof(RmaQueue, freed));
}

// The whole block moves the inbox's oldest message to its window, unless another is at work.
OXCCL_INLINE void land_one(Address board, Address inbox) {
  __shared__ Address slot, destination;
  __shared__ u32 bytes;

  const Address freed = inbox + offsetof(RmaQueue, freed);
  const Address landing = inbox + offsetof(RmaQueue, landing);
  // Its holder never waits.
  u32* const lock = &deref<RmaQueue>(inbox).lock;
  if (threadIdx.x == 0) slot = 0;
  const bool has_lock = threadIdx.x == 0 && atomicCAS(lock, 0, 1) == 0;
  if (has_lock) {
    fence_gpu();  // Acquires the last holder's stores.
    const u64 message = load_relaxed_sys(freed);
    // Acquire: the host has filled the slot before it counted it.
    if (message < load_acquire_sys(inbox + offsetof(RmaQueue, written))) {
      slot = slot_of(inbox, message);
      // A host that closes the window empties the message, and then waits if it finds this mark.
      store_relaxed_sys(landing, message + 1);
      fence_sc_sys();
      bytes = u32(load_relaxed_sys(slot + offsetof(RmaHead, bytes)));
      destination = load_relaxed_sys(slot + offsetof(RmaHead, offset));
    }
  }
  __syncthreads();
  if (slot != 0) copy_pieces(slot + sizeof(RmaHead), destination, bytes, 0, 1);
  __syncthreads();
  if (has_lock && slot != 0) {
    const u64 counter = load_relaxed_sys(slot + offsetof(RmaHead, signal));
    fence_sys();  // The data lands before its signal does.
    if (counter != 0) add_to(board + counter, 1);
    store_relaxed_sys(landing, 0);
    fence_sys();  // The host writes the counter itself once it finds the inbox empty.
    add_to(freed, 1);
  }
  if (has_lock) {
    fence_gpu();  // Releases these stores to the next holder.
    atomicExch(lock, 0);
  }
}

// The whole block calls this, and one thread's condition counts. Messages land meanwhile, since the
// kernel that otherwise lands them may be queued behind this one. Gives false if the rank was halted.
template <typename Condition>
OXCCL_INLINE bool land_until(const RmaTrack& own, WaitTimer timer, Condition met) {
  while (true) {
    bool is_met = true, ok = true;
    if (threadIdx.x == 0) {
      ok = wait_until(timer, [&] { return (is_met = met()) || has_mail(own.inbox); });
      ok = ok && (is_met || !is_halted(own.track));
    }
    if (!all_threads(ok)) return false;
    if (all_threads(is_met)) return true;
    land_one(own.board, own.inbox);
  }
}

// Waits until at most `left` messages are in the outbox.
OXCCL_INLINE bool await_outbox(const RmaTrack& own, u32 peer, u32 left) {
  const Address written = own.outbox + offsetof(RmaQueue, written);
  const Address freed = own.outbox + offsetof(RmaQueue, freed);
  // Acquire: the host has read a slot before it counted it.
  const auto has_left = [&] { return load_relaxed_sys(written) - load_acquire_sys(freed) <= left; };
  return land_until(own, {own.track, Halt::NoRoom, peer}, has_left);
}

// One block cuts a put into messages, of which the last has the signal.
OXCCL_INLINE bool post_put(const RmaTrack& own, const RmaOp& op) {
  __shared__ Address slot;

  const Address written = own.outbox + offsetof(RmaQueue, written);
  u64 at = 0;
#pragma unroll 1
  do {
    const u64 bytes = min(op.count - at, u64(kRmaMessageBytes));
    if (!await_outbox(own, op.peer, kRmaSlots - 1)) return false;
    if (threadIdx.x == 0) slot = slot_of(own.outbox, load_relaxed_sys(written));
    // Relaxed: as in is_halted. A long put must not keep an abort waiting.
    if (!all_threads(threadIdx.x != 0 || !is_halted(own.track))) return false;
    copy_pieces(op.source + at, slot + sizeof(RmaHead), bytes, 0, 1);
    __syncthreads();
    if (threadIdx.x == 0) {
      deref<RmaHead>(slot).window = op.window;
      deref<RmaHead>(slot).offset = op.target + at;
      deref<RmaHead>(slot).bytes = bytes;
      deref<RmaHead>(slot).peer = op.peer;
      deref<RmaHead>(slot).signal = at + bytes == op.count ? op.signal : 0;
      fence_sys();  // The whole block's stores land before the count does.
      add_to(written, 1);
    }
    at += bytes;
  } while (at < op.count);
  return true;
}

// Each of the `blocks` stores its share of a put, if the window is still listed.
OXCCL_INLINE void store_put(const RmaTrack& own, const RmaOp& op, u32 block, u32 blocks) {
  const Address mark = own.marks + block * sizeof(u64);
  bool is_open = true;
  if (threadIdx.x == 0) {
    // A peer that closes the window clears its listing, and then waits if it finds this mark.
    store_relaxed_sys(mark, op.listing);
    fence_sc_sys();
    is_open = load_relaxed_sys(own.board + op.listing) == op.window;
  }
  if (all_threads(is_open)) copy_pieces(op.source, op.target, op.count, block, blocks);
  __syncthreads();
  if (threadIdx.x != 0) return;
  fence_sys();  // The data lands before the mark goes, and before the signal.
  store_relaxed_sys(mark, 0);
}

OXCCL_INLINE bool join_blocks(const Track& track) {
  __syncthreads();
  return all_threads(threadIdx.x != 0 || arrive(track, true));
}

// The first block runs all operations, and the others help it with long stores.
// Gives false if the rank was halted.
OXCCL_INLINE bool run_rma(const Work& work, const RmaTrack& own, u32 block) {
  const Track& track = own.track;
#pragma unroll 1
  for (u32 index = 0; index < track.items; ++index) {
    const RmaOp op = read<RmaOp>(work, track.offset, index);
    const Address counter = own.board + op.signal, awaited = counter + sizeof(u64);
    const bool is_shared =
        op.kind == RmaKind::Store && op.count > kRmaPieceBytes && track.blocks > 1;
    if (block != 0 && !is_shared) continue;
    bool ok = true;
    if (op.kind == RmaKind::Store) {
      if (is_shared && !join_blocks(track)) return false;
      if (op.count != 0) store_put(own, op, block, is_shared ? track.blocks : 1);
      if (is_shared && !join_blocks(track)) return false;
      if (block == 0 && threadIdx.x == 0) {
        fence_sys();  // Releases all blocks' stores, and all that this one has waited for.
        add_to(counter, 1);
      }
    } else if (op.kind == RmaKind::Post) {
      ok = post_put(own, op);
    } else if (op.kind == RmaKind::Flush) {
      ok = await_outbox(own, op.peer, 0);
    } else if (op.kind == RmaKind::Expect) {
      if (threadIdx.x == 0) add_to(awaited, op.count);
    } else {
      const u64 wanted = threadIdx.x == 0 ? load_relaxed_sys(awaited) : 0;
      // Acquire: pairs with the fence before each signal, and reaches the others through a barrier.
      const auto has_come = [&] { return load_acquire_sys(counter) >= wanted; };
      ok = land_until(own, {track, Halt::NoMessage, op.peer}, has_come);
    }
    if (!ok) return false;
  }
  return true;
}

// One block empties the inbox.
OXCCL_INLINE void run_landing(const Landing& args) {
  // This runs beside the rank's tracks, and reads the inbox across the bus in any case. Relaxed marks
  // do, since an abort allows them time to land.
  const Address running = args.signals + offsetof(Signals, is_landing);
  const Address halt = args.signals + offsetof(Signals, halt);
  if (threadIdx.x == 0) store_relaxed_sys(running, 1);
  // Relaxed: as in is_halted.
  while (all_threads(threadIdx.x != 0 || (load_relaxed_sys(halt) == 0 && has_mail(args.inbox)))) {
    land_one(args.board, args.inbox);
  }
  if (threadIdx.x == 0) store_relaxed_sys(running, 0);
}

}  // namespace oxccl
