// Streams, events, contexts, memory and the description of the machine.
#include <dlfcn.h>

#include <thread>

#include "harness.cuh"

__global__ void hold(volatile int* gate) {
  while (!*gate) {}
}

__global__ void set(int* where, int value) { *where = value; }

static cudaStream_t new_stream(unsigned flags) {
  cudaStream_t stream;
  OK(cudaStreamCreateWithFlags(&stream, flags));
  return stream;
}

// Holds up `first`, and tells whether work on `second` waits for it.
static bool waits_for(cudaStream_t first, cudaStream_t second) {
  volatile int* words = pinned<int>(2);
  hold<<<1, 1, 0, first>>>((int*)words);
  set<<<1, 1, 0, second>>>((int*)words + 1, 1);
  // The engine takes work in order, so `second` has had its chance once this has run.
  cudaStream_t bystander = new_stream(cudaStreamNonBlocking);
  set<<<1, 1, 0, bystander>>>(pinned<int>(1), 1);
  OK(cudaStreamSynchronize(bystander));
  bool waited = words[1] == 0;
  words[0] = 1;
  OK(cudaDeviceSynchronize());
  CHECK_EQ(words[1], 1);
  return waited;
}

CASE(stream_order) {
  cudaStream_t blocking = new_stream(0), free_running = new_stream(cudaStreamNonBlocking);
  CHECK(waits_for(free_running, free_running));
  CHECK(waits_for(0, blocking));
  CHECK(waits_for(blocking, 0));
  CHECK(waits_for(cudaStreamPerThread, cudaStreamLegacy));
  CHECK(!waits_for(blocking, new_stream(0)));
  CHECK(!waits_for(0, free_running));
  CHECK(!waits_for(free_running, 0));
}

CASE(events_join_devices) {
  volatile int* words = pinned<int>(2);
  // A first launch loads the module, which waits for its device.
  OK(cudaSetDevice(1));
  set<<<1, 1>>>((int*)words + 1, 0);
  OK(cudaDeviceSynchronize());
  OK(cudaSetDevice(0));
  cudaEvent_t start, end;
  OK(cudaEventCreate(&start));
  OK(cudaEventCreate(&end));
  OK(cudaEventQuery(end));
  OK(cudaEventRecord(start));
  OK(cudaEventSynchronize(start));
  hold<<<1, 1>>>((int*)words);
  OK(cudaEventRecord(end));

  OK(cudaSetDevice(1));
  OK(cudaStreamWaitEvent(0, end));
  set<<<1, 1>>>((int*)words + 1, 1);
  usleep(20000);
  float milliseconds;
  CHECK_EQ(cudaEventQuery(end), cudaErrorNotReady);
  CHECK_EQ(cudaEventElapsedTime(&milliseconds, start, end), cudaErrorNotReady);
  CHECK_EQ(words[1], 0);
  words[0] = 1;
  OK(cudaDeviceSynchronize());
  CHECK_EQ(words[1], 1);
  OK(cudaEventElapsedTime(&milliseconds, start, end));
  CHECK(milliseconds >= 20);
}

CASE(host_functions_run_in_stream_order) {
  int* word = pinned<int>(1);
  int* result = on_device<int>(1);
  set<<<1, 1>>>(word, 6);
  auto multiply = [](void* word) {
    CHECK_EQ(cudaDeviceSynchronize(), cudaErrorNotPermitted);
    usleep(10000);
    *(int*)word *= 7;
  };
  OK(cudaLaunchHostFunc(0, multiply, word));
  OK(cudaMemcpyAsync(result, word, 4, cudaMemcpyHostToDevice));
  CHECK_EQ(fetch(result), 42);
}

CASE(copies_and_fills) {
  volatile int* gate = pinned<int>(1);
  uint32_t* memory = on_device<uint32_t>(3000);
  CHECK_EQ(fetch(memory + 2999), 0x7b7b7b7b);

  // Pageable memory is read during the call, and pinned memory when the stream gets there.
  uint32_t pageable = 1, *page_locked = pinned<uint32_t>(1);
  hold<<<1, 1>>>(gate);
  OK(cuMemsetD16((CUdeviceptr)memory, 0x1234, 5999));
  OK(cudaMemcpyAsync(memory, &pageable, 4, cudaMemcpyHostToDevice));
  OK(cudaMemcpyAsync(memory + 1, page_locked, 4, cudaMemcpyHostToDevice));
  pageable = *page_locked = 2;
  *gate = 1;

  OK(cudaDeviceSynchronize());
  OK(cudaSetDevice(1));
  uint32_t* peer = on_device<uint32_t>(3000);
  OK(cudaMemcpyPeer(peer, 1, memory, 0, 12000));
  CHECK_EQ(fetch(peer), 1);
  CHECK_EQ(fetch(peer + 1), 2);
  CHECK_EQ(fetch(peer + 2998), 0x12341234);
  CHECK_EQ(fetch(peer + 2999), 0x7b7b1234);
}

SIMULATOR_CASE(large_allocations_are_sparse) {
  const size_t count = size_t(10) << 30;
  int* memory = on_device<int>(count);
  set<<<1, 1>>>(memory + count - 1, 5);
  CHECK_EQ(fetch(memory + count - 1), 5);
  void* more;
  CHECK_EQ(cudaMalloc(&more, 4 * count + 1), cudaErrorMemoryAllocation);
  OK(cudaFree(memory));
  OK(cudaMalloc(&more, 4 * count + 1));
}

CASE(pointer_attributes) {
  OK(cudaSetDevice(1));
  char* memory = on_device<char>(100);
  cudaPointerAttributes attributes;
  OK(cudaPointerGetAttributes(&attributes, memory + 99));
  CHECK(attributes.type == cudaMemoryTypeDevice && attributes.device == 1 && !attributes.hostPointer);
  OK(cudaPointerGetAttributes(&attributes, pinned<char>(1)));
  CHECK(attributes.type == cudaMemoryTypeHost && attributes.devicePointer == attributes.hostPointer);
  OK(cudaPointerGetAttributes(&attributes, &attributes));
  CHECK_EQ(attributes.type, cudaMemoryTypeUnregistered);

  CUdeviceptr start;
  OK(cuPointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (CUdeviceptr)memory + 50));
  CHECK_EQ(start, memory);
  CHECK_EQ(cuPointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_CONTEXT, (CUdeviceptr)&start), CUDA_ERROR_INVALID_VALUE);
}

static unsigned long long buffer_id(const void* address) {
  unsigned long long id;
  OK(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, (CUdeviceptr)address));
  return id;
}

SIMULATOR_CASE(freed_addresses_come_back_with_new_memory) {
  constexpr size_t kHalf = 1 << 20;
  char *whole, *low, *high, *other, first;
  OK(cudaMalloc(&whole, 2 * kHalf));
  OK(cudaMemset(whole, 1, 2 * kHalf));
  const auto id = buffer_id(whole);
  OK(cudaFree(whole));

  OK(cudaMalloc(&low, kHalf));
  OK(cudaMalloc(&high, kHalf));
  OK(cudaMalloc(&other, kHalf));
  CHECK(low == whole && high == whole + kHalf && other != low && other != high);
  CHECK(buffer_id(low) != id && buffer_id(high) != id && buffer_id(low) != buffer_id(high));
  OK(cudaMemcpy(&first, high, 1, cudaMemcpyDeviceToHost));
  CHECK_EQ(first, 0x7b);

  OK(cudaFree(high));
  OK(cudaFree(low));
  OK(cudaMalloc(&other, 2 * kHalf));
  CHECK_EQ(other, whole);
}

CASE(context_stack) {
  CUcontext first, second, found;
  int device;
  OK(cudaSetDevice(0));
  OK(cuCtxGetCurrent(&first));
  OK(cuDevicePrimaryCtxRetain(&second, 1));
  OK(cuCtxPushCurrent(second));
  OK(cudaGetDevice(&device));
  CHECK_EQ(device, 1);
  std::thread([&] { OK(cuCtxGetCurrent(&found)); }).join();
  CHECK_EQ(found, nullptr);

  CUdeviceptr memory;
  OK(cuMemAlloc(&memory, 4));
  OK(cuDevicePrimaryCtxRelease(1));
  CHECK_EQ(cuMemAlloc(&memory, 4), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  CHECK_EQ(cuMemFree(memory), CUDA_ERROR_INVALID_VALUE);
  OK(cuCtxPopCurrent(&found));
  CHECK_EQ(found, second);
  OK(cuCtxGetCurrent(&found));
  CHECK_EQ(found, first);
}

template <class... Arguments>
static int call(const char* library, const char* name, Arguments... arguments) {
  void* handle = dlopen(library, RTLD_NOW);
  CHECK(handle && dlsym(handle, name));
  return ((int (*)(Arguments...))dlsym(handle, name))(arguments...);
}

// Prints a line for each visible device, and then how the first two are joined.
CASE(describe) {
  const char* nvml = "libnvidia-ml.so.1";
  int count;
  if (call("libcuda.so", "cuInit", 0) == CUDA_ERROR_NO_DEVICE) return;
  OK(call("libcuda.so.1", "cuDeviceGetCount", &count));
  OK(call(nvml, "nvmlInit_v2"));
  void* handles[64];
  for (int device = 0; device < count; device++) {
    cudaDeviceProp p;
    char bus_id[16], uuid[96];
    OK(cudaGetDeviceProperties(&p, device));
    OK(cudaDeviceGetPCIBusId(bus_id, sizeof bus_id, device));
    OK(call(nvml, "nvmlDeviceGetHandleByPciBusId_v2", bus_id, &handles[device]));
    OK(call(nvml, "nvmlDeviceGetUUID", handles[device], uuid, 96));
    CHECK(p.warpSize == 32 && p.maxThreadsDim[2] == 64 && p.sharedMemPerBlock == 48 << 10);
    CHECK_EQ(p.pciBusID, strtol(bus_id + 5, nullptr, 16));
    printf("%s %d.%d %d %s %.12s\n", p.name, p.major, p.minor, p.multiProcessorCount, bus_id, uuid);
  }
  int access, atomics, status, active = 0;
  OK(cudaDeviceCanAccessPeer(&access, 0, 1));
  OK(cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, 0, 1));
  CHECK_EQ(cudaDeviceEnablePeerAccess(1, 0), access ? cudaSuccess : cudaErrorPeerAccessUnsupported);
  OK(call(nvml, "nvmlDeviceGetP2PStatus", handles[0], handles[1], 2, &status));
  call(nvml, "nvmlDeviceGetNvLinkState", handles[0], 0, &active);
  CHECK_EQ(active, status == 0);
  OK(call(nvml, "nvmlShutdown"));
  printf("access %d atomics %d nvlink %d\n", access, atomics, active);
}

SIMULATOR_CASE(nvml_has_its_first_calls_and_the_links_fields) {
  const char* nvml = "libnvidia-ml.so.1";
  void *handle, *same;
  unsigned index, major, minor, has_peer_access;
  OK(call(nvml, "nvmlInit_v2"));
  OK(call(nvml, "nvmlDeviceGetHandleByIndex", 1, &handle));
  OK(call(nvml, "nvmlDeviceGetHandleByPciBusId", "0000:1C:00.0", &same));
  OK(call(nvml, "nvmlDeviceGetIndex", same, &index));
  OK(call(nvml, "nvmlDeviceGetCudaComputeCapability", handle, &major, &minor));
  OK(call(nvml, "nvmlDeviceGetNvLinkCapability", handle, 17, 0, &has_peer_access));
  CHECK(handle == same && index == 1 && major == 9 && minor == 0 && has_peer_access);
  // The first version's struct ends before the longer bus id.
  char far_end[68] = {};
  OK(call(nvml, "nvmlDeviceGetNvLinkRemotePciInfo", handle, 1, far_end));
  CHECK(strcmp(far_end, "0000:F1:00.0") == 0 && far_end[36] == 0);
  struct {
    unsigned field, link;
    long long times[2];
    unsigned type, status, value[2];
  } states[] = {{165, 17}, {165, 18}};
  OK(call(nvml, "nvmlDeviceGetFieldValues", handle, 2, states));
  CHECK(states[0].status == 0 && states[0].value[0] == 1 && states[1].status != 0);
}

__global__ void __launch_bounds__(96) set_staged(int* where) {
  __shared__ volatile int staged[5];
  staged[threadIdx.x] = blockIdx.x;
  where[blockIdx.x] = staged[0];
}

// Only GPUs from sm_90 on have clusters.
SIMULATOR_CASE(a_registered_kernel_is_described_and_is_launched_in_clusters) {
  OK(cudaDeviceSetLimit(cudaLimitStackSize, 4096));
  cudaFuncAttributes attributes;
  OK(cudaFuncGetAttributes(&attributes, set_staged));
  CHECK(attributes.sharedSizeBytes == 20 && attributes.maxThreadsPerBlock == 96);
  CHECK_EQ(attributes.maxDynamicSharedSizeBytes, (48 << 10) - 20);
  CUfunction function;
  OK(cudaGetFuncBySymbol(&function, (void*)set_staged));
  int* words = pinned<int>(4);
  void* arguments[] = {&words};
  CUlaunchAttribute cluster[] = {{CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION}, {CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE}};
  cluster[0].value.clusterDim = {2, 1, 1};
  cluster[1].value.clusterSchedulingPolicyPreference = CU_CLUSTER_SCHEDULING_POLICY_SPREAD;
  CUlaunchConfig config = {4, 1, 1, 1, 1, 1, 0, 0, cluster, 2};
  OK(cuLaunchKernelEx(&config, function, arguments, nullptr));
  OK(cudaDeviceSynchronize());
  CHECK_EQ(words[3], 3);
  config.gridDimX = 3;
  CHECK(cuLaunchKernelEx(&config, function, arguments, nullptr) != CUDA_SUCCESS);
}

CASE(an_allocation_tells_its_properties) {
  OK(cudaSetDevice(0));
  for (auto types : {CU_MEM_HANDLE_TYPE_NONE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR}) {
    CUmemAllocationProp asked = {CU_MEM_ALLOCATION_TYPE_PINNED, types, {CU_MEM_LOCATION_TYPE_DEVICE, 1}}, told;
    CUmemGenericAllocationHandle handle;
    OK(cuMemCreate(&handle, 2 << 20, &asked, 0));
    OK(cuMemGetAllocationPropertiesFromHandle(&told, handle));
    CHECK(told.type == asked.type && told.requestedHandleTypes == types && told.location.id == 1);
  }
}

// As in a container that has no NUMA calls, where programs fall back to registered memory.
SIMULATOR_CASE(cumem_host_memory_is_refused_only_when_it_is_created) {
  OK(cudaSetDevice(0));
  CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_NONE, {CU_MEM_LOCATION_TYPE_HOST_NUMA}};
  CUmemGenericAllocationHandle handle;
  size_t granularity;
  OK(cuDeviceGetAttribute(&properties.location.id, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, 0));
  OK(cuMemGetAllocationGranularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  CHECK_EQ(cuMemCreate(&handle, granularity, &properties, 0), CUDA_ERROR_NOT_SUPPORTED);
}

// Each line of QUESTIONS has a call, a version, and the export that has that signature.
SIMULATOR_CASE(look_up) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  char call[99], name[99];
  int version, newest, length, found = 0;
  OK(cuDriverGetVersion(&newest));
  for (char* at = getenv("QUESTIONS"); sscanf(at, "%98s %d %98s%n", call, &version, name, &length) == 3; at += length) {
    void* address = nullptr;
    CHECK_EQ(cuGetProcAddress(call, &address, version, 0, nullptr), version > newest ? CUDA_ERROR_INVALID_VALUE : 0);
    void* exported = dlsym(driver, name);
    if (address && !exported) {
      // Only a call that is not simulated has no export. Any other would crash without arguments.
      check_equal(((CUresult(*)())address)(), CUDA_ERROR_NOT_SUPPORTED, name, __FILE__, __LINE__);
    } else {
      check_equal((long long)address, (long long)exported, name, __FILE__, __LINE__);
    }
    found += exported != nullptr;
  }
  printf("%d\n", found);
}

CASE(calls_are_found_by_name_and_version) {
  OK(cudaSetDevice(0));
  CUresult (*get_device)(CUdevice*, CUcontext);
  CUdriverProcAddressQueryResult status;
  OK(cuGetProcAddress("cuCtxGetDevice", (void**)&get_device, 13000, 0, &status));
  CHECK_EQ(status, CU_GET_PROC_ADDRESS_SUCCESS);
  CUcontext second;
  CUdevice device;
  OK(cuDevicePrimaryCtxRetain(&second, 1));
  OK(get_device(&device, second));
  CHECK_EQ(device, 1);
  OK(get_device(&device, nullptr));
  CHECK_EQ(device, 0);

  void* address = &address;
  OK(cuGetProcAddress("cuStreamGetId", &address, 11080, 0, &status));
  CHECK(address == nullptr && status == CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
  for (const char* name : {"cuMemAlloc_v2", "cudaMalloc", "malloc"}) {
    OK(cuGetProcAddress(name, &address, 12000, 0, &status));
    CHECK(address == nullptr && status == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
  }
}

SIMULATOR_CASE(a_probe_for_an_unknown_call_finds_nothing) {
  void* address = &address;
  cudaDriverEntryPointQueryResult status;
  OK(cudaGetDriverEntryPointByVersion("cuLogsRegisterCallback", &address, 13000, 0, &status));
  CHECK(address == nullptr && status == cudaDriverEntryPointSymbolNotFound);
}
