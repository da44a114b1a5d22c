// Kernels that wait for each other, for the host, and for room on the GPU.
#include <sys/mman.h>

#include <string>
#include <thread>

#include "harness.cuh"

// Each thread passes a counter to the same thread of the next GPU, `laps` times round the ring.
__global__ void relay(volatile uint32_t* ours, volatile uint32_t* next, int rank, int ranks, int laps) {
  int thread = blockIdx.x * blockDim.x + threadIdx.x;
  for (int lap = 0; lap < laps; lap++) {
    uint32_t turn = lap * ranks + rank;
    while (ours[thread] != turn) {}
    next[thread] = turn + 1;
  }
}

CASE(ring_of_gpus) {
  const int ranks = 8, blocks = 64, threads = 512, laps = 20;
  uint32_t* inbox[ranks];
  for (int rank = 0; rank < ranks; rank++) {
    OK(cudaSetDevice(rank));
    OK(cudaDeviceEnablePeerAccess((rank + 1) % ranks, 0));
    inbox[rank] = on_device<uint32_t>(blocks * threads);
    OK(cudaMemset(inbox[rank], 0, blocks * threads * 4));
    OK(cudaDeviceSynchronize());
  }
  for (int rank = ranks - 1; rank >= 0; rank--) {
    OK(cudaSetDevice(rank));
    relay<<<blocks, threads>>>(inbox[rank], inbox[(rank + 1) % ranks], rank, ranks, laps);
  }
  OK(cudaSetDevice(ranks - 1));
  OK(cudaDeviceSynchronize());
  CHECK_EQ(fetch(inbox[0] + blocks * threads - 1), ranks * laps);
}

extern "C" void gpusimStartCounting();
extern "C" const char* gpusimStopCounting();

// One warp waits, and another passes the news on.
__global__ void hand_over(volatile uint32_t* ours, uint4* next) {
  while (threadIdx.x == 0 && *ours != 1) {}
  __syncthreads();
  if (threadIdx.x == 32) __threadfence_system(), *next = make_uint4(1, 1, 1, 1);
}

// The number after `name=` in the first line that has `line`.
static long long counted(const std::string& report, const char* line, const char* name) {
  const size_t start = report.find(line);
  CHECK(start != std::string::npos);
  return atoll(&report[report.find(std::string(" ") + name + "=", start) + strlen(name) + 2]);
}

SIMULATOR_CASE(counts_are_exact) {
  uint32_t* inbox[3];
  const auto begin = [&] {
    for (int rank = 0; rank < 3; rank++) {
      OK(cudaSetDevice(rank));
      inbox[rank] = on_device<uint32_t>(32);
      OK(cudaMemset(inbox[rank], 0, 128));
      OK(cudaDeviceSynchronize());
    }
    gpusimStartCounting();
  };
  const auto end = [] {
    for (int rank = 0; rank < 3; rank++) OK(cudaSetDevice(rank) || cudaDeviceSynchronize());
    return std::string(gpusimStopCounting());
  };
  for (int rank = 0; rank < 3; rank++) OK(cudaSetDevice(rank) || cudaDeviceEnablePeerAccess((rank + 1) % 3, 0));
  CHECK(!gpusimStopCounting());

  begin();
  for (int rank = 2; rank >= 0; rank--) {
    usleep(20000);  // The ranks that have started spin meanwhile.
    OK(cudaSetDevice(rank));
    relay<<<1, 32>>>(inbox[rank], inbox[(rank + 1) % 3], rank, 3, 2);
  }
  std::string report = end();
  CHECK_EQ(counted(report, "name=cudaDeviceSynchronize", "times"), 3);
  CHECK(report.find("name=cuCtx") == std::string::npos);
  CHECK_EQ(counted(report, "kernels gpu=0", "crossings"), 3);
  CHECK_EQ(counted(report, "kernels gpu=2", "crossings"), 5);
  CHECK_EQ(counted(report, "memory gpu=2 home=0", "stored"), 256);
  CHECK_EQ(counted(report, "memory gpu=2 home=0", "stored_wide"), 0);
  CHECK_EQ(counted(report, "memory gpu=2 home=0", "loaded"), 0);
  CHECK(counted(report, "kernels gpu=0", "instructions") > 10);
  CHECK_EQ(counted(report, "kernels gpu=2", "instructions"), counted(report, "kernels gpu=0", "instructions"));

  // The chain passes from one kernel to the next on GPU 1, and through a barrier on GPU 2.
  begin();
  OK(cudaSetDevice(0));
  relay<<<1, 1>>>(inbox[0] + 8, inbox[1], 0, 1, 1);
  OK(cudaSetDevice(1));
  relay<<<1, 1>>>(inbox[1], inbox[1] + 1, 1, 1, 1);
  relay<<<1, 1>>>(inbox[1] + 8, inbox[2], 0, 1, 1);
  OK(cudaSetDevice(2));
  hand_over<<<1, 64>>>(inbox[2], (uint4*)inbox[0]);
  OK(cudaSetDevice(0));
  relay<<<1, 1>>>(inbox[0], inbox[0] + 9, 1, 1, 1);
  report = end();
  CHECK_EQ(counted(report, "kernels gpu=0", "crossings"), 3);
  CHECK_EQ(counted(report, "kernels gpu=1", "system_fences"), 0);
  CHECK_EQ(counted(report, "kernels gpu=2", "system_fences"), 1);
  CHECK_EQ(counted(report, "memory gpu=2 home=0", "stored_wide"), 16);
}

CASE(processes_over_ipc) {
  Pair pair;
  OK(cudaSetDevice(pair.gpu()));
  uint32_t* inbox = on_device<uint32_t>(256);
  OK(cudaMemset(inbox, 0, 1024));
  OK(cudaDeviceSynchronize());
  uint32_t* next = pair.share(inbox);
  relay<<<2, 128>>>(inbox, next, pair.rank, 2, 500);
  OK(cudaDeviceSynchronize());
  pair.meet();
  CHECK_EQ(fetch(inbox + 255), 1000 - pair.rank);
  OK(cudaIpcCloseMemHandle(next));
}

CASE(processes_over_registered_memory) {
  auto shared = (uint32_t*)mmap(nullptr, 8192, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Pair pair;
  OK(cudaSetDevice(pair.gpu()));
  OK(cudaHostRegister(shared, 8192, cudaHostRegisterMapped));
  CHECK_EQ(cudaHostRegister(shared + 8, 16, 0), cudaErrorHostMemoryAlreadyRegistered);
  uint32_t* mapped;
  OK(cudaHostGetDevicePointer(&mapped, shared, 0));
  relay<<<1, 64>>>(mapped + 1024 * pair.rank, mapped + 1024 * !pair.rank, pair.rank, 2, 100);
  OK(cudaDeviceSynchronize());
  pair.meet();
  CHECK_EQ(shared[63], 200);
  OK(cudaHostUnregister(shared));
}

static int swap_descriptor(Pair& pair, int descriptor) {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof descriptor)] = {};
  msghdr message{nullptr, 0, &data, 1, control, sizeof control};
  *CMSG_FIRSTHDR(&message) = {CMSG_LEN(sizeof descriptor), SOL_SOCKET, SCM_RIGHTS};
  memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &descriptor, sizeof descriptor);
  CHECK_EQ(sendmsg(pair.socket, &message, 0), 1);
  close(descriptor);
  CHECK_EQ(recvmsg(pair.socket, &message, 0), 1);
  memcpy(&descriptor, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof descriptor);
  return descriptor;
}

CASE(processes_over_virtual_memory) {
  Pair pair;
  OK(cudaSetDevice(pair.gpu()));
  const auto type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  CUmemAllocationProp properties{CU_MEM_ALLOCATION_TYPE_PINNED, type, {CU_MEM_LOCATION_TYPE_DEVICE, pair.gpu()}};
  size_t size;
  OK(cuMemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  CUmemGenericAllocationHandle handles[2];
  OK(cuMemCreate(&handles[0], size, &properties, 0));
  int descriptor;
  OK(cuMemExportToShareableHandle(&descriptor, handles[0], type, 0));
  descriptor = swap_descriptor(pair, descriptor);
  OK(cuMemImportFromShareableHandle(&handles[1], (void*)(intptr_t)descriptor, type));
  close(descriptor);

  CUdeviceptr base;
  OK(cuMemAddressReserve(&base, 2 * size, 0, 0, 0));
  for (int side = 0; side < 2; side++) {
    OK(cuMemMap(base + side * size, size, 0, handles[side], 0));
    OK(cuMemRelease(handles[side]));
  }
  CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  OK(cuMemSetAccess(base, 2 * size, &access, 1));
  OK(cuMemsetD32(base, 0, 32));
  OK(cuCtxSynchronize());
  pair.meet();
  relay<<<1, 32>>>((uint32_t*)base, (uint32_t*)(base + size), pair.rank, 2, 50);
  OK(cudaDeviceSynchronize());

  // Unlike legacy IPC, the memory outlives its creator's use of it.
  OK(cuMemUnmap(base, size));
  pair.meet();
  CHECK_EQ(fetch((uint32_t*)(base + size) + 31), 99 + pair.rank);
  OK(cuMemUnmap(base + size, size));
  OK(cuMemAddressFree(base, 2 * size));
}

// The lanes go to lines in a scrambled order, so no order of copying could hide a torn line.
__device__ uint64_t* slot_of(uint64_t* lines) { return lines + 2 * (threadIdx.x * 5 % 32); }

__global__ void write_lines(uint64_t* lines, uint64_t last) {
  for (uint64_t value = 1; value <= last; value++) {
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %1};" ::"l"(slot_of(lines)), "l"(value));
  }
}

__global__ void count_torn_lines(uint64_t* lines, uint64_t last, volatile uint32_t* torn) {
  uint64_t low, high;
  uint32_t count = 0;
  do {
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(slot_of(lines)));
    int first_lane_of_line = (threadIdx.x * 5 % 32 & ~7) * 13 % 32;
    uint64_t first = __shfl_sync(~0u, low, first_lane_of_line);
    // Storing on every turn keeps the warp from being parked, so it reads while the writer writes.
    if (low != first || high != first) count++;
    torn[threadIdx.x] = count;
  } while (__any_sync(~0u, low != last));
}

CASE(lines_are_indivisible) {
  const uint64_t last = 3000000;
  Pair pair;
  OK(cudaSetDevice(pair.gpu()));
  uint64_t* ours = on_device<uint64_t>(64);
  uint64_t* theirs = pair.share(ours);
  uint32_t* torn = pinned<uint32_t>(32);
  if (pair.rank == 0) count_torn_lines<<<1, 32>>>(ours, last, torn);
  if (pair.rank == 1) write_lines<<<1, 32>>>(theirs, last);
  OK(cudaDeviceSynchronize());
  for (int lane = 0; lane < 32; lane++) CHECK_EQ(torn[lane], 0);
  pair.meet();
}

__global__ void wait_or_give_up(volatile uint32_t* never, volatile uint32_t* abort, uint32_t* gave_up) {
  for (int spins = 1; never[threadIdx.x] != 1; spins++) {
    if (spins % 10000 == 0 && *abort) break;
  }
  atomicAdd(gave_up, 1);
}

CASE(a_rare_abort_check_is_reached) {
  uint32_t* words = pinned<uint32_t>(2);
  wait_or_give_up<<<2, 128>>>(on_device<uint32_t>(128), words, words + 1);
  usleep(20000);
  CHECK_EQ(cudaStreamQuery(0), cudaErrorNotReady);
  words[0] = 1;
  OK(cudaDeviceSynchronize());
  CHECK_EQ(words[1], 256);
}

__global__ void take_turns(int* lock, volatile int* total) {
  while (atomicCAS(lock, 0, 1) != 0) {}
  *total = *total + 1;
  __threadfence();
  atomicExch(lock, 0);
}

CASE(lanes_of_one_warp_share_a_lock) {
  int* words = pinned<int>(2);
  take_turns<<<3, 96>>>(words, words + 1);
  OK(cudaDeviceSynchronize());
  CHECK_EQ(words[1], 3 * 96);
}

__global__ void count_in(uint32_t* started, volatile uint32_t* may_leave) {
  if (threadIdx.x == 0) atomicAdd(started, 1);
  while (!*may_leave) {}
}

// Runs with two multiprocessors.
SIMULATOR_CASE(blocks_wait_for_room) {
  int per_sm;
  OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, count_in, 256, 0));
  CHECK_EQ(per_sm, 4);
  volatile uint32_t* words = pinned<uint32_t>(2);
  count_in<<<20, 256>>>((uint32_t*)words, words + 1);
  while (words[0] < 8) usleep(1000);
  usleep(20000);
  CHECK_EQ(words[0], 8);
  words[1] = 1;
  OK(cudaDeviceSynchronize());
  CHECK_EQ(words[0], 20);
}

SIMULATOR_CASE(stalls) {
  count_in<<<1, 32>>>(pinned<uint32_t>(1), pinned<uint32_t>(1));
  usleep(500000);
}

// Runs with two hardware queues, of which the first and the third stream share one.
CASE(streams_share_hardware_queues) {
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "2", 1);
  cudaStream_t streams[3];
  for (cudaStream_t& stream : streams) OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  volatile uint32_t* words = pinned<uint32_t>(2);
  const auto launch = [&](int stream) { count_in<<<1, 32, 0, streams[stream]>>>((uint32_t*)words, words + 1); };
  for (int stream = 0; stream < 3; stream++) launch(stream);
  while (words[0] < 3) usleep(1000);

  // A kernel that waits for its stream holds up a stream that has nothing to do with it.
  volatile uint32_t* other = pinned<uint32_t>(2);
  count_in<<<1, 32, 0, streams[0]>>>((uint32_t*)other, other + 1);
  cudaStream_t idle[2];
  for (cudaStream_t& stream : idle) {
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    count_in<<<1, 32, 0, stream>>>((uint32_t*)other, other + 1);
  }
  while (other[0] < 1) usleep(1000);
  usleep(50000);
  CHECK_EQ(other[0], 1);
  words[1] = other[1] = 1;
  OK(cudaDeviceSynchronize());
  CHECK_EQ(other[0], 3);

  // A graph without branches takes no queue but that of the stream that it is launched on.
  words[0] = words[1] = 0;
  for (int stream = 0; stream < 2; stream++) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamBeginCapture(streams[2], cudaStreamCaptureModeRelaxed));
    launch(2);
    OK(cudaStreamEndCapture(streams[2], &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphLaunch(executable, streams[stream]));
  }
  while (words[0] < 2) usleep(1000);
  words[1] = 1;
  OK(cudaDeviceSynchronize());
}

CASE(loading_and_freeing_wait_for_kernels) {
  static volatile uint32_t* words = pinned<uint32_t>(2);
  static void* memory = on_device<char>(4);
  const auto load = [] {
    CUmodule module;
    OK(cuModuleLoadData(&module, ".version 8.0\n.target sm_75\n.address_size 64\n"));
  };
  void (*calls[])() = {load, [] { OK(cudaFree(memory)); }};
  for (auto call : calls) {
    words[1] = 0;
    count_in<<<1, 32>>>((uint32_t*)words, words + 1);
    std::thread releaser([] { usleep(100000), words[1] = 1; });
    call();
    CHECK_EQ(words[1], 1);
    releaser.join();
  }
}

// CUDA only may start a dependent launch early, and gpusim does.
SIMULATOR_CASE(a_dependent_launch_starts_at_the_trigger_and_waits_for_the_end) {
  // The first kernel triggers once word 0 is set, and ends once word 1 is.
  const char* ptx = R"(.version 8.0
.target sm_90
.address_size 64
.entry first(.param .u64 words) {
  .reg .u64 %w; .reg .u32 %v; .reg .pred %p;
  ld.param.u64 %w, [words];
A: ld.volatile.u32 %v, [%w]; setp.eq.u32 %p, %v, 0; @%p bra A;
  griddepcontrol.launch_dependents;
B: ld.volatile.u32 %v, [%w+4]; setp.eq.u32 %p, %v, 0; @%p bra B;
}
.entry second(.param .u64 words, .param .u64 unused) {
  .reg .u64 %w;
  ld.param.u64 %w, [words];
  st.volatile.u32 [%w+8], 1;
  griddepcontrol.wait;
  st.volatile.u32 [%w+12], 1;
})";
  volatile uint32_t* words = pinned<uint32_t>(4);
  CUmodule module;
  CUfunction first, second;
  OK(cuModuleLoadData(&module, ptx));
  OK(cuModuleGetFunction(&first, module, "first"));
  OK(cuModuleGetFunction(&second, module, "second"));
  size_t bytes = sizeof words;
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &words, CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, nullptr};
  for (int is_allowed : {0, 1}) {
    words[0] = words[1] = words[2] = words[3] = 0;
    CUlaunchAttribute attribute = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    attribute.value.programmaticStreamSerializationAllowed = is_allowed;
    const CUlaunchConfig config = {2, 1, 1, 64, 1, 1, 0, nullptr, &attribute, 1};
    for (CUfunction kernel : {first, second}) OK(cuLaunchKernelEx(&config, kernel, nullptr, extra));
    usleep(50000);
    CHECK_EQ(words[2], 0);
    words[0] = 1;
    do usleep(50000);
    while (is_allowed && words[2] == 0);
    CHECK_EQ(words[2], is_allowed);
    CHECK_EQ(words[3], 0);
    words[1] = 1;
    OK(cudaDeviceSynchronize());
    CHECK_EQ(words[3], 1);
  }
}
