// Reading the description of a launch.
#pragma once

#include "sync.cuh"

namespace oxccl {

template <typename T>
constexpr u32 kWordsOf = sizeof(T) / sizeof(u64);

// The `index`th T of the array that starts at word `offset`.
template <typename T>
OXCCL_INLINE T read(const Work& work, u32 offset, u32 index) {
  u64 words[kWordsOf<T>];
  const u32 first = offset + index * kWordsOf<T>;
  // The two kinds of load stay apart, since a pointer to either would move `work` to the stack.
  if (work.spilled != 0) {
#pragma unroll
    for (u32 i = 0; i < kWordsOf<T>; ++i) {
      words[i] = load_relaxed_sys(work.spilled + (first + i) * sizeof(u64));
    }
  } else {
#pragma unroll
    for (u32 i = 0; i < kWordsOf<T>; ++i) words[i] = work.words[first + i];
  }
  T value;
  memcpy(&value, words, sizeof value);
  return value;
}

}  // namespace oxccl
