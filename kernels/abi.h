// What the host writes and the kernels read.
// src/cuda/abi/generated.rs is made from this file: run `make bindings` after a change.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace oxccl {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
// Global memory as this GPU sees it: its own, a peer's, or mapped host memory.
using Address = uint64_t;
// A constant of this type is a `usize` in Rust, so no field may have it.
using Size = uint32_t;

constexpr u32 kWarp = 32;
constexpr u32 kMaxThreads = 512;
constexpr u32 kMaxBlocks = 1024;
constexpr u32 kMaxOperands = 16;
// All data moves in packs of this size.
constexpr Size kPackBytes = 16;
// A warp copies this much at a time, in sends and receives and in staged and zero-copy jobs.
constexpr Size kCopyTileBytes = 4096;
// LL's flags first wrap at this message, so that every run meets the wrap and not only the rare one
// that lasts for 2^32 messages.
constexpr u32 kLlFirstWrap = 16;
// A link holds this many messages.
constexpr Size kSlots = 2;
// A head precedes each slot. Its first word is a *stamp*: a message's number, and then its call's
// fingerprint.
constexpr Size kHeadBytes = 128;
// A proxy's *grant* is a message's number, and then that of its slot. With this bit, that is one of the
// staging slots.
constexpr u32 kStaged = u32(1) << 31;
// This bit of a transfer's bytes says that its address is the word of the work where a View is.
constexpr u64 kStrided = u64(1) << 63;
// This bit of the length of a transfer's messages says that they take the LL stripes.
constexpr u32 kTakesLl = u32(1) << 31;
// Shots and zero-copy jobs serve at most this many ranks.
constexpr u32 kMaxFastRanks = 16;
// An *order* lists the ranks as a sum takes their inputs, in this many bits each from the lowest on.
constexpr u32 kOrderBits = 4;
constexpr u32 kMaxShotBlocks = 32;
// One block sends one peer at most this much in a round of a shot.
constexpr Size kShotBytes = 8192;
constexpr u32 kMaxStagedBlocks = 32;
// A block's part of the area for staged jobs has two halves of this size.
constexpr Size kHalfBytes = 524288;
// Every stamp of a collective has these bits.
constexpr u32 kOfCall = 0xc0000000;
// The history keeps so many of the latest collectives.
constexpr Size kHistoryCalls = 1024;
// An odd number whose products spread every bit upwards.
constexpr u64 kHashFactor = 0x9e3779b97f4a7c15;
// A failed kernel keeps its stream waiting for at most so many seconds.
constexpr u32 kHoldSeconds = 10;
// A kernel reads the host's halt word once its rank has been idle for so many seconds.
constexpr u32 kIdleSeconds = 5;
// A quick shot serves at most this many ranks.
constexpr Size kMaxQuickRanks = 8;
constexpr Size kWorkspaceWords = 128;
constexpr Size kInlineWords = 508;
constexpr Size kWriteWords = 508;

enum class Protocol : u8 { Simple, LL, LL128 };
enum class DataType : u8 { I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2 };
enum class Operator : u8 { Sum, Prod, Max, Min, And, Or, Xor, Mean };
enum class Partials : u8 { Rounded, WideInStep, WideInScratch };
// Those from Multiply on apply to every input.
enum class Scale : u8 { None, Divide, Multiply, MultiplyAt };

// One end of a link, in its owner's device memory.
struct alignas(16) Port {
  Address slots;      // These are in the receiver's memory, or where a NIC can reach them.
  Address staging;    // These are in host memory, for a proxy that cannot use the others.
  Address watched;    // The other end says here how many messages it has finished. A proxy grants slots.
  Address told;       // This end says so here.
  u64 finished;       // It is never reset, so the host need not know it to launch or replay.
  u32 slot_bytes;
  u32 message_bytes;  // A full slot has this much payload.
  u32 peer;
  bool sends;
  bool counted;       // The sender's count announces a message. Otherwise its flags alone do.
  bool proxied;       // The other end is this rank's proxy thread.
  u8 stripe;          // The link carries one in every `stripes` messages of a transfer.
  u8 stripes;
};

// Memory of one rank that one peer writes with no flow control, in shots and zero-copy jobs. Each part
// has two halves, which are used in turn. It starts as zeros.
struct RecvMem {
  struct alignas(kHeadBytes) PtrExchange {
    u64 stamp;
    Address input;
    Address output;
    u64 scalar;
  };
  struct alignas(kHeadBytes) Half {
    u8 head[kHeadBytes];
    u8 lines[2 * kShotBytes];
  };

  // A block of a staged job has reached a barrier. The stamp holds its number << 32 and a fingerprint.
  struct Arrival {
    u64 stamp;
    u64 scalar;
  };

  PtrExchange exchanges[2];
  Arrival arrivals[kMaxStagedBlocks][2];
  alignas(kHeadBytes) u64 reduced;  // The peer's share of an all-reduce is ready after this handshake.
  u64 finished;                     // The peer has left our buffers after this handshake.
  u64 has_revoked;                  // The peer has failed, and its buffers may hold anything.
  Half halves[kMaxShotBlocks][2];   // Only those of the blocks that shots may have exist.
};

// The RecvMem that a peer writes, and the one that it reads.
struct alignas(16) PeerMem {
  Address ours;
  Address theirs;
};

// Why a rank's kernels stop.
enum class Halt : u32 { None, Aborted, Mismatch, NoMessage, NoRoom };
constexpr u32 kSomePeer = 0xffffffff;

// How many collectives, or how many sends and receives, have begun and have succeeded.
struct Progress {
  u64 started;
  u64 finished;
};

// A collective in the history. Its words reach the host in any order.
struct Entry {
  u64 signature[2];
  u64 digest;    // It covers this call and all before it.
  u64 checksum;  // It covers the other words and the call's number.
};

// What a rank's kernels and its host tell each other, in host memory. This is followed by a Progress
// for each *pair*: twice a peer for the sends to it, and one more for the receives from it.
struct Signals {
  u64 halt;         // It holds a peer << 32 and a Halt, and is never cleared.
  u64 mismatch;     // It holds the fingerprint that came << 32, and the one that was expected.
  u64 is_held;      // A failed kernel has kept its stream waiting.
  u64 is_released;  // The program knows of the halt, so its streams may go on.
  // A TrackKind indexes these arrays, which are written while the host reads the words above.
  alignas(kHeadBytes) Progress progress[3];
  u64 failed[3];  // This is where `finished` would be, had the last track to end not failed.
  u64 tallies[3];
  u64 is_landing;  // oxccl_land is running.
  alignas(kHeadBytes) u64 workspace[kWorkspaceWords];  // The library's own collectives use it.
  Entry entries[kHistoryCalls];                        // A call's number indexes these, wrapping.
};

// What the tracks of one kind leave to the next.
struct TrackState {
  u64 numbered;  // They had so many collectives, or so many sends and receives.
  u64 tally;     // So many of them used the network.
  u32 entered;   // So many blocks have started.
  u32 departed;  // This counts the blocks that have finished, and from bit 16 those that failed.
};

// Whether a block may start. It is read as one word.
struct alignas(8) Gate {
  u32 halt;       // It is not zero once the host, or a kernel, has copied a halt here.
  u32 active_at;  // A track last succeeded at this time, in units of 2^20 ns.
};

// What the blocks of one rank share. It starts as zeros, and is followed by a word for each pair, which
// counts the transfers that have finished.
struct RankState {
  Gate gate;
  TrackState tracks[3];  // A TrackKind indexes these.
  u64 digest;      // This is that of the last Entry.
  u32 arrived;     // So many blocks have finished the current job.
  u64 generation;  // It advances when all blocks have arrived.
  u32 mismatches;  // Only the first is reported.
  u32 reduced;     // So many blocks have reduced their tiles of the current zero-copy job.
  u32 exited;      // So many blocks have left the current zero-copy job.
  u64 handshakes;  // Each zero-copy job has one. Like the rounds, this is never reset.
  u64 rounds[kMaxShotBlocks];  // Each block has finished so many in shots.
  u32 barriers[kMaxStagedBlocks];  // Each block has reached so many in staged jobs. They wrap.
  Address areas[kMaxFastRanks];    // The host writes where each rank's is, if there are any.
  u64 progress[kMaxBlocks];
};

// A program is an array of these, one per block, and then the steps.
struct BlockCode {
  u32 offset;  // The first step is at this word of the program.
  u32 steps;
};

// What an operand of a float average holds: the mean of so many ranks' inputs, or else their sum
// over the next power of two.
struct alignas(4) Weight {
  u16 ranks;
  bool is_mean;
};

// This is followed by a word for each source, each destination and each wait, and then by the
// weights, up to a whole word. A row of those has one for each source and one for the result.
struct alignas(8) StepCode {
  u32 count;
  u32 waits;
  u32 weight_rows;  // There is one for each chunk, one for all, or none.
  u8 sources;
  u8 destinations;
  bool awaited;  // Another block waits for this step.
};

// The low two bits of an operand's word. The rest is a port's address, or a chunk index << 32.
enum class Place : u32 { Input, Output, Scratch, Link };
constexpr u64 kPlaceMask = 3;
// This bit of a link's word says that a later step of the block receives from it too.
constexpr u64 kReceivesAgain = 4;

struct alignas(8) WaitCode {
  u32 step;
  u16 block;
  bool previous_pass;
};

// How a job runs. It is the same on all ranks. ZeroCopy and Staged run zero-copy if all ranks agree, and
// otherwise one runs its steps and the other is staged.
enum class Form : u8 { Steps, Shot, ZeroCopy, Staged, Switch };

// What a shot or a zero-copy job does. In a two-shot all-reduce, each rank reduces one *piece*.
enum class Pattern : u8 { AllReduce, TwoShotAllReduce, AllGather, ReduceScatter, AllToAll };

// When a rank's blocks wait for each other after a job. Doing so also clears their progress words.
enum class Join : u8 { BeforeNextJob, Always, Never };

// The slices of a segment in a zero-copy or staged job. They lie in equal pieces, and none spans two.
// This is followed by an order for each piece that the rank reduces in. If the job has pointers, a
// Buffers for each rank precedes it.
struct Tiling {
  u64 piece_bytes;
  u32 slice_bytes;  // This is a multiple of kCopyTileBytes. The last of a piece may be shorter.
  u32 piece_slices;
  u32 slices;
  u32 share;        // The last shares may have fewer slices than this, or none.
  u64 first_piece;  // The first order is for this one.
};

// Where one rank's GPU finds this rank's buffers. The output is zero unless that rank reads it.
struct Buffers {
  Address input;
  Address output;
};

// One run of a program, or a shot. For a shot, a chunk is all that it covers of a segment, and in a
// two-shot all-reduce the stride is that of the pieces.
//
// A job of the switch has the areas' multicast address as its program, a share as its segment and the
// larger buffer as its chunk. If its input is in a window, scratch is its multicast address, and the
// scalar is a position that is equal on all ranks if they can use that. Otherwise the scalar is zero.
struct Job {
  u64 program;  // This is its address. A shot has its order here, filled up with its own rank.
  Address buffers[3];  // A Place indexes these.
  u64 segment_stride;
  u64 chunk_bytes;
  u64 scalar;  // Depending on the scale, this is a divisor, an element or its address.
  u32 slice_bytes;
  u32 chunks_per_segment;
  u32 fingerprint;  // It includes the call's place in the track, and the kernel adds the track's.
  u32 tiling;       // Its Tiling is at this word of the work.
  u16 blocks;
  u16 threads;  // The launch gives each block at least so many.
  Form form;
  Pattern pattern;
  Join join;
  Protocol protocol;
  DataType type;
  Operator op;
  Scale scale;
  bool uses_network;
  bool has_pointers;  // Without them, it declines the handshake.
  Partials partials;
  u8 accumulates_from;  // With so many sources or more, a reduction takes an Accumulator.
};

// A collective as the history records it. It may have any number of jobs, even none.
struct Call {
  u64 signature[2];
  u64 fingerprint;  // It has 32 bits.
};

struct Transfer {
  Address address;
  u64 bytes;
  u32 fingerprint;
  u32 message_bytes;  // It is cut into messages of this length. It may have kTakesLl.
};

// A stream of bytes that goes through planes of evenly spaced rows.
struct View {
  Address first;
  u64 row_bytes;  // It is all ones if the bytes lie together.
  u64 row_stride;
  u64 rows;       // Each plane has so many. A source with none gives zeros.
  u64 plane_stride;
};

// The words of oxccl_copy's argument are a Track, whose items are these.
struct LocalCopy {
  View from;
  View to;
  u64 bytes;
};

// The transfers of one peer and direction, in order, and the links that they reach.
struct Queue {
  Address port;  // This is that of link 0. The others' ports follow it, unless they are listed.
  u32 offset;    // The first Transfer is at this word of the work.
  u32 transfers;
  u32 first_link;  // The earlier queues have so many links,
  u8 first_block;  // and so many blocks of their own.
  u8 blocks;
  u8 links;
  bool lists_ports;  // The address of link n's port is then n words before the first Transfer.
};

// This is followed by the Queues of a track.
struct alignas(8) QueueList {
  u32 queues;
  u16 own_blocks;  // If this is zero, the links of all queues take the track's blocks in turn.
  u16 watchers;    // Only so many threads of a block may have a link. They are whole warps.
};

// A local track has only copies within its rank, or jobs that are no collectives. It takes one number.
enum class TrackKind : u8 { Jobs, Queues, Local };

// Consecutive blocks of the grid that serve one rank: its jobs in order, or all of its queues.
struct Track {
  Address state;
  Address signals;
  Address peer_mem;  // It holds a PeerMem for each rank.
  u32 blocks;
  u32 offset;       // The QueueList or first Job is at this word of the work. The Calls follow the jobs.
  u32 items;        // It has so many Jobs, or so many links.
  u32 numbered;     // It has so many Calls, or so many Transfers.
  u32 timeout;      // This bounds one wait on a link, in units of 2^20 ns. Zero is for ever.
  TrackKind kind;
  bool uses_network;
  u8 rank;  // Both are zero where peer_mem is.
  u8 ranks;
};

// The argument of oxccl_shot.
struct LoneShot {
  Track track;
  Job job;
  Call call;
};

// What a quick shot moves of one rank's piece or segment.
struct Piece {
  u32 offset;
  u32 bytes;
  u32 whole_bytes;  // So many of them are in whole packs that are aligned in both buffers.
};

// A rank at its place in the order of a sum. A place past the last is like the own one, with no piece.
struct QuickPlace {
  PeerMem memory;  // For the own rank, both are memory that nothing else uses.
  Piece piece;
  u32 rank;
};

// The argument of a quick shot. A launch carries only the places that its kernel has.
struct QuickArgs {
  Track track;
  Call call;
  Address input;
  Address output;
  Piece own;  // The rank reduces or broadcasts this. Its offset is zero.
  u32 irregular_from;  // Outside this range, each pack of a piece is whole and aligned, or absent.
  u32 irregular_to;
  u32 fingerprint;
  u32 peers;  // It has a bit for each place that another rank has.
  Pattern pattern;
  QuickPlace places[kMaxQuickRanks];
};

// The argument of oxccl_run, oxccl_rma and oxccl_copy. The first's words begin with tracks that cover the grid.
struct Work {
  Address spilled;  // The words are there if they do not fit here. Otherwise it is zero.
  u64 words[kInlineWords];
};

// A rank's outbox and inbox have so many slots, each for a head and so many bytes.
constexpr u32 kRmaSlots = 8;
constexpr Size kRmaMessageBytes = 131072;
// The blocks of a track share a put in pieces of this size.
constexpr Size kRmaPieceBytes = 32768;

// An outbox or an inbox starts with this, and its slots follow. src/rma/queue.rs explains both structs.
struct alignas(kHeadBytes) RmaQueue {
  u64 written;
  alignas(kHeadBytes) u64 freed;
  u64 landing;
  alignas(kHeadBytes) u32 lock;
};

struct alignas(kHeadBytes) RmaHead {
  u64 window;
  u64 offset;
  u64 bytes;
  u64 peer;
  u64 signal;
};

// A put or a signal is stored in a peer's memory, or is posted in the outbox, which a flush waits to be
// empty. A wait first adds to what its counter is expected to reach.
enum class RmaKind : u32 { Store, Post, Flush, Expect, Wait };

struct RmaOp {
  Address source;
  u64 target;   // A store has an address here, and a post an offset in the window.
  u64 count;    // It counts bytes, or the signals to expect.
  u64 window;   // This is the window's id.
  u64 listing;  // The board has that id at this offset while a store may go ahead.
  u64 signal;   // A post has its head's word here, and the others a counter's offset in the board.
  u32 peer;
  RmaKind kind;
};

// The words of oxccl_rma begin with these. A track's items are RmaOps.
struct RmaTrack {
  Track track;
  Address board;
  Address outbox;  // Both queues are at zero if the rank needs none.
  Address inbox;
  Address marks;
};

// The argument of oxccl_land.
struct Landing {
  Address signals;
  Address board;
  Address inbox;
};

// The argument of oxccl_prove_switch. Each address is a multicast address of so many rows of packs.
constexpr Size kProofRows = 3;
struct SwitchProof {
  Address inputs;
  Address results;
};

// The argument of oxccl_write.
struct WriteArgs {
  Address destination;
  u64 count;
  u64 words[kWriteWords];
};

}  // namespace oxccl
