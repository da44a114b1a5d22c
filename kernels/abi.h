// What the host writes and the kernels read. src/cuda/abi.rs is the other half: change both.
#pragma once

#include <stdint.h>

namespace oxccl {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
// Global memory as this GPU sees it: its own, a peer's, or mapped host memory.
using Address = uint64_t;

constexpr u32 kWarp = 32;
constexpr u32 kMaxThreads = 512;
constexpr u32 kMaxBlocks = 1024;
constexpr u32 kMaxOperands = 16;
// Messages that a link holds.
constexpr u32 kSlots = 2;
// Before each slot. Its first word is a *stamp*: a message's number, then its call's fingerprint.
constexpr u32 kHeadBytes = 128;
// In a proxy's count: the link uses its staging slots.
constexpr u64 kStaged = u64(1) << 63;
// In a transfer's bytes: its address is the offset of a View, in words of the work.
constexpr u64 kStrided = u64(1) << 63;
constexpr u32 kInlineWords = 254;
constexpr u32 kParcelWords = 508;

enum class Protocol : u8 { Simple, LL, LL128 };
enum class DataType : u8 { I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2 };
enum class Operator : u8 { Sum, Prod, Max, Min, And, Or, Xor, SaturatingSum };
enum class Scale : u8 { None, Multiply, MultiplyAt, Divide };

// One end of a link, in its owner's device memory.
struct alignas(16) Port {
  Address slots;      // In the receiver's memory, or where a NIC can reach them.
  Address staging;    // In host memory, for a proxy that cannot use the others.
  Address watched;    // Where the other end says how many messages it has finished.
  Address told;       // Where this end does.
  u64 finished;       // Never reset, so the host need not know it and a launch can be replayed.
  u32 slot_bytes;
  u32 message_bytes;  // The payload of a full slot.
  u32 peer;
  bool sends;
  bool counted;       // The sender's count announces a message. Otherwise its flags alone do.
  bool proxied;       // The other end is this rank's proxy thread.
  u8 stripe;          // For transfers: this link carries one message in every `stripes`.
  u8 stripes;
};
static_assert(sizeof(Port) == 64);

// Why a rank's kernels stop.
enum class Halt : u32 { None, Aborted, Mismatch, NoMessage, NoRoom };
constexpr u32 kSomePeer = 0xffffffff;

// What a rank's kernels and its host tell each other, in host memory.
struct Signals {
  u64 halt;      // A peer << 32, and a Halt. Never cleared.
  u64 launches;  // A copy of RankState's.
  u64 mismatch;  // For that Halt: the fingerprint that came << 32, and the one that was expected.
};

// What the blocks of one rank share. Starts as zeros.
struct RankState {
  u32 arrived;     // Blocks that have finished the current job.
  u32 departed;    // Blocks that have finished the current launch.
  u64 launches;    // Those that were tallied and have finished.
  u64 generation;  // Advances when all of them have.
  u32 mismatches;  // Only the first is reported.
  u64 progress[kMaxBlocks];
};

// A routine is an array of these, one per block, and then the steps.
struct BlockCode {
  u32 offset;  // Of the first step, in words from the start of the routine.
  u32 steps;
};

// Followed by a word for each source, each destination and each wait.
struct alignas(8) StepCode {
  u32 count;
  u32 waits;
  u8 sources;
  u8 destinations;
  bool awaited;  // Another block waits for this step.
};
static_assert(sizeof(StepCode) == 16);

// The low two bits of an operand's word. The rest is a port's address, or a chunk index << 32.
enum class Place : u32 { Input, Output, Scratch, Link };
constexpr u64 kPlaceMask = 3;

struct alignas(8) WaitCode {
  u32 step;
  u16 block;
  bool previous_pass;
};
static_assert(sizeof(WaitCode) == 8);

// One run of a routine.
struct Job {
  Address routine;
  Address buffers[3];  // By Place.
  u64 segment_stride;
  u64 chunk_bytes;
  u64 scalar;  // By Scale: an element, its address, or a divisor.
  u32 slice_bytes;
  u32 chunks_per_segment;
  u32 fingerprint;
  u16 blocks;
  bool has_waits;
  Protocol protocol;
  DataType type;
  Operator op;
  Scale scale;
  u32 wide_divisor;  // Zero unless partial results are kept in f32.
};
static_assert(sizeof(Job) == 80);

struct Transfer {
  Address address;
  u64 bytes;
  u64 fingerprint;  // Of 32 bits.
};

// A stream of bytes that goes through planes of evenly spaced rows.
struct View {
  Address first;
  u64 row_bytes;  // All ones if the bytes lie together.
  u64 row_stride;
  u64 rows;       // In each plane. A source with none gives zeros.
  u64 plane_stride;
};

// The words of oxccl_copy's argument are this, and then that many LocalCopy.
struct CopyList {
  Address signals;
  u64 copies;
};

struct LocalCopy {
  View from;
  View to;
  u64 bytes;
};

// The transfers that go through one port, in order.
struct Queue {
  Address port;
  u32 offset;  // Of the first Transfer, in words of the work.
  u32 transfers;
};

enum class TrackKind : u8 { Jobs, Queues };

// Whether the host is told that a launch has finished.
enum class Tally : u8 { None, Relaxed, AfterItsStores };

// Consecutive blocks of the grid that serve one rank: its jobs in order, or all of its queues.
struct Track {
  Address state;
  Address signals;
  u32 blocks;
  u32 rank_blocks;  // Of both of the rank's tracks.
  u32 offset;       // Of the first Job or Queue, in words of the work.
  u32 items;
  u32 patience;     // For one wait on a link, in units of 2^20 ns. Zero is for ever.
  TrackKind kind;
  Tally tally;
};
static_assert(sizeof(Track) == 40);

// The argument of oxccl_run and oxccl_copy. The former's words begin with tracks that cover the grid.
struct Work {
  Address spilled;  // Where the words are if they do not fit here, else zero.
  u64 words[kInlineWords];
};

// The argument of oxccl_write.
struct Parcel {
  Address destination;
  u64 count;
  u64 words[kParcelWords];
};

}  // namespace oxccl
