// How ranks agree on a *zero-copy* job, which reads the other ranks' buffers themselves, and end it. A
// rank writes only its own, so nothing lands there once its kernel has ended, however that came about.
//
// Only a rank knows whether its peers can reach its buffers. So the job starts with a *handshake*:
// each rank sends every peer its pointers or declines, and if any declines, all stage the job
// or run its steps.
//
// A rank that declines waits for nobody. It still cannot overwrite a stamp that is in use, two
// handshakes back: its last job had data from every peer, so each has finished the job before that.
//
// A rank's kernel ends only once its peers have finished reading, or it has *revoked* its pointers.
// Its program may then reuse the buffers, so a peer looks for a revocation after its last read.
#pragma once

#include "peers.cuh"
#include "work.cuh"

namespace oxccl {

enum class Agreement { Halted, Declined, Agreed };

// What a rank has sent in the handshake. Blocks keep this in shared memory.
struct PeerArgs {
  Buffers buffers;
  u64 scalar;
};

// A handshake's stamp is its number, this bit, and the call's fingerprint.
constexpr u64 kHasPointers = u64(1) << 32;
constexpr u32 kHandshakeShift = 33;

OXCCL_INLINE Address exchange_in(Address memory, u64 handshake) {
  return memory + offsetof(RecvMem, exchanges) + handshake % 2 * sizeof(RecvMem::PtrExchange);
}

OXCCL_INLINE u64 next_handshake(const Track& track) {
  return deref<RankState>(track.state).handshakes + 1;
}

OXCCL_INLINE bool is_of(u64 handshake, u64 stamp) {
  return (stamp ^ handshake << kHandshakeShift) >> kHandshakeShift == 0;
}

// The first warp of one block calls this.
OXCCL_INLINE void decline(const Track& track, const Job& job, const Peers& peers) {
  const u64 handshake = next_handshake(track);
  if (serves_peer(track)) {
    // Relaxed: the stamp is the whole message.
    store_relaxed_sys(exchange_in(peers.of[thread()].theirs, handshake),
                      handshake << kHandshakeShift | job.fingerprint);
  }
  __syncwarp();
  if (thread() == 0) deref<RankState>(track.state).handshakes = handshake;
}

// One thread for each peer calls this, in every block. It replaces `args` by the peer's.
OXCCL_INLINE Agreement exchange_pointers(const Track& track, const Job& job, PeerMem peer,
                                         u64 handshake, bool sends, PeerArgs& args) {
  using Exchange = RecvMem::PtrExchange;
  const Address ours = exchange_in(peer.theirs, handshake);
  const Address theirs = exchange_in(peer.ours, handshake);
  if (sends) {
    store_relaxed_sys(ours + offsetof(Exchange, input), args.buffers.input);
    store_relaxed_sys(ours + offsetof(Exchange, output), args.buffers.output);
    store_relaxed_sys(ours + offsetof(Exchange, scalar), args.scalar);
    fence_sys();  // Releases these, and all that earlier work did with the buffers.
    store_relaxed_sys(ours, handshake << kHandshakeShift | kHasPointers | job.fingerprint);
  }
  u64 stamp;
  const bool arrived = wait_until({track, Halt::NoMessage, thread()}, [&] {
    // Pairs with the peer's fence above, and reaches the other threads through a barrier.
    stamp = load_acquire_sys(theirs);
    return is_of(handshake, stamp);
  });
  if (!arrived) return Agreement::Halted;
  if (u32(stamp) != job.fingerprint) {
    report_mismatch(track, thread(), u32(stamp), job.fingerprint);
    return Agreement::Halted;
  }
  args = {{load_relaxed_sys(theirs + offsetof(Exchange, input)),
           load_relaxed_sys(theirs + offsetof(Exchange, output))},
          load_relaxed_sys(theirs + offsetof(Exchange, scalar))};
  return stamp & kHasPointers ? Agreement::Agreed : Agreement::Declined;
}

// A word of RecvMem in which a peer says how far it has come.
enum class Stage : u32 { Reduced = offsetof(RecvMem, reduced), Finished = offsetof(RecvMem, finished) };

OXCCL_INLINE void announce(PeerMem peer, u64 handshake, Stage stage) {
  store_relaxed_sys(peer.theirs + u32(stage), handshake);  // Relaxed: the caller has fenced.
}

OXCCL_INLINE bool has_reached(PeerMem peer, u64 handshake, Stage stage) {
  // Pairs with the fence before the peer's announcement, and reaches other threads by a barrier.
  return load_acquire_sys(peer.ours + u32(stage)) >= handshake;
}

// A rank that has revoked its pointers makes no more calls, so the word is never cleared.
OXCCL_INLINE void revoke(const Track& track, const Peers& peers) {
  if (!serves_peer(track)) return;
  store_relaxed_sys(peers.of[thread()].theirs + offsetof(RecvMem, has_revoked), 1);
  fence_sys();  // A peer that reads what later work puts in the buffers also finds this.
}

OXCCL_INLINE bool has_revoked(PeerMem peer) {
  // Relaxed: where the order matters, a fence comes first.
  return load_relaxed_sys(peer.ours + offsetof(RecvMem, has_revoked)) != 0;
}

// This has a barrier.
OXCCL_INLINE bool none_revoked(const Track& track, const Peers& peers) {
  return all_threads(!serves_peer(track) || !has_revoked(peers.of[thread()]));
}

// Counts the block in, with a barrier. In the last of the track, the threads that serve peers may
// then tell them of all that the blocks have done.
OXCCL_INLINE bool is_last_block(const Track& track, u32& counter) {
  bool is_last = false;
  __syncthreads();
  if (thread() == 0) {
    fence_gpu();  // Releases the block's work to the last,
    is_last = atomicInc(&counter, track.blocks - 1) == track.blocks - 1;
    if (is_last) fence_gpu();  // which acquires it here,
  }
  if (all_threads(!is_last)) return false;
  if (serves_peer(track)) fence_sys();  // and passes it on to the peers.
  return true;
}

// Tells the peers once the rank has reduced its share, and waits until they have reduced theirs.
// None reads the rank's input after that, so an all-reduce may be in place.
OXCCL_INLINE bool exchange_shares(const Track& track, const Peers& peers, u64 handshake) {
  const bool is_last = is_last_block(track, deref<RankState>(track.state).reduced);
  // After a revocation, warps may have left parts of the share undone.
  if (is_last && !none_revoked(track, peers)) return false;
  bool ok = true;
  if (serves_peer(track)) {
    const PeerMem peer = peers.of[thread()];
    if (is_last) announce(peer, handshake, Stage::Reduced);
    ok = wait_until({track, Halt::NoMessage, thread()}, [&] {
      return has_reached(peer, handshake, Stage::Reduced) || has_revoked(peer);
    });
  }
  return all_threads(ok);
}

// Gives peers that may be reading the rank's revoked buffers some time to finish, since they would
// fault if its program freed them. The times are in the units of `now`.
OXCCL_INLINE void linger(const Track& track, const Peers& peers, u64 handshake) {
  // A peer may have died or been stopped, and an abort must return all the same.
  constexpr int kForStamps = 2, kForReaders = 400;
  const u32 since = now();
  const auto comes_within = [&](int time, auto is_met) {
    while (serves_peer(track) && !is_met(peers.of[thread()])) {
      if (int(now() - since) >= time) return false;
    }
    return true;
  };
  const auto has_sent_pointers = [&](PeerMem peer) {
    // Relaxed: the stamp is the whole message.
    const u64 stamp = load_relaxed_sys(exchange_in(peer.ours, handshake));
    return is_of(handshake, stamp) && (stamp & kHasPointers) != 0;
  };
  // No rank reads before all have sent their pointers.
  if (!all_threads(comes_within(kForStamps, has_sent_pointers))) return;
  comes_within(kForReaders,
               [&](PeerMem peer) { return has_reached(peer, handshake, Stage::Finished); });
}

// Every block of a job that was not declined ends here, and a failed one once the rank is halted.
// The last tells the peers that the rank is done with their buffers. The first, which has sent the
// pointers, stays until they are done with its own.
OXCCL_INLINE Agreement leave(const Track& track, const Peers& peers, u64 handshake, u32 block,
                             Agreement agreement) {
  RankState& state = deref<RankState>(track.state);
  bool ok = agreement != Agreement::Halted;
  if (!ok) revoke(track, peers);
  if (is_last_block(track, state.exited)) {
    if (thread() == 0) state.handshakes = handshake;
    // What was read from a rank that has since revoked its pointers may not have been its data.
    ok = none_revoked(track, peers) && ok;
    if (serves_peer(track)) announce(peers.of[thread()], handshake, Stage::Finished);
  }
  if (ok && block == 0) {
    const auto is_done = [&] { return has_reached(peers.of[thread()], handshake, Stage::Finished); };
    ok = all_threads(!serves_peer(track) || wait_until({track, Halt::NoMessage, thread()}, is_done));
  }
  if (ok) return agreement;
  // The cause of a peer's revocation reaches this rank through the control plane.
  if (thread() == 0) wait_until({track, Halt::NoMessage, kSomePeer}, [&] { return is_halted(track); });
  if (block == 0) {
    __syncthreads();
    revoke(track, peers);
    linger(track, peers, handshake);
  }
  return Agreement::Halted;
}

// Every block of the track calls this. Unless it gives Declined, the block must `leave`, and has the
// handshake's number and the peers' `args`, both of which are in shared memory.
OXCCL_INLINE Agreement shake_hands(const Work& work, const Track& track, const Job& job,
                                   const Peers& peers, u32 block, PeerArgs* args, u64& handshake) {
  if (!job.has_pointers) {
    if (block == 0 && thread() < kWarp) decline(track, job, peers);
    return Agreement::Declined;
  }
  Agreement agreement = Agreement::Agreed;
  if (serves_peer(track)) {
    const u64 number = next_handshake(track);
    if (thread() == rank_after(track, 1)) handshake = number;
    const u32 buffers = job.tiling - track.ranks * kWordsOf<Buffers>;
    PeerArgs found = {read<Buffers>(work, buffers, thread()), job.scalar};
    agreement = exchange_pointers(track, job, peers.of[thread()], number, block == 0, found);
    args[thread()] = found;
  }
  if (all_threads(agreement == Agreement::Agreed)) return Agreement::Agreed;
  if (!all_threads(agreement != Agreement::Halted)) return Agreement::Halted;
  RankState& state = deref<RankState>(track.state);
  if (is_last_block(track, state.exited) && thread() == 0) state.handshakes = handshake;
  return Agreement::Declined;
}

}  // namespace oxccl
