// Steps and zero-copy jobs whose partial results need an Accumulator.
//
// Those of a whole tile would not fit the registers, so a thread works on two packs at a time. Of
// fp8 it takes one, and gives each half to an accumulator.
#pragma once

#include "accumulator.cuh"
#include "decode.cuh"
#include "peers.cuh"

namespace oxccl {

constexpr u32 kHalfUnroll = kUnroll / 2;
using HalfPacks = Pack[kHalfUnroll];
using Accumulators = Accumulator<kPackBytes / 2>[kHalfUnroll];
static_assert(kHalfUnroll == 2);

OXCCL_INLINE bool is_fp8(const Job& job) { return job.type >= DataType::F8E4M3; }

OXCCL_INLINE void split(Pack pack, HalfPacks& halves) {
  halves[0] = pack, halves[1] = {pack.z, pack.w};
}

OXCCL_INLINE Pack joined(const HalfPacks& halves) {
  return {halves[0].x, halves[0].y, halves[1].x, halves[1].y};
}

// Calls `take` with the number and the packs of each source. `fetch` gets two sources at a time, so
// that their loads overlap, and ends it all by returning false.
template <typename Fetch, typename Take>
OXCCL_INLINE bool for_each_source(u32 first, const u32& end, Fetch fetch, Take take) {
  HalfPacks next = {};
#pragma unroll 1
  for (u32 source = first; source < end; ++source) {
    HalfPacks data = {next[0], next[1]};
    if ((source - first) % 2 == 0) {
      if (!fetch(source, data) || (source + 1 < end && !fetch(source + 1, next))) return false;
    }
    take(source, data);
  }
  return true;
}

// The compiler drops the work on the packs that are not used.
OXCCL_INLINE void premultiply(const Job& job, u64 scalar, HalfPacks& data) {
  Packs all = {data[0], data[1]};
  premultiply(job, scalar, all);
  data[0] = all[0], data[1] = all[1];
}

// Does as move_any, for a step with several sources.
OXCCL_INLINE bool move_wide(const Track& track, const Job& job, const Step& step, PackSpan span) {
  // All this is read from shared memory at each use, since no register is free to hold it.
  const Operand* operands = step.operands;
  const u32& packs = step.packs;
  const u32 &sources = step.sources, &end = step.end;
  const auto is_wide = [&](u32 operand) {
    return job.partials == Partials::WideInScratch && operands[operand].place == Place::Scratch;
  };
  const auto pauses = [&] { return sources < end && is_wide(sources); };
  const auto tile_packs = [&] {
    return with_wire<kHalfUnroll>(job.protocol, [](auto wire) { return decltype(wire)::kTilePacks; });
  };
  // Only under Simple does a span start anywhere but at zero.
  const u32 first = span.first / SimpleOf<kHalfUnroll>::kTilePacks;
#pragma unroll 1
  for (u32 index = first + thread() / kWarp; index * tile_packs() < span.end;
       index += mover_threads() / kWarp) {
    const auto pack_index = [&](u32 i) {
      return with_wire<kHalfUnroll>(job.protocol, [&](auto wire) { return wire.pack_index(index, i); });
    };
    const Tile<SimpleOf<kHalfUnroll>> tile(pack_index, step.extent);
    const auto fetch = [&](u32 source, HalfPacks& data) OXCCL_INLINE_LAMBDA {
      const Operand& from = operands[source];
      if (from.place != Place::Link) return tile.read(from.slices, data), true;
      return with_wire<kHalfUnroll>(job.protocol, [&](auto wire) OXCCL_INLINE_LAMBDA {
        return wire.receive(track, from.slot, index, packs, data);
      });
    };
    HalfPacks result = {};
#pragma unroll 1
    for (u32 sweep = 0; sweep <= is_fp8(job); ++sweep) {
      // Whether an accumulator works on the second pack.
      const auto is_second = [&](u32 i) { return is_fp8(job) ? sweep : i; };
      const auto weight = [&](u32 i, u32 operand) {
        return step.weight(is_second(i) ? tile.slice(1) : tile.slice(0), operand);
      };
      const auto in_scratch = [&](u32 operand, auto visit) {
#pragma unroll
        for (u32 i = 0; i < kHalfUnroll; ++i) {
          const u32 offset = is_second(i) ? tile.offset(1) : tile.offset(0);
          const u32 skipped = is_fp8(job) ? 2 * i * job.slice_bytes : 0;
          if (offset < tile.slice_bytes()) visit(i, operands[operand].slices.first + skipped + offset);
        }
      };
      Accumulators partials;
      if (is_wide(0)) {
        in_scratch(0, [&](u32 i, Address at) { partials[i].resume(job, at, weight(i, 0)); });
      }
      const auto take = [&](u32 source, HalfPacks& data) OXCCL_INLINE_LAMBDA {
        if (operands[source].place == Place::Input) premultiply(job, job.scalar, data);
        if (is_fp8(job)) split(sweep ? data[1] : data[0], data);
#pragma unroll
        for (u32 i = 0; i < kHalfUnroll; ++i) {
          if (source == 0) {
            partials[i].begin(job, data[i], weight(i, source));
          } else {
            partials[i].include(job, data[i], weight(i, source));
          }
        }
      };
      if (!for_each_source(is_wide(0), sources, fetch, take)) return false;
      if (pauses()) {
        in_scratch(sources, [&](u32 i, Address at) { partials[i].pause(job, at); });
        continue;
      }
      HalfPacks found;
#pragma unroll
      for (u32 i = 0; i < kHalfUnroll; ++i) {
        found[i] = partials[i].conclude(job, weight(i, sources).is_mean);
      }
      if (is_fp8(job)) found[0] = found[1] = joined(found);
      if (sweep == 0) result[0] = found[0];
      if (sweep == is_fp8(job)) {
        result[1] = found[1];
        break;
      }
    }
#pragma unroll 1
    for (u32 i = sources; i < end && !pauses(); ++i) {
      const Operand& to = operands[i];
      if (to.place == Place::Link) {
        with_wire<kHalfUnroll>(job.protocol, [&](auto wire) { wire.send(to.slot, index, packs, result); });
      } else {
        tile.write(to.slices, result);
      }
    }
  }
  return true;
}

// Reduces `bytes`, at most a tile, of all ranks' inputs into `output`. `input` gives where those of
// a rank lie, and `scalar` its factor. This is a zero-copy job's counterpart of move_wide.
template <typename Input, typename Scalar>
OXCCL_INLINE void reduce_wide(const Job& job, u32 ranks, u64 order, Input input, Scalar scalar,
                              Address output, u32 bytes) {
  using Wire = SimpleOf<kHalfUnroll>;
  const Extent extent = {1, bytes};
  const auto rank = [&](u32 source) { return rank_at(order >> source * kOrderBits, 0); };
#pragma unroll 1
  for (u32 row = 0; row * kWarp < extent.packs(); row += is_fp8(job) ? 1 : kHalfUnroll) {
    const auto pack_index = [&](u32 i) {
      return i > 0 && is_fp8(job) ? kNoPack : Wire::pack_index(0, row + i);
    };
    const Tile<Wire> tile(pack_index, extent);
    const auto fetch = [&](u32 source, HalfPacks& data) OXCCL_INLINE_LAMBDA {
      return tile.read(Slices::one(input(rank(source))), data), true;
    };
    Accumulators partials;
    for_each_source(0, ranks, fetch, [&](u32 source, HalfPacks& data) OXCCL_INLINE_LAMBDA {
      premultiply(job, scalar(rank(source)), data);
      if (is_fp8(job)) split(data[0], data);
      const bool is_last = source + 1 == ranks;
      const bool ends_step = is_last || job.partials == Partials::Rounded;
#pragma unroll
      for (u32 i = 0; i < kHalfUnroll; ++i) {
        if (source > 0) {
          partials[i].include(job, data[i], one_rank());
          if (!ends_step) continue;
          data[i] = partials[i].conclude(job, is_last);
        }
        if (!is_last) partials[i].begin(job, data[i], {u16(source + 1), false});
      }
      if (is_fp8(job)) data[0] = joined(data);
      if (is_last) tile.write(Slices::one(output), data);
    });
  }
}

}  // namespace oxccl
