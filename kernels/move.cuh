// Moves the data of a decoded step.
//
// Whole tiles take a loop that, where all operands are aligned, issues the loads of two sources before it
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

// These move a lane's packs in a buffer of any alignment. `address` gives where each lies.
template <typename AddressOf>
OXCCL_INLINE void read_packs(Address buffer, AddressOf address, Packs& data) {
  const auto each = [&](auto read) OXCCL_INLINE_LAMBDA {
#pragma unroll
    for (u32 i = 0; i < kUnroll; ++i) data[i] = read(address(i));
  };
  if (buffer % kPackBytes == 0) return each([](Address at) { return load(at); });
  with_skew(buffer, [&](u32 skew) OXCCL_INLINE_LAMBDA {
    each([&](Address at) { return load_misaligned(at, skew); });
  });
}

template <typename AddressOf>
OXCCL_INLINE void write_packs(Address buffer, AddressOf address, bool has_odd_rows, const Packs& data) {
  const auto each = [&](auto write) OXCCL_INLINE_LAMBDA {
    write(address(0), data[0]), write(address(2), data[2]);
    if (has_odd_rows) write(address(1), data[1]), write(address(3), data[3]);
  };
  if (buffer % kPackBytes == 0) return each([](Address at, Pack pack) { store(at, pack); });
  with_skew(buffer, [&](u32 skew) OXCCL_INLINE_LAMBDA {
    each([&](Address at, Pack pack) { store_misaligned(at, skew, pack); });
  });
}

// Gives a function that says where each of a lane's packs lies in a tile under Simple.
OXCCL_INLINE auto rows_from(Address first) {
  return [=](u32 i) { return first + i * kWarp * kPackBytes; };
}

// Does as copy_tiles or sum_tiles, at any alignment. The second source and destination may be zero.
OXCCL_INLINE void move_misaligned_tiles(DataType type, PackSpan span, Address first, Address second,
                                        Address to, Address also) {
  for_each_offset<Simple::kTilePacks>(span, [&](u64 offset) OXCCL_INLINE_LAMBDA {
    Packs result, other;
    read_packs(first, rows_from(first + offset), result);
    if (second != 0) {
      read_packs(second, rows_from(second + offset), other);
      with_sum(type, [&](auto add) OXCCL_INLINE_LAMBDA { add(result, other); });
    }
    write_packs(to, rows_from(to + offset), true, result);
    if (also != 0) write_packs(also, rows_from(also + offset), true, result);
  });
}

// Takes in the packs of the step's source with this number.
OXCCL_INLINE void include(const Job& job, const Step& step, u32 source, Packs& data, Packs& result) {
  if (job.scale != Scale::None && step.operands[source].place == Place::Input) scale(job, data);
  if (source > 0) return reduce(job, result, data);
#pragma unroll
  for (u32 i = 0; i < kUnroll; ++i) result[i] = data[i];
}

// Visits the warp's tiles under Simple, none of which may span two slices. `visit` gets a function that
// gives the address of the lane's first pack in the operand with some number.
template <typename Visit>
OXCCL_INLINE void for_each_whole_tile(const Step& step, PackSpan span, Visit visit) {
  for_each_offset<Simple::kTilePacks>(span, [&](u64 offset) OXCCL_INLINE_LAMBDA {
    const u32 slice = step.extent.count == 1 ? 0 : u32(offset) / step.extent.slice_bytes;
    visit([&](u32 index) {
      const Operand& operand = step.operands[index];
      const u64 between = operand.slices.stride - step.extent.slice_bytes;
      return operand.address + offset + (operand.place == Place::Link ? 0 : slice) * between;
    });
  });
}

// Loads a source and the next. An odd one out is loaded twice, which costs less than a branch between.
template <typename AddressOf>
OXCCL_INLINE void load_pair(const Step& step, u32 source, AddressOf address, Packs& a, Packs& b) {
  const Address second = address(min(source + 1, step.sources - 1));
  load_rows(address(source), a), load_rows(second, b);
}

// Adds any number of sources of halves in f32, and rounds once, as an Accumulator does.
template <typename Element>
OXCCL_INLINE void accumulate_tiles(const Step& step, PackSpan span) {
  for_each_whole_tile(step, span, [&](auto address) OXCCL_INLINE_LAMBDA {
    typename Element::Lanes sums[kUnroll][4];
    const auto for_each_word = [&](Packs& data, auto visit) OXCCL_INLINE_LAMBDA {
#pragma unroll
      for (u32 i = 0; i < kUnroll; ++i) {
        visit(sums[i][0], data[i].x), visit(sums[i][1], data[i].y);
        visit(sums[i][2], data[i].z), visit(sums[i][3], data[i].w);
      }
    };
    const auto add = [](auto& sum, u32 word) {
      const auto terms = Element::widen(word);
      sum = {plus(sum[0], terms[0]), plus(sum[1], terms[1])};
    };
    // Minus zero changes no sum.
    constexpr u32 kMinusZeros = 0x80008000;
    Packs first, second;
    for_each_word(first, [](auto& sum, u32&) { sum = {-0.0f, -0.0f}; });
#pragma unroll 1
    for (u32 source = 0; source < step.sources; source += 2) {
      load_pair(step, source, address, first, second);
      for_each_word(first, add);
      // The assembler would move the second source's loads behind a branch here.
      const bool has_second = source + 1 < step.sources;
      for_each_word(second, [&](auto& sum, u32 word) { add(sum, has_second ? word : kMinusZeros); });
    }
    for_each_word(first, [](auto& sum, u32& word) { word = Element::narrow(sum, false); });
#pragma unroll 1
    for (u32 i = step.sources; i < step.end; ++i) store_rows(address(i), first);
  });
}

// Runs any step that rounds each result.
OXCCL_INLINE void reduce_tiles(const Job& job, const Step& step, PackSpan span) {
  for_each_whole_tile(step, span, [&](auto address) OXCCL_INLINE_LAMBDA {
    Packs result = {}, next = {};
#pragma unroll 1
    for (u32 source = 0; source < step.sources; ++source) {
      Packs data = {next[0], next[1], next[2], next[3]};
      if (!step.is_aligned) {
        const Address first = address(source);
        read_packs(first, rows_from(first), data);
      } else if (source % 2 == 0) {
        load_pair(step, source, address, data, next);
      }
      include(job, step, source, data, result);
    }
#pragma unroll 1
    for (u32 i = step.sources; i < step.end; ++i) {
      const Address first = address(i);
      write_packs(first, rows_from(first), true, result);
    }
  });
}

// Keeps a copy of an LL128 message and passes it on, as most steps of a ring or a chain do.
OXCCL_INLINE bool relay_lines(const Track& track, PackSpan span, Slot from, Slot onward, Address to) {
  constexpr u32 kLineBytes = kUnroll * LL128::kRowBytes, kBandBytes = LL128::kBandPacks * kPackBytes;
  const u32 own = thread(), warp = own / kWarp, lane = own % kWarp, warps = span.threads / kWarp;
  const Address end = to + span.end * kPackBytes;
  const u64 to_second = (LL128::pack_index(0, 1, lane) - lane) * kPackBytes;
  from.address += warp * kLineBytes, onward.address += warp * kLineBytes;
#pragma unroll 1
  for (to += LL128::pack_index(warp, 0, lane) * kPackBytes; to < end; to += warps * 2 * kBandBytes) {
    Packs data;
    if (!LL128::receive_lines(track, from, 0, AllPacks(), data, lane)) return false;
    LL128::send_lines(onward, 0, AllPacks(), data, lane);
    LL128::to_packs(data, lane);
    store(to, data[0]), store(to + kBandBytes, data[2]);
    if (!LL128::holds_flag(lane)) {
      store(to + to_second, data[1]), store(to + to_second + kBandBytes, data[3]);
    }
    from.address += warps * kLineBytes, onward.address += warps * kLineBytes;
  }
  return true;
}

// Copies one source under LL or LL128, or adds a message and a buffer. The buffer's loads are in flight
// while the message is polled. At most one destination is a buffer, and that is the first or the last.
template <typename Wire>
OXCCL_INLINE bool move_flagged(const Track& track, const Job& job, const Step& step, PackSpan span) {
  // LL128 keeps a tile as its lines, so that passing it on only changes the flags.
  constexpr bool has_lines = Wire::kTilePacks == LL128::kTilePacks;
  const bool starts_with_link = step.operands[0].place == Place::Link, adds = step.sources == 2;
  const Address from = step.operands[starts_with_link].address;
  const Slot slot = step.operands[!starts_with_link].slot;
  const Operand *links = step.operands + step.sources, *end = step.operands + step.end;
  const Address to = links->place != Place::Link    ? links++->address
                     : end[-1].place != Place::Link ? (--end)->address
                                                    : 0;
  if (has_lines && !adds && starts_with_link && to != 0 && links + 1 == end && step.is_aligned) {
    return relay_lines(track, span, slot, links->slot, to);
  }
  const u32 lane = thread() % kWarp;
  const auto own_pack = [&](u32 i) { return has_lines ? LL128::pack_index(0, i, lane) : i * kWarp + lane; };
  const auto move_tile = [&](u32 tile) OXCCL_INLINE_LAMBDA {
    // A lane with no pack in a row is given the tile's first, which spares its loads a branch.
    const auto has_pack = [&](u32 i) { return own_pack(i) != kNoPack; };
    const auto in_buffer = [&](Address buffer, u32 i) {
      const u32 within = has_pack(i) ? own_pack(i) * kPackBytes : 0;
      return buffer + u64(tile) * (Wire::kTilePacks * kPackBytes) + within;
    };
    const auto read = [&](Packs& data) OXCCL_INLINE_LAMBDA {
      read_packs(from, [&](u32 i) { return in_buffer(from, i); }, data);
    };
    const auto receive = [&](Packs& data) OXCCL_INLINE_LAMBDA {
      if constexpr (has_lines) return Wire::receive_lines(track, slot, tile, AllPacks(), data, lane);
      else return Wire::receive(track, slot, tile, AllPacks(), data);
    };
    Packs result;
    if (adds) {
      Packs own;
      read(own);
      if (!receive(result)) return false;
      if constexpr (has_lines) Wire::to_lines(own, lane);
      // Two terms give the same bits in either order.
      with_sum(job.type, [&](auto add) OXCCL_INLINE_LAMBDA { add(result, own); });
    } else if (!starts_with_link) {
      read(result);
      if constexpr (has_lines) Wire::to_lines(result, lane);
    } else if (!receive(result)) {
      return false;
    }
#pragma unroll 1
    for (const Operand* link = links; link != end; ++link) {
      if constexpr (has_lines) Wire::send_lines(link->slot, tile, AllPacks(), result, lane);
      else Wire::send(link->slot, tile, AllPacks(), result);
    }
    if (to == 0) return true;
    if constexpr (has_lines) Wire::to_packs(result, lane);
    write_packs(to, [&](u32 i) { return in_buffer(to, i); }, has_pack(1), result);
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
       index += span.threads / kWarp) {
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
  } else if (loop == Loop::Misaligned) {
    const u32 sources = step.sources;
    move_misaligned_tiles(job.type, span, address(0), sources == 2 ? address(1) : 0, address(sources),
                          optional(sources + 1));
  } else if (loop == Loop::Reduce) {
    reduce_tiles(job, step, span);
  } else if (loop == Loop::Accumulate && job.type == DataType::Bf16) {
    accumulate_tiles<Halves<__nv_bfloat162>>(step, span);
  } else if (loop == Loop::Accumulate) {
    accumulate_tiles<Halves<__half2>>(step, span);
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
