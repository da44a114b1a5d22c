// What each program of nccl-tests calls, and where each part of its output comes from.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

// One rank's call. Its buffers consist of segments of `count` elements.
struct Call {
  char* send;
  char* recv;
  size_t count;
  size_t elementBytes;
  ncclDataType_t type;
  ncclRedOp_t op;
  int root, rank, ranks;
  ncclComm_t comm;
  cudaStream_t stream;

  size_t segmentBytes() const { return count * elementBytes; }
};

// Of one segment of an output.
struct Origin {
  // The rank whose input it is, or none for the reduction of all.
  std::optional<int> rank;
  // Which segment of that input.
  int segment;
  // The elements after these must stay as they were.
  size_t count;
};

struct Program {
  enum Trait {
    kWideInput = 1,   // a segment for each rank, and not just one
    kWideOutput = 2,  // likewise
    kReduces = 4,
    kRooted = 8,
    kRootReceives = 16,  // and no other rank does
    kNoInPlaceResult = 32,
  };

  std::string_view name;
  int traits;
  void (*issue)(const Call& call);
  Origin (*origin)(const Call& call, int segment);
  // From the algorithm's bandwidth to that of the busiest link.
  double (*busFactor)(double ranks);

  bool has(Trait trait) const { return (traits & trait) != 0; }
};

extern const std::vector<Program> kPrograms;
