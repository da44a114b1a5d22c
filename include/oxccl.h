/* What oxccl offers beyond NCCL and MSCCL. docs/reference/c.md has examples.
 *
 * Unless a call says otherwise, it behaves like NCCL's: on a host communicator it returns with the
 * result, on a CUDA communicator it is put on `stream` and can be captured, and it may be part of a
 * group. Tensors are contiguous and row-major. Lists and shapes are in host memory, and are read
 * before the call returns. */
#ifndef OXCCL_H_
#define OXCCL_H_

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Communicators ---- */

/* A `device` is the ordinal of a GPU or one of these. All ranks must choose the same kind. */
#define OXCCL_DEVICE_HOST (-1)    /* Host memory, whatever GPUs there are. */
#define OXCCL_DEVICE_DEFAULT (-2) /* As ncclCommInitRank chooses; only this heeds OXCCL_DEVICE. */

/* ncclCommInitRankConfig on a chosen device. `config` may be null. */
ncclResult_t oxcclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                               int device, const ncclConfig_t* config);

/* Joins the processes that mpirun, torchrun or srun started. With no launcher, the process is the
 * only rank. A job may make several communicators so, in the same order on all ranks. `config` may
 * be null. */
ncclResult_t oxcclCommInitFromEnv(ncclComm_t* comm, int device, const ncclConfig_t* config);

/* This process's place in that job, without waiting for anyone. `localRank` counts within the host,
 * and is the usual choice of GPU. Any pointer may be null. */
ncclResult_t oxcclGetLaunchInfo(int* rank, int* nranks, int* localRank);

/* Waits until the calls made on `comm` have run, and returns its failure if it has one. Not for use
 * in a group. */
ncclResult_t oxcclCommSynchronize(ncclComm_t comm);

/* Sets `hasLeft` to 1 if `rank` is known to have destroyed or aborted `comm`, exited or died, and
 * otherwise to 0. Any thread may ask at any moment, also once `comm` has failed. */
ncclResult_t oxcclCommHasLeft(ncclComm_t comm, int rank, int* hasLeft);

/* Labels the later calls on `comm`, so that ranks which mean different things by their bytes fail.
 *
 * With 0, the default, NCCL's calls that only move data match if their bytes do. With any other
 * label, collectives, sends and receives match only if both their labels and their types are equal.
 * 1 says no more than the type. Higher labels are the program's own, such as hashes of shapes. */
ncclResult_t oxcclCommSetLabel(ncclComm_t comm, unsigned int label);

/* What a refused call was to be. */
typedef enum {
  oxcclCallCollective = 0,
  oxcclCallSend = 1,
  oxcclCallRecv = 2,
  oxcclCallExchange = 3, /* Sends and receives whose peers are not known. */
  oxcclCallAny = 4,      /* A collective or an exchange. */
  oxcclCallChild = 5     /* A split, shrink or grow. */
} oxcclCallKind_t;

/* For a binding that refuses a call itself: treats it as one that the library refused, for `reason`.
 *
 * Ranks that make the call then fail with that reason, unless this rank repeats it within 3 s. It
 * fails an open group. `peer` is that of a send or a receive, or -1 if that is not known. Do not use
 * it for an error that the library returned. */
ncclResult_t oxcclReportRefusal(ncclComm_t comm, oxcclCallKind_t kind, int peer,
                                const char* reason);

/* Lets a program with signal handlers of its own, such as an interpreter, end a call that waits.
 *
 * While a call of this thread waits for other ranks or for the GPU, it runs check(user) about 20
 * times a second. If that returns non-zero, the call returns ncclInvalidUsage and its communicator
 * has failed for good. `check` must not call the library. Null removes it. Init does not run it: a
 * non-blocking init can be aborted instead. */
typedef int (*oxcclInterruptCheck_t)(void* user);
ncclResult_t oxcclSetInterruptCheck(oxcclInterruptCheck_t check, void* user);

/* What ran the last call on `comm`: the base name of a plan file (even if a built-in algorithm did
 * a tail that the plan's chunks do not divide), or "builtin:NAME". The library owns the string. */
const char* oxcclLastAlgorithm(ncclComm_t comm);

/* ---- Operators ---- */

/* For integer types, wherever an ncclRedOp_t is taken. Floats give ncclInvalidArgument. */
#define oxcclBitAnd ((ncclRedOp_t)0x40000000)
#define oxcclBitOr ((ncclRedOp_t)0x40000001)
#define oxcclBitXor ((ncclRedOp_t)0x40000002)

/* ---- Exchanges ---- */

/* Neighbour exchange: all the sends and receives at once, so that no order of the lists can
 * deadlock. Each list has `nsends` or `nrecvs` entries. A rank may be listed twice, and may list
 * itself: the k-th send to a rank meets that rank's k-th receive from the sender, and their sizes
 * must be equal. Ranks that nobody lists need not call. */
ncclResult_t oxcclNeighborExchange(int nsends, const int* sendRanks, const void* const* sendbuffs,
                                   const size_t* sendcounts, int nrecvs, const int* recvRanks,
                                   void* const* recvbuffs, const size_t* recvcounts,
                                   ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);

/* 2-D halo exchange. `sendbuff` has the shape {N, C, H, W}. `recvbuff` may overlap it, and gets
 * the same with the received borders and corners attached: its shape is
 * {N, C, top + H + bottom, left + W + right}, by `recvWidths`.
 *
 * Ranks go clockwise: top, top-right, right, bottom-right, bottom, bottom-left, left, top-left. -1
 * is none. Widths are {top, bottom, left, right}, and a corner has those of its two sides. What a
 * rank sends in one direction, its neighbour receives from the opposite one. A border or corner that
 * has a size but no rank to receive from is filled with zeros.
 *
 * A send width is at most the tensor's height or width. Tiles may differ in size if those that share
 * a side agree on it. A rank may be the neighbour in several directions, or its own. */
ncclResult_t oxcclHaloExchange(const void* sendbuff, void* recvbuff, const size_t shape[4],
                               ncclDataType_t datatype, const int sendRanks[8],
                               const int recvRanks[8], const size_t sendWidths[4],
                               const size_t recvWidths[4], ncclComm_t comm, cudaStream_t stream);

/* Cuts `sendbuff` along `splitDim` into an equal part for each rank, and joins the parts received,
 * in rank order, along `concatDim`. Negative dimensions count from the end. `shape` is that of
 * `sendbuff`, and the same on all ranks. `recvbuff` has as many elements, and may overlap it.
 * Where the parts are contiguous on both sides, plans for all-to-all may serve the call. */
ncclResult_t oxcclAlltoAllByDim(const void* sendbuff, void* recvbuff, int ndims,
                                const size_t* shape, int splitDim, int concatDim,
                                ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);

/* No rank gets past this until all have reached it. On GPUs it is the streams that wait. */
ncclResult_t oxcclBarrier(ncclComm_t comm, cudaStream_t stream);

/* ---- Requests ---- */

/* Sends and receives on a host communicator that return at once, and go on while the program does
 * something else. Any thread may post or wait, also while another is in a collective. They never meet
 * ncclSend or ncclRecv, are no part of a group, and hold up no other call.
 *
 * A receive takes the first message with its tag from `peer`, or from any rank. Messages from one
 * rank keep their order. If the message is longer than the receive or their labels differ, the
 * receive fails with ncclInvalidArgument and the message is dropped. A send is over once its buffer is
 * free. A buffer stays untouched until its request is over, and a receive's overlaps no other's.
 *
 * While a receive waits for a rank, that rank's other messages are kept in memory, without limit.
 *
 * A request that needs a rank which has left or died fails alone. The others outlast that, and a
 * failed collective too, unless they need a network link that has carried nothing yet. Finalizing or
 * destroying `comm` waits for the sends and ends the receives; a send fails if its peer ends too
 * without taking it. Aborting or revoking `comm` ends both, as does destroying it after a failure. */
typedef unsigned long long oxcclRequest_t;
#define OXCCL_REQUEST_NULL 0
#define OXCCL_ANY_RANK (-1)

ncclResult_t oxcclPostSend(const void* sendbuff, size_t bytes, unsigned int label, int peer,
                           long long tag, ncclComm_t comm, oxcclRequest_t* request);
ncclResult_t oxcclPostRecv(void* recvbuff, size_t bytes, unsigned int label, int peer,
                           long long tag, ncclComm_t comm, oxcclRequest_t* request);

/* Waits for about `seconds` at most: 0 only tests, and a negative time sets no limit.
 *
 * Once the request is over, this sets it to OXCCL_REQUEST_NULL and returns how it went. On success it
 * gives the other rank and the message's length; either pointer may be null. Otherwise the request
 * stays posted, and the result is ncclInProgress, or the error of OXCCL_TIMEOUT or an interrupt check. */
ncclResult_t oxcclRequestWait(ncclComm_t comm, oxcclRequest_t* request, double seconds, int* peer,
                              size_t* bytes);

/* As oxcclReportRefusal, for a post. If `peer` waits for it with this tag, and this rank does not
 * repeat it within 3 s, the peer's request fails with the reason. */
ncclResult_t oxcclReportRefusedPost(ncclComm_t comm, oxcclCallKind_t kind, int peer, long long tag,
                                    const char* reason);

/* ---- Trees ---- */

#define OXCCL_MAX_ARITY 15

/* ncclBroadcast and ncclReduce over a tree, whatever plans are loaded. The ranks of a host form a
 * subtree, so the data enters or leaves each host once. A rank has at most `arity` children on its
 * own host, and as many on others. `arity` is from 1 to OXCCL_MAX_ARITY, and the same on all ranks.
 * Across hosts, the children are capped at 7 on the rank's own host and 8 on others. */
ncclResult_t oxcclTreeBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                                ncclDataType_t datatype, int root, int arity, ncclComm_t comm,
                                cudaStream_t stream);
ncclResult_t oxcclTreeReduce(const void* sendbuff, void* recvbuff, size_t count,
                             ncclDataType_t datatype, ncclRedOp_t op, int root, int arity,
                             ncclComm_t comm, cudaStream_t stream);

/* ---- Chunked collectives ---- */

#define OXCCL_MAX_DIMS 32

/* Runs on the calling thread, once at the start and once after each chunk. It may abort the
 * communicator, which ends the call. */
typedef void (*oxcclProgressCallback_t)(size_t doneElements, size_t totalElements,
                                        size_t doneChunks, size_t totalChunks, void* user);

/* ncclAllReduce and ncclBroadcast of a tensor, in chunks of at most budgetBytes / nranks bytes. A
 * budget too small for one element per rank is an error. The tensor may be empty, and has up to
 * OXCCL_MAX_DIMS dimensions. The buffers must be the same or lie apart. `progress` may be null.
 *
 * The ranks first agree on shape, type, operator, root and budget. If they differ, or one has a bad
 * argument, all get ncclInvalidArgument naming the rank and the field; no data has then moved, and
 * the communicator stays usable.
 *
 * These return once the result is there, also on GPUs, and cannot be grouped or captured. */
ncclResult_t oxcclChunkedAllReduce(const void* sendbuff, void* recvbuff, int ndims,
                                   const size_t* shape, ncclDataType_t datatype, ncclRedOp_t op,
                                   size_t budgetBytes, oxcclProgressCallback_t progress, void* user,
                                   ncclComm_t comm, cudaStream_t stream);
ncclResult_t oxcclChunkedBroadcast(const void* sendbuff, void* recvbuff, int ndims,
                                   const size_t* shape, ncclDataType_t datatype, int root,
                                   size_t budgetBytes, oxcclProgressCallback_t progress, void* user,
                                   ncclComm_t comm, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
