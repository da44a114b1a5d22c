#include "ranks.h"

#include <thread>

#include "check.h"

// NCCL has these from 2.27 on.
#pragma weak ncclCommWindowRegister
#pragma weak ncclCommWindowDeregister

namespace {

void addBuffers(Rank& rank, const Options& options) {
  size_t bytes = options.maxBytes + options.misalignment * sizeof(double);
  CHECK(cudaSetDevice(rank.device));
  for (int at : {0, 1}) {
    CHECK(ncclMemAlloc(&rank.buffers[at], bytes));
    if (options.registration == Options::kLocal) {
      CHECK(ncclCommRegister(rank.comm, rank.buffers[at], bytes, &rank.handles[at]));
    } else if (options.registration == Options::kWindow) {
      if (!ncclCommWindowRegister) fail("this library has no windows");
      CHECK(ncclCommWindowRegister(rank.comm, rank.buffers[at], bytes, &rank.windows[at],
                                   NCCL_WIN_COLL_SYMMETRIC));
    }
  }
}

}  // namespace

std::vector<Rank> createRanks(const Options& options) {
  int devices;
  ncclUniqueId id;
  CHECK(cudaGetDeviceCount(&devices));
  CHECK(ncclGetUniqueId(&id));
  std::vector<Rank> ranks;
  for (int index = 0; index < options.ranks(); index++) {
    Rank& rank = ranks.emplace_back(Rank{index, index % devices});
    CHECK(cudaSetDevice(rank.device));
    CHECK(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking));
  }

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.nvlinkCentricSched = 1;
  CHECK(ncclGroupStart());
  for (Rank& rank : ranks) {
    CHECK(cudaSetDevice(rank.device));
    CHECK(ncclCommInitRankConfig(&rank.comm, options.ranks(), id, rank.index, &config));
  }
  CHECK(ncclGroupEnd());

  CHECK(ncclGroupStart());
  for (Rank& rank : ranks) addBuffers(rank, options);
  CHECK(ncclGroupEnd());
  return ranks;
}

void destroyRanks(std::span<Rank> ranks, const Options& options) {
  for (Rank& rank : ranks) {
    for (int at : {0, 1}) {
      if (options.registration == Options::kLocal) {
        CHECK(ncclCommDeregister(rank.comm, rank.handles[at]));
      } else if (options.registration == Options::kWindow) {
        CHECK(ncclCommWindowDeregister(rank.comm, rank.windows[at]));
      }
      CHECK(ncclMemFree(rank.buffers[at]));
    }
  }
  for (Rank& rank : ranks) CHECK(ncclCommDestroy(rank.comm));
}

void await(std::span<const Rank> ranks) {
  for (const Rank& rank : ranks) {
    cudaError_t streamState;
    while ((streamState = cudaStreamQuery(rank.stream)) == cudaErrorNotReady) {
      ncclResult_t communicatorState;
      CHECK(ncclCommGetAsyncError(rank.comm, &communicatorState));
      CHECK(communicatorState);
      std::this_thread::yield();
    }
    CHECK(streamState);
  }
}
