// One thread's end of one of a queue's links, and what is left to go through it.
//
// A transfer is cut into messages, which take the stripes of its protocol in turn. Where there are LL
// stripes, the *first link* is the first of those, and carries an empty message for a Simple transfer.
// So every transfer is stamped on the first link, and ends that differ meet there whatever they chose.
#pragma once

#include "port.cuh"
#include "protocols.cuh"
#include "work.cuh"

namespace oxccl {

// A thread's queue, and which of its links the thread watches.
struct Watch {
  Queue queue;
  u32 link;
};

OXCCL_INLINE Queue queue_at(const Work& work, const Track& track, u32 index) {
  return read<Queue>(work, track.offset + kWordsOf<QueueList>, index);
}

// The queue has no transfers if this thread has no link.
OXCCL_INLINE Watch find_watch(const Work& work, const Track& track, QueueList list, u32 block) {
  const bool owns_blocks = list.own_blocks != 0;
  const u32 place = owns_blocks ? block : threadIdx.x * track.blocks + block;
  const auto start = [&](const Queue& queue) { return owns_blocks ? queue.first_block : queue.first_link; };
  u32 low = 0, high = list.queues;
#pragma unroll 1
  while (high - low > 1) {
    const u32 middle = (low + high) / 2;
    start(queue_at(work, track, middle)) <= place ? low = middle : high = middle;
  }
  const Queue queue = queue_at(work, track, low);
  const u32 link = place - start(queue) + (owns_blocks ? threadIdx.x * queue.blocks : 0);
  return link < queue.links ? Watch{queue, link} : Watch{};
}

class Cursor {
 public:
  OXCCL_INLINE void open(const Work& work, Watch watch) {
    const auto [queue, link] = watch;
    if (queue.transfers == 0) return;
    address_ = queue.lists_ports && link > 0 ? read<Address>(work, queue.offset - link, 0)
                                             : queue.port + link * sizeof(Port);
    port_ = deref<Port>(address_);
    is_first_ = port_.stripe == 0 && (is_ll() || port_.proxied);
    next_ = queue.offset, end_ = queue.offset + queue.transfers * kWordsOf<Transfer>;
    next_transfer(work);
  }

  OXCCL_INLINE bool is_first() const { return is_first_; }
  OXCCL_INLINE bool is_done() const { return !has_message_; }
  OXCCL_INLINE bool has_succeeded() const { return is_done() && !is_abandoned_; }
  OXCCL_INLINE void abandon() { has_message_ = false, is_abandoned_ = true; }

  OXCCL_INLINE const Port& port() const { return port_; }
  OXCCL_INLINE bool is_ll() const { return !port_.counted; }
  // Where the transfer's View is in the work, or zero. With one, the address is a position in it.
  OXCCL_INLINE u32 view() const { return view_; }
  OXCCL_INLINE Address address() const { return rest_.address; }
  OXCCL_INLINE u32 bytes() const { return u32(min(rest_.bytes, u64(rest_.message_bytes))); }

  // The slot of the next message if that can be moved with no wait for the peer's call, or else zero.
  OXCCL_INLINE Address poll() {
    const Address slot = ready_slot(port_);
    if (slot == 0 || port_.sends || !(starts_transfer_ || is_ll())) return slot;
    // Relaxed: the stamp names its message. LL's payload has flags of its own.
    const u64 found = load_relaxed_sys(slot - kHeadBytes);
    if (u32(found >> 32) != u32(next_message(port_))) return 0;
    unexpected_ = u32(found) ^ rest_.fingerprint;
    // Another link may hold part of a later transfer, so it waits for the first to name the cause.
    return unexpected_ == 0 || is_first_ ? slot : 0;
  }

  // Whether the message that `poll` has found belongs to this transfer. If not, the rank is halted.
  OXCCL_INLINE bool check(const Track& track) {
    if (unexpected_ == 0) return true;
    report_mismatch(track, port_.peer, rest_.fingerprint ^ unexpected_, rest_.fingerprint);
    return abandon(), false;
  }

  // Hands the slot over, after a barrier with the warps that used it. An LL message is stamped only
  // now, so that a block which has seen the stamp never waits for another to get round to sending.
  OXCCL_INLINE void finish(const Work& work, Address slot) {
    const u32 packs = (bytes() + kPackBytes - 1) / kPackBytes;
    if (is_ll() && LL::is_sealed({slot, next_message(port_)})) seal(slot, packs);
    if (port_.sends) stamp(port_, slot, rest_.fingerprint);
    finish_message(port_, packs);
    deref<Port>(address_).finished = port_.finished;
    starts_transfer_ = false;
    skip(port_.stripes);
    has_message_ = rest_.bytes != 0;
    next_transfer(work);
  }

 private:
  // Does as LL::seal, for a message that may be empty.
  OXCCL_INLINE void seal(Address address, u32 packs) const {
    const Slot slot = {address, next_message(port_)};
#pragma unroll 1
    for (; port_.sends && packs < port_.message_bytes / kPackBytes; ++packs) {
      LL::put(LL::line_of(slot, packs), LL::flag_of(slot), {});
    }
    // The renewed flags land before the stamp, and the receiver's later polls follow its sight of that.
    fence_sys();
  }

  OXCCL_INLINE void skip(u32 messages) {
    const u64 bytes = min(rest_.bytes, u64(messages) * rest_.message_bytes);
    rest_.address += bytes;
    rest_.bytes -= bytes;
  }

  OXCCL_INLINE void next_transfer(const Work& work) {
#pragma unroll 1
    for (; !has_message_ && next_ < end_; next_ += kWordsOf<Transfer>) {
      rest_ = read<Transfer>(work, next_, 0);
      view_ = rest_.bytes & kStrided ? u32(rest_.address) : 0;
      if (view_ != 0) rest_.address = 0, rest_.bytes &= ~kStrided;
      if (is_ll() != ((rest_.message_bytes & kTakesLl) != 0)) rest_.bytes = 0;
      rest_.message_bytes &= ~kTakesLl;
      skip(port_.stripe);
      starts_transfer_ = true;
      has_message_ = is_first_ || rest_.bytes != 0;
    }
    if (has_message_ && port_.proxied) ask_for_message(port_, another_follows(work));
  }

  // It looks no further than the next transfer.
  OXCCL_INLINE bool another_follows(const Work& work) const {
    if (rest_.bytes > u64(port_.stripes) * rest_.message_bytes) return true;
    if (next_ == end_) return false;
    const Transfer next = read<Transfer>(work, next_, 0);
    return (next.bytes & ~kStrided) > u64(port_.stripe) * next.message_bytes;
  }

  Address address_ = 0;
  Port port_ = {};
  u32 next_ = 0, end_ = 0;  // These are words of the work.
  u32 view_ = 0;
  u32 unexpected_ = 0;  // These bits of the last stamp differed from the fingerprint.
  Transfer rest_ = {};
  bool is_first_ = false;
  bool has_message_ = false;
  bool starts_transfer_ = false;
  bool is_abandoned_ = false;
};

}  // namespace oxccl
