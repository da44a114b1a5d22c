// A net plugin of version 9 that stands for a NIC with GPUDirect, for ranks on gpusim.
//
// A connection is a file in the working folder. As with RDMA, a send waits for a posted receive, and
// each access is checked against its registration. GPU_NET holds any of these words:
//
//   dmabuf, peermem  how it takes GPU memory
//   late             a write reaches GPU memory only when it is flushed
//   discreet         it is late, but does not ask for the flush
//   refuses          registering GPU memory fails
//   unplugged        connecting fails
//   breaks           sends fail once a file named "broken" exists
//   near             it hangs on the processor, at the folder 0000:99:00.0
//   aborted          a connection may close with requests in flight
//   rails            it has two NICs, each of which reaches only its namesake
//   host             it serves ranks on host memory
//
// Like AWS's plugin, it needs a CUDA context in every call. It also has an endpoint for each NIC and
// thread that connects, which that thread must outlast, and which must be there before any link is.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "gpu_net: not so: %s\n", #condition), abort()))

enum { SUCCESS = 0, SYSTEM_ERROR = 2, HOST = 1, CUDA = 2, DMA_BUF = 4 };
enum { DEPTH = 8, MAX_BYTES = 132 << 10 };

struct Wire {
  atomic_uint posted, sent;
  size_t bytes[DEPTH];
  char data[DEPTH][MAX_BYTES];
};

struct Region {
  char* start;
  size_t bytes;
  int kind;
};

struct Request {
  struct Comm* comm;
  int receives, is_flushed;
  unsigned number;
  char* data;
  size_t bytes;
  const struct Region* region;
};

struct Comm {
  struct Wire* wire;
  void* stream;
  int regions, in_flight, thread, device;
  unsigned direct_messages;
  struct Request requests[DEPTH];
};

struct Properties {
  const char *name, *pci_path;
  uint64_t guid;
  int kinds, is_global, forces_flush, speed, port;
  float latency;
  int max_comms, max_receives, device_type, device_version, members[5];
  size_t max_message, max_collective;
};

static int has(const char* word) { return strstr(getenv("GPU_NET"), word) != NULL; }

static void* driver(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

static void check_context(void) {
  if (has("host")) return;
  void* context = NULL;
  int (*current)(void**) = driver("cuCtxGetCurrent");
  CHECK(current(&context) == 0 && context != NULL);
}

static _Thread_local int has_endpoint[2];

// The bytes that each NIC has sent from host memory, and from a GPU's.
atomic_size_t gpu_net_sent[2][2];

static int device_of(const char* wire) { return wire[strlen(wire) - 1] - '0'; }

// The simulator's copies stand in for DMA.
static void copy(struct Comm* comm, const struct Region* region, void* to, void* from, size_t bytes) {
  if (region->kind == HOST) {
    memcpy(to, from, bytes);
    return;
  }
  int (*create)(void**, unsigned) = driver("cuStreamCreate");
  int (*start)(void*, void*, size_t, void*) = driver("cuMemcpyAsync");
  int (*finish)(void*) = driver("cuStreamSynchronize");
  CHECK(comm->stream || create(&comm->stream, 1) == 0);
  CHECK(start(to, from, bytes, comm->stream) == 0 && finish(comm->stream) == 0);
  comm->direct_messages++;
}

static struct Comm* open_comm(const char* name) {
  struct Comm* comm = calloc(1, sizeof *comm);
  comm->device = device_of(name);
  CHECK(has_endpoint[comm->device] || has("host"));
  comm->thread = gettid();
  const int file = open(name, O_RDWR | O_CREAT, 0600);
  CHECK(file >= 0 && ftruncate(file, sizeof(struct Wire)) == 0);
  comm->wire = mmap(NULL, sizeof(struct Wire), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return comm;
}

static int init(void* log) { return (void)log, check_context(), SUCCESS; }

static int devices(int* count) { return *count = has("rails") ? 2 : 1, SUCCESS; }

static int get_properties(int device, struct Properties* properties) {
  *properties = (struct Properties){
      .name = device ? "gpu_net1" : "gpu_net0",
      .pci_path = has("near") ? "0000:99:00.0" : NULL,
      .guid = device,
      .kinds = HOST | (has("peermem") ? CUDA : 0) | (has("dmabuf") ? DMA_BUF : 0),
      .forces_flush = has("late") && !has("discreet"),
      .speed = 100000,
      .max_comms = 1024,
      .max_receives = 1,
      .max_message = 1 << 30,
  };
  return SUCCESS;
}

static int listen_on(int device, char* handle, void** listener) {
  static atomic_int count;
  check_context();
  has_endpoint[device] = 1;
  sprintf(handle, "wire-%d-%d-%d", getpid(), count++, device);
  *listener = strdup(handle);
  return SUCCESS;
}

static int connect_to(int device, char* handle, void** comm, void* on_gpu) {
  (void)on_gpu, check_context();
  CHECK(device == device_of(handle));
  if (has("unplugged")) return SYSTEM_ERROR;
  *comm = open_comm(handle);
  return SUCCESS;
}

static int accept_on(char* listener, void** comm, void* on_gpu) {
  (void)on_gpu, check_context();
  *comm = access(listener, F_OK) == 0 ? open_comm(listener) : NULL;
  return SUCCESS;
}

static int add_region(struct Comm* comm, char* start, size_t bytes, int kind, struct Region** made) {
  check_context();
  if (kind != HOST && has("refuses")) return SYSTEM_ERROR;
  *made = malloc(sizeof **made);
  **made = (struct Region){start, bytes, kind};
  comm->regions++;
  return SUCCESS;
}

static int register_memory(struct Comm* comm, char* start, size_t bytes, int kind, struct Region** made) {
  CHECK(kind == HOST || has("peermem"));
  return add_region(comm, start, bytes, kind, made);
}

static int register_dma_buf(struct Comm* comm, char* start, size_t bytes, int kind, uint64_t offset,
                            int file, struct Region** made) {
  // The simulator's dma-buf holds the address and the length of its range, which is a whole
  // allocation. Another process maps that elsewhere.
  uint64_t range[2], base, length;
  int (*find)(uint64_t*, uint64_t*, char*) = driver("cuMemGetAddressRange_v2");
  CHECK(has("dmabuf") && kind == CUDA && pread(file, range, sizeof range, 0) == sizeof range);
  CHECK(find(&base, &length, start) == 0 && length == range[1]);
  CHECK(base + offset == (uint64_t)start && offset + bytes <= range[1] && offset % 4096 == 0);
  return add_region(comm, start, bytes, kind, made);
}

static int deregister(struct Comm* comm, struct Region* region) {
  check_context();
  comm->regions--;
  free(region);
  return SUCCESS;
}

static struct Request* request(struct Comm* comm, unsigned number, int receives, char* data,
                               size_t bytes, const struct Region* region) {
  CHECK(region->start <= data && data + bytes <= region->start + region->bytes && bytes <= MAX_BYTES);
  check_context();
  comm->in_flight++;
  comm->requests[number % DEPTH] = (struct Request){comm, receives, 0, number, data, bytes, region};
  return &comm->requests[number % DEPTH];
}

static int isend(struct Comm* comm, char* data, size_t bytes, int tag, struct Region* region, void** made) {
  const unsigned number = comm->wire->sent;
  (void)tag, *made = NULL;
  if (has("breaks") && access("broken", F_OK) == 0) return SYSTEM_ERROR;
  if (number == comm->wire->posted) return SUCCESS;
  *made = request(comm, number, 0, data, bytes, region);
  copy(comm, region, comm->wire->data[number % DEPTH], data, bytes);
  comm->wire->bytes[number % DEPTH] = bytes;
  gpu_net_sent[comm->device][region->kind != HOST] += bytes;
  comm->wire->sent++;
  return SUCCESS;
}

static int irecv(struct Comm* comm, int count, char** data, size_t* bytes, int* tags,
                 struct Region** regions, void** made) {
  (void)tags, CHECK(count == 1);
  *made = request(comm, comm->wire->posted, 1, *data, *bytes, *regions);
  comm->wire->posted++;
  return SUCCESS;
}

static void land(struct Request* request) {
  char* message = request->comm->wire->data[request->number % DEPTH];
  copy(request->comm, request->region, request->data, message, request->bytes);
}

static int iflush(struct Comm* comm, int count, char** data, int* bytes, struct Region** regions, void** made) {
  CHECK(has("late") && count == 1 && *bytes > 0 && (*regions)->kind == CUDA);
  for (struct Request* request = comm->requests; request < comm->requests + DEPTH; request++) {
    if (request->data == *data && !request->is_flushed) {
      request->is_flushed = 1;
      return *made = request, SUCCESS;
    }
  }
  return SYSTEM_ERROR;
}

static int test(struct Request* request, int* done, int* bytes) {
  struct Wire* wire = request->comm->wire;
  // A flush takes two tests, so that not waiting for it shows.
  *done = request->is_flushed ? request->is_flushed++ == 2 : wire->sent > request->number;
  request->comm->in_flight -= *done && !request->is_flushed;
  if (*done && request->receives) {
    CHECK(wire->bytes[request->number % DEPTH] <= request->bytes);
    request->bytes = wire->bytes[request->number % DEPTH];
    if (request->region->kind == HOST || !has("late") || request->is_flushed) land(request);
  }
  *bytes = request->bytes;
  return SUCCESS;
}

static int close_comm(struct Comm* comm, const char* direction) {
  check_context();
  CHECK(comm->regions == 0 && (comm->in_flight == 0 || has("aborted")));
  CHECK(tgkill(getpid(), comm->thread, 0) == 0);
  if (comm->direct_messages > 0) fprintf(stderr, "gpu_net: moved messages %s GPU memory\n", direction);
  munmap(comm->wire, sizeof *comm->wire);
  free(comm);
  return SUCCESS;
}

static int close_send(struct Comm* comm) { return close_comm(comm, "out of"); }
static int close_receive(struct Comm* comm) { return close_comm(comm, "into"); }
static int close_listener(char* listener) { return check_context(), free(listener), SUCCESS; }

const void* const ncclNetPlugin_v9[20] = {
    "GpuNet", init,  devices, get_properties, listen_on, connect_to, accept_on,     register_memory,
    register_dma_buf, deregister, isend, irecv, iflush,  test,       close_send,    close_receive,
    close_listener,
};
