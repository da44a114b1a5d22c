// Work in stream order besides kernels and single copies: pools, memory operations and batches.
#include "harness.cuh"

__global__ void hold(volatile int* gate) {
  while (!*gate) {}
}

__global__ void set(int* where, int value) { *where = value; }

static cudaStream_t new_stream() {
  cudaStream_t stream;
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

// The engine takes work in order, so all that can run has had its chance when this returns.
static void settle() {
  cudaStream_t bystander = new_stream();
  for (int turn = 0; turn < 4; turn++) {
    set<<<1, 1, 0, bystander>>>(pinned<int>(1), 1);
    OK(cudaStreamSynchronize(bystander));
  }
}

static int* from_a_pool(cudaStream_t stream) {
  cudaMemPoolProps properties = {};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, 0};
  cudaMemPool_t pool;
  uint64_t threshold = ~0ull;
  int* word;
  OK(cudaMemPoolCreate(&pool, &properties));
  OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
  OK(cudaMallocFromPoolAsync((void**)&word, sizeof *word, pool, stream));
  OK(cudaMemPoolDestroy(pool));
  return word;
}

// A real pool may keep freed memory mapped.
SIMULATOR_CASE(pooled_memory_is_freed_in_stream_order) {
  cudaStream_t stream = new_stream();
  int *word = from_a_pool(stream), *host = pinned<int>(2);
  hold<<<1, 1, 0, stream>>>(host);
  set<<<1, 1, 0, stream>>>(word, 7);
  OK(cudaMemcpyAsync(host + 1, word, 4, cudaMemcpyDefault, stream));
  OK(cudaFreeAsync(word, stream));
  settle();
  host[0] = 1;
  OK(cudaStreamSynchronize(stream));
  CHECK_EQ(host[1], 7);
  set<<<1, 1, 0, stream>>>(word, 8);
  CHECK_EQ(cudaStreamSynchronize(stream), cudaErrorIllegalAddress);
}

CASE(peer_access_and_ipc_do_not_reach_a_pool) {
  int* word = from_a_pool(0);
  cudaIpcMemHandle_t handle;
  CHECK_EQ(cudaIpcGetMemHandle(&handle, word), cudaErrorInvalidValue);
  OK(cudaDeviceSynchronize());
  OK(cudaSetDevice(1));
  OK(cudaDeviceEnablePeerAccess(0, 0));
  set<<<1, 1>>>(word, 1);
  CHECK_EQ(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
}

CASE(a_stream_waits_until_a_word_meets_its_condition) {
  const struct {
    unsigned condition;
    uint32_t value, holds_back, releases;
  } waits[] = {
      {CU_STREAM_WAIT_VALUE_GEQ, 2, 0xfffffffe, 3},
      {CU_STREAM_WAIT_VALUE_EQ, 2, 3, 2},
      {CU_STREAM_WAIT_VALUE_AND, 6, 9, 4},
      {CU_STREAM_WAIT_VALUE_NOR, 0xfffffff0, 15, 14},
  };
  const CUdeviceptr word = (CUdeviceptr)on_device<uint32_t>(1);
  cudaStream_t waiting = new_stream(), writing = new_stream();
  settle();
  for (auto [condition, value, holds_back, releases] : waits) {
    OK(cuStreamWriteValue32(waiting, word, holds_back, 0));
    OK(cudaStreamSynchronize(waiting));
    OK(cuStreamWaitValue32(waiting, word, value, condition));
    settle();
    CHECK_EQ(cudaStreamQuery(waiting), cudaErrorNotReady);
    OK(cuStreamWriteValue32(writing, word, releases, 0));
    OK(cudaDeviceSynchronize());
  }
}

CASE(a_captured_batch_of_memory_operations_runs_in_order) {
  uint64_t* words = pinned<uint64_t>(2);
  cudaStream_t stream = new_stream();
  CUstreamBatchMemOpParams batch[2] = {};
  batch[0].waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_64, (CUdeviceptr)words};
  batch[0].waitValue.value64 = 1ull << 40;
  batch[1].writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_64, (CUdeviceptr)(words + 1)};
  batch[1].writeValue.value64 = 5ull << 40;
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  settle();
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cuStreamBatchMemOp(stream, 2, batch, 0));
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphInstantiate(&executable, graph));
  OK(cudaGraphLaunch(executable, stream));
  settle();
  CHECK_EQ(words[1], 0);
  words[0] = 1ull << 40;
  OK(cudaStreamSynchronize(stream));
  CHECK_EQ(words[1], 5ull << 40);
}

// The hardware kit may be built with CUDA 12, which declares this call otherwise.
#if CUDART_VERSION >= 13000
CASE(a_batch_of_copies) {
  int *device = on_device<int>(2), *host = pinned<int>(2);
  host[0] = 3, host[1] = 4;
  void* targets[] = {device + 1, device};
  const void* sources[] = {host, host + 1};
  size_t sizes[] = {4, 4}, first = 0;
  cudaMemcpyAttributes attributes = {cudaMemcpySrcAccessOrderStream};
  CHECK_EQ(cudaMemcpyBatchAsync(targets, sources, sizes, 2, &attributes, &first, 1, 0), cudaErrorInvalidValue);
  OK(cudaMemcpyBatchAsync(targets, sources, sizes, 2, &attributes, &first, 1, new_stream()));
  OK(cudaDeviceSynchronize());
  CHECK(fetch(device) == 4 && fetch(device + 1) == 3);
}
#endif
