/* Preloaded before the library, this plants the fault that the macro defined for it names. */
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#if defined(SHORT_ALL_REDUCE)
ncclResult_t ncclAllReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return pncclAllReduce(send, recv, count - 1, type, op, comm, stream);
}
#elif defined(ABORT_HANGS)
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  sleep(600);
  return pncclCommAbort(comm);
}
#elif defined(BUSY_AT_LOAD)
static void* idle(void* argument) { return argument; }

__attribute__((constructor)) static void load(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, idle, NULL);
  fopen("/dev/null", "r");
}
#endif
