// A program made of named cases: `PROGRAM NAME` runs one, and exits with 0 if it passes.
#pragma once
#include <cuda.h>
#include <cuda_runtime.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK_EQ(actual, expected) check_equal((long long)(actual), (long long)(expected), #actual, __LINE__)
#define CHECK(condition) CHECK_EQ(!!(condition), 1)
#define OK(call) CHECK_EQ(call, 0)

inline void check_equal(long long actual, long long expected, const char* what, int line) {
  if (actual == expected) return;
  fprintf(stderr, "line %d: %s is %lld (%#llx), not %lld (%#llx)\n", line, what, actual, actual, expected, expected);
  exit(1);
}

struct Case {
  static inline Case* first;
  const char* name;
  void (*run)();
  Case* next;
  Case(const char* name, void (*run)()) : name(name), run(run), next(first) { first = this; }
};

#define CASE(name)                                \
  static void case_##name();                      \
  static Case register_##name(#name, case_##name); \
  static void case_##name()

template <class T>
T* on_device(size_t count) {
  T* memory;
  OK(cudaMalloc(&memory, count * sizeof(T)));
  return memory;
}

template <class T>
T* pinned(size_t count) {
  T* memory;
  OK(cudaMallocHost(&memory, count * sizeof(T)));
  return (T*)memset(memory, 0, count * sizeof(T));
}

template <class T>
T fetch(const T* device) {
  T value;
  OK(cudaMemcpy(&value, device, sizeof value, cudaMemcpyDeviceToHost));
  return value;
}

// Two processes with a socket between them. Must be made before CUDA is initialised.
struct Pair {
  int rank, socket;

  Pair() {
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    rank = fork() == 0;
    socket = ends[rank];
    close(ends[!rank]);
  }

  ~Pair() {
    if (rank == 1) exit(0);
    int status;
    CHECK(wait(&status) > 0);
    OK(status);
  }

  template <class T>
  T swap(T value) {
    CHECK_EQ(write(socket, &value, sizeof value), sizeof value);
    CHECK_EQ(recv(socket, &value, sizeof value, MSG_WAITALL), sizeof value);
    return value;
  }

  void meet() { swap('.'); }

  // The other process's allocation, given ours.
  template <class T>
  T* share(T* ours) {
    cudaIpcMemHandle_t handle;
    OK(cudaIpcGetMemHandle(&handle, ours));
    void* theirs;
    OK(cudaIpcOpenMemHandle(&theirs, swap(handle), cudaIpcMemLazyEnablePeerAccess));
    return (T*)theirs;
  }
};

int main(int argc, char** argv) {
  alarm(120);
  for (Case* candidate = Case::first; candidate && argc == 2; candidate = candidate->next) {
    if (strcmp(candidate->name, argv[1]) == 0) return candidate->run(), 0;
  }
  fprintf(stderr, "no such case\n");
  return 2;
}
