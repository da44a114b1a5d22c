// Reads a step's code and its ports, and leaves in shared memory all that running the step takes.
#pragma once

#include "port.cuh"
#include "tile.cuh"

namespace oxccl {

static_assert(2 * kMaxOperands <= kWarp);

// Under Simple, a step runs in *parts* of about half its message, within these bounds. One part's fence and
// count are under way while the next part moves.
constexpr u32 kLeastPartPacks = (16 << 10) / kPackBytes;
constexpr u32 kMostPartPacks = (128 << 10) / kPackBytes;
static_assert(kLeastPartPacks % kCopyPacks == 0 && kMostPartPacks % kCopyPacks == 0);

// The block's last warp decodes and signals. It also moves data only if it is alone. As with thread(), the
// size is read where it is used.
OXCCL_INLINE u32 mover_threads() {
  u32 threads;
  asm volatile("mov.u32 %0, %%ntid.x;" : "=r"(threads));
  return max(threads - kWarp, kWarp);
}

struct Operand {
  Place place;
  bool receives_again;
  union {
    Slices slices;
    Slot slot;
    Address address;  // Both of those begin with it.
  };
  Port port;  // This is a link's, as it was before the step.
};

// The loop that moves a step's whole tiles; see move.cuh.
enum class Loop : u32 { None, Copy, Sum, Misaligned, Reduce, Accumulate, Flagged };

struct alignas(16) Step {
  u32 packs;
  u32 part_packs;
  u32 loop_packs;  // The loop moves so many.
  Loop loop;
  u32 sources;
  u32 end;  // The destinations follow the sources up to here.
  Extent extent;
  u64 pass;
  u32 index;
  u32 waits;
  Address wait_codes;
  Address weights;
  Address next;  // The next step's code is here, unless that is the first of a pass.
  u32 weight_rows;
  bool is_aligned;  // All its operands are.
  bool is_awaited;
  bool is_last;
  Operand operands[2 * kMaxOperands];

  // The result follows the sources. A sum or product has no weights.
  OXCCL_INLINE Weight weight(u32 chunk, u32 operand) const {
    if (weight_rows == 0) return {};
    const u32 row = min(chunk, weight_rows - 1);
    return deref<Weight>(weights + (row * (sources + 1) + operand) * u32(sizeof(Weight)));
  }
};

// This follows Geometry::offset in the plan crate.
OXCCL_INLINE Slices locate(const Job& job, Place place, u32 chunk, u32 count, u64 pass) {
  const Address buffer = job.buffers[u32(place)];
  if (place == Place::Scratch) {
    return {buffer + u64(chunk) * job.slice_bytes, job.slice_bytes, 0, 0, 1};
  }
  const u32 per_segment = job.chunks_per_segment;
  const u32 segment = chunk / per_segment, index = chunk % per_segment;
  const Address first =
      buffer + segment * job.segment_stride + index * job.chunk_bytes + pass * job.slice_bytes;
  const bool crosses = index + count > per_segment;
  const u64 gap = crosses ? job.segment_stride - per_segment * job.chunk_bytes : 0;
  return {first, count > 1 ? job.chunk_bytes : 0, gap, index, per_segment};
}

// Whether the job sums one of the types that have loops of their own.
OXCCL_INLINE bool is_common_sum(const Job& job) {
  return job.op == Operator::Sum &&
         (job.type == DataType::F32 || job.type == DataType::Bf16 || job.type == DataType::F16);
}

// Picks the loop for a step whose slices are regular. `links` has a bit for each operand that is a link.
OXCCL_INLINE Loop loop_for(const Job& job, StepCode code, u32 slice_bytes, u32 links, bool is_aligned) {
  if (code.sources == 0) return Loop::None;
  const bool has_whole_tiles = code.count == 1 || slice_bytes % kSimpleTileBytes == 0;
  if (code.sources >= job.accumulates_from) {
    const bool suits = job.protocol == Protocol::Simple && has_whole_tiles && is_common_sum(job) &&
                       job.scale == Scale::None && job.partials == Partials::WideInStep &&
                       job.type != DataType::F32 && is_aligned;
    return suits ? Loop::Accumulate : Loop::None;
  }
  const bool is_plain = code.count == 1 && job.scale == Scale::None &&
                        (code.sources == 1 || (code.sources == 2 && is_common_sum(job)));
  if (job.protocol != Protocol::Simple) {
    const bool has_one_of_each = links % 4 == 1 || links % 4 == 2;
    const u32 all = (1 << code.destinations) - 1, buffers = ~links >> code.sources & all;
    const bool has_links_in_a_row = all != 0 && (buffers <= 1 || buffers == (all + 1) / 2);
    const bool suits = is_plain && (code.sources == 1 || has_one_of_each) && has_links_in_a_row;
    return suits ? Loop::Flagged : Loop::None;
  }
  if (is_plain && (code.destinations == 1 || code.destinations == 2)) {
    return !is_aligned ? Loop::Misaligned : code.sources == 1 ? Loop::Copy : Loop::Sum;
  }
  return has_whole_tiles ? Loop::Reduce : Loop::None;
}

// A whole warp calls this, and takes an operand in each lane. It also gives each link's message its
// number, so a later step may be decoded before this one has run.
OXCCL_INLINE void decode(const Job& job, u32 steps, u64 pass, u32 index, Address at, Step& step) {
  const StepCode code = deref<StepCode>(at);
  const u32 lane = thread() % kWarp, end = code.sources + code.destinations;
  const Address words = at + sizeof(StepCode);
  bool is_link = false, is_aligned = true, is_regular = true;
  if (lane < end) {
    const u64 word = deref<u64>(words + lane * sizeof(u64));
    Operand& operand = step.operands[lane];
    const Place place = operand.place = Place(word & kPlaceMask);
    is_link = place == Place::Link;
    if (is_link) {
      Port& port = deref<Port>(word & ~(kPlaceMask | kReceivesAgain));
      const Port before = operand.port = port;
      port.finished = operand.slot.message = next_message(before);
      operand.receives_again = word & kReceivesAgain;
    } else {
      const Slices slices = operand.slices = locate(job, place, u32(word >> 32), code.count, pass);
      is_aligned = slices.first % kPackBytes == 0, is_regular = slices.is_regular();
    }
  }
  const u32 links = __ballot_sync(kAllLanes, is_link);
  is_aligned = __all_sync(kAllLanes, is_aligned), is_regular = __all_sync(kAllLanes, is_regular);
  if (lane != 0) return;

  const u64 left = job.chunk_bytes - pass * job.slice_bytes;
  const Extent extent = step.extent = {code.count, u32(min(u64(job.slice_bytes), left))};
  const u32 packs = step.packs = code.sources == 0 ? 0 : extent.packs();
  const u32 half = (packs + 2 * kCopyPacks - 1) / (2 * kCopyPacks) * kCopyPacks;
  const bool has_parts = job.protocol == Protocol::Simple && links != 0;
  step.part_packs = has_parts ? min(max(half, kLeastPartPacks), kMostPartPacks) : packs;

  const Loop loop = is_regular ? loop_for(job, code, extent.slice_bytes, links, is_aligned) : Loop::None;
  const u32 whole = extent.count * (extent.slice_bytes / kPackBytes);
  const u32 ragged = job.protocol == Protocol::LL128 ? whole % LL128::kTilePacks
                     : loop == Loop::Copy            ? whole % kCopyPacks
                                                     : whole % Simple::kTilePacks;
  step.loop = loop, step.loop_packs = loop == Loop::None ? 0 : whole - ragged;

  step.is_aligned = is_aligned;
  step.sources = code.sources, step.end = end, step.pass = pass, step.index = index;
  step.waits = code.waits, step.weight_rows = code.weight_rows, step.is_awaited = code.awaited;
  step.is_last = index + 1 == steps && left <= job.slice_bytes;
  const Address wait_codes = step.wait_codes = words + end * sizeof(u64);
  const Address weights = step.weights = wait_codes + code.waits * sizeof(WaitCode);
  step.next = weights + (code.weight_rows * (code.sources + 1) + 1) / 2 * sizeof(u64);
}

}  // namespace oxccl
