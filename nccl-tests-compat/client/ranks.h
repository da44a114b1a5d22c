// The ranks of the process, set up and ended from one thread as nccl-tests does it.
#pragma once

#include <span>
#include <vector>

#include "options.h"

struct Rank {
  int index;
  int device;
  cudaStream_t stream = nullptr;
  ncclComm_t comm = nullptr;
  // For sending and for receiving. A call in place uses only the second.
  void* buffers[2] = {};
  void* handles[2] = {};
  ncclWindow_t windows[2] = {};
};

// Ranks take the GPUs in turn, so unlike in nccl-tests there may be more ranks than GPUs.
std::vector<Rank> createRanks(const Options& options);

void destroyRanks(std::span<Rank> ranks, const Options& options);

// Waits for their streams, and fails if a communicator does.
void await(std::span<const Rank> ranks);
