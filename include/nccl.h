/* oxccl's declaration of the NCCL 2.32 ABI and of MSCCL's additions to it, for C99 and C++11.
 *
 * On a CUDA communicator, buffers are device memory and a call is queued on its stream. On a host
 * communicator they are plain memory, the stream is ignored, and a call (or the outermost
 * ncclGroupEnd) returns when its result is ready.
 *
 * Counts are in elements, and buffers need only the alignment of one element. A buffer that a rank
 * does not use, because the count is 0 or the rank is not the root, may be NULL. After a failure,
 * ncclGetLastError gives the cause. Each nccl function has a pnccl twin, for profilers.
 *
 * docs/reference/c.md has the rules that all calls share.
 */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* NCCL programs count on this header to bring in CUDA's, so it does where they can be found. */
#if defined(__has_include) && !defined(OXCCL_NO_CUDA_HEADERS)
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#ifdef __cplusplus
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#if CUDART_VERSION >= 11080
#include <cuda_fp8.h>
#endif
#endif
#endif
#endif
#ifndef CUDART_VERSION
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Each NCCL function has a twin named pnccl..., through which a profiler that wraps it calls it. */
#define NCCL_DECLARE_(result, name, parameters) \
  result name parameters;                       \
  result p##name parameters

/* ---- Version ---- */

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23207
/* Up to 2.8 the minor version had one digit. */
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))

/* ---- Basic types ---- */

typedef struct ncclComm* ncclComm_t;
#define NCCL_COMM_NULL NULL

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclSystemError = 2,
  ncclInternalError = 3,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5,
  ncclRemoteError = 6,
  ncclInProgress = 7,
  ncclTimeout = 8,
  ncclNumResults = 9
} ncclResult_t;

typedef enum {
  ncclInt8 = 0,
  ncclUint8 = 1,
  ncclInt32 = 2,
  ncclUint32 = 3,
  ncclInt64 = 4,
  ncclUint64 = 5,
  ncclFloat16 = 6,
  ncclFloat32 = 7,
  ncclFloat64 = 8,
  ncclBfloat16 = 9,
  ncclFloat8e4m3 = 10,
  ncclFloat8e5m2 = 11,
  ncclNumTypes = 12,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

/* Operators made by ncclRedOpCreatePreMulSum lie from ncclNumOps to ncclMaxRedOp. */
typedef enum {
  ncclSum = 0,
  ncclProd = 1,
  ncclMax = 2,
  ncclMin = 3,
  ncclAvg = 4,
  ncclNumOps = 5,
  ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

typedef enum { ncclScalarDevice = 0, ncclScalarHostImmediate = 1 } ncclScalarResidence_t;

/* ---- Communicator settings ---- */

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT (-0x7fffffff - 1) /* INT_MIN */
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0f)

#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

typedef enum {
  ncclHostCftDefault = NCCL_CONFIG_UNDEF_INT,
  ncclHostCftEnable = 1,
  ncclHostCftDisable = 2,
  ncclHostCftFallback = 3
} ncclHostCftMode_t;

typedef enum {
  ncclNvlsHostModeDefault = NCCL_CONFIG_UNDEF_INT,
  ncclNvlsHostModeEnable = 0,
  ncclNvlsHostModeDisableTransport = 1,
  ncclNvlsHostModeDisableSymmetricMultimem = 2,
  ncclNvlsHostModeDisable = INT_MAX
} ncclNvlsHostMode_t;

/* Start from NCCL_CONFIG_INITIALIZER, which leaves every setting undefined. The structure grows at
 * its end; `size` tells the library which fields the caller's copy has.
 *
 * These fields count, and the others are ignored: blocking, minCTAs, maxCTAs, netName,
 * trafficClass, commName, graphUsageMode, numRmaCtx, numRmaSig and nvlsHostMode. */
typedef struct ncclConfig_v23100 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int blocking;
  int cgaClusterSize; /* since 2.17 */
  int minCTAs;
  int maxCTAs;
  const char* netName;
  int splitShare;       /* since 2.18 */
  int trafficClass;     /* since 2.26 */
  const char* commName; /* since 2.27 */
  int collnetEnable;
  int CTAPolicy;
  int shrinkShare;
  int nvlsCTAs;
  int nChannelsPerNetPeer; /* since 2.28 */
  int nvlinkCentricSched;
  int graphUsageMode; /* since 2.29 */
  int numRmaCtx;
  int maxP2pPeers;         /* since 2.30 */
  int graphStreamOrdering; /* since 2.30.5 */
  int launchOrderImplicit; /* after 2.30 */
  int numRmaSig;
  int rmaEagerInit;
  int hostCftMode;
  int nvlsHostMode;
} ncclConfig_t;

#define NCCL_UNDEF_2_ NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT
#define NCCL_UNDEF_4_ NCCL_UNDEF_2_, NCCL_UNDEF_2_
#define NCCL_CONFIG_INITIALIZER                                                      \
  {sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_UNDEF_4_,           \
   NCCL_CONFIG_UNDEF_PTR, NCCL_UNDEF_2_, NCCL_CONFIG_UNDEF_PTR, NCCL_UNDEF_4_,       \
   NCCL_UNDEF_4_, NCCL_UNDEF_4_, NCCL_UNDEF_2_, NCCL_CONFIG_UNDEF_INT}

/* ---- The library ---- */

NCCL_DECLARE_(ncclResult_t, ncclGetVersion, (int* version));

/* A fixed description of a result code. */
NCCL_DECLARE_(const char*, ncclGetErrorString, (ncclResult_t result));

/* A sentence on the cause of the communicator's failure, or else of this thread's last error, or
 * else of the process's. `comm` may be NULL. */
NCCL_DECLARE_(const char*, ncclGetLastError, (ncclComm_t comm));

/* Reads NCCL_DEBUG and NCCL_DEBUG_FILE again. */
NCCL_DECLARE_(void, ncclResetDebugInit, (void));

/* Memory of the kind that communicators work on: the current device's, or else the host's. */
NCCL_DECLARE_(ncclResult_t, ncclMemAlloc, (void** buffer, size_t bytes));
NCCL_DECLARE_(ncclResult_t, ncclMemFree, (void* buffer));

/* ---- Communicators ---- */

/* One rank makes the id and passes it to the others by its own means. */
NCCL_DECLARE_(ncclResult_t, ncclGetUniqueId, (ncclUniqueId* id));

/* Waits for all ranks, unless the config says not to block. A thread that creates several blocking
 * ranks must do so inside one group. */
NCCL_DECLARE_(ncclResult_t, ncclCommInitRank,
              (ncclComm_t* comm, int ranks, ncclUniqueId id, int rank));
NCCL_DECLARE_(ncclResult_t, ncclCommInitRankConfig,
              (ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config));

/* Creates all ranks in this process: rank i on devices[i], or on device i if `devices` is NULL. */
NCCL_DECLARE_(ncclResult_t, ncclCommInitAll, (ncclComm_t* comms, int ranks, const int* devices));

/* Finalize waits for the rank's queued work. Destroy does that too, and frees the rank. Abort ends
 * the work instead, and may be called while another thread waits in one of its calls. */
NCCL_DECLARE_(ncclResult_t, ncclCommFinalize, (ncclComm_t comm));
NCCL_DECLARE_(ncclResult_t, ncclCommDestroy, (ncclComm_t comm));
NCCL_DECLARE_(ncclResult_t, ncclCommAbort, (ncclComm_t comm));

NCCL_DECLARE_(ncclResult_t, ncclCommCount, (const ncclComm_t comm, int* ranks));
NCCL_DECLARE_(ncclResult_t, ncclCommUserRank, (const ncclComm_t comm, int* rank));
NCCL_DECLARE_(ncclResult_t, ncclCommCuDevice, (const ncclComm_t comm, int* device));

/* The failure, if any, that has stopped the communicator, or ncclInProgress while it or a child is
 * being set up or finalized without blocking. Being revoked is no failure. Any thread may ask. */
NCCL_DECLARE_(ncclResult_t, ncclCommGetAsyncError, (ncclComm_t comm, ncclResult_t* error));

/* NVIDIA declares this in nccl_device.h. oxccl reports no GIN, multimem or CFT support. */
typedef struct ncclCommProperties {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int rank;
  int nRanks;
  int cudaDev;
  int nvmlDev;
  bool deviceApiSupport;
  bool multimemSupport;
  int ginType;
  int nLsaTeams;
  bool hostRmaSupport;
  int railedGinType;
  uint64_t commHash;
  int ginMinStride;
  int ginConnectionType;
  bool ginSupport[64];
  size_t devCommRuntimeVersionSize;
  bool cftSupport;
  bool cftMulticastSupport;
  bool cftCountedSupport;
} ncclCommProperties_t;

#define NCCL_COMM_PROPERTIES_INITIALIZER \
  {sizeof(ncclCommProperties_t), NCCL_API_MAGIC, NCCL_VERSION_CODE}

NCCL_DECLARE_(ncclResult_t, ncclCommQueryProperties,
              (ncclComm_t comm, ncclCommProperties_t* properties));

/* ---- Groups ---- */

/* The calls that a thread makes between these start together at its outermost ncclGroupEnd. If one
 * is refused, none runs but those that finalize or destroy. */
NCCL_DECLARE_(ncclResult_t, ncclGroupStart, (void));
NCCL_DECLARE_(ncclResult_t, ncclGroupEnd, (void));

/* ---- Operators ---- */

/* A sum in which this rank's input is first multiplied by *scalar. A host scalar is read now, a
 * device scalar when a call runs. The operator serves only `comm` and `type`, and may be destroyed
 * as soon as the calls that use it have been made. */
NCCL_DECLARE_(ncclResult_t, ncclRedOpCreatePreMulSum,
              (ncclRedOp_t* op, void* scalar, ncclDataType_t type, ncclScalarResidence_t residence,
               ncclComm_t comm));
NCCL_DECLARE_(ncclResult_t, ncclRedOpDestroy, (ncclRedOp_t op, ncclComm_t comm));

/* ---- Collectives ----
 *
 * With n ranks, and sizes in units of `count` elements:
 *
 *                    send       recv       in place when
 *   AllReduce        1          1          send == recv
 *   Reduce           1          1 at root  send == recv
 *   Broadcast        1 at root  1          send == recv
 *   AllGather        1          n          send == recv + rank * count
 *   Gather           1          n at root  send == recv + root * count
 *   ReduceScatter    n          1          recv == send + rank * count
 *   Scatter          n at root  1          recv == send + root * count
 *   AlltoAll         n          n          send == recv
 */

NCCL_DECLARE_(ncclResult_t, ncclAllReduce,
              (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
               ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclReduce,
              (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
               int root, ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclBroadcast,
              (const void* send, void* recv, size_t count, ncclDataType_t type, int root,
               ncclComm_t comm, cudaStream_t stream));
/* ncclBroadcast in place. */
NCCL_DECLARE_(ncclResult_t, ncclBcast,
              (void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
               cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclAllGather,
              (const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
               cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclGather,
              (const void* send, void* recv, size_t count, ncclDataType_t type, int root,
               ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclReduceScatter,
              (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
               ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclScatter,
              (const void* send, void* recv, size_t count, ncclDataType_t type, int root,
               ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclAlltoAll,
              (const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
               cudaStream_t stream));

/* ---- Send and receive ----
 *
 * Between two ranks, the k-th send meets the k-th receive. Either may wait for the other, so those
 * that depend on each other, such as an exchange or a send to oneself, belong in one group.
 */

NCCL_DECLARE_(ncclResult_t, ncclSend,
              (const void* send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
               cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclRecv,
              (void* recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
               cudaStream_t stream));

/* ---- MSCCL ---- */

/* MSCCL's spelling of ncclAlltoAll. */
NCCL_DECLARE_(ncclResult_t, ncclAllToAll,
              (const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
               cudaStream_t stream));

/* RCCL's all-to-all with a count and an offset, in elements, for each peer. */
NCCL_DECLARE_(ncclResult_t, ncclAllToAllv,
              (const void* send, const size_t sendCounts[], const size_t sendOffsets[], void* recv,
               const size_t recvCounts[], const size_t recvOffsets[], ncclDataType_t type,
               ncclComm_t comm, cudaStream_t stream));

/* Runs a plan whose collective is "custom": the one at `index` in the order of loading, or if that
 * is not one, the first that fits. Its chunks must divide `count`. */
NCCL_DECLARE_(ncclResult_t, ncclCustomCollective,
              (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
               int index, ncclComm_t comm, cudaStream_t stream));

typedef int mscclAlgoHandle_t;

/* Loads a plan file for mscclRunAlgo, which runs it whatever its size range. `peer` and the four
 * arrays are not used, and the arrays may be NULL.
 *
 * On GPUs, a plan's first run on a communicator waits for all ranks, so its group may hold only
 * runs of that plan. Plans that the environment names get their links at init instead. */
ncclResult_t mscclLoadAlgo(const char* path, mscclAlgoHandle_t* handle, int rank);
ncclResult_t mscclRunAlgo(const void* send, const size_t sendCounts[], const size_t sendOffsets[],
                          void* recv, const size_t recvCounts[], const size_t recvOffsets[],
                          size_t count, ncclDataType_t type, int root, int peer, ncclRedOp_t op,
                          mscclAlgoHandle_t handle, ncclComm_t comm, cudaStream_t stream);
ncclResult_t mscclUnloadAlgo(mscclAlgoHandle_t handle);

/* ---- Communicators made from others, or from several ids ----
 *
 * A child has its parent's device and links of its own, so the parent may have failed or been
 * revoked. Aborting the parent ends the set-up of its children.
 */

#define NCCL_SPLIT_NOCOLOR (-1)
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0

NCCL_DECLARE_(ncclResult_t, ncclCommInitRankScalable,
              (ncclComm_t* comm, int ranks, int rank, int idCount, ncclUniqueId* ids,
               ncclConfig_t* config));

/* Called by all ranks. Those of one colour form a child, ordered by key and then by old rank. With
 * NCCL_SPLIT_NOCOLOR the child is NULL. */
NCCL_DECLARE_(ncclResult_t, ncclCommSplit,
              (ncclComm_t comm, int color, int key, ncclComm_t* child, ncclConfig_t* config));

/* Called only by the ranks that stay, so the others may be dead. NCCL_SHRINK_ABORT first ends the
 * parent's work. */
NCCL_DECLARE_(ncclResult_t, ncclCommShrink,
              (ncclComm_t comm, int* excluded, int excludedCount, ncclComm_t* child,
               ncclConfig_t* config, int flags));

/* New ranks pass this id, their rank and a NULL `comm` to ncclCommGrow. The old ranks pass their
 * `comm` and keep their numbers. */
NCCL_DECLARE_(ncclResult_t, ncclCommGetUniqueId, (ncclComm_t comm, ncclUniqueId* id));
NCCL_DECLARE_(ncclResult_t, ncclCommGrow,
              (ncclComm_t comm, int ranks, const ncclUniqueId* id, int rank, ncclComm_t* child,
               ncclConfig_t* config));

/* Ends the rank's work and refuses more. It can still be split, shrunk and destroyed. */
NCCL_DECLARE_(ncclResult_t, ncclCommRevoke, (ncclComm_t comm, int flags));

/* ---- Registered buffers ----
 *
 * Calls work alike on any buffer, registered or not. A handle is released once, on the same
 * communicator. An empty buffer gets NULL, and deregistering NULL does nothing.
 *
 * Registering a window is collective, and gives NULL on all ranks if the memory cannot be one.
 * Ranks may give different sizes. In a group it runs before the other calls. Each rank deregisters
 * by itself, and freeing the memory or ending the communicator does so too.
 */

typedef struct ncclWindow_vidmem* ncclWindow_t;

#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_GIN_ONLY 4
#define NCCL_WIN_CFT_COUNTED 8
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096

NCCL_DECLARE_(ncclResult_t, ncclCommRegister,
              (const ncclComm_t comm, void* buffer, size_t bytes, void** handle));
NCCL_DECLARE_(ncclResult_t, ncclCommDeregister, (const ncclComm_t comm, void* handle));
NCCL_DECLARE_(ncclResult_t, ncclCommWindowRegister,
              (ncclComm_t comm, void* buffer, size_t bytes, ncclWindow_t* window, int flags));
NCCL_DECLARE_(ncclResult_t, ncclCommWindowDeregister, (ncclComm_t comm, ncclWindow_t window));
NCCL_DECLARE_(ncclResult_t, ncclWinGetUserPtr,
              (ncclComm_t comm, ncclWindow_t window, void** buffer));

/* ---- A communicator's memory ----
 *
 * All ranks suspend together, and resume together. In between, the GPU memory is free for other
 * uses and the communicator takes no calls. Captured graphs are valid again once it has resumed.
 * Nothing is freed on host memory or without cuMem.
 */

#define NCCL_SUSPEND_MEM 1

typedef enum {
  ncclStatGpuMemSuspend = 0,
  ncclStatGpuMemSuspended = 1,
  ncclStatGpuMemPersist = 2,
  ncclStatGpuMemTotal = 3
} ncclCommMemStat_t;

NCCL_DECLARE_(ncclResult_t, ncclCommSuspend, (ncclComm_t comm, int flags));
NCCL_DECLARE_(ncclResult_t, ncclCommResume, (ncclComm_t comm));
NCCL_DECLARE_(ncclResult_t, ncclCommMemStats,
              (ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value));

/* ---- Collectives with settings for one call ----
 *
 * The event is recorded before the launch. Forcing one of NCCL's algorithms is an error.
 */

typedef struct ncclConfigExt {
  struct ncclConfigExt* next;
  struct {
    int vendorId;
    int optionId;
  } key;
  union {
    int i;
    const char* s;
    void* raw;
  } val;
} ncclConfigExt_t;

typedef struct ncclCollConfig_v23200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  ncclConfigExt_t* ext;
  int minCTAs;
  int maxCTAs;
  int nvlsCTAs;
  int cgaClusterSize;
  const char* algSelection;
  int forceAlgSelection;
  int CTAPolicy;
  uint64_t userProfilerTag;
  cudaEvent_t launchCompletionEvent;
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                                                    \
  {sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_CONFIG_UNDEF_PTR, \
   NCCL_UNDEF_4_, NCCL_CONFIG_UNDEF_PTR, 1, NCCL_CONFIG_UNDEF_INT, 0, NCCL_CONFIG_UNDEF_PTR}

NCCL_DECLARE_(ncclResult_t, ncclAllReduceConfig,
              (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
               ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config));
NCCL_DECLARE_(ncclResult_t, ncclReduceConfig,
              (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
               int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config));
NCCL_DECLARE_(ncclResult_t, ncclBroadcastConfig,
              (const void* send, void* recv, size_t count, ncclDataType_t type, int root,
               ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config));
NCCL_DECLARE_(ncclResult_t, ncclAllGatherConfig,
              (const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
               cudaStream_t stream, const ncclCollConfig_t* config));
NCCL_DECLARE_(ncclResult_t, ncclGatherConfig,
              (const void* send, void* recv, size_t count, ncclDataType_t type, int root,
               ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config));
NCCL_DECLARE_(ncclResult_t, ncclReduceScatterConfig,
              (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
               ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config));
NCCL_DECLARE_(ncclResult_t, ncclScatterConfig,
              (const void* send, void* recv, size_t count, ncclDataType_t type, int root,
               ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config));
NCCL_DECLARE_(ncclResult_t, ncclAlltoAllConfig,
              (const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
               cudaStream_t stream, const ncclCollConfig_t* config));

/* ---- Encryption ---- */

typedef enum { NCCL_ENCRYPTION_MODE_NONE = 0, NCCL_ENCRYPTION_MODE_PSK = 1 } ncclEncryptionMode_t;

typedef struct ncclEncryptionConfig_v23200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int mode;
  const char* psk;
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER                            \
  {sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, \
   NCCL_ENCRYPTION_MODE_NONE, NCCL_CONFIG_UNDEF_PTR}

/* oxccl does not encrypt, so a pre-shared key is ncclInvalidUsage. */
NCCL_DECLARE_(ncclResult_t, ncclSetEncryption, (const ncclEncryptionConfig_t* config));

/* ---- Reading the library's settings ---- */

typedef struct ncclParamHandle* ncclParamHandle_t;

/* A key is the name of a variable other than OXCCL_SECRET, and its value is the variable's text at
 * that moment. Text lasts until the thread calls the same getter again. */
NCCL_DECLARE_(ncclResult_t, ncclParamBind, (ncclParamHandle_t* param, const char* key));
NCCL_DECLARE_(ncclResult_t, ncclParamGetI8, (ncclParamHandle_t param, int8_t* value));
NCCL_DECLARE_(ncclResult_t, ncclParamGetI16, (ncclParamHandle_t param, int16_t* value));
NCCL_DECLARE_(ncclResult_t, ncclParamGetI32, (ncclParamHandle_t param, int32_t* value));
NCCL_DECLARE_(ncclResult_t, ncclParamGetI64, (ncclParamHandle_t param, int64_t* value));
NCCL_DECLARE_(ncclResult_t, ncclParamGetU8, (ncclParamHandle_t param, uint8_t* value));
NCCL_DECLARE_(ncclResult_t, ncclParamGetU16, (ncclParamHandle_t param, uint16_t* value));
NCCL_DECLARE_(ncclResult_t, ncclParamGetU32, (ncclParamHandle_t param, uint32_t* value));
NCCL_DECLARE_(ncclResult_t, ncclParamGetU64, (ncclParamHandle_t param, uint64_t* value));
NCCL_DECLARE_(ncclResult_t, ncclParamGetStr, (ncclParamHandle_t param, const char** value));
NCCL_DECLARE_(ncclResult_t, ncclParamGet,
              (ncclParamHandle_t param, void* value, int capacity, int* length));
NCCL_DECLARE_(ncclResult_t, ncclParamGetParameter,
              (const char* key, const char** value, int* length));
NCCL_DECLARE_(ncclResult_t, ncclParamGetAllParameterKeys, (const char*** keys, int* count));
NCCL_DECLARE_(void, ncclParamDumpAll, (void));

/* ---- One-sided calls ---- */

/* A put copies from a symmetric window into a peer's window at a byte offset,
 * and then adds one to a counter there; the peer makes no call for that. A wait holds the stream
 * until each counter in its list has had `opCnt` further signals. `signal` and `context` are below
 * the config's `numRmaSig` and `numRmaCtx`, and `flags` is 0.
 *
 * Extra signals are kept for the next wait. ncclSignal needs no window. A put to the rank itself
 * must not partly overlap its source, and a source may be reused once its put has run. */

typedef struct {
  int opCnt;
  int peer;
  int sigIdx;
  int ctx;
} ncclWaitSignalDesc_t;

NCCL_DECLARE_(ncclResult_t, ncclPutSignal,
              (const void* send, size_t count, ncclDataType_t type, int peer, ncclWindow_t window,
               size_t offset, int signal, int context, unsigned int flags, ncclComm_t comm,
               cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclSignal,
              (int peer, int signal, int context, unsigned int flags, ncclComm_t comm,
               cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclWaitSignal,
              (int count, ncclWaitSignalDesc_t* signals, ncclComm_t comm, cudaStream_t stream));

/* ---- Estimating a group's time ----
 *
 * ncclGroupSimulateEnd discards the group's calls, and gives the microseconds that the cost model
 * expects of them. It waits for no other rank.
 */

typedef struct ncclSimInfo_v22200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  float estimatedTime;
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER \
  {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

NCCL_DECLARE_(ncclResult_t, ncclGroupSimulateEnd, (ncclSimInfo_t* info));

#undef NCCL_DECLARE_

#ifdef __cplusplus
}
#endif

#endif
