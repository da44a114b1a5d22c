// Ending the program when a call fails.
#pragma once

#include <nccl.h>

#include <cstdio>
#include <cstdlib>
#include <string>

// Skips exit handlers, which could wait for a kernel that waits for this rank.
[[noreturn]] inline void fail(const std::string& cause) {
  std::fflush(stdout);
  std::fprintf(stderr, "error: %s\n", cause.c_str());
  std::_Exit(EXIT_FAILURE);
}

inline void check(cudaError_t result, const char* call) {
  if (result != cudaSuccess) fail(std::string(call) + ": " + cudaGetErrorString(result));
}

inline void check(ncclResult_t result, const char* call) {
  if (result == ncclSuccess) return;
  fail(std::string(call) + ": " + ncclGetErrorString(result) + ": " + ncclGetLastError(nullptr));
}

#define CHECK(call) ::check(call, #call)
