// What a step's first warp finds out for the others.
#pragma once

#include "tile.cuh"

namespace oxccl {

// An operand of the current step, in shared memory.
struct Operand {
  Place place;
  u32 slot_bytes;
  Address port;
  union {
    Slices slices;
    Slot slot;
  };
};

}  // namespace oxccl
