// Multicast objects, and the multimem instructions.
#include <cuda_bf16.h>

#include <vector>

#include "harness.cuh"

extern "C" __attribute__((weak)) void gpusimStartCounting();
extern "C" __attribute__((weak)) const char* gpusimStopCounting();

using Handle = CUmemGenericAllocationHandle;
constexpr size_t kPage = 2 << 20;
constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

static Handle create_object(unsigned devices) {
  OK(cudaFree(nullptr));
  const CUmulticastObjectProp properties = {devices, kPage, kDescriptor, 0};
  Handle object;
  OK(cuMulticastCreate(&object, &properties));
  return object;
}

static Handle create_memory(int gpu) {
  const CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, kDescriptor, {CU_MEM_LOCATION_TYPE_DEVICE, gpu}};
  Handle memory;
  OK(cuMemCreate(&memory, kPage, &properties, 0));
  return memory;
}

static uint32_t* map(Handle handle, int gpu) {
  CUdeviceptr address;
  OK(cuMemAddressReserve(&address, kPage, 0, 0, 0));
  OK(cuMemMap(address, kPage, 0, handle, 0));
  const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, gpu}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  OK(cuMemSetAccess(address, kPage, &access, 1));
  return (uint32_t*)address;
}

// A GPU's own zeroed page, and the multicast address of all such pages.
struct Member {
  uint32_t *own, *all;

  Member(Handle object, int gpu) {
    OK(cudaSetDevice(gpu));
    own = map(create_memory(gpu), gpu);
    OK(cudaMemset(own, 0, kPage));
    OK(cudaDeviceSynchronize());
    OK(cuMulticastBindAddr(object, 0, (CUdeviceptr)own, kPage, 0));
    all = map(object, gpu);
  }
};

static std::vector<Member> team_of(Handle object, int gpus) {
  for (int gpu = 0; gpu < gpus; ++gpu) OK(cuMulticastAddDevice(object, gpu));
  std::vector<Member> team;
  for (int gpu = 0; gpu < gpus; ++gpu) team.emplace_back(object, gpu);
  return team;
}

// Words 0 to 3 are floats, 4 is two bf16 and 5 a signed integer. The results go to words 8 to 13.
__global__ void reduce(uint32_t* all) {
#if __CUDA_ARCH__ >= 900
  uint32_t a, b, c, d;
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add.v4.f32 {%0, %1, %2, %3}, [%4];" : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"(all));
  asm volatile("multimem.st.global.v4.f32 [%0], {%1, %2, %3, %4};" : : "l"(all + 8), "r"(a), "r"(b), "r"(c), "r"(d));
  asm volatile("multimem.ld_reduce.global.add.acc::f32.bf16x2 %0, [%1];" : "=r"(a) : "l"(all + 4));
  asm volatile("multimem.st.relaxed.sys.global.b32 [%0], %1;" : : "l"(all + 12), "r"(a));
  asm volatile("multimem.ld_reduce.global.min.s32 %0, [%1];" : "=r"(a) : "l"(all + 5));
  all[13] = a;
#endif
}

SIMULATOR_CASE(the_switch_reduces_and_broadcasts) {
  const auto team = team_of(create_object(3), 3);
  for (int gpu = 0; gpu < 3; ++gpu) {
    // In bf16 alone, 256 + 1 + 1 would stay 256.
    const struct { float floats[4]; __nv_bfloat16 halves[2]; int integer; } values = {
        {1.f + gpu, 10, -.5f * gpu, 0}, {gpu == 2 ? 256.f : 1.f, 3.f}, 1 - gpu};
    OK(cudaMemcpy(team[gpu].own, &values, sizeof values, cudaMemcpyHostToDevice));
  }
  reduce<<<1, 1>>>(team[2].all);
  OK(cudaDeviceSynchronize());
  for (const Member& member : team) {
    const float sums[] = {6, 30, -1.5f, 0};
    for (int i = 0; i < 4; ++i) CHECK(fetch((float*)member.own + 8 + i) == sums[i]);
    CHECK(float(fetch((__nv_bfloat16*)(member.own + 12))) == 258);
    CHECK(float(fetch((__nv_bfloat16*)(member.own + 12) + 1)) == 9);
    CHECK_EQ(fetch((int*)member.own + 13), -1);
  }
}

SIMULATOR_CASE(links_carry_what_a_switch_would) {
  const auto team = team_of(create_object(3), 3);
  gpusimStartCounting();
  reduce<<<1, 1>>>(team[2].all);
  OK(cudaDeviceSynchronize());
  const char* report = gpusimStopCounting();
  CHECK(strstr(report, "switch gpu=0 sent=24 sent_wide=16 received=24 received_wide=16\n"));
  CHECK(strstr(report, "switch gpu=2 sent=48 sent_wide=32 received=48 received_wide=32\n"));
}

// In each round both GPUs write a word, meet, and sum it. The wrong sums are counted in word 1.
__global__ void rounds(uint32_t* own, uint32_t* all, bool is_ordered) {
#if __CUDA_ARCH__ >= 900
  for (uint32_t round = 1; round <= 100; ++round) {
    uint32_t arrived, sum;
    own[32 * round] = round;
    if (is_ordered) asm volatile("fence.acq_rel.sys;" : : : "memory");
    asm volatile("multimem.red.relaxed.sys.global.add.u32 [%0], 1;" : : "l"(all) : "memory");
    do {
      asm volatile("multimem.ld_reduce.acquire.sys.global.min.u32 %0, [%1];" : "=r"(arrived) : "l"(all) : "memory");
    } while (arrived < 2 * round);
    asm volatile("multimem.ld_reduce.global.add.u32 %0, [%1];" : "=r"(sum) : "l"(all + 32 * round) : "memory");
    own[1] += sum != 2 * round;
  }
#endif
}

SIMULATOR_CASE(sums_need_a_release_and_an_acquire) {
  for (const bool is_ordered : {true, false}) {
    const auto team = team_of(create_object(2), 2);
    for (int gpu : {0, 1}) {
      OK(cudaSetDevice(gpu));
      rounds<<<1, 1>>>(team[gpu].own, team[gpu].all, is_ordered);
    }
    OK(cudaDeviceSynchronize());
    CHECK_EQ(fetch(team[1].own + 1) == 0, is_ordered);
  }
}

static int pass_descriptor(const Pair& pair, int descriptor) {
  char byte = 0;
  iovec data = {&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof descriptor)] = {};
  msghdr message = {nullptr, 0, &data, 1, control, sizeof control};
  *CMSG_FIRSTHDR(&message) = {CMSG_LEN(sizeof descriptor), SOL_SOCKET, SCM_RIGHTS};
  int& carried = *(int*)CMSG_DATA(CMSG_FIRSTHDR(&message));
  carried = descriptor;
  CHECK_EQ(pair.rank == 0 ? sendmsg(pair.socket, &message, 0) : recvmsg(pair.socket, &message, 0), 1);
  return carried;
}

SIMULATOR_CASE(processes_share_an_object) {
  Pair pair;
  OK(cudaSetDevice(pair.rank));
  Handle object;
  int descriptor = -1;
  if (pair.rank == 0) OK(cuMemExportToShareableHandle(&descriptor, object = create_object(2), kDescriptor, 0));
  descriptor = pass_descriptor(pair, descriptor);
  if (pair.rank == 1) OK(cuMemImportFromShareableHandle(&object, (void*)intptr_t(descriptor), kDescriptor));
  // The first process binds at once, which waits until the second has added its GPU.
  char byte;
  if (pair.rank == 1) {
    usleep(200000);
    CHECK_EQ(recv(pair.socket, &byte, 1, MSG_DONTWAIT), -1);
  }
  OK(cuMulticastAddDevice(object, pair.rank));
  const Member member(object, pair.rank);
  pair.meet();
  rounds<<<1, 1>>>(member.own, member.all, true);
  CHECK_EQ(fetch(member.own + 1), 0);
  pair.meet();
}

SIMULATOR_CASE(groups_run_out) {
  const Handle first = create_object(2), second = create_object(2), memory = create_memory(0);
  for (int gpu : {0, 1}) OK(cuMulticastAddDevice(first, gpu) | cuMulticastAddDevice(second, gpu));
  CHECK_EQ(cuMulticastAddDevice(first, 0), CUDA_ERROR_INVALID_VALUE);
  CHECK_EQ(cuMulticastBindMem(first, 0, memory, 0, 4096, 0), CUDA_ERROR_INVALID_VALUE);
  OK(cuMulticastBindMem(first, 0, memory, 0, kPage, 0));
  CHECK_EQ(cuMulticastBindMem(second, 0, memory, 0, kPage, 0), CUDA_ERROR_OUT_OF_MEMORY);
  CHECK_EQ(cuMulticastUnbind(first, 1, 0, kPage), CUDA_ERROR_INVALID_VALUE);
  OK(cuMemRelease(first));
  team_of(create_object(2), 2);
}

SIMULATOR_CASE(an_unbound_member_faults) {
  const Handle object = create_object(2);
  const auto team = team_of(object, 2);
  OK(cuMulticastUnbind(object, 1, 0, kPage));
  reduce<<<1, 1>>>(team[1].all);
  CHECK_EQ(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
}

SIMULATOR_CASE(support_is_off_by_default) {
  OK(cudaFree(nullptr));
  int is_supported;
  OK(cuDeviceGetAttribute(&is_supported, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, 0));
  CHECK(!is_supported);
  const CUmulticastObjectProp properties = {2, kPage, 0, 0};
  Handle object;
  CHECK_EQ(cuMulticastCreate(&object, &properties), CUDA_ERROR_NOT_SUPPORTED);
}
