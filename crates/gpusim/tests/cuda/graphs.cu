// Stream capture, its rules, and replaying graphs.
#include <atomic>
#include <thread>

#include "harness.cuh"

// The hardware kit may be built with CUDA 12, which has these calls' newer forms under other names.
#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaGraphAddDependencies cudaGraphAddDependencies_v2
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#endif

__global__ void hold(volatile int* gate) {
  while (!*gate) {}
}

__global__ void add(int* where, int value) { *where += value; }

static cudaStream_t new_stream(unsigned flags = cudaStreamNonBlocking) {
  cudaStream_t stream;
  OK(cudaStreamCreateWithFlags(&stream, flags));
  return stream;
}

static cudaEvent_t new_event() {
  cudaEvent_t event;
  OK(cudaEventCreate(&event));
  return event;
}

static cudaStream_t capturing(cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal, unsigned flags = cudaStreamNonBlocking) {
  cudaStream_t stream = new_stream(flags);
  OK(cudaStreamBeginCapture(stream, mode));
  return stream;
}

static cudaEvent_t recorded(cudaStream_t stream) {
  cudaEvent_t event = new_event();
  OK(cudaEventRecord(event, stream));
  return event;
}

static cudaStream_t fork_of(cudaStream_t origin) {
  cudaStream_t stream = new_stream();
  OK(cudaStreamWaitEvent(stream, recorded(origin)));
  return stream;
}

static cudaGraphExec_t instantiate(cudaStream_t stream) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphInstantiate(&executable, graph));
  OK(cudaGraphDestroy(graph));
  return executable;
}

static cudaError_t end(cudaStream_t stream) {
  cudaGraph_t graph;
  cudaError_t error = cudaStreamEndCapture(stream, &graph);
  CHECK_EQ(graph == nullptr, error != cudaSuccess);
  return error;
}

static cudaStreamCaptureStatus status(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  OK(cudaStreamIsCapturing(stream, &status));
  return status;
}

// The engine takes work in order, so all that can run has had its chance when this returns.
static void settle() {
  cudaStream_t bystander = new_stream();
  for (int turn = 0; turn < 8; turn++) {
    add<<<1, 1, 0, bystander>>>(pinned<int>(1), 1);
    OK(cudaStreamSynchronize(bystander));
  }
}

CASE(replay_uses_the_captured_arguments) {
  int *device = on_device<int>(2), *host = pinned<int>(3);
  cudaStream_t stream = capturing();
  OK(cudaMemsetAsync(device + 1, 0, 4, stream));
  OK(cudaMemcpyAsync(device, host, 4, cudaMemcpyDefault, stream));
  int value = 7;
  void* arguments[] = {&device, &value};
  OK(cudaLaunchKernel((void*)add, 1, 1, arguments, 0, stream));
  value = 100;
  OK(cudaMemcpyAsync(host + 1, device, 8, cudaMemcpyDefault, stream));
  OK(cudaLaunchHostFunc(stream, [](void* words) { ((int*)words)[0] = 2 * ((int*)words)[1]; }, host));
  cudaGraphExec_t graph = instantiate(stream);
  OK(cudaDeviceSynchronize());
  CHECK_EQ(host[1], 0);
  host[2] = -1;
  for (int launch = 0; launch < 3; launch++) OK(cudaGraphLaunch(graph, stream));
  OK(cudaGraphExecDestroy(graph));
  OK(cudaStreamSynchronize(stream));
  CHECK_EQ(host[0], 2 * (2 * (2 * 7 + 7) + 7));
  CHECK_EQ(host[2], 0);
}

CASE(forks_run_side_by_side_and_join) {
  int* words = pinned<int>(3);
  cudaStream_t origin = capturing();
  cudaEvent_t forked = recorded(origin);
  OK(cudaSetDevice(1));
  cudaStream_t side = new_stream();
  OK(cudaStreamWaitEvent(side, forked));
  hold<<<1, 1, 0, side>>>(words);
  cudaEvent_t joined = recorded(side);
  OK(cudaSetDevice(0));
  add<<<1, 1, 0, origin>>>(words + 1, 1);
  OK(cudaStreamWaitEvent(origin, joined));
  add<<<1, 1, 0, origin>>>(words + 2, 1);
  OK(cudaGraphLaunch(instantiate(origin), origin));
  CHECK_EQ(status(side), cudaStreamCaptureStatusNone);
  settle();
  CHECK(words[1] == 1 && words[2] == 0);
  words[0] = 1;
  OK(cudaStreamSynchronize(origin));
  CHECK_EQ(words[2], 1);
}

CASE(launches_of_one_graph_take_turns) {
  int* words = pinned<int>(2);
  cudaStream_t origin = capturing(), side = fork_of(origin);
  hold<<<1, 1, 0, origin>>>(words);
  add<<<1, 1, 0, side>>>(words + 1, 1);
  OK(cudaStreamWaitEvent(origin, recorded(side)));
  cudaGraphExec_t graph = instantiate(origin);
  OK(cudaGraphLaunch(graph, origin));
  OK(cudaGraphLaunch(graph, side));
  settle();
  CHECK_EQ(words[1], 1);
  words[0] = 1;
  OK(cudaStreamSynchronize(side));
  CHECK_EQ(words[1], 2);
}

CASE(external_events_order_graphs_and_streams) {
  int* words = pinned<int>(3);
  cudaStream_t eager = new_stream();
  cudaEvent_t event = recorded(eager);
  CHECK_EQ(cudaEventRecordWithFlags(event, eager, cudaEventRecordExternal), cudaErrorIllegalState);
  CHECK_EQ(cudaStreamWaitEvent(eager, event, cudaEventWaitExternal), cudaErrorIllegalState);
  cudaStream_t stream = capturing();
  OK(cudaStreamWaitEvent(stream, event, cudaEventWaitExternal));
  add<<<1, 1, 0, stream>>>(words + 1, 1);
  OK(cudaEventRecordWithFlags(event, stream, cudaEventRecordExternal));
  cudaGraphExec_t graph = instantiate(stream);
  hold<<<1, 1, 0, eager>>>(words);
  OK(cudaEventRecord(event, eager));
  OK(cudaGraphLaunch(graph, stream));
  settle();
  CHECK_EQ(words[1], 0);
  CHECK_EQ(cudaEventQuery(event), cudaErrorNotReady);
  words[0] = 1;
  OK(cudaEventSynchronize(event));
  CHECK_EQ(words[1], 1);
}

// The library adds its event nodes in this way, with the form of this call that CUDA 12.0 has.
#undef cuStreamUpdateCaptureDependencies
extern "C" CUresult cuStreamUpdateCaptureDependencies(CUstream, CUgraphNode*, size_t, unsigned);

CASE(added_event_nodes_need_no_join_and_act_only_in_replays) {
  int* words = pinned<int>(2);
  cudaStream_t eager = new_stream();
  cudaEvent_t event = recorded(eager);
  cudaStream_t stream = capturing(cudaStreamCaptureModeRelaxed);
  CUcontext context;
  OK(cuStreamGetCtx(stream, &context));

  cudaStreamCaptureStatus state;
  cudaGraph_t graph;
  CUgraphNode wait, record;
  OK(cudaStreamGetCaptureInfo(stream, &state, nullptr, &graph));
  OK(cuGraphAddEventWaitNode(&wait, graph, nullptr, 0, event));
  OK(cuStreamUpdateCaptureDependencies(stream, &wait, 1, CU_STREAM_ADD_CAPTURE_DEPENDENCIES));
  add<<<1, 1, 0, stream>>>(words + 1, 1);
  const cudaGraphNode_t* last;
  size_t count;
  OK(cudaStreamGetCaptureInfo(stream, &state, nullptr, nullptr, &last, nullptr, &count));
  OK(cuGraphAddEventRecordNode(&record, graph, last, count, event));
  OK(cudaEventSynchronize(event));
  cudaGraphExec_t executable = instantiate(stream);
  OK(cudaEventQuery(event));

  hold<<<1, 1, 0, eager>>>(words);
  OK(cudaEventRecord(event, eager));
  OK(cudaGraphLaunch(executable, stream));
  settle();
  CHECK_EQ(words[1], 0);
  words[0] = 1;
  OK(cudaEventSynchronize(event));
  CHECK_EQ(words[1], 1);
}

CASE(an_added_edge_holds_back_an_added_node_and_what_follows_it) {
  int* words = pinned<int>(2);
  cudaEvent_t event = new_event();
  cudaStream_t stream = capturing();
  hold<<<1, 1, 0, stream>>>(words);
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
  const cudaGraphNode_t* frontier;
  size_t count;
  OK(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph, &frontier, nullptr, &count));
  cudaGraphNode_t record, held = frontier[0];
  OK(cudaGraphAddEventRecordNode(&record, graph, nullptr, 0, event));
  OK(cudaGraphAddDependencies(graph, &held, &record, nullptr, 1));
  CHECK_EQ(cudaGraphAddDependencies(graph, &held, &record, nullptr, 1), cudaErrorInvalidValue);
  OK(cudaStreamUpdateCaptureDependencies(stream, &record, nullptr, 1, cudaStreamSetCaptureDependencies));
  add<<<1, 1, 0, stream>>>(words + 1, 1);
  OK(cudaGraphLaunch(instantiate(stream), stream));
  settle();
  CHECK(cudaEventQuery(event) == cudaErrorNotReady && words[1] == 0);
  words[0] = 1;
  OK(cudaStreamSynchronize(stream));
  CHECK(cudaEventQuery(event) == cudaSuccess && words[1] == 1);
}

CASE(capture_info) {
  int* word = pinned<int>(1);
  cudaStream_t origin = capturing(cudaStreamCaptureModeGlobal, 0), side = fork_of(origin), other = capturing();
  add<<<1, 1, 0, origin>>>(word, 1);
  add<<<1, 1, 0, side>>>(word, 1);
  OK(cudaStreamWaitEvent(origin, recorded(side)));
  cudaStreamCaptureStatus state;
  unsigned long long ids[3];
  cudaGraph_t graph, ended;
  const cudaGraphNode_t* frontier;
  const cudaGraphEdgeData* edges;
  size_t count, room = 3;
  OK(cudaStreamGetCaptureInfo(side, &state, &ids[1]));
  OK(cudaStreamGetCaptureInfo(other, &state, &ids[2]));
  CHECK_EQ(cudaStreamIsCapturing(0, &state), cudaErrorStreamCaptureImplicit);
  OK(cudaStreamGetCaptureInfo(origin, &state, &ids[0], &graph, &frontier, &edges, &count));
  CHECK(state == cudaStreamCaptureStatusActive && ids[0] == ids[1] && ids[0] != ids[2]);
  cudaGraphNode_t nodes[3];
  OK(cudaGraphGetNodes(graph, nodes, &room));
  CHECK(count == 2 && room == 2 && nodes[0] == frontier[0] && nodes[1] == frontier[1] && !nodes[2] && !edges[1].type);
  OK(cudaStreamEndCapture(origin, &ended));
  CHECK(ended == graph);
}

CASE(user_objects_outlive_their_launches) {
  static std::atomic<int> destroyed;
  int* gate = pinned<int>(1);
  cudaStream_t stream = capturing();
  cudaStreamCaptureStatus state;
  cudaGraph_t graph;
  cudaUserObject_t object;
  OK(cudaStreamGetCaptureInfo(stream, &state, nullptr, &graph));
  OK(cudaUserObjectCreate(&object, nullptr, [](void*) { destroyed++; }, 1, cudaUserObjectNoDestructorSync));
  OK(cudaUserObjectRetain(object, 2));
  OK(cudaGraphRetainUserObject(graph, object, 3, cudaGraphUserObjectMove));
  OK(cudaGraphReleaseUserObject(graph, object, 2));
  CHECK_EQ(cudaUserObjectRelease(object), cudaErrorInvalidValue);
  hold<<<1, 1, 0, stream>>>(gate);
  cudaGraphExec_t executable = instantiate(stream);
  OK(cudaGraphLaunch(executable, stream));
  OK(cudaGraphExecDestroy(executable));
  settle();
  CHECK_EQ(destroyed, 0);
  *gate = 1;
  while (!destroyed) usleep(100);
}

CASE(modes_decide_who_may_allocate) {
  // By the capture's mode, then the allocating thread's.
  const bool same_thread_may[3][3] = {{0, 0, 1}, {0, 0, 1}, {1, 1, 1}};
  const bool other_thread_may[3][3] = {{0, 1, 1}, {1, 1, 1}, {1, 1, 1}};
  for (int index = 0; index < 18; index++) {
    int capture = index % 3, thread = index / 3 % 3, is_other = index / 9;
    bool may = (is_other ? other_thread_may : same_thread_may)[capture][thread];
    cudaStream_t stream = capturing(cudaStreamCaptureMode(capture));
    auto allocate = [&] {
      auto mode = cudaStreamCaptureMode(thread);
      void* memory;
      OK(cudaThreadExchangeStreamCaptureMode(&mode));
      CHECK_EQ(cudaMalloc(&memory, 4), may ? cudaSuccess : cudaErrorStreamCaptureUnsupported);
      OK(cudaThreadExchangeStreamCaptureMode(&mode));
      CHECK_EQ(mode, thread);
    };
    is_other ? std::thread(allocate).join() : allocate();
    CHECK_EQ(end(stream), may ? cudaSuccess : cudaErrorStreamCaptureInvalidated);
  }
}

#define INVALIDATES(mode, call, error)                                         \
  {                                                                            \
    cudaStream_t stream = capturing(cudaStreamCaptureMode##mode, 0);           \
    CHECK_EQ(call, error);                                                     \
    CHECK_EQ(status(stream), cudaStreamCaptureStatusInvalidated);              \
    CHECK_EQ(cudaMemsetAsync(word, 0, 4, stream), 901);                        \
    CHECK_EQ(end(stream), 901);                                                \
    OK(cudaStreamSynchronize(stream));                                         \
  }

CASE(calls_that_invalidate) {
  int* word = on_device<int>(1);
  cudaStream_t other = capturing();
  cudaEvent_t stale = recorded(other);
  cudaGraphExec_t graph = instantiate(other);
  cudaEvent_t outside = recorded(other);
  INVALIDATES(Relaxed, cudaStreamSynchronize(stream), 900);
  INVALIDATES(Relaxed, cudaStreamQuery(stream), 900);
  INVALIDATES(Relaxed, cudaDeviceSynchronize(), 900);
  INVALIDATES(Relaxed, cudaGraphLaunch(graph, stream), 900);
  INVALIDATES(Global, cudaStreamSynchronize(other), 900);
  INVALIDATES(Global, cudaEventQuery(outside), 900);
  INVALIDATES(Global, cudaFree(word), 900);
  INVALIDATES(Relaxed, cudaStreamWaitEvent(stream, outside), 905);
  INVALIDATES(Relaxed, cudaMemset(word, 0, 4), 906);
  INVALIDATES(Relaxed, cudaEventRecord(outside, 0), 906);
  INVALIDATES(Relaxed, cudaEventQuery(recorded(stream)), 907);
  INVALIDATES(Relaxed, cudaEventSynchronize(recorded(stream)), 907);
  INVALIDATES(Relaxed, cudaStreamWaitEvent(stream, stale), 907);
}

CASE(beginning_and_ending_wrongly) {
  int* word = pinned<int>(1);
  CHECK_EQ(cudaStreamBeginCapture(0, cudaStreamCaptureModeGlobal), 900);
  CHECK_EQ(end(new_stream()), cudaErrorIllegalState);
  cudaStream_t origin = capturing();
  CHECK_EQ(cudaStreamBeginCapture(origin, cudaStreamCaptureModeGlobal), cudaErrorIllegalState);
  add<<<1, 1, 0, fork_of(origin)>>>(word, 1);
  CHECK_EQ(end(origin), 904);
  origin = capturing();
  CHECK_EQ(end(fork_of(origin)), 903);
  CHECK_EQ(end(origin), 901);
  origin = capturing();
  cudaStream_t second = capturing(), relaxed = capturing(cudaStreamCaptureModeRelaxed);
  CHECK_EQ(cudaStreamWaitEvent(origin, recorded(second)), 902);
  std::thread([&] { CHECK(end(origin) == 908 && end(relaxed) == 0); }).join();
  CHECK(end(origin) == 901 && end(second) == 901);
  OK(cudaStreamDestroy(capturing()));
  OK(cudaDeviceSynchronize());
}

CASE(replay_after_free) {
  int* word = on_device<int>(1);
  cudaEvent_t event = new_event();
  cudaStream_t filling = capturing(), recording = capturing();
  OK(cudaMemsetAsync(word, 0, 4, filling));
  OK(cudaEventRecordWithFlags(event, recording, cudaEventRecordExternal));
  cudaGraphExec_t fills = instantiate(filling), records = instantiate(recording);
  OK(cudaFree(word));
  OK(cudaEventDestroy(event));
  CHECK_EQ(cudaGraphLaunch(fills, 0), cudaErrorInvalidValue);
  CHECK_EQ(cudaGraphLaunch(records, 0), cudaErrorInvalidResourceHandle);
}
