/*
 * ratios: times variants of a collective in turn, so that they can be compared on a noisy machine.
 * ratios.py drives it. The ranks, their barrier and the meaning of a sample are collbench.c's.
 *
 *   ratios LIBRARY RANKS MILLISECONDS heap|library [NAME=VALUE]... < GROUPS
 *
 * Communicator 0 has the environment as it is; communicator i is created with the i-th variable set.
 * Each line of input is a variant, and an empty line ends a group:
 *
 *   OP TYPE COUNT OFFSET IN_PLACE CALLS COMMUNICATOR
 *
 * OFFSET is in elements from a cache line. A sample is CALLS calls on the same buffers with no
 * barrier between them. OP may also be `add` or `add_alone`: c = a + b with no library, on every
 * rank at once or on rank 0 only.
 *
 * A group runs in rounds for about MILLISECONDS a variant. Each variant then gets a line of output:
 *
 *   variant ALGORITHM US US ...      the median time of a call in each round
 */
#define main collbench_main
#include "collbench.c"
#undef main

enum {
    MOST_RANKS = 16, /* so that sums of values up to 16 are exact in bfloat16 */
    MIN_ROUNDS = 7,
    MAX_ROUNDS = 63,
    BURST = 15,          /* the most samples of one variant in a round */
    LONG_NS = 2000000,   /* a sample this long is its own warm-up */
    MAX_VARIANTS = 4096,
    MAX_GROUP = 32,
};

enum type { FLOAT32, BFLOAT16, FLOAT16, INT64, TYPE_COUNT };
static const struct {
    const char *name;
    size_t bytes;
    int code;
} types[TYPE_COUNT] = {{"float32", 4, 7}, {"bfloat16", 2, 9}, {"float16", 2, 6}, {"int64", 8, 4}};

enum work { COLLECTIVE, ADD, ADD_ALONE };

static struct variant {
    enum work work;
    enum op op;
    enum type type;
    size_t count, offset, calls, communicator;
    bool in_place, ends_group;
} variants[MAX_VARIANTS];
static size_t variant_count;

static void *communicators[MAX_LIST];
static const char *(*last_algorithm)(void *comm);
static char *send_area, *recv_area, *addend_area;

static size_t send_count(const struct variant *v)
{
    return v->count * (v->op == REDUCE_SCATTER || v->op == ALLTOALL ? (size_t)ranks : 1);
}

static size_t recv_count(const struct variant *v)
{
    return v->count * (v->op == ALLGATHER || v->op == ALLTOALL ? (size_t)ranks : 1);
}

/* ---- Data: integers from 1 to 16, so that sums are exact in every type and order. ---- */

enum { BLOCK = 512 };

static inline uint32_t float_bits(int32_t value)
{
    union { float real; uint32_t bits; } number = {(float)value};
    return number.bits;
}

/* At most a BLOCK of the sum over `owners` ranks from `first` of their input from `offset`. */
static void sum_block(void *out, enum type type, uint32_t n, int first, int owners, uint32_t offset)
{
    int32_t sum[BLOCK];
    memset(sum, 0, n * sizeof *sum);
    for (int owner = first; owner < first + owners; owner++) {
        uint32_t salt = call_number * 0x85ebca6bu + (uint32_t)owner * 0xc2b2ae35u;
        for (uint32_t i = 0; i < n; i++)
            sum[i] += (int32_t)(1 + (((offset + i) * 0x9e3779b1u + salt) >> 28));
    }
#define STORE(element, value)                                                                  \
    for (uint32_t i = 0; i < n; i++)                                                           \
        ((element *)out)[i] = (element)(value);                                                \
    break
    switch (type) {
    case FLOAT32: STORE(float, sum[i]);
    case BFLOAT16: STORE(uint16_t, float_bits(sum[i]) >> 16);
    case FLOAT16: STORE(uint16_t, (float_bits(sum[i]) >> 13) - ((127 - 15) << 10));
    default: STORE(int64_t, sum[i]);
    }
}

static uint32_t block_at(size_t base, size_t count)
{
    return count - base < BLOCK ? (uint32_t)(count - base) : BLOCK;
}

static void fill(char *out, enum type type, size_t count, int owner)
{
    for (size_t base = 0; base < count; base += BLOCK)
        sum_block(out + base * types[type].bytes, type, block_at(base, count), owner, 1, base);
}

static bool holds(const struct variant *v, const char *got, int first, int owners, size_t offset)
{
    size_t element = types[v->type].bytes;
    _Alignas(64) char want[BLOCK * sizeof(int64_t)];
    for (size_t base = 0; base < v->count; base += BLOCK) {
        uint32_t n = block_at(base, v->count);
        sum_block(want, v->type, n, first, owners, (uint32_t)(offset + base));
        if (memcmp(got + base * element, want, n * element) != 0)
            return false;
    }
    return true;
}

static bool is_right(const struct variant *v, const char *recv)
{
    size_t mine = (size_t)rank * v->count, part = v->count * types[v->type].bytes;
    if (v->work != COLLECTIVE)
        return (v->work == ADD_ALONE && rank != 0) || holds(v, recv, rank, 2, 0);
    switch (v->op) {
    case BROADCAST: return holds(v, recv, 0, 1, 0);
    case REDUCE_SCATTER: return holds(v, recv, 0, ranks, mine);
    case ALLGATHER:
    case ALLTOALL:
        for (int peer = 0; peer < ranks; peer++)
            if (!holds(v, recv + (size_t)peer * part, peer, 1, v->op == ALLTOALL ? mine : 0))
                return false;
        return true;
    default: return holds(v, recv, 0, ranks, 0);
    }
}

/* ---- Timing ---- */

static void add(float *restrict c, const float *restrict a, const float *restrict b, size_t count)
{
    for (size_t i = 0; i < count; i++)
        c[i] = a[i] + b[i];
}

static void call(const struct variant *v, const void *send, void *recv)
{
    if (v->work != COLLECTIVE) {
        if (v->work == ADD || rank == 0)
            add(recv, send, (const float *)addend_area, v->count);
        return;
    }
    void *on = communicators[v->communicator];
    int type = types[v->type].code;
    switch (v->op) {
    case ALLGATHER: NCCL(AllGather, send, recv, v->count, type, on, NULL); break;
    case ALLTOALL: NCCL(AlltoAll, send, recv, v->count, type, on, NULL); break;
    case BROADCAST: NCCL(Broadcast, send, recv, v->count, type, 0, on, NULL); break;
    case REDUCE_SCATTER: NCCL(ReduceScatter, send, recv, v->count, type, NCCL_SUM, on, NULL); break;
    default: NCCL(AllReduce, send, recv, v->count, type, NCCL_SUM, on, NULL);
    }
}

/* One checked sample, in nanoseconds. Every rank gets the same, so all agree on when to stop. */
static int64_t sample_of(const struct variant *v)
{
    size_t element = types[v->type].bytes, own_part = (size_t)rank * v->count * element;
    char *send = send_area + v->offset * element, *recv = recv_area + v->offset * element;
    if (v->in_place) {
        send = recv + (v->op == ALLGATHER ? own_part : 0);
        recv += v->op == REDUCE_SCATTER ? own_part : 0;
    }
    call_number++;
    if (v->work != COLLECTIVE)
        fill(addend_area, v->type, v->count, rank + 1);
    if (v->op != BROADCAST || rank == 0)
        fill(send, v->type, send_count(v), rank);

    int64_t agreed = barrier() + (oversubscribed() ? 0 : START_DELAY_NS), start;
    while ((start = now_ns()) < agreed) {}
    for (size_t done = 0; done < v->calls; done++)
        call(v, send, recv);
    int64_t end = now_ns();

    control->span[rank].start = start;
    control->span[rank].end = end;
    barrier();
    for (int r = 0; r < ranks; r++) {
        start = control->span[r].start < start ? control->span[r].start : start;
        end = control->span[r].end > end ? control->span[r].end : end;
    }
    if (!is_right(v, recv))
        die("wrong result from %s of %zu %s, offset %zu, %s place, on communicator %zu",
            op_names[v->op], v->count, types[v->type].name, v->offset,
            v->in_place ? "in" : "out of", v->communicator);
    return end - start;
}

/* The first sample finds the caches and predictors as another variant left them, and is dropped. */
static double burst_us(const struct variant *v, int64_t limit_ns)
{
    int64_t samples[BURST], spent = samples[0] = sample_of(v);
    size_t n = spent >= LONG_NS;
    while (n == 0 || (n < BURST && spent < limit_ns))
        spent += samples[n++] = sample_of(v);
    return median(samples, n) / 1000 / (double)v->calls;
}

static void time_group(const struct variant *group, size_t size, int64_t each_ns)
{
    static double us[MAX_GROUP][MAX_ROUNDS];
    char algorithms[MAX_GROUP][64];
    for (size_t i = 0; i < size; i++) {
        sample_of(&group[i]);
        void *on = communicators[group[i].communicator];
        const char *name = group[i].work == COLLECTIVE ? last_algorithm(on) : "";
        snprintf(algorithms[i], sizeof *algorithms, "%s", *name ? name : "-");
    }
    size_t rounds = 0;
    int64_t until = barrier() + each_ns * (int64_t)size;
    for (; rounds < MIN_ROUNDS || (rounds < MAX_ROUNDS && barrier() < until); rounds++)
        for (size_t turn = 0; turn < size; turn++) {
            size_t i = rounds % 2 ? size - 1 - turn : turn;
            us[i][rounds] = burst_us(&group[i], each_ns / (4 * MIN_ROUNDS));
        }
    for (size_t i = 0; i < size && rank == 0; i++) {
        printf("variant %s", algorithms[i]);
        for (size_t round = 0; round < rounds; round++)
            printf(" %.4f", us[i][round]);
        putchar('\n');
    }
    fflush(stdout);
}

/* ---- Setting up ---- */

static struct variant parse_variant(const char *line, size_t communicator_count)
{
    struct variant v = {0};
    char op[32], type[32];
    int in_place;
    if (sscanf(line, "%31s %31s %zu %zu %d %zu %zu", op, type, &v.count, &v.offset, &in_place,
               &v.calls, &v.communicator) != 7)
        die("cannot read the variant %s", line);
    v.in_place = in_place;
    v.work = !strcmp(op, "add") ? ADD : !strcmp(op, "add_alone") ? ADD_ALONE : COLLECTIVE;
    v.op = v.work == COLLECTIVE ? (enum op)parse_op(op) : ALLREDUCE;
    while (v.type < TYPE_COUNT && strcmp(type, types[v.type].name) != 0)
        v.type++;
    if (v.type == TYPE_COUNT || v.calls == 0 || v.communicator >= communicator_count)
        die("no such type, number of calls or communicator: %s", line);
    return v;
}

static void read_variants(size_t communicator_count)
{
    size_t in_group = 0;
    for (char line[256]; fgets(line, sizeof line, stdin);) {
        if (line[0] == '\n') {
            in_group = 0;
            continue;
        }
        if (variant_count == MAX_VARIANTS || in_group == MAX_GROUP)
            die("more than %d variants, or %d in a group", MAX_VARIANTS, MAX_GROUP);
        if (in_group++ > 0)
            variants[variant_count - 1].ends_group = false;
        variants[variant_count] = parse_variant(line, communicator_count);
        variants[variant_count++].ends_group = true;
    }
}

static void *communicator_with(char *assignment, unique_id *shared_id)
{
    char *name = strsep(&assignment, "=");
    if (!assignment)
        die("'%s' is not NAME=VALUE", name);
    setenv(name, assignment, 1);
    if (rank == 0)
        NCCL(GetUniqueId, shared_id);
    barrier();
    void *created;
    NCCL(CommInitRank, &created, ranks, *shared_id, rank);
    barrier();
    unsetenv(name);
    return created;
}

static void allocate_areas(void)
{
    size_t bytes = 64, addend_bytes = 64;
    for (const struct variant *v = variants; v < variants + variant_count; v++) {
        size_t count = send_count(v) > recv_count(v) ? send_count(v) : recv_count(v);
        size_t needed = ((count + v->offset) * types[v->type].bytes + 63) / 64 * 64;
        bytes = needed > bytes ? needed : bytes;
        addend_bytes = v->work == COLLECTIVE ? addend_bytes : bytes;
    }
    send_area = (char *)new_buffer(bytes);
    recv_area = (char *)new_buffer(bytes);
    addend_area = (char *)new_buffer(addend_bytes);
}

int main(int argc, char **argv)
{
    if (argc < 5 || argc - 5 >= MAX_LIST)
        die("usage: ratios LIBRARY RANKS MILLISECONDS heap|library [NAME=VALUE]... < GROUPS");
    opt.lib = argv[1];
    ranks = (int)parse_number(argv[2], 2, MOST_RANKS);
    int64_t each_ns = (int64_t)parse_number(argv[3], 1, 60000) * 1000000;
    opt.library_alloc = strcmp(argv[4], "library") == 0;
    size_t communicator_count = (size_t)argc - 4;
    read_variants(communicator_count);

    unique_id *id = mmap(NULL, sizeof *id, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (id == MAP_FAILED)
        die("mmap: %m");
    mallopt(M_MMAP_MAX, 0); /* the same heap as collbench's */
    mallopt(M_TRIM_THRESHOLD, -1);
    backend_start();
    *(void **)&last_algorithm = dlsym(dlopen(opt.lib, RTLD_NOW), "oxcclLastAlgorithm");
    if (!last_algorithm)
        die("%s is not oxccl", opt.lib);
    communicators[0] = comm;
    for (size_t i = 1; i < communicator_count; i++)
        communicators[i] = communicator_with(argv[4 + i], id);
    allocate_areas();

    for (size_t first = 0, last = 0; last < variant_count; last++)
        if (variants[last].ends_group) {
            time_group(&variants[first], last + 1 - first, each_ns);
            first = last + 1;
        }
    for (size_t i = 0; i < communicator_count; i++)
        NCCL(CommDestroy, communicators[i]);
    return 0;
}
