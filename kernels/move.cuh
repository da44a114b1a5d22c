// Moves the data of a decoded step.
//
// Where all operands are aligned, whole tiles take a loop that issues the loads of two sources before it
// uses any. One loop that tests every pack takes what is left.
#pragma once

#include "arithmetic.cuh"
#include "decode.cuh"
#include "wide.cuh"

namespace oxccl {

// Calls `visit` with a function that adds packs of a common sum's type.
template <typename Visit>
OXCCL_INLINE void with_sum(DataType type, Visit visit) {
  const auto sum_of = [](auto element) {
    return [](Packs& into, const Packs& other) OXCCL_INLINE_LAMBDA {
      apply_to_packs<decltype(element), Operator::Sum>(into, other);
    };
  };
  if (type == DataType::F32) return visit(sum_of(Float()));
  if (type == DataType::Bf16) return visit(sum_of(Halves<__nv_bfloat162>()));
  visit(sum_of(Halves<__half2>()));
}

// Adds two sources under Simple. The second destination may be zero.
OXCCL_INLINE void sum_tiles(DataType type, PackSpan span, Address first, Address second, Address to,
                            Address also) {
  with_sum(type, [&](auto add) OXCCL_INLINE_LAMBDA {
    for_each_offset<Simple::kTilePacks>(span, [&](u64 offset) OXCCL_INLINE_LAMBDA {
      Packs sum, other;
      load_rows(first + offset, sum), load_rows(second + offset, other);
      add(sum, other);
      store_rows(to + offset, sum);
      if (also != 0) store_rows(also + offset, sum);
    });
  });
}

// Takes in the packs of the step's source with this number.
OXCCL_INLINE void include(const Job& job, const Step& step, u32 source, Packs& data, Packs& result) {
  if (job.scale != Scale::None && step.operands[source].place == Place::Input) scale(job, data);
  if (source > 0) return reduce(job, result, data);
#pragma unroll
  for (u32 i = 0; i < kUnroll; ++i) result[i] = data[i];
}

// Runs any step under Simple in which no tile spans two slices.
OXCCL_INLINE void reduce_tiles(const Job& job, const Step& step, PackSpan span) {
  for_each_offset<Simple::kTilePacks>(span, [&](u64 offset) OXCCL_INLINE_LAMBDA {
    const u32 slice = step.extent.count == 1 ? 0 : u32(offset) / step.extent.slice_bytes;
    const auto address = [&](u32 index) {
      const Operand& operand = step.operands[index];
      const u64 between = operand.slices.stride - step.extent.slice_bytes;
      return operand.address + offset + (operand.place == Place::Link ? 0 : slice) * between;
    };
    Packs result = {}, next = {};
#pragma unroll 1
    for (u32 source = 0; source < step.sources; ++source) {
      Packs data = {next[0], next[1], next[2], next[3]};
      if (source % 2 == 0) {
        // An odd source out is loaded twice, which costs less than a branch between the loads.
        const Address second = address(min(source + 1, step.sources - 1));
        load_rows(address(source), data), load_rows(second, next);
      }
      include(job, step, source, data, result);
    }
#pragma unroll 1
    for (u32 i = step.sources; i < step.end; ++i) store_rows(address(i), result);
  });
}

// Visits the lane's packs of a whole tile in a buffer. A lane with no pack in a row is given its first
// again if it `loads`, which spares a branch.
template <typename Wire, bool loads, typename Visit>
OXCCL_INLINE void for_each_pack(Address buffer, u32 tile, Visit visit) {
  const Address first = buffer + tile * (Wire::kTilePacks * kPackBytes);
#pragma unroll
  for (u32 i = 0; i < kUnroll; ++i) {
    const u32 pack = Wire::pack_index(0, i);
    if (loads || pack != kNoPack) visit(i, first + (pack == kNoPack ? 0 : pack) * kPackBytes);
  }
}

// Copies one source under LL or LL128, or adds a message and a buffer. The buffer's loads are in flight
// while the message is polled.
template <typename Wire>
OXCCL_INLINE bool move_flagged(const Track& track, const Job& job, const Step& step, PackSpan span) {
  const u32 sources = step.sources, end = step.end;
  const bool starts_with_link = step.operands[0].place == Place::Link;
  const Address buffer = step.operands[starts_with_link].address;
  const Slot slot = step.operands[!starts_with_link].slot;
  const auto move_tile = [&](u32 tile) OXCCL_INLINE_LAMBDA {
    const auto read = [&](Packs& data) OXCCL_INLINE_LAMBDA {
      for_each_pack<Wire, true>(buffer, tile, [&](u32 i, Address at) { data[i] = load(at); });
    };
    Packs result;
    if (sources == 2) {
      Packs own;
      read(own);
      if (!Wire::receive(track, slot, tile, AllPacks(), result)) return false;
      // Two terms give the same bits in either order.
      with_sum(job.type, [&](auto add) OXCCL_INLINE_LAMBDA { add(result, own); });
    } else if (!starts_with_link) {
      read(result);
    } else if (!Wire::receive(track, slot, tile, AllPacks(), result)) {
      return false;
    }
#pragma unroll 1
    for (const Operand* to = step.operands + sources; to != step.operands + end; ++to) {
      if (to->place == Place::Link) {
        Wire::send(to->slot, tile, AllPacks(), result);
      } else {
        for_each_pack<Wire, false>(to->address, tile, [&](u32 i, Address at) { store(at, result[i]); });
      }
    }
    return true;
  };
  // These protocols' steps have only one part.
  return for_each_tile<Wire>(span.end, move_tile, span.threads);
}

// Moves packs of any length and alignment.
OXCCL_INLINE bool move_any(const Track& track, const Job& job, const Step& step, PackSpan span) {
  const auto on_wire = [&](auto visit) OXCCL_INLINE_LAMBDA {
    return with_wire<kUnroll>(job.protocol, visit);
  };
  const u32 tile_packs = on_wire([](auto wire) { return decltype(wire)::kTilePacks; });
#pragma unroll 1
  for (u32 index = span.first / tile_packs + thread() / kWarp; index * tile_packs < span.end;
       index += mover_threads() / kWarp) {
    const auto pack_index = [&](u32 i) {
      return job.protocol == Protocol::LL128 ? LL128::pack_index(index, i) : LL::pack_index(index, i);
    };
    const Tile<Simple> tile(pack_index, step.extent);
    Packs result = {};
#pragma unroll 1
    for (u32 i = 0; i < step.sources; ++i) {
      const Operand& from = step.operands[i];
      Packs data = {};
      const auto receive = [&](auto wire) OXCCL_INLINE_LAMBDA {
        return wire.receive(track, from.slot, index, step.packs, data);
      };
      if (from.place != Place::Link) {
        tile.read(from.slices, data);
      } else if (!on_wire(receive)) {
        return false;
      }
      include(job, step, i, data, result);
    }
#pragma unroll 1
    for (u32 i = step.sources; i < step.end; ++i) {
      const Operand& to = step.operands[i];
      if (to.place == Place::Link) {
        on_wire([&](auto wire) OXCCL_INLINE_LAMBDA { wire.send(to.slot, index, step.packs, result); });
      } else {
        tile.write(to.slices, result);
      }
    }
  }
  return true;
}

OXCCL_INLINE bool move_whole_tiles(const Track& track, const Job& job, const Step& step,
                                   PackSpan span) {
  const auto address = [&](u32 index) { return step.operands[index].address; };
  const auto optional = [&](u32 index) { return index < step.end ? address(index) : 0; };
  const Loop loop = step.loop;
  if (loop == Loop::Copy) {
    copy_tiles(span, address(0), address(1), optional(2));
  } else if (loop == Loop::Sum) {
    sum_tiles(job.type, span, address(0), address(1), address(2), optional(3));
  } else if (loop == Loop::Reduce) {
    reduce_tiles(job, step, span);
  } else if (job.protocol == Protocol::LL) {
    return move_flagged<LL>(track, job, step, span);
  } else {
    return move_flagged<LL128>(track, job, step, span);
  }
  return true;
}

// All of the span's threads call this. It gives false, in some of them, if the rank was halted.
OXCCL_INLINE bool move(const Track& track, const Job& job, const Step& step, PackSpan span) {
  if (job.protocol == Protocol::LL) {
#pragma unroll 1
    for (u32 i = step.sources; i < step.end; ++i) {
      const Operand& to = step.operands[i];
      if (to.place == Place::Link) LL::seal(to.slot, step.packs, to.port.slot_bytes, span.threads);
    }
  }
  const u32 rest = min(span.end, step.loop_packs);
  if (span.first < rest) {
    if (!move_whole_tiles(track, job, step, {span.first, rest, span.threads})) return false;
    span.first = rest;
  }
  if (span.first == span.end) return true;
  if (step.sources >= job.accumulates_from) return move_wide(track, job, step, span);
  return move_any(track, job, step, span);
}

}  // namespace oxccl
