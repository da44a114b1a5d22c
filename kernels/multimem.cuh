// Accesses to multicast addresses, which the NVLink switch makes on the memory of all ranks.
//
// Before sm_90 these do nothing, so the proof at init fails and no job uses them. They are relaxed, and
// barriers order them. As in NCCL, a release and an acquire of system scope are trusted to order a
// multicast address with the ordinary address of the same memory, for which PTX wants a proxy fence.
#pragma once

#include "pack.cuh"

namespace oxccl {

#if __CUDA_ARCH__ >= 900
// This leaves the pack as it is unless it is wanted. A branch could make earlier loads be waited for.
#define OXCCL_LOAD_SUM(type)                                                               \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; "                                    \
               "@p multimem.ld_reduce.relaxed.sys.global.add" type " {%0, %1, %2, %3}, [%4]; }" \
               : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w)                    \
               : "l"(address), "r"(u32(is_wanted))                                         \
               : "memory")
#else
#define OXCCL_LOAD_SUM(type)
#endif

template <DataType type>
OXCCL_INLINE void load_sum_if(bool is_wanted, Address address, Pack& pack) {
  if constexpr (type == DataType::F32) OXCCL_LOAD_SUM(".v4.f32");
  if constexpr (type == DataType::F16) OXCCL_LOAD_SUM(".acc::f32.v4.f16x2");
  if constexpr (type == DataType::Bf16) OXCCL_LOAD_SUM(".acc::f32.v4.bf16x2");
}

#undef OXCCL_LOAD_SUM

// The type only names the width: the bits arrive as they are.
OXCCL_INLINE void store_to_all(Address address, Pack pack) {
#if __CUDA_ARCH__ >= 900
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(address), "r"(pack.x), "r"(pack.y), "r"(pack.z), "r"(pack.w)
               : "memory");
#endif
}

// One warp sums a row of each type that jobs sum, and stores the rows on all ranks.
OXCCL_INLINE void prove_switch(const SwitchProof& proof) {
  Pack rows[kProofRows] = {};
  const auto at = [](u32 row) { return (row * kWarp + threadIdx.x) * kPackBytes; };
  load_sum_if<DataType::F32>(true, proof.inputs + at(0), rows[0]);
  load_sum_if<DataType::F16>(true, proof.inputs + at(1), rows[1]);
  load_sum_if<DataType::Bf16>(true, proof.inputs + at(2), rows[2]);
#pragma unroll
  for (u32 row = 0; row < kProofRows; ++row) store_to_all(proof.results + at(row), rows[row]);
}

}  // namespace oxccl
