/* Takes four processes, as two hosts, through the life of a communicator on host memory.
 *
 * It is meant for a memory checker: each buffer is a heap block of just the right size, and outputs
 * start undefined. With any argument, it makes two mistakes for the checker to find instead.
 */
#define _POSIX_C_SOURCE 200809L
#include <oxccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXPECT(condition)                                                             \
  do {                                                                                \
    if (!(condition)) {                                                               \
      printf("line %d: not %s (%s)\n", __LINE__, #condition, ncclGetLastError(NULL)); \
      exit(1);                                                                        \
    }                                                                                 \
  } while (0)
#define OK(call) EXPECT((call) == ncclSuccess)

enum { RANKS = 4, RANK_SUM = RANKS * (RANKS - 1) / 2 };

static int* undefined(int count) { return malloc(count * sizeof(int)); }

static int* fill(int* values, int count, int first) {
  for (int i = 0; i < count; i++) values[i] = first + i;
  return values;
}

static void checkRun(const int* values, int count, int first, int step) {
  for (int i = 0; i < count; i++) EXPECT(values[i] == first + i * step);
}

static void checkAndFree(int* values, int count, int first, int step) {
  checkRun(values, count, first, step);
  free(values);
}

static void collectives(ncclComm_t comm, int rank, int count) {
  const int all = RANKS * count, next = (rank + 1) % RANKS, previous = (rank + RANKS - 1) % RANKS;
  int* part = fill(undefined(count), count, rank * count);
  int* whole = fill(undefined(all), all, rank);
  int* out;

  OK(ncclAllReduce(whole, out = undefined(all), all, ncclInt, ncclSum, comm, NULL));
  checkAndFree(out, all, RANK_SUM, RANKS);
  OK(ncclAllGather(part, out = undefined(all), count, ncclInt, comm, NULL));
  checkAndFree(out, all, 0, 1);
  OK(ncclReduceScatter(whole, out = undefined(count), count, ncclInt, ncclMax, comm, NULL));
  checkAndFree(out, count, RANKS - 1 + rank * count, 1);
  OK(ncclBroadcast(part, out = undefined(count), count, ncclInt, 1, comm, NULL));
  checkAndFree(out, count, count, 1);

  OK(ncclAlltoAll(whole, out = undefined(all), count, ncclInt, comm, NULL));
  for (int from = 0; from < RANKS; from++) checkRun(out + from * count, count, from + rank * count, 1);
  free(out);

  OK(ncclGroupStart());
  OK(ncclSend(part, count, ncclInt, next, comm, NULL));
  OK(ncclRecv(out = undefined(count), count, ncclInt, previous, comm, NULL));
  OK(ncclGroupEnd());
  checkAndFree(out, count, previous * count, 1);
  free(part);
  free(whole);
}

/* In place, in the library's own memory, and with an operator that it must free. */
static void doubledSum(ncclComm_t comm, int rank, int ranks, int count) {
  void *memory, *registration;
  ncclRedOp_t op;
  int two = 2;

  OK(ncclMemAlloc(&memory, count * sizeof(int)));
  OK(ncclCommRegister(comm, memory, count * sizeof(int), &registration));
  OK(ncclRedOpCreatePreMulSum(&op, &two, ncclInt, ncclScalarHostImmediate, comm));
  OK(ncclAllReduce(fill(memory, count, rank), memory, count, ncclInt, op, comm, NULL));
  checkRun(memory, count, ranks * (ranks - 1), 2 * ranks);
  OK(ncclAllReduce(fill(memory, count, rank), memory, count, ncclInt, ncclMin, comm, NULL));
  checkRun(memory, count, 0, 1);
  OK(ncclRedOpDestroy(op, comm));
  OK(ncclCommDeregister(comm, registration));
  OK(ncclMemFree(memory));
}

static void tour(int rank, const int idPipe[2]) {
  ncclUniqueId id;
  ncclComm_t comm, host;
  int value = 0;

  setenv("NCCL_HOSTID", rank < RANKS / 2 ? "left" : "right", 1);
  if (rank == 0) OK(ncclGetUniqueId(&id));
  for (int other = 1; other < RANKS; other++) {
    if (rank == 0) EXPECT(write(idPipe[1], &id, sizeof id) == sizeof id);
    if (rank == other) EXPECT(read(idPipe[0], &id, sizeof id) == sizeof id);
  }
  OK(ncclCommInitRank(&comm, RANKS, id, rank));
  /* Within a link's header, within a slot, and over several slots. */
  collectives(comm, rank, 1);
  collectives(comm, rank, 251);
  collectives(comm, rank, 20011);
  doubledSum(comm, rank, RANKS, 1001);
  EXPECT(ncclBcast(&value, 1, ncclInt, RANKS, comm, NULL) == ncclInvalidArgument);

  OK(ncclCommSplit(comm, rank / 2, rank, &host, NULL));
  collectives(comm, rank, 3);
  doubledSum(host, rank % 2, 2, 70001);
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(comm));

  /* One rank of each pair aborts, and the other's call fails. */
  if (rank % 2 == 1) EXPECT(ncclRecv(&value, 1, ncclInt, 0, host, NULL) == ncclRemoteError);
  OK(ncclCommAbort(host));
}

static void overrunAndLeak(void) {
  ncclComm_t comm;
  int in[64] = {0};

  OK(ncclCommInitAll(&comm, 1, NULL));
  OK(ncclAllGather(in, undefined(63), 64, ncclInt, comm, NULL));
  OK(ncclCommDestroy(comm));
}

int main(int argc, char** argv) {
  int idPipe[2], status;

  (void)argv;
  if (argc > 1) return overrunAndLeak(), 0;
  EXPECT(pipe(idPipe) == 0);
  for (int rank = 1; rank < RANKS; rank++) {
    const pid_t child = fork();
    EXPECT(child >= 0);
    if (child == 0) return tour(rank, idPipe), 0;
  }
  tour(0, idPipe);
  for (int rank = 1; rank < RANKS; rank++) EXPECT(wait(&status) > 0 && status == 0);
  puts("the tour is over");
  return 0;
}
