/* An ordinary NCCL program: one thread sums a vector over all the GPUs of a machine.
 *
 *   cc allreduce.c $(pkg-config --cflags --libs nccl) \
 *      -I$CUDA_HOME/include -L$CUDA_HOME/lib64 -lcudart -o allreduce
 *   ./allreduce                       # or, without GPUs: gpusim --gpus 4 -- ./allreduce
 */
#include <cuda_runtime.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_GPUS = 16, COUNT = 10000 };

static void checkCuda(cudaError_t result) {
  if (result == cudaSuccess) return;
  fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(result));
  exit(EXIT_FAILURE);
}

static void checkNccl(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "NCCL: %s: %s\n", ncclGetErrorString(result), ncclGetLastError(NULL));
  exit(EXIT_FAILURE);
}

int main(void) {
  static float values[COUNT];
  void* buffers[MAX_GPUS];
  cudaStream_t streams[MAX_GPUS];
  ncclComm_t comms[MAX_GPUS];

  int gpus;
  checkCuda(cudaGetDeviceCount(&gpus));
  if (gpus > MAX_GPUS) gpus = MAX_GPUS;
  checkNccl(ncclCommInitAll(comms, gpus, NULL));

  for (int gpu = 0; gpu < gpus; gpu++) {
    for (int i = 0; i < COUNT; i++) values[i] = (float)(i + gpu);
    checkCuda(cudaSetDevice(gpu));
    checkCuda(cudaStreamCreate(&streams[gpu]));
    checkCuda(cudaMalloc(&buffers[gpu], sizeof values));
    checkCuda(cudaMemcpy(buffers[gpu], values, sizeof values, cudaMemcpyHostToDevice));
  }

  /* One thread makes the calls of several ranks, so they go in a group. */
  checkNccl(ncclGroupStart());
  for (int gpu = 0; gpu < gpus; gpu++) {
    checkNccl(ncclAllReduce(buffers[gpu], buffers[gpu], COUNT, ncclFloat, ncclSum, comms[gpu],
                            streams[gpu]));
  }
  checkNccl(ncclGroupEnd());

  int wrong = 0;
  for (int gpu = 0; gpu < gpus; gpu++) {
    checkCuda(cudaSetDevice(gpu));
    checkCuda(cudaStreamSynchronize(streams[gpu]));
    checkCuda(cudaMemcpy(values, buffers[gpu], sizeof values, cudaMemcpyDeviceToHost));
    for (int i = 0; i < COUNT; i++) wrong += values[i] != (float)(gpus * i + gpus * (gpus - 1) / 2);
  }

  for (int gpu = 0; gpu < gpus; gpu++) {
    checkNccl(ncclCommDestroy(comms[gpu]));
    checkCuda(cudaSetDevice(gpu));
    checkCuda(cudaFree(buffers[gpu]));
    checkCuda(cudaStreamDestroy(streams[gpu]));
  }
  if (wrong > 0) {
    printf("%d GPUs: %d sums are wrong\n", gpus, wrong);
    return EXIT_FAILURE;
  }
  printf("%d GPUs: all sums are right\n", gpus);
  return EXIT_SUCCESS;
}
